"""The one context in which the user's code can run without leaving a mark on the run."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn

from lightning_hacks import distributed
from lightning_hacks.findings import Skip
from lightning_hacks.measure.snapshot import Snapshot

_INSIDE = "_hacks_undisturbed"


@contextmanager
def forked_rng(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Put back the torch, NumPy and Python random streams on exit. `seed` starts them afresh inside."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                if not on_cpu:
                    torch.get_device_module(device).manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def undisturbed(module: Any, *, seed: int | None = None, all_ranks: bool = False) -> Iterator[None]:
    """Run anything on `module`, eagerly, and put everything back.

    Inside, logging is muted, the Trainer's optimizers and schedulers do not step, gradients start as None, and the
    process group is hidden, so that one rank can enter alone. On exit weights, buffers, gradients, modes, hooks,
    metrics, other attributes and the random streams are as they were. A nested call does nothing.

    A sharded model cannot run on one rank, so it is refused unless the caller promises, with `all_ranks`, that every
    rank makes the same calls.
    """
    if _INSIDE in vars(module):
        yield
        return
    sharded = distributed.is_sharded(module)
    if sharded and not all_ranks:
        raise Skip("the model is sharded across ranks")
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise Skip("lazy layers have not been initialised")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(forked_rng(module.device, seed))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not sharded:
            stack.enter_context(distributed.hidden())
        snapshot = stack.enter_context(Snapshot(module, *_trainers_state(module._trainer), weights=not sharded))
        _mute(stack, module, snapshot.helpers)
        yield


def swap(stack: ExitStack, owner: Any, **attributes: Any) -> None:
    """Shadow attributes of `owner` until `stack` closes."""
    own = vars(owner)
    stack.callback(own.update, {name: own[name] for name in attributes if name in own})
    for name in attributes:
        stack.callback(own.pop, name)
    own.update(attributes)


def _trainers_state(trainer: Any) -> list[Any]:
    """What steps and transfer hooks change through the Trainer: learning rates, and the data module."""
    if trainer is None:
        return []
    return [trainer.datamodule, *(group for each in trainer.optimizers for group in each.param_groups)]


def _mute(stack: ExitStack, module: Any, steppers: list[Any]) -> None:
    swap(stack, module, **{_INSIDE: True})
    for part in module.modules():
        if hasattr(part, "log_dict"):
            swap(stack, part, log=_nothing, log_dict=_nothing, print=_nothing, clip_gradients=_nothing)
    if (trainer := module._trainer) is not None:
        swap(stack, trainer, _loggers=[DummyLogger()], should_stop=trainer.should_stop, save_checkpoint=_nothing)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        steppers = [*steppers, *trainer.optimizers, *trainer.strategy._lightning_optimizers, *schedulers]
    for stepper in steppers:
        swap(stack, stepper, step=_closure_only)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _closure_only(closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
    return closure() if callable(closure) else None
