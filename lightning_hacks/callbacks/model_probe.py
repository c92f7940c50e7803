"""Checks of how the model is wired."""

from collections.abc import Callable
from functools import cache
from typing import Any

from lightning_hacks.callbacks.observer import Observer
from lightning_hacks.findings import Rule, Skip
from lightning_hacks.measure import loss_inputs, mixing, sequences, wiring
from lightning_hacks.measure.graph import look
from lightning_hacks.measure.sandbox import undisturbed
from lightning_hacks.rules import loss_inputs as loss_rules
from lightning_hacks.rules import sequences as sequence_rules
from lightning_hacks.rules import wiring as wiring_rules
from lightning_hacks.rules.loss_inputs import INITIAL_LOSS, LOGIT_MISMATCH, LOSS_BROADCAST
from lightning_hacks.rules.sequences import CAUSAL_LEAK, LABEL_SHIFT
from lightning_hacks.rules.wiring import BATCH_MIXING, DEGENERATE_NORM, EVAL_MODE, LINEAR_STACK
from lightning_hacks.run import WINDOW, Run

LAST_TRY = 16  # batches; by then lazy layers exist and a layer that started at zero has moved


class ModelProbe(Observer):
    """Replays the first batches to find mixed samples, leaks from the future, and wrong norms, losses and modes.

    Args:
        dirpath: The folder for the report. By default, `hacks/` in the logger's folder.
    """

    rules = (
        *(BATCH_MIXING, CAUSAL_LEAK, DEGENERATE_NORM, LINEAR_STACK),
        *(LOGIT_MISMATCH, LOSS_BROADCAST, LABEL_SHIFT, INITIAL_LOSS, EVAL_MODE),
    )

    def reset(self) -> None:
        self._traced = False
        self._undecided = {BATCH_MIXING, CAUSAL_LEAK}
        self._modes: tuple[Any, ...] | None = None
        self._asleep: set[str] = set()
        self._stages_seen: set[str] = set()

    def before_batch(self, run: Run) -> None:
        if run.probing or not run.batch_idx or not run.batches % WINDOW:
            with run.attempt(EVAL_MODE):
                self._check_modes(run)
            if run.probing and run.batches <= LAST_TRY and (self._undecided or not self._traced):
                run.trace()  # a step that cannot be replayed skips every rule
                self._check_influence(run)
                if not self._traced:
                    self._traced = True
                    _check_trace(run)

    def is_resting(self, run: Run) -> bool:
        return True

    def before_eval_batch(self, run: Run) -> None:
        if run.stage in self._stages_seen:
            return
        self._stages_seen.add(run.stage)
        with run.attempt(EVAL_MODE):
            modules = dict(run.module.named_modules())
            seen = wiring.on_in_validation(run.trace(), modules, lambda: look(run.module, run.batch, "val"))
            run.report(wiring_rules.on_in_validation(seen) if seen else EVAL_MODE.passed())

    def _check_modes(self, run: Run) -> None:
        """Flags are cheap to read, so the step is replayed only when they have changed."""
        modules = dict(run.module.named_modules())
        in_eval = tuple(name for name, module in modules.items() if not module.training)
        modes = (in_eval, in_eval and sum(weight.requires_grad for weight in run.module.parameters()))
        if modes == self._modes:
            return
        self._modes = modes if run.batches > 1 else None  # the first step may set the modes, or make lazy layers
        parts = wiring.off_in_training(run.trace(), modules) if in_eval else []
        asleep = {seen.part for seen in parts}
        run.report([EVAL_MODE.passed(), *map(wiring_rules.off_in_training, parts)])
        run.report(map(EVAL_MODE.resolved, self._asleep - asleep))
        self._asleep = asleep

    def _check_influence(self, run: Run) -> None:
        """Change parts of the batch, and compare predictions."""

        def in_eval(batch: Any, watcher: Any) -> Any:
            return look(run.module, batch, "val", watcher, run.batch_idx)

        base = cache(lambda: mixing.outcome(in_eval, run.batch))

        def samples() -> None:
            run.report(wiring_rules.batch_mixing(mixing.mixing(in_eval, run.batch, base(), _batch_size(run))))

        def positions() -> None:
            sight = sequences.sight(in_eval, run.batch, base())
            run.report([sequence_rules.causal_leak(sight), sequence_rules.label_shift(sight)])

        self._try(run, samples, BATCH_MIXING)
        self._try(run, positions, CAUSAL_LEAK, LABEL_SHIFT)

    def _try(self, run: Run, check: Callable[[], None], *rules: Rule) -> None:
        if rules[0] in self._undecided:
            self._undecided.remove(rules[0])
            with run.attempt(*rules):
                try:
                    check()
                except mixing.Undecided:
                    self._undecided.add(rules[0])
                    raise


def _check_trace(run: Run) -> None:
    trace, modules = run.trace(), dict(run.module.named_modules())
    with run.attempt(DEGENERATE_NORM):
        run.report(wiring_rules.degenerate_norms(wiring.norms(trace, modules, run.trainer.world_size)))
    with run.attempt(LINEAR_STACK):
        stacks = wiring.stacks(trace, modules, lambda: look(run.module, run.batch, "val", batch_idx=run.batch_idx))
        run.report(wiring_rules.linear_stacks(stacks))
    with run.attempt(LABEL_SHIFT), undisturbed(run.module):
        if padding := sequences.counted_padding(trace, run.task()):
            run.report(sequence_rules.counted_padding(*padding))
    with run.attempt(LOGIT_MISMATCH, LOSS_BROADCAST):
        if trace.loss is None:
            raise Skip("the step gave no loss")
        mismatch, broadcast = next(loss_inputs.mismatches(trace), None), next(loss_inputs.broadcasts(trace), None)
        run.report(loss_rules.logit_mismatch(mismatch) if mismatch else LOGIT_MISMATCH.passed())
        run.report(loss_rules.loss_broadcast(broadcast) if broadcast else LOSS_BROADCAST.passed())
    with run.attempt(INITIAL_LOSS):
        if run.step > 1:
            raise Skip("the run did not start at its first step")
        if run.fired(LOGIT_MISMATCH.code) or run.fired(LOSS_BROADCAST.code):
            raise Skip("the loss is given the wrong values")
        run.report(loss_rules.initial_loss(loss_inputs.start(trace, run.task())))


def _batch_size(run: Run) -> int | None:
    loader = run.trainer.train_dataloader
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
