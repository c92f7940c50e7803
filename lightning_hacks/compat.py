"""Every private name of torch and Lightning that the package uses. `tests/test_compat.py` pins what each one does."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.utils import _python_dispatch

Patch = tuple[Any, str, Callable[[Any], Any]]
"""An owner, the name of its attribute, and a function from the attribute to its stand-in."""

DispatchMode = _python_dispatch.TorchDispatchMode
without_torch_function = torch._C.DisableTorchFunction
without_subclasses = torch._C.DisableTorchFunctionSubclass
SCRIPTED = (torch._C.ScriptMethod, torch._C.ScriptFunction)
"""Calling one of these enters TorchScript, which a function mode cannot see into."""


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


@contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """Take `mode` off this thread's stack, wherever it is. It is not there inside its own handler."""
    before = _pop_function_modes()
    _push_function_modes([each for each in before if each is not mode])
    try:
        yield
    finally:
        stack = _pop_function_modes()
        if mode in before:
            stack.insert(before.index(mode), mode)
        _push_function_modes(stack)


def has_function_mode(mode: Any) -> bool:
    return any(torch._C._get_function_stack_at(at) is mode for at in range(torch._C._len_torch_function_stack()))


def _pop_function_modes() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_transformed() -> bool:
    """Whether the current call is inside `vmap`, `grad` or another transform, whose tensors have no memory."""
    return torch._C._functorch.peek_interpreter_stack() is not None


@cache
def arguments_of(operator: Any) -> list[tuple[str, bool]]:
    """An operator's argument names, each with whether it is written to. Batch norm does not declare its writes."""
    return [
        (each.name, bool(each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var"))
        for each in (operator._schema.arguments if hasattr(operator, "_schema") else ())
    ]


def as_parameter(kind: type, data: Tensor, requires_grad: bool) -> Tensor:
    """A parameter of any subclass over `data`, made without that subclass's constructor."""
    return Tensor._make_subclass(kind, data, requires_grad)


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, if `function` came from there."""
    return vars(function).get("_torchdynamo_orig_callable", function)


def never_compiled(function: Any) -> Any:
    eval_frame.skip_code(function.__code__)
    return function


def compile_boundary(cross: Callable[[FrameType, Any], None]) -> Patch:
    """Call `cross(frame, callback)` as a compiled function is entered, and again as it is left.

    `frame` is that of torch's wrapper. `callback` is None where Dynamo is being switched off.
    """

    def stand_in(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def switched(callback: Any) -> Any:
            prior = eval_frame.set_eval_frame(None)  # or Dynamo would compile `cross`
            if prior is None:
                cross(sys._getframe(2), callback)
            eval_frame.set_eval_frame(prior)
            return switch(callback)

        return never_compiled(switched)

    return eval_frame, "_maybe_set_eval_frame", stand_in


def compiled_call(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function and the arguments in the frame that `compile_boundary` gives."""
    local = frame.f_locals
    return local["fn"], local["args"], local["kwargs"]


def drop_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if unwanted(hook)]:
            del hooks[key]


def is_flattened(weight: Tensor) -> bool:
    """Whether it is a shard that has lost its layer's shape, as under the first FSDP and DeepSpeed stage 3."""
    return hasattr(weight, "_fsdp_flattened") or hasattr(weight, "ds_id")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def trainer_of(module: Any) -> Any:
    """None where the public `module.trainer` raises."""
    return module._trainer


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
