"""The one way to run the user's model on a batch of our choosing: through their own step."""

import inspect
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_hacks.findings import Skip
from lightning_hacks.measure.nests import map_tensors
from lightning_hacks.measure.sandbox import swap, undisturbed
from lightning_hacks.measure.trace import Trace, Tracer

Stage = Literal["train", "val", "test"]
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_RUNNING = {"train": "TRAINING", "val": "VALIDATING", "test": "TESTING"}


def replay(
    module: Any,
    batch: Any,
    stage: Stage = "train",
    *,
    step: Stage | None = None,
    batch_idx: int = 0,
    dataloader_idx: int = 0,
    grad: bool | None = None,
) -> Trace:
    """Run one step on a copy of `batch`, which is on the device already, and leave the run as it was.

    `stage` sets the conditions: "train" keeps the modes as they are and builds a graph; the others switch to eval mode
    and build none, unless `grad` says so. `step` picks the method, by default the stage's own or, where the module has
    none, `training_step`.

    Two replays from the same point draw the same random numbers. Backward is never run. To take gradients, or to set
    modes and hooks first, call this inside `undisturbed(module)` and use `torch.autograd.grad` there.
    """
    method = step_method(module, step or stage)
    if batch is None or "dataloader_iter" in inspect.signature(method).parameters:
        raise Skip("the step fetches its own batches")
    with undisturbed(module), ExitStack() as stack:
        trace = Trace(batch=map_tensors(batch, lambda _, tensor: tensor.clone()))
        _listen(stack, module, trace)
        enter_stage(stack, module, stage)
        stack.enter_context(torch.set_grad_enabled(stage == "train" if grad is None else grad))
        own_copy = map_tensors(trace.batch, lambda _, tensor: tensor)  # the step may pop keys from it
        try:
            with Tracer(module, trace):
                trace.output = method(own_copy, *_indices(method, batch_idx, dataloader_idx))
        except Skip:
            raise
        except Exception as error:
            if not trace.backward:  # after a backward that did not run, code that reads gradients may well fail
                raise Skip(f"{method.__name__} could not be replayed: {type(error).__name__}: {error}") from error
    return trace


def step_method(module: Any, stage: Stage) -> Any:
    method = getattr(module, _STEPS[stage])
    inherited = method is None or getattr(method, "__qualname__", "").startswith("LightningModule.")
    return module.training_step if inherited else method


def enter_stage(stack: ExitStack, module: Any, stage: Stage) -> None:
    """Inside `undisturbed`: set the modes, the precision and the flags (`trainer.training`) of that stage's loop."""
    trainer = module._trainer
    if trainer is None or trainer.lightning_module is not module:
        if stage != "train":
            module.eval()
        return
    if stage != "train" and not (trainer.evaluating or trainer.sanity_checking):
        if trainer.model is not module:  # the hook switches the strategy's wrapper too
            swap(stack, trainer.model, training=trainer.model.training)
        module.on_validation_model_eval()
    if trainer.state.stage is not None:
        swap(stack, trainer.state, stage=type(trainer.state.stage)[_RUNNING[stage]])
    plugin = trainer.precision_plugin
    stack.enter_context(plugin.train_step_context() if stage == "train" else plugin.val_step_context())


def to_device(module: Any, batch: Any, stage: Stage = "val") -> Any:
    """A batch fresh from a loader, as that stage's step would receive it after Lightning's transfer hooks."""
    with undisturbed(module), ExitStack() as stack:
        if (trainer := module._trainer) is None:
            return module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))
        enter_stage(stack, module, stage)
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        return trainer.strategy.batch_to_device(batch)


def _listen(stack: ExitStack, module: Any, trace: Trace) -> None:
    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        trace.logged[name] = value

    def log_dict(dictionary: Any, *args: Any, **kwargs: Any) -> None:
        trace.logged.update(dictionary.items())

    def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        trace.backward.append(loss)

    swap(stack, module, log=log, log_dict=log_dict, manual_backward=manual_backward)


def _indices(method: Any, batch_idx: int, dataloader_idx: int) -> list[int]:
    """As Lightning does, pass the indices only to a step that takes them."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return [batch_idx]
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    takes_loader = len(positional) > 1 and (positional[1].default is positional[1].empty or dataloader_idx)
    return [batch_idx, dataloader_idx][: 2 if takes_loader else min(1, len(positional))]
