"""What the two callbacks that act on a run have to report."""

from typing import Any

from lightning_hacks.findings import Rule

NON_FINITE_STOP = Rule(
    code="non-finite-stop",
    severity="error",
    detects="`EarlyStopping` ended the run because its metric or the weights became NaN or infinite.",
    why="The run has failed. Going on, or stopping in the usual way, would overwrite good checkpoints with it.",
    fix="Resume from the last checkpoint with a lower learning rate, gradient clipping or `BadStepGuard`.",
    caveat="A metric can be NaN by itself, as a ratio of 0 to 0 is. `check_finite=False` lets such a run go on.",
)
BAD_STEP = Rule(
    code="bad-step",
    severity="warning",
    detects="`BadStepGuard` skipped an update because a loss or gradient was non-finite or far above the recent ones.",
    why="The weights are unharmed, but the cause, often a corrupt sample or an unstable operation, is still there.",
    fix="Load the saved batch with `torch.load` and run the step on it under `torch.autograd.detect_anomaly()`.",
    caveat="A rare, valid sample with a huge loss is skipped too. Raise `spike_factor`, or set it to None.",
    explains=("non-finite", "loss-spike"),
)


def outcome(stop: dict[str, Any] | None, best: dict[str, Any] | None, checks: int, restored: bool) -> dict[str, Any]:
    """The report's `stopping` section: why the run ended, what was best and when, and how much was saved."""
    if stop is None:
        summary = f"Ran to the end, with no reason to stop early in {checks} checks."
    else:
        summary = f"{'Failed' if stop['failed'] else 'Stopped'} in epoch {stop['epoch']}: {stop['why']}."
        summary += f" That saved {stop['saved']:.0%} of the budget." if stop["saved"] else ""
    if best:
        summary += (
            f" The best {best['monitor']} was {best['value']:.4g}, in epoch {best['epoch']} (step {best['step']})"
        )
        summary += ", and the model has those weights." if restored else "; the model keeps its last weights."
    ending = {key: stop and stop[key] for key in ("why", "epoch", "saved")}
    failed = bool(stop and stop["failed"])
    return {
        "summary": summary,
        "stopped": bool(stop),
        "failed": failed,
        **ending,
        "checks": checks,
        "restored": restored,
    }
