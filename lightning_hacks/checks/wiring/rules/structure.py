"""Faults in how a model's layers are connected."""

from typing import NamedTuple

from lightning_hacks.core.findings import Rule, Verdict
from lightning_hacks.core.symptoms import STALLED

BATCH_MIXING = Rule(
    code="batch-mixing",
    severity="error",
    detects="In eval mode, the prediction for one sample changes when other samples of its batch are replaced.",
    why="The model learns from whichever samples share a batch, so its results depend on batch size and order.",
    fix="Swap axes with transpose or permute, never view or reshape. Check batch_first, and the dim of each softmax, "
    "mean and normalisation.",
    caveat="It can fire on a network that compares samples on purpose, such as a minibatch discriminator.",
    explains=STALLED,
    quotes_data=False,
)

DEGENERATE_NORM = Rule(
    code="degenerate-norm",
    severity="error",
    detects="A normalisation layer that takes its mean and variance over one or two values.",
    why="One value normalises to 0, and two to -1 and 1, so their magnitudes are lost and almost no gradient passes.",
    fix="Remove this layer, or normalise over a wider axis.",
    caveat="It can fire on a layer that is meant to keep only which of two values is larger.",
    explains=("no-gradient", "vanishing-gradient", "dead-units", "update-ratio", "oscillation", "loss-spike", *STALLED),
    quotes_data=False,
)

LINEAR_STACK = Rule(
    code="linear-stack",
    severity="warning",
    detects="Trainable linear or convolutional layers in a row, with no non-linearity between them.",
    why="Together they equal one linear layer, so the extra weights add no capacity.",
    fix="Put an activation between them, and check that its result is assigned and used.",
    caveat="It can fire on a deliberate factorisation. It ignores low-rank pairs.",
    explains=STALLED,
    quotes_data=False,
)

EVAL_MODE = Rule(
    code="eval-mode",
    severity="warning",
    detects="Dropout or BatchNorm in eval mode in a part that is being trained, or in train mode during validation.",
    why="Training has no dropout and stale BatchNorm statistics, or the validation metrics are noisy and biased.",
    fix="In training, call .train() on that part or freeze it: pretrained models often load in eval mode, and "
    "Lightning leaves them so. In validation, pass training=self.training to F.dropout.",
    caveat="It can fire when dropout is off on purpose in fine-tuning, or on for a single Monte Carlo pass.",
    explains=("overfitting",),
    quotes_data=False,
)

FEWEST_VALUES = 3  # with fewer, a normalised value is a constant or a sign

_SEQUENCE_FIRST = ("lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward")


class Mixing(NamedTuple):
    """What happened to the predictions when `replaced` of the batch's `samples` were swapped for others."""

    samples: int
    replaced: int
    disturbed: float
    """The share of the other samples' predictions that changed."""
    op: str | None = None
    layer: str | None = None
    line: str | None = None


class Norm(NamedTuple):
    layer: str
    op: str
    values: int
    """How many values go into one mean."""


class Stack(NamedTuple):
    """Layers that follow each other with nothing non-linear between them."""

    layers: tuple[str, ...]
    widths: tuple[int, ...]
    whole_model: bool
    one_block: bool
    """Whether they lie side by side in one module, or are too many for the seam between two."""


class WrongMode(NamedTuple):
    part: str
    ops: tuple[str, ...]
    """One entry for each call that ran in the wrong mode."""
    deliberate: bool = False


def batch_mixing(seen: Mixing) -> Verdict:
    if not seen.disturbed:
        return BATCH_MIXING.passed()
    message = (
        f"Replacing {seen.replaced} of a batch's {seen.samples} samples changed {seen.disturbed:.0%} of the "
        "predictions for the others, in eval mode. None should change."
    )
    if seen.op:
        near = f", at or after the layer {seen.layer}" if seen.layer else ", before the first layer"
        message += f" They first mix in the call of {seen.op} at {seen.line}{near}."
    fix = None
    if seen.op in _SEQUENCE_FIRST:
        fix = "This layer takes [time, batch, features] unless it has batch_first=True. Make that match its input."
    return BATCH_MIXING.finding(
        message, subject=seen.layer, fix=fix, disturbed_share=seen.disturbed, op=seen.op, line=seen.line
    )


def degenerate_norms(norms: list[Norm]) -> list[Verdict]:
    """One finding for each kind of layer, since a small batch hits every BatchNorm at once."""
    verdicts: list[Verdict] = [DEGENERATE_NORM.passed()]
    narrow = [norm for norm in norms if norm.values < FEWEST_VALUES]
    for op in dict.fromkeys(norm.op for norm in narrow):
        first, *others = dict.fromkeys(norm for norm in narrow if norm.op == op)
        outcome = "over 1 value, so its input is lost" if first.values == 1 else "over 2 values, which become -1 and 1"
        message = f"{op} at {first.layer} normalises {outcome}. It needs at least {FEWEST_VALUES}, and better 16."
        message += f" The same holds for {len(others)} more." if others else ""
        fix = "Use a larger batch, or LayerNorm or GroupNorm. Accumulating gradients does not help."
        fix = fix if op == "batch_norm" else DEGENERATE_NORM.fix
        verdicts.append(DEGENERATE_NORM.finding(message, subject=first.layer, fix=fix, values=first.values))
    return verdicts


def linear_stacks(stacks: list[Stack]) -> list[Verdict]:
    """Where one block's projection meets the next block's first layer, the pair is redundant but usual."""
    suspect = [stack for stack in stacks if not _is_low_rank(stack.widths)]
    if not suspect:
        return [LINEAR_STACK.passed()]
    worst = max(suspect, key=lambda stack: (stack.whole_model, stack.one_block))
    message = (
        f"{' -> '.join(worst.layers)} (widths {' -> '.join(map(str, worst.widths))}) have no non-linearity between "
        f"them, so {len(worst.layers)} layers act as 1."
    )
    message += " The whole model is linear." if worst.whole_model else ""
    others = sum(not set(stack.layers) <= set(worst.layers) for stack in suspect)
    message += f" Other such places: {others}." if others else ""
    severity = LINEAR_STACK.severity if worst.whole_model or worst.one_block else "info"
    return [LINEAR_STACK.finding(message, subject=worst.layers[0], severity=severity, widths=worst.widths)]


def _is_low_rank(widths: tuple[int, ...]) -> bool:
    first, *inner, last = widths
    return len(inner) == 1 and inner[0] < min(first, last)


def off_in_training(seen: WrongMode) -> Verdict:
    message = f"{seen.part} is being trained in eval mode, not train mode, which switches off {_calls(seen.ops)}."
    return EVAL_MODE.finding(message, subject=seen.part, severity="info" if seen.deliberate else None, ops=seen.ops)


def on_in_validation(seen: WrongMode) -> Verdict:
    message = f"Validation runs {_calls(seen.ops)} as in training, where none should be. The first is at or after "
    return EVAL_MODE.finding(
        f"{message}{seen.part}.",
        subject=f"{seen.part} in validation",
        severity="info" if seen.deliberate else None,
        fix="Pass training=self.training to F.dropout and 0 as an attention's dropout_p in eval mode. Create dropout "
        "layers in __init__, and do not call .train() during validation.",
        ops=seen.ops,
    )


def _calls(ops: tuple[str, ...]) -> str:
    return " and ".join(f"{ops.count(op)} {op} call{'s' * (ops.count(op) > 1)}" for op in dict.fromkeys(ops))
