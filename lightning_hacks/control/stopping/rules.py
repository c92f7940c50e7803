"""What `EarlyStopping` has to report."""

from dataclasses import dataclass
from typing import Any

from lightning_hacks.control.stopping.state import CheckHistory
from lightning_hacks.core.findings import Finding, Rule

NON_FINITE_STOP = Rule(
    code="non-finite-stop",
    severity="error",
    detects="`EarlyStopping` ended the run because its metric or the weights became NaN or infinite.",
    why="The run has failed. Continuing, or stopping normally, could overwrite good checkpoints with NaN weights.",
    fix="Resume from the last checkpoint with a lower learning rate, gradient clipping or `BadStepGuard`.",
    caveat="It can fire on a healthy model whose metric is 0/0. With `check_finite=False`, `patience='auto'` stops "
    "only at the third such value in a row.",
    quotes_data=False,
)


@dataclass
class Stop:
    """A decision to stop. It holds for a resumed run only while the `settings` behind it are unchanged."""

    why: str
    saved: float | None
    failed: bool
    epoch: int
    settings: list[Any]


def failure(why: str, is_broken_by_rank: list[bool]) -> Finding:
    rank = None if all(is_broken_by_rank) else is_broken_by_rank.index(True)
    why += "" if rank is None else f" on rank {rank}"
    return NON_FINITE_STOP.finding(f"The run failed: {why}.", rank=rank, why=why)


def outcome(stop: Stop | None, history: CheckHistory, restored: bool, batches: int) -> dict[str, Any]:
    """The report's `stopping` section after so many `batches`: why the run ended, what was best, what was saved."""
    if stop is None:
        summary = f"Ran to the end, with no reason to stop early in {history.checks} checks."
    else:
        summary = f"{'Failed' if stop.failed else 'Stopped'} in epoch {stop.epoch}: {stop.why}."
        summary += f" That saved {stop.saved:.0%} of the budget." if stop.saved else ""
    if best := history.best:
        summary += " The best {monitor} was {value:.4g}, in epoch {epoch} (step {step})".format(**best)
        summary += ", and the model has those weights." if restored else "; the model keeps its last weights."
    if restored and stop is None and history.best_is_latest and (unchecked := batches - history.at_batch):
        summary += (
            f" It was still improving, but the last {unchecked} batches were never validated and are left out:"
            " end the budget on a validation, or pass restore_best=False."
        )
    ending = {"stopped": bool(stop), "failed": bool(stop and stop.failed)}
    details = {key: getattr(stop, key, None) for key in ("why", "epoch", "saved")}
    return {"summary": summary, **ending, **details, "checks": history.checks, "restored": restored}
