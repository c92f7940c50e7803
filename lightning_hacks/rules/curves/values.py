"""Values that a loss must never take."""

import numpy as np

from lightning_hacks.findings import Finding, Rule
from lightning_hacks.rules.curves.summary import STEP, VALUE, batch_of, place

NON_FINITE = Rule(
    code="non-finite",
    severity="error",
    detects="A training or validation loss that is NaN or infinite.",
    why="One NaN gradient makes every weight that it reaches NaN, and nothing is learned afterwards.",
    fix="Go back to a checkpoint from before that step. If the loss rose first, lower the learning rate or clip "
    "gradients. If not, look for a log, square root or division at zero, and for a batch with no valid target.",
    caveat="A gradient scaler or BadStepGuard may skip the step, and the weights then survive.",
    explains=("divergence", "loss-spike", "oscillation", "plateau", "at-chance"),
)

NEGATIVE_LOSS = Rule(
    code="negative-loss",
    severity="error",
    detects="A value below zero from a loss that cannot be negative, such as cross-entropy or squared error.",
    why="The loss is given something outside its domain, so the optimizer chases minus infinity instead of the task.",
    fix="Keep binary targets in [0, 1] (masks often hold 255), give nll_loss and kl_div log-probabilities, and check "
    "the sign.",
    caveat="A term that is subtracted on purpose, such as an entropy bonus, may take the total below zero.",
    explains=("divergence", "loss-spike"),
)

ROUNDING = 1e-4  # what rounding can leave below zero in a cross-entropy, which is in nats


def non_finite(name: str, point: np.ndarray, before: float | None) -> Finding:
    history = "from its first value" if before is None else f"after {before:.4g}"
    message = f"{name} is {point[VALUE]} at {place(point)}, {history}."
    return NON_FINITE.finding(message, subject=name, step=int(point[STEP]), batch=batch_of(point), last_finite=before)


def negative(name: str, point: np.ndarray) -> Finding:
    message = f"{name} is {point[VALUE]:.4g} at {place(point)}, and this kind of loss cannot go below 0."
    return NEGATIVE_LOSS.finding(message, subject=name, step=int(point[STEP]), value=point[VALUE])
