"""Checks of how the model is wired."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from lightning_hacks.checks.wiring import loss_inputs, mixing, sequences
from lightning_hacks.checks.wiring import structure as wiring
from lightning_hacks.checks.wiring.rules import loss_inputs as loss_rules
from lightning_hacks.checks.wiring.rules import sequences as sequence_rules
from lightning_hacks.checks.wiring.rules import structure as wiring_rules
from lightning_hacks.checks.wiring.rules.loss_inputs import INITIAL_LOSS, LOGIT_MISMATCH, LOSS_BROADCAST
from lightning_hacks.checks.wiring.rules.sequences import CAUSAL_LEAK, LABEL_SHIFT
from lightning_hacks.checks.wiring.rules.structure import (
    BATCH_MIXING,
    DEGENERATE_NORM,
    EVAL_MODE,
    LINEAR_STACK,
    Stack,
    WrongMode,
)
from lightning_hacks.core.findings import Rule, Skip
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.run import WINDOW, Run
from lightning_hacks.watch.calls import owner
from lightning_hacks.watch.recording import Recording

LAST_TRY = 16  # batches; by then a layer that started at zero has moved, and a block that is dropped at random has run


class ModelProbe(Observer):
    """Probes the first steps to find mixed samples, leaks from the future, and wrong norms, losses and modes.

    Args:
        dirpath: The folder for the report. By default, `hacks/` in the logger's folder.
    """

    rules = (
        *(BATCH_MIXING, CAUSAL_LEAK, DEGENERATE_NORM, LINEAR_STACK),
        *(LOGIT_MISMATCH, LOSS_BROADCAST, LABEL_SHIFT, INITIAL_LOSS, EVAL_MODE),
    )

    def reset(self) -> None:
        self._is_first = True
        self._undecided = {BATCH_MIXING, CAUSAL_LEAK}
        self._mixing, self._stacks, self._modes = _MixingCheck(), _StackCheck(), _ModeCheck()
        self._stages_seen: set[str] = set()

    def before_batch(self, run: Run) -> None:
        if run.probing or not run.batch_idx or not run.batches % WINDOW:
            is_open = self._is_first or self._undecided or self._stacks.suspects
            if self._modes.needs_a_step(run) | bool(run.probing and run.batches <= LAST_TRY and is_open):
                run.watch(self)

    def after_step(self, run: Run) -> None:
        recording = run.recording()  # a step that could not be recorded skips every rule
        with run.attempt(EVAL_MODE):
            self._modes.in_training(run, recording)
        if not (run.probing and run.batches <= LAST_TRY):
            return
        self._try(run, self._mixing.in_training, BATCH_MIXING)
        self._try(run, _check_positions, CAUSAL_LEAK, LABEL_SHIFT)
        with run.attempt(LINEAR_STACK):
            self._stacks.see(run, recording, is_last=run.batches == LAST_TRY)
        if self._is_first and (recording.loss or run.batches == LAST_TRY or recording.last_output):
            self._is_first = False
            _check_first_step(run, recording)

    def is_resting(self, run: Run) -> bool:
        return True

    def before_eval_batch(self, run: Run) -> None:
        if run.stage not in self._stages_seen:
            self._stages_seen.add(run.stage)
            run.watch(self)

    def after_eval_step(self, run: Run) -> None:
        with run.attempt(EVAL_MODE):
            self._modes.in_validation(run, run.recording())
        if run.trainer.state.fn == "fit":
            with run.attempt():
                self._mixing.in_validation(run)
                self._stacks.confirm(run, run.recording())

    def finish(self, run: Run) -> None:
        self._stacks.give_up(run)

    def _try(self, run: Run, check: Callable[[Run], None], *rules: Rule) -> None:
        if rules[0] in self._undecided:
            self._undecided.remove(rules[0])
            with run.attempt(*rules):
                try:
                    check(run)
                except mixing.Undecided:
                    self._undecided.add(rules[0])
                    raise


class _MixingCheck:
    """A training step is probed with dropout and BatchNorm switched off. Where the user's own code reads `training`,
    or the training step cannot be probed, a validation step decides."""

    def __init__(self) -> None:
        self._is_open = True
        self._in_validation: wiring_rules.Mixing | None = None

    def in_training(self, run: Run) -> None:
        seen, in_training_only = mixing.mixing(
            run.recording(), run.find_task(), _batch_size(run.trainer.train_dataloader)
        )
        if in_training_only:
            if self._in_validation is None:
                raise Skip("samples mix in code that reads `training`, and no validation step could confirm it")
            seen = seen if self._in_validation.disturbed else self._in_validation
        self._judge(run, seen)

    def in_validation(self, run: Run) -> None:
        reads_mode = any(call.site and call.site.reads_mode for call in run.recording().calls)
        if self._is_open and (run.batches or reads_mode) and not run.dataloader_idx:
            loaders = run.trainer.val_dataloaders
            size = _batch_size(loaders[0] if isinstance(loaders, list | tuple) else loaders)
            self._in_validation = mixing.mixing(run.recording(), run.find_task(), size).seen
            if run.batches:
                self._judge(run, self._in_validation)

    def _judge(self, run: Run, seen: wiring_rules.Mixing) -> None:
        self._is_open = False
        run.report(wiring_rules.batch_mixing(seen))


class _StackCheck:
    """While some layers sit a step out, two others may meet only because what lies between them was dropped."""

    def __init__(self) -> None:
        self.suspects: list[Stack] | None = None
        self._in_validation: wiring.Stacks | None = None

    def see(self, run: Run, recording: Recording, *, is_last: bool) -> None:
        if self.suspects == []:
            return
        seen = wiring.stacks(recording, dict(run.module.named_modules()))
        self.suspects = seen.found if self.suspects is None else seen.confirmed(self.suspects)
        if self._in_validation:
            self._judge(run, self._in_validation.confirmed(self.suspects))
        elif is_last or not self.suspects or seen.ran >= {owner(name) for name, _ in run.module.named_parameters()}:
            self._judge(run, self.suspects)

    def confirm(self, run: Run, recording: Recording) -> None:
        if self.suspects != []:
            self._in_validation = wiring.stacks(recording, dict(run.module.named_modules()))
            if self.suspects:
                self._judge(run, self._in_validation.confirmed(self.suspects))

    def give_up(self, run: Run) -> None:
        if self.suspects:
            run.report(LINEAR_STACK.skipped("the run was too short to rule out blocks that are dropped at random"))

    def _judge(self, run: Run, stacks: list[Stack]) -> None:
        self.suspects = []
        run.report(wiring_rules.linear_stacks(stacks))


class _ModeCheck:
    """Flags are cheap to read, so a step is recorded only when they have changed."""

    def __init__(self) -> None:
        self._flags: tuple[Any, ...] | None = None
        self._is_due = False
        self._asleep: set[str] = set()
        self._passes: Counter[Any] | None = None
        self._awake: tuple[WrongMode, int] | None = None

    def needs_a_step(self, run: Run) -> bool:
        in_eval = tuple(name for name, module in run.module.named_modules() if not module.training)
        flags = (in_eval, in_eval and sum(weight.requires_grad for weight in run.module.parameters()))
        self._is_due = flags != self._flags and bool(in_eval or self._asleep or run.batches == 1)
        self._flags = flags if run.batches > 1 else None  # the first step may set the modes
        return self._is_due

    def in_training(self, run: Run, recording: Recording) -> None:
        if self._passes is None:
            self._passes = wiring.passes(recording)
            self._judge_validation(run)
        if self._is_due:
            parts = wiring.off_in_training(recording, dict(run.module.named_modules()))
            asleep = {seen.part for seen in parts}
            run.report([EVAL_MODE.passed(), *map(wiring_rules.off_in_training, parts)])
            run.report(map(EVAL_MODE.resolved, self._asleep - asleep))
            self._asleep, self._is_due = asleep, False

    def in_validation(self, run: Run, recording: Recording) -> None:
        self._awake = wiring.on_in_validation(recording, dict(run.module.named_modules()))
        if self._awake is None:
            run.report(EVAL_MODE.passed())
        elif run.stage != "sanity":
            self._judge_validation(run)

    def _judge_validation(self, run: Run) -> None:
        """More passes through one dropout than training makes are Monte Carlo sampling."""
        if self._awake:
            (seen, passes), self._awake = self._awake, None
            usual = self._passes[seen.part, seen.ops[0]] if self._passes else 1
            run.report(wiring_rules.on_in_validation(seen._replace(deliberate=passes > max(usual, 1))))


def _check_positions(run: Run) -> None:
    if (task := run.find_task()) is None:
        raise Skip("not a next-token model")
    sight = sequences.sight(run.recording(), task)
    run.report([sequence_rules.causal_leak(sight), sequence_rules.label_shift(sight)])


def _check_first_step(run: Run, recording: Recording) -> None:
    with run.attempt(DEGENERATE_NORM):
        modules = dict(run.module.named_modules())
        run.report(wiring_rules.degenerate_norms(wiring.norms(recording, modules, run.trainer.world_size)))
    with run.attempt(LABEL_SHIFT):
        if padding := sequences.counted_padding(recording, run.task()):
            run.report(sequence_rules.counted_padding(*padding))
    with run.attempt(LOGIT_MISMATCH, LOSS_BROADCAST):
        if recording.loss is None:
            raise Skip("the step gave no loss")
        mismatch = next(loss_inputs.mismatches(recording), None)
        broadcast = next(loss_inputs.broadcasts(recording), None)
        run.report(loss_rules.logit_mismatch(mismatch) if mismatch else LOGIT_MISMATCH.passed())
        run.report(loss_rules.loss_broadcast(broadcast) if broadcast else LOSS_BROADCAST.passed())
    with run.attempt(INITIAL_LOSS):
        if run.step > 1:
            raise Skip("the run did not start at its first step")
        if run.fired(LOGIT_MISMATCH.code) or run.fired(LOSS_BROADCAST.code):
            raise Skip("the loss is given the wrong values")
        run.report(loss_rules.initial_loss(loss_inputs.start(recording, run.task())))


def _batch_size(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
