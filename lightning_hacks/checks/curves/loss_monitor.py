"""Reads the loss curves and the learning rate while the run goes on."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_hacks.checks.curves import first_failure
from lightning_hacks.checks.curves.chance import ChanceEstimate
from lightning_hacks.checks.curves.curve_set import Watch
from lightning_hacks.checks.curves.losses import LoggedValues, LossWindow, average_ranks, objectives
from lightning_hacks.checks.curves.rules import schedule, values
from lightning_hacks.checks.curves.rules.context import Context, sounds_adversarial, sounds_non_negative
from lightning_hacks.checks.curves.rules.summary import points
from lightning_hacks.checks.curves.streams import RULES
from lightning_hacks.core import metric_names
from lightning_hacks.core.findings import Finding, UsageError, Verdict, unknown
from lightning_hacks.engine import plan
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.run import Run
from lightning_hacks.watch import compat, shards

RETURNED = "loss"
"""The name of the curve of the loss that `training_step` returns."""
STUDIED = 64  # the last batch that is recorded to learn the task, unless the loss lingers near chance
NEAR = 0.3  # of chance; about twice the error of its estimate from the first batches
DUE = 256  # the batch by which each of `losses` must have been logged
DENSE = 1024  # batches in which every window goes to the loggers; after them, one window in every `SPARSE` batches
SPARSE = 512
MOST_LOSSES = 8  # logged losses that are followed unasked; each costs as much as the first


class LossMonitor(Observer):
    """Names what is wrong with the loss curves and the learning rate. `diagnose` says the same of a finished run.

    Args:
        dirpath: The folder for the report. By default, `hacks/` in the logger's folder.
        losses: Names that `training_step` logs, to follow in place of the loss that it returns.
        monitor: The validation metric. By default the first whose name says that it is a validation loss, or else
            the first validation metric whose name tells which way is better.
        mode: Whether `monitor` is better low ("min") or high ("max"). By default its name tells.
        chance: The loss of a model that ignores its input, for a loss that is not one of torch's.
    """

    rules = RULES

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        losses: Sequence[str] | str = (),
        monitor: str | None = None,
        mode: str | None = None,
        chance: float | None = None,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(unknown("mode", str(mode), ("min", "max")))
        if monitor and not (mode or metric_names.direction(monitor)):
            raise ValueError(f"The name {monitor!r} does not tell which way is better: pass mode='min' or mode='max'.")
        if mode and not monitor:
            raise ValueError("mode needs monitor, the name of the validation metric that it is for.")
        if chance is not None and not 0 < chance < math.inf:
            raise ValueError(f"chance must be a positive number, and is {chance!r}.")
        self.losses = [losses] if isinstance(losses, str) else list(losses)
        self.monitor, self.mode, self.chance = monitor, mode, chance
        super().__init__(dirpath)

    def reset(self) -> None:
        self._watch, self._window, self._logged = Watch(), LossWindow(), LoggedValues()
        self._estimate, self._witness = ChanceEstimate(), first_failure.Witness()
        self._plan: dict[str, Any] = {}
        self._whole: set[str] = set()
        self._parts: set[str] = set()
        self._followed, self._logged_count = self.losses, 0
        self._is_game = self._is_plain = self._is_manual = self._is_many = False
        self._first_bad: dict[int, tuple[str, str | None]] = {}
        self._rate: Any = math.nan
        self._shown_at = 0

    def state_dict(self) -> dict[str, Any]:
        return self._watch.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._watch = Watch.restore(state_dict)

    def begin(self, run: Run) -> None:
        trainer = run.trainer
        self._is_manual, self._is_many = not run.module.automatic_optimization, len(trainer.optimizers) > 1
        self._is_game, self._shown_at, self._plan = self._is_many, 0, plan.describe(trainer)
        self._witness = first_failure.Witness(None if shards.is_sharded(run.module) else run.module)
        with run.attempt(schedule.SCHEDULE):
            run.report(filter(None, (schedule.misfit(*each) for each in plan.schedule_lengths(trainer))))

    def before_batch(self, run: Run) -> None:
        self._witness.copies[run.batches] = self._witness.copy()
        optimizers = run.trainer.strategy.optimizers
        rate = optimizers[0].param_groups[0].get("lr") if optimizers else None
        self._rate = rate if type(rate) is float else plan.kept_rate(rate)
        if run.probing and (run.batches <= STUDIED or self._lingers()):
            run.watch(self)

    def after_step(self, run: Run) -> None:
        with run.attempt():
            self._study(run)

    def after_batch(self, run: Run, outputs: Any, batch: Any) -> None:
        loss = outputs.get("loss") if outputs else None
        if self.losses or (self._is_manual and (loss is None or self._is_many)):
            names = self._names(run.trainer)
            for name, value in self._logged.fresh(run.trainer, names):
                self._keep(run, name, value, 1)
            if names:
                return
        if loss is not None:  # Lightning has divided it by the number of batches that make a step
            self._keep(run, RETURNED, loss, run.trainer.accumulate_grad_batches)

    def close_window(self, run: Run) -> None:
        mine = self._window.drain()
        contexts = {name: self._context(name) for name in mine}
        ranks = run.gather((mine, contexts, self._failures(run, mine)))
        self._witness.copies.clear()
        self._first_bad.clear()
        new = {}
        for name in dict.fromkeys(name for windows, *_ in ranks for name in windows):
            self._watch.follow(next(contexts[name] for _, contexts, _ in ranks if name in contexts))
            new[name] = average_ranks([windows[name] for windows, *_ in ranks if name in windows])[1:]
        verdicts = self._watch.push(new)
        run.report(_traced(each, [failures for *_, failures in ranks], run) for each in verdicts)
        if run.alone:
            run.report(self._watch.ending())
        elif run.probing:
            run.report(self._watch.checks())
        self._show(run, new)
        if run.batches == DUE and not run.alone:
            self._require_losses(run)

    def after_eval(self, run: Run) -> None:
        if run.trainer.state.fn != "fit":
            return
        metrics = run.trainer.callback_metrics
        name = self._watch.val.name if self._watch.val else self.monitor or _choose(metrics)
        found = [each for each in run.gather((name, float(metrics[name])) if name in metrics else None) if each]
        if self.monitor and not found:
            raise UsageError(unknown("monitor", self.monitor, metrics) + f" Logged: {', '.join(metrics) or 'nothing'}.")
        if found:
            name = found[0][0]
            if not self._watch.val:
                self._watch.validate(name, self.mode or metric_names.direction(name) or "min")
            same = [value for key, value in found if key == name]
            run.report(self._watch.push({}, points([run.step], [sum(same) / len(same)])))

    def finish(self, run: Run) -> None:
        if self._watch.losses:
            run.report(self._watch.ending())
        else:
            run.report(rule.skipped("training_step neither returns a loss nor logs one") for rule in self.rules)
        if 0 < run.batches < DUE:
            self._require_losses(run)

    def describe(self, run: Run) -> None:
        if charts := self._watch.charts():
            run.record.sections["curves"] = charts
        val, best = self._watch.val, run.record.best
        is_kept = any(getattr(each, "restore_best", None) is not None for each in run.trainer.callbacks)
        if val and val.best and not (best and is_kept):  # EarlyStopping's best is the one whose weights are kept
            run.record.best = val.best

    def _require_losses(self, run: Run) -> None:
        for name in self.losses:
            if name not in self._watch.losses:
                logged = LoggedValues.names(run.trainer)
                raise UsageError(
                    unknown("loss", name, logged) + f" training_step logs: {', '.join(logged) or 'nothing'}."
                )

    def _keep(self, run: Run, name: str, loss: Tensor, factor: int) -> None:
        row = (run.batches, run.step, run.batch_idx, factor, loss.mean() if loss.ndim else loss, self._rate)
        self._window.rows[name].append(row)

    def _names(self, trainer: Any) -> list[str]:
        """The logged names to follow. They are chosen again whenever the step logs something new."""
        if not self.losses and (count := len(compat.training_results(trainer))) != self._logged_count:
            self._logged_count = count
            names = [name for name in LoggedValues.names(trainer) if name not in self._parts]
            self._followed = [name for name in names if name in self._whole or metric_names.is_loss(name)][:MOST_LOSSES]
        return self._followed

    def _study(self, run: Run) -> None:
        """Learn from a recording which losses are minimised, and what they would be by chance."""
        recording = run.recording()
        if run.batches == 1 and self._is_manual and recording.backward:
            self._whole, self._parts = objectives(recording)
            self._is_game = self._is_many and len(recording.backward) > 1
        if failure := first_failure.in_recording(recording, run.module):
            self._first_bad[run.batches] = failure
        elif not self._is_game:
            task = run.task()
            is_plain = task.whole and task.loss != "gaussian_nll_loss"
            self._is_plain = is_plain and (self._is_plain or run.batches == 1)
            self._estimate.add(task)

    def _lingers(self) -> bool:
        """Whether the loss is near a chance level that is only estimated, so that another batch is worth its cost."""
        curves = [loss.curve for loss in self._watch.losses.values() if loss.curve.count]
        rough = self._estimate.rough()
        return any(rough and abs(curve.level / rough - 1) < NEAR for curve in curves)

    def _context(self, name: str) -> Context:
        is_main = name == RETURNED or name in self._whole
        context = Context(name, **self._plan, adversarial=self._is_game or sounds_adversarial(name))
        context.non_negative = sounds_non_negative(name) or (is_main and self._is_plain)
        if self.chance:
            context.set_chance(self.chance)
        elif is_main and self._is_plain:
            context.chances = self._estimate.levels()
            context.chance = context.chances[0].value if self._estimate.classes else self._estimate.rough()
        return context

    def _failures(self, run: Run, windows: dict[str, np.ndarray]) -> dict[str, tuple[int, str | None, str | None]]:
        """For each loss that was non-finite on this rank: the step, what went first, and where."""
        found = {}
        for name, window in windows.items():
            if not (finite := np.isfinite(window[2])).all():
                number, step = window[:2, finite.argmin()].astype(int).tolist()
                first = self._first_bad.get(number, (None, None))
                if first[0] in (None, "weight") and number > 1:
                    first = self._witness.testify(number) or first
                found[name] = (step, *first)
        return found

    def _show(self, run: Run, new: dict[str, np.ndarray]) -> None:
        if run.trainer.loggers and not run.alone and (run.batches <= DENSE or run.batches - self._shown_at >= SPARSE):
            self._shown_at = run.batches
            for name in new:
                if latest := self._watch.losses[name].latest():
                    step, raw, smooth = latest
                    run.scalars({f"hacks/loss/{name}/raw": raw, f"hacks/loss/{name}/smooth": smooth}, step)


def _traced(verdict: Verdict, by_rank: list[dict[str, Any]], run: Run) -> Verdict:
    """Add to a non-finite finding what went first, and on which ranks."""
    if not isinstance(verdict, Finding) or verdict.code != values.NON_FINITE.code or not verdict.subject:
        return verdict
    name = verdict.subject
    ranks = [rank for rank, failures in enumerate(by_rank) if failures.get(name, [None])[0] == verdict.step]
    if not ranks:
        return verdict
    first, where = by_rank[ranks[0]][name][1:]
    if first in (None, "forward") and run.fired("input-non-finite"):
        first = "input"
    return values.with_origin(verdict, first, where, ranks if len(ranks) < len(by_rank) else [])


def _choose(metrics: Mapping[str, Any]) -> str | None:
    """A validation loss, or else an error, or else a score. A total comes before its parts by its shorter name."""
    names = [name for name in metrics if metric_names.is_validation(name) and metric_names.direction(name)]
    names = [name for name in names if not name.endswith("_step")]

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        words = metric_names.words(name)
        return not metric_names.is_loss(name), metric_names.direction(name) != "min", "total" not in words, len(words)

    return min(names, key=rank, default=None)
