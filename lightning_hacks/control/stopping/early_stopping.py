"""Lightning's `EarlyStopping`, with one decision for all ranks, a patience of its own choosing and the best weights."""

import math
import os
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import lightning.pytorch.callbacks.early_stopping as stock
import pytorch_lightning
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_hacks.control.stopping import best_weights, model_state, monitored
from lightning_hacks.control.stopping.auto_patience import AutoPatience
from lightning_hacks.control.stopping.rules import NON_FINITE_STOP, outcome
from lightning_hacks.control.stopping.stop_rule import DEFAULT_RISK, StopRule
from lightning_hacks.core import metric_names
from lightning_hacks.core.catalog import catalog
from lightning_hacks.core.findings import Finding, FindingError, unknown
from lightning_hacks.core.record import plain
from lightning_hacks.engine import distributed, plan
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.recorder import Recorder
from lightning_hacks.engine.run import Run
from lightning_hacks.render import terminal
from lightning_hacks.watch import compat


class EarlyStopping(Observer, stock.EarlyStopping, pytorch_lightning.callbacks.EarlyStopping):  # type: ignore[misc]
    """Stops a run that has nothing more to gain, and leaves its best weights in the model.

    Args:
        monitor: The logged metric to follow. Ranks that log different values are averaged.
        min_delta: Gains up to this size do not count.
        patience: "auto", or the number of checks without a gain after which to stop.
        verbose: Whether to print each gain.
        mode: "min" or "max", whichever is better.
        strict: Whether to raise when no rank has logged `monitor`.
        check_finite: Whether to end the run with a `FindingError` when the metric or the weights are not finite.
        stopping_threshold: Stop once the metric is better than this.
        divergence_threshold: Stop once the metric is worse than this.
        check_on_train_epoch_end: Check after each training epoch (True) or validation (False). None picks.
        log_rank_zero_only: Has no effect, since all ranks decide as one and only rank 0 prints.
        restore_best: Whether the fit ends with the best weights in the model.
        risk: For `patience="auto"`, the accepted share of runs that stop too early. A higher risk saves more.
        warmup: The number of checks before the run may be stopped.
        stop_on: Codes of findings, such as "divergence", that stop the run.
        check_mode: Whether to refuse a `mode` that is plainly wrong for the metric's name.
        dirpath: The folder for the report.
    """

    rules = (NON_FINITE_STOP,)

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int | Literal["auto"] = "auto",
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
        *,
        restore_best: bool = True,
        risk: float = DEFAULT_RISK,
        warmup: int = 0,
        stop_on: Sequence[str] | str = (),
        check_mode: bool = True,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        # Lightning's two `__init__`s would call each other without arguments, so their attributes are set here.
        self.monitor, self.mode, self.verbose, self.strict = monitor, mode, verbose, strict
        self.min_delta = min_delta if mode == "max" else -min_delta
        self.patience: Any = patience
        self.stopping_threshold, self.divergence_threshold = stopping_threshold, divergence_threshold
        self.check_finite, self.log_rank_zero_only = check_finite, log_rank_zero_only
        self._check_on_train_epoch_end = check_on_train_epoch_end
        self.restore_best, self.risk, self.warmup = restore_best, risk, warmup
        self.stop_on = [stop_on] if isinstance(stop_on, str) else list(stop_on)
        self._reasons: Any = stock.EarlyStoppingReason
        self._fitting = True
        self._stand_in_for: str | None = None
        self._check_arguments(check_mode)
        super().__init__(dirpath)

    def _check_arguments(self, check_mode: bool) -> None:
        if self.mode not in self.mode_dict:
            raise MisconfigurationException(f"`mode` can be min, max, got {self.mode}")
        if check_mode and (better := metric_names.direction(self.monitor)) not in (None, self.mode):
            raise ValueError(
                f"mode={self.mode!r} would keep the worst {self.monitor!r}. Pass mode={better!r}, "
                "or check_mode=False if this metric really does go the other way."
            )
        if self.patience != "auto" and not _is_count(self.patience):
            raise ValueError(f"patience must be 'auto' or a number of checks, got {self.patience!r}")
        if not _is_count(self.warmup):
            raise ValueError(f"warmup must be a number of checks, got {self.warmup!r}")
        for code in self.stop_on:
            if code not in catalog():
                raise ValueError(unknown("code in stop_on", code, catalog()))

    def reset(self) -> None:
        self.wait_count = self.stopped_epoch = 0
        self.best_score = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self.stopping_reason, self.stopping_reason_message = self._reasons.NOT_STOPPED, None
        self._auto = AutoPatience(StopRule(self.mode, risk=self.risk, min_delta=self.min_delta))
        self._kept = best_weights.BestWeights()
        self._seen: dict[str, Any] = {"checks": 0, "at_batch": -1, "best": None, "flagged": [], "stop": None}
        self._born_non_finite: list[str] = []
        self._failure: Finding | None = None
        self._leads = self._begun = self._training = self._noted = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if isinstance(trainer, pytorch_lightning.Trainer):
            self._reasons = pytorch_lightning.callbacks.early_stopping.EarlyStoppingReason
        super().setup(trainer, pl_module, stage)
        self._fitting = stage == "fit"
        self._stand_in_for = None if self._fitting else best_weights.unranked_best_path(trainer)
        if self._fitting:
            self.reset()  # scores of an earlier fit may come from other data; a checkpoint is loaded after this
            self._leads = self is max(_family(trainer), key=lambda each: each.restore_best)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        watched = {rule.code for each in Recorder.of(trainer).observers for rule in each.rules}
        if unwatched := [code for code in self.stop_on if code not in watched]:
            raise ValueError(f"No callback of this Trainer looks for stop_on={unwatched}. Add Hacks() to it.")
        if self.restore_best and any(map(compat.is_zero_3, pl_module.parameters())):
            raise ValueError("Weights under DeepSpeed stage 3 cannot be restored. Pass restore_best=False.")

    def begin(self, run: Run) -> None:
        trainer, self._training, self._begun = run.trainer, not run.trainer.fast_dev_run, True
        run.report(NON_FINITE_STOP.resolved())  # so that a second failure on this Trainer is news, and reaches `act`
        self._kept.resume(trainer)
        self._born_non_finite = model_state.non_finite(run.module) if self.check_finite else []  # as a -inf mask is
        if not self._auto.rule.checks:
            self._auto.origin = run.gather(plan.spent(trainer) | {"epochs": trainer.current_epoch})[0]
        if (stop := self._seen["stop"]) and stop["settings"] == self._settings(trainer):
            trainer.should_stop = True  # resumed from the checkpoint of the stop itself
        else:
            self._seen["stop"], self.stopping_reason_message = None, None
            self.stopped_epoch, self.stopping_reason = 0, self._reasons.NOT_STOPPED

    def after_batch(self, run: Run, outputs: Any, batch: Any) -> None:
        if self.patience == "auto":
            self._auto.note(outputs)

    def close_window(self, run: Run) -> None:
        """This comes before every checkpoint, so non-finite weights are never written over good ones."""
        suspects = model_state.non_finite(run.module) if self.check_finite and self._training else []
        mine = [name for name in suspects if name not in self._born_non_finite]
        drained, broken = zip(*run.gather((self._auto.drain(), mine)))
        self._auto.pool(list(drained))
        if names := next(filter(None, broken), None):
            self._report_failure(run, f"{names[0]} is no longer finite", [bool(each) for each in broken])
        elif not run.alone:
            self._stop_on_findings(run)

    def act(self, run: Run, news: list[Finding]) -> None:
        if self._failure:
            self._fail(run)
        self._seen["flagged"] += [[each.code, each.subject] for each in news if each.code in self.stop_on]
        self._stop_on_findings(run)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._noted = False
        self.on_test_start(trainer, pl_module)

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not self._noted and self._training and self._keeps and not metric_names.is_training(self.monitor):
            self._noted = True
            self._kept.note_validated(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training and not self._check_on_train_epoch_end:
            self._check(trainer, only_if_fresh=self._checks_epochs(trainer))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training and self._checks_epochs(trainer):
            self._check(trainer, only_if_fresh=False)

    def restore(self, run: Run) -> None:
        if self._training and self._keeps and self._kept.best is not None:
            best_weights.save_last_checkpoints(run.trainer)
        self._conclude(run)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """Resumed with its budget spent, a fit reaches none of the training hooks."""
        if not self._begun and self._seen["checks"]:
            self._kept.resume(trainer)
            self._training = True
            self._conclude(Recorder.of(trainer).run)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._training = False

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """With no model passed, Lightning loads its "best" checkpoint, which by default is only the latest."""
        if self._stand_in_for and self._stand_in_for == trainer.ckpt_path and self.restore_best:
            self._stand_in_for = None
            if self._kept.best is not None and best_weights.put(trainer, self._kept.best) and trainer.is_global_zero:
                terminal.say(f"Using the weights with the best {self.monitor}, not those of the latest checkpoint.")

    on_predict_start = on_test_start

    def state_dict(self) -> dict[str, Any]:
        ours = {"patience": plain(self.patience), "seen": self._seen, "auto": self._auto.state_dict()}
        weights = {"best": self._kept.best, "displaced": self._kept.displaced}
        return stock.EarlyStopping.state_dict(self) | ours | weights

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Settings stay as the user has now given them. A checkpoint of Lightning's own callback loads too."""
        if self._fitting or self._kept.best is None:
            self._kept = best_weights.BestWeights(state_dict.get("best"), state_dict.get("displaced"))
        if self._fitting:
            stock.EarlyStopping.load_state_dict(self, state_dict | {"patience": self.patience})
            self.stopping_reason = self._reasons(self.stopping_reason.value)
            if "seen" in state_dict:
                self._seen = state_dict["seen"]
                self._auto.load_state_dict(state_dict["auto"])

    @property
    def _keeps(self) -> bool:
        return self.restore_best and self._leads

    def _checks_epochs(self, trainer: Any) -> bool:
        if self._check_on_train_epoch_end is not None:
            return self._check_on_train_epoch_end
        return monitored.is_due_by_epoch(trainer)

    def _check(self, trainer: Any, *, only_if_fresh: bool) -> None:
        """One check a batch at most. A validation metric is checked at once, ahead of any checkpoint."""
        run, at_batch = Recorder.of(trainer).run, _batches(trainer)
        if at_batch == self._seen["at_batch"]:
            return
        mine = (monitored.Logged.read(trainer, self.monitor), self._auto.drain(), plan.spent(trainer))
        logged, drained, spent = zip(*distributed.exchange(mine, trainer.strategy.root_device))
        self._auto.pool(list(drained))
        if (only_if_fresh or monitored.is_cut_short(trainer)) and not any(each.fresh for each in logged):
            return
        if (current := monitored.mean(logged)) is None:
            if run.batches:  # an epoch that was resumed at its very end had no chance to log it
                self._validate_condition_metric(trainer.callback_metrics)
            return
        self._seen |= {"checks": self._seen["checks"] + 1, "at_batch": at_batch}
        if self.check_finite and not current.isfinite():
            self._report_failure(run, f"{self.monitor} is {float(current)}", [each.is_broken for each in logged])
            Recorder.of(trainer).together()
            self._fail(run)
        self._note_best(run, float(current))
        if (verdict := self._judge(trainer, current, spent[0])) and self._may_stop(trainer):
            self._stop(run, *verdict)
        self._stop_on_findings(run)

    def _note_best(self, run: Run, value: float) -> None:
        best, sign = self._seen["best"], 1 if self.mode == "min" else -1
        is_best = math.isfinite(value) and (best is None or sign * value < sign * best["value"])
        self._seen["best_is_latest"] = is_best
        if is_best:
            step = run.step - (not run.trainer.validating)  # after an epoch's last batch, the axis has moved on
            self._seen["best"] = {"monitor": self.monitor, "value": value, "step": max(step, 0)}
            self._seen["best"]["epoch"] = run.trainer.current_epoch
        if self._keeps:
            self._kept.settle(run.trainer, is_best=is_best)
        if self._leads:
            run.record.best = self._seen["best"]
            run.record.sections.setdefault("stopping", {})

    def _judge(self, trainer: Any, current: torch.Tensor, spent: plan.Amounts) -> tuple[str, str] | None:
        """The name of Lightning's reason to stop and the words for it, or None to go on."""
        better, value = self.monitor_op, float(current)
        gained = bool(better(current - self.min_delta, self.best_score))
        if gained and self.verbose:
            self._log_info(trainer, self._improvement_message(current), True)
        self.best_score, self.wait_count = (current, 0) if gained else (self.best_score, self.wait_count + 1)
        exhausted = self._auto.check(trainer, value, spent) if self.patience == "auto" else None
        if self.patience != "auto" and not gained and self.wait_count >= self.patience:
            exhausted = f"did not improve in {self.wait_count} checks"
        if self.stopping_threshold is not None and better(current, self.stopping_threshold):
            return "STOPPING_THRESHOLD", f"{self.monitor} is {value:.4g}, past the goal of {self.stopping_threshold}"
        if self.divergence_threshold is not None and better(-current, -self.divergence_threshold):
            return "DIVERGENCE_THRESHOLD", f"{self.monitor} is {value:.4g}, worse than {self.divergence_threshold}"
        return ("PATIENCE_EXHAUSTED", f"{self.monitor} {exhausted}") if exhausted else None

    def _may_stop(self, trainer: Any) -> bool:
        """Lightning would remember a request that comes too early, and honour it though the run has recovered."""
        epochs, steps = plan.spent(trainer)["epochs"], trainer.global_step
        long_enough = epochs >= (trainer.min_epochs or 0) and steps >= (trainer.min_steps or 0)
        warm = not self.warmup or self._seen["checks"] > self.warmup
        return self._training and long_enough and warm and not self._seen["stop"]

    def _stop_on_findings(self, run: Run) -> None:
        for finding in run.record.findings if self._seen["flagged"] else ():
            is_flagged = finding.code in self.stop_on and [finding.code, finding.subject] in self._seen["flagged"]
            if is_flagged and finding.resolved_at is None and self._may_stop(run.trainer):
                self._stop(run, "DIVERGENCE_THRESHOLD", f"{finding.code} was found at step {finding.step}")

    def _stop(self, run: Run, reason: str, why: str) -> None:
        trainer = run.trainer
        left = plan.left_over_spent(plan.limits(trainer), plan.spent(trainer))
        saved = None if math.isinf(left) or reason == "NON_FINITE_METRIC" else left / (1 + left)
        place = {"epoch": trainer.current_epoch, "settings": self._settings(trainer)}
        self._seen["stop"] = {"why": why, "saved": saved, "failed": reason == "NON_FINITE_METRIC", **place}
        self.stopping_reason, self.stopping_reason_message = self._reasons[reason], why
        self.stopped_epoch, trainer.should_stop = trainer.current_epoch, True

    def _settings(self, trainer: Any) -> list[Any]:
        thresholds = [self.stopping_threshold, self.divergence_threshold, self.min_delta]
        lengths = [plan.limits(trainer), trainer.min_epochs, trainer.min_steps, self.warmup]
        return plain([self.patience, self.risk, self.stop_on, *thresholds, *lengths])

    def _report_failure(self, run: Run, why: str, culprits: list[bool]) -> None:
        rank = None if all(culprits) else culprits.index(True)
        why += "" if rank is None else f" on rank {rank}"
        self._failure = NON_FINITE_STOP.finding(f"The run failed: {why}.", rank=rank, why=why)
        run.report(self._failure)

    def _fail(self, run: Run) -> NoReturn:
        """Raise, because a run that is merely told to stop still writes its checkpoint."""
        failure, self._failure = self._failure, None
        assert failure is not None
        self._stop(run, "NON_FINITE_METRIC", failure.evidence["why"])
        best_weights.spare_checkpoints(run.trainer)
        for each in _family(run.trainer):
            each._conclude(run)
        raise FindingError(f"{failure.code} at step {failure.step}: {failure.message} {failure.fix}")

    def _conclude(self, run: Run) -> None:
        was_training, self._training = self._training, False
        stop = next(filter(None, (each._seen["stop"] for each in _family(run.trainer))), None)
        if was_training and self.check_finite:
            run.report(NON_FINITE_STOP.passed())
        if was_training and self._leads and (stop or self._seen["checks"]):
            restored = self._keeps and self._kept.restore(run.trainer, stopped=stop is not None)
            run.record.best = self._seen["best"] or run.record.best
            since = _batches(run.trainer) - self._seen["at_batch"] if self._seen.get("best_is_latest") else 0
            run.record.sections["stopping"] = outcome(stop, self._seen["best"], self._seen["checks"], restored, since)


def _family(trainer: Any) -> list[EarlyStopping]:
    """All of a Trainer's stoppers. The first that restores leads: it keeps the weights and speaks for the rest."""
    return [each for each in trainer.callbacks if isinstance(each, EarlyStopping)]


def _batches(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def _is_count(value: Any) -> bool:
    return not isinstance(value, str | bool | None) and value >= 0
