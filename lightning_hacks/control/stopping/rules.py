"""What `EarlyStopping` has to report."""

from typing import Any

from lightning_hacks.core.findings import Rule

NON_FINITE_STOP = Rule(
    code="non-finite-stop",
    severity="error",
    detects="`EarlyStopping` ended the run because its metric or the weights became NaN or infinite.",
    why="The run has failed. Going on, or stopping in the usual way, would overwrite good checkpoints with it.",
    fix="Resume from the last checkpoint with a lower learning rate, gradient clipping or `BadStepGuard`.",
    caveat="A metric can be NaN by itself, as a ratio of 0 to 0 is. `check_finite=False` lets such a run go on.",
)


def outcome(
    stop: dict[str, Any] | None, best: dict[str, Any] | None, checks: int, restored: bool, unchecked: int = 0
) -> dict[str, Any]:
    """The report's `stopping` section: why the run ended, what was best and when, and how much was saved.

    `unchecked` counts the batches after the last check, if that check was the best.
    """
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
    if restored and unchecked and stop is None:
        summary += (
            f" It was still improving, but the last {unchecked} batches were never validated and are left out:"
            " end the budget on a validation, or pass restore_best=False."
        )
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
