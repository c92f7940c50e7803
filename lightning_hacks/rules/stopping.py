"""What the two callbacks that act on a run have to report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from lightning_hacks.findings import Finding, Rule

START_STEPS = 8  # updates that set the starting level; until then only non-finite steps are skipped
RECENT_STEPS = 100  # a steady run passes its largest of these once in 100 steps, and ten times that hardly ever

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


@dataclass
class StepHistory:
    """The sizes of the losses and gradients of one optimizer's accepted updates: the first few, and the latest."""

    start: dict[str, list[float]] = field(default_factory=lambda: {"loss": [], "gradient norm": []})
    recent: dict[str, list[float]] = field(default_factory=lambda: {"loss": [], "gradient norm": []})
    trainable: int = 0

    def judge(
        self,
        losses: Sequence[float],
        norms: Sequence[float],
        factor: float | None,
        *,
        trainable: int = 0,
        may_overflow: bool = False,
    ) -> Finding | None:
        """Why to skip an update, given each rank's loss and gradient norm. An accepted one joins the history."""
        if trainable > self.trainable:  # newly unfrozen layers add their gradients to the norm
            self.trainable, self.start["gradient norm"], self.recent["gradient norm"] = trainable, [], []
        sizes = {"loss": losses, "gradient norm": norms}
        if may_overflow and not math.isfinite(sum(norms)):
            del sizes["gradient norm"]
        for name, values in sizes.items():
            if ranks := [rank for rank, value in enumerate(values) if self._is_bad(name, value, factor)]:
                return self._finding(name, values, ranks)
        for name, values in sizes.items():
            if size := max(values):  # zero means that the step had none
                self.recent[name].append(size)
                del self.recent[name][:-RECENT_STEPS]
                if len(self.start[name]) < START_STEPS:
                    self.start[name].append(size)
        return None

    def _is_bad(self, name: str, value: float, factor: float | None) -> bool:
        """A spike must also pass the starting level: a converged run meets hard batches that dwarf its recent ones."""
        if not math.isfinite(value):
            return True
        start, recent = self.start[name], self.recent[name]
        if factor is None or len(start) < START_STEPS or value <= factor * recent[-1]:
            return False
        return value > max(factor * max(recent), median(start))

    def _finding(self, name: str, values: Sequence[float], ranks: list[int]) -> Finding:
        value, rank = values[ranks[0]], None if len(ranks) == len(values) else ranks[0]
        words = f"the {name} was {value:.3g}" + ("" if rank is None else f" on rank {rank}")
        if math.isfinite(value):
            words += f", against at most {max(self.recent[name]):.3g} in the last {len(self.recent[name])} updates"
        return BAD_STEP.finding(words, rank=rank, ranks=ranks, value=value)
