"""Activations, gradients and updates, layer by layer."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from lightning_hacks.checks.layers.norms import Norms, summed
from lightning_hacks.checks.layers.optimizers import Follower, Unmoved
from lightning_hacks.checks.layers.rules import magnitudes, training
from lightning_hacks.checks.layers.rules.magnitudes import (
    DEAD_UNITS,
    EXPLODING_GRADIENT,
    UPDATE_RATIO,
    VANISHING_GRADIENT,
    Step,
)
from lightning_hacks.checks.layers.rules.training import IDLE_STEPS, NO_GRADIENT, NOT_OPTIMIZED, STALE_GRADIENT
from lightning_hacks.checks.layers.units import UnitWatch
from lightning_hacks.checks.layers.usage import Reach, plain_holder
from lightning_hacks.core.findings import Finding, Skip, Verdict
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.plan import total_steps
from lightning_hacks.engine.run import WINDOW, Run
from lightning_hacks.watch import shards
from lightning_hacks.watch.calls import UNREGISTERED, owner
from lightning_hacks.watch.weights import groups, held, trainable

OVERDUE = 64  # batches without a step; gradients are rarely accumulated by hand over more
LONG_RUN = 10_000  # steps, assumed of a run with no planned end


class LayerMonitor(Observer):
    """Finds layers that do not learn and steps of the wrong size, and logs norms and update ratios by layer.

    Args:
        dirpath: The folder for the report. By default, `hacks/` in the logger's folder.
        every_n_steps: The batches between measurements, beside those at batches 1, 2, 4, 8 and so on.
    """

    rules = (
        *(NO_GRADIENT, NOT_OPTIMIZED, STALE_GRADIENT),
        *(DEAD_UNITS, VANISHING_GRADIENT, EXPLODING_GRADIENT, UPDATE_RATIO),
    )

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, every_n_steps: int = 1024) -> None:
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be a whole number of at least 1, got {every_n_steps!r}")
        self.every_n_steps = every_n_steps
        super().__init__(dirpath)

    def reset(self) -> None:
        self._active = False
        self._followers: dict[int, Follower] = {}
        self._wanted: dict[int, Follower] = {}
        self._stepping: list[Follower] = []
        self._outsiders: Unmoved | None = None
        self._unstepped: dict[Follower, Unmoved] = {}
        self._units, self._reach = UnitWatch(), Reach()
        self._trainable = 0
        self._idle: set[str] = set()
        self._said: set[tuple[str, str, str | None]] = set()
        self._groups: dict[str, str] = {}
        self._latest: dict[str, Norms] = {}
        self._dead: dict[str, float] = {}

    def begin(self, run: Run) -> None:
        self.reset()
        if shards.is_sharded(run.module):
            raise Skip("the model is sharded across ranks")
        self._active = True

    def before_batch(self, run: Run) -> None:
        if (run.probing or not run.batch_idx or not run.batches % self.every_n_steps) and self._active:
            weights = trainable(run.module)
            unfrozen, self._trainable = len(weights) > self._trainable, len(weights)
            if run.probing or unfrozen or not run.batches % self.every_n_steps:
                self._follow(run)
            if run.probing:
                self._units.untrained = not run.step
                run.watch(self, self._units)

    def after_step(self, run: Run) -> None:
        with run.attempt(DEAD_UNITS):
            self._check_units(run)
        if not self._reach.known and run.batches <= 2:  # the first step may have been skipped
            with run.attempt(NOT_OPTIMIZED):
                self._read_reach(run)

    def before_optimizer_step(self, run: Run, optimizer: Any) -> None:
        """A closure may run several times in one step. Only its first gradients are read."""
        if self._wanted and (follower := self._wanted.pop(id(optimizer), None)):
            self._stepping.append(follower)
            if follower.due:
                self._note_outsiders(run)
            follower.before_step(run.module, getattr(run.trainer.precision_plugin, "scaler", None), run.step)

    def after_batch(self, run: Run, outputs: Any, batch: Any) -> None:
        while self._stepping:
            follower = self._stepping.pop()
            follower.after_step()
            if follower.count < IDLE_STEPS:
                self._wanted[id(follower.optimizer)] = follower

    def is_resting(self, run: Run) -> bool:
        return not self._wanted and not self.every_n_steps % WINDOW

    def close_window(self, run: Run) -> None:
        for follower in self._followers.values():
            for position, layers, step in follower.collect(self._reach.order):
                self._log(run, layers, position)
                run.report(filter(self._is_first, self._judge_step(run, follower, step)))
                follower.remember(step)
                run.report(self._judge_history(run, follower))
        self._check_unmoved(run, OVERDUE)

    def finish(self, run: Run) -> None:
        self._check_unmoved(run, IDLE_STEPS)
        for follower in self._followers.values():
            if follower.history:
                run.report(self._judge_history(run, follower, final=True))
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        for follower in self._followers.values():
            follower.stale.detach()

    def describe(self, run: Run) -> None:
        rows = []
        for name, norms in summed(self._latest, self._groups.__getitem__).items():
            dead = max((share for layer, share in self._dead.items() if self._groups.get(layer) == name), default=None)
            rows.append({"name": name, "parameters": int(norms.parameters), **_sizes(norms), "dead_share": dead})
        if rows:
            run.record.sections["layers"] = rows

    def _release(self) -> None:
        for follower in self._followers.values():
            follower.stale.detach()
        self._followers, self._wanted, self._unstepped, self._outsiders = {}, {}, {}, None

    def _follow(self, run: Run) -> None:
        """Measure each optimizer's next step. Optimizers may be replaced during a run."""
        optimizers, before = run.trainer.optimizers, self._followers
        self._followers = {}
        for index, optimizer in enumerate(optimizers):
            name = type(optimizer).__name__ + (f" (optimizer {index})" if len(optimizers) > 1 else "")
            follower = self._followers[id(optimizer)] = before.pop(id(optimizer), Follower(optimizer, name))
            follower.due = True
            if run.batches == 2 and not follower.count and not run.module.automatic_optimization:
                self._unstepped[follower] = Unmoved(follower.weights(run.module), run.batches)
        self._wanted = dict(self._followers)
        for follower in before.values():
            follower.stale.detach()

    def _check_units(self, run: Run) -> None:
        seen = self._units.collect(run.recording(), set(map(owner, trainable(run.module))))
        self._dead |= {each.layer: each.share for each in seen if each.samples >= magnitudes.FEWEST_SAMPLES}
        run.report(magnitudes.dead_units(seen, run.step))

    def _read_reach(self, run: Run) -> None:
        recording, optimized = run.recording(), held(*run.trainer.optimizers)
        self._reach = Reach.of(recording)
        lost = [weight for weight in recording.unregistered if weight.requires_grad and id(weight) not in optimized]
        if lost and UNREGISTERED in self._reach.tracked:
            run.report(training.unregistered(plain_holder(run.module, lost[0]), sum(each.numel() for each in lost)))

    def _note_outsiders(self, run: Run) -> None:
        optimized = held(*run.trainer.optimizers)
        outside = {
            name: w for name, w in trainable(run.module).items() if w.grad is not None and id(w) not in optimized
        }
        if outside and not self._outsiders:
            self._outsiders = Unmoved(outside, run.batches)

    def _check_unmoved(self, run: Run, overdue: int) -> None:
        """Weights may also be moved by hand, or by an optimizer that Lightning does not drive."""
        if self._outsiders and run.batches > self._outsiders.since:
            optimized = held(*run.trainer.optimizers)
            if still := {name: w for name, w in self._outsiders.still().items() if id(w) not in optimized}:
                counts = (sum(w.numel() for w in weights.values()) for weights in (still, trainable(run.module)))
                run.report(training.left_out([*dict.fromkeys(map(owner, still))], *counts))
            self._outsiders = None
        while self._unstepped and run.batches >= overdue:
            follower, watch = self._unstepped.popitem()
            in_use = len(self._followers) == 1 or not self._reach.tracked.isdisjoint(map(owner, watch.weights))
            if not follower.count and in_use and watch.weights and len(watch.still()) == len(watch.weights):
                run.report(training.never_stepped(follower.name, run.batches))

    def _log(self, run: Run, layers: dict[str, Norms], position: int) -> None:
        self._latest |= layers
        if not layers.keys() <= self._groups.keys():  # frozen layers count, so that unfreezing renames no chart
            names = [*(owner(name) for name, _ in run.module.named_parameters()), *self._latest]
            self._groups = groups([*dict.fromkeys(names)])
        if run.trainer.loggers:
            rows = summed(layers, self._groups.__getitem__).items()
            run.scalars({f"hacks/{key}/{name}": v for name, row in rows for key, v in _sizes(row).items()}, position)

    def _is_first(self, verdict: Verdict) -> bool:
        """A finding keeps the numbers of the step on which it began: later ones show the damage, not the cause."""
        if not isinstance(verdict, Finding):
            return True
        key, said = (verdict.code, verdict.severity, verdict.subject), len(self._said)
        self._said.add(key)
        return len(self._said) > said

    def _judge_step(self, run: Run, follower: Follower, step: Step) -> Iterator[Verdict]:
        if follower.stale.stale or follower.stale.cleared:
            yield training.stale_gradient(follower.name, follower.stale.stale, follower.stale.cleared)
        yield magnitudes.vanishing_gradient(step)
        clipped = bool(run.trainer.gradient_clip_val)
        yield magnitudes.exploding_gradient(step, follower.history, self._units.signal, clipped)
        if isinstance(follower.optimizer, torch.optim.LBFGS):
            yield UPDATE_RATIO.skipped("a step of LBFGS is a whole search")
        else:
            yield magnitudes.large_updates(step, follower.history)

    def _judge_history(self, run: Run, follower: Follower, final: bool = False) -> Iterator[Verdict]:
        steps, trainer = follower.history, run.trainer
        scheduled = any(each.scheduler.optimizer is follower.optimizer for each in trainer.lr_scheduler_configs)
        may_rise = scheduled and (final or not trainer.current_epoch)  # a scheduler may act only between epochs
        rate_is_up = magnitudes.past_warm_up(steps, may_rise, run.step if final else 0)
        yield from self._judge_idle(run, follower, final)
        if self._steps_are_empty(follower) and rate_is_up and not (scheduled and steps[-1].lr == 0):
            yield training.empty_steps(follower.name, follower.count, steps[-1].lr, steps[-1].gradient_norm > 0)
        elif follower.moved:
            yield NOT_OPTIMIZED.passed()
            resumed = run.step > run.batches  # it may be at the end of its decay
            starved = any(code == VANISHING_GRADIENT.code for code, *_ in self._said)  # then the rate is not to blame
            if rate_is_up and not (resumed or starved):
                yield magnitudes.small_updates(steps, total_steps(trainer) or LONG_RUN)

    def _steps_are_empty(self, follower: Follower) -> bool:
        """Whether nothing moves although the loss has gradients for these layers."""
        lost = not any(follower.idle.values()) and not self._reach.tracked.isdisjoint(follower.idle)
        return not follower.moved and (follower.history[-1].gradient_norm > 0 or lost)

    def _judge_idle(self, run: Run, follower: Follower, final: bool) -> Iterator[Verdict]:
        waiting = {layer for each in self._followers.values() for layer in each.idle}
        yield from map(NO_GRADIENT.resolved, self._idle - waiting)
        self._idle &= waiting
        # If the steps come to nothing, that is the fault: behind a layer that stays at zero there is no gradient.
        idle = {} if self._steps_are_empty(follower) else follower.idle
        if not idle:
            yield NO_GRADIENT.passed()
        elif self._idle.isdisjoint(idle) or follower.count <= IDLE_STEPS + 1:
            for finding in training.no_gradient(self._reach.explain(run.module, idle), follower.count, final):
                self._idle.add(str(finding.subject))
                yield finding


def _sizes(norms: Norms) -> dict[str, float]:
    """A layer that is still zero is measured against a small default initialisation."""
    ratio = math.sqrt(norms.update / (norms.weight or norms.default or 1.0))
    return {"weight_norm": math.sqrt(norms.weight), "grad_norm": math.sqrt(norms.gradient), "update_ratio": ratio}
