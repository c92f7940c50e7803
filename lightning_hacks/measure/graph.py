"""Questions about the calls of a trace, and a replay that lets a watcher see their results."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from lightning_hacks.findings import Skip
from lightning_hacks.measure.replay import Stage, replay
from lightning_hacks.measure.trace import Call, Trace, Watcher, watching

RESHAPES = frozenset(
    {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "contiguous", "clone"}
    | {"transpose", "permute", "movedim", "swapaxes", "t", "get", "to", "type", "type_as", "float", "double"}
)
"""Calls that keep every value. "get" is a property such as `.T`."""

_CHOICES = {"topk", "argmax", "argmin", "sort", "argsort", "multinomial", "nonzero", "unique", "eq", "gt", "ge"}
_LIBRARIES = ("torch", "einops", "lightning_hacks")


def look(module: Any, batch: Any, stage: Stage, watcher: Watcher | None = None, batch_idx: int = 0) -> Trace:
    """Replay the training step under the conditions of `stage`, with no graph unless the step needs one."""
    with watching(watcher):
        try:
            return replay(module, batch, stage, step="train", batch_idx=batch_idx, grad=False)
        except Skip:
            return replay(module, batch, stage, step="train", batch_idx=batch_idx, grad=True)


def upstream(calls: Iterable[Call], stop: Callable[[Call], bool] = lambda call: False) -> set[Call]:
    """These calls and all that went into them, up to and including those for which `stop` holds."""
    found, waiting = set(), list(calls)
    while waiting:
        if (call := waiting.pop()) not in found:
            found.add(call)
            waiting += () if stop(call) else call.inputs
    return found


def loss_calls(trace: Trace) -> list[Call]:
    losses = trace.backward or ([] if trace.loss is None else [trace.loss])
    return [call for loss in losses if (call := trace.origin(loss).call)]


def live(trace: Trace) -> list[Call]:
    """In order, the calls whose values reach the loss, with or without a gradient. All, if there is no loss."""
    used = upstream(loss_calls(trace))
    return [call for call in trace.calls if call in used or not used]


def tail(trace: Trace) -> list[Call]:
    """In order, the calls between the last layers and the loss."""
    used = upstream(loss_calls(trace), lambda call: call.is_layer)
    return [call for call in trace.calls if call in used and not call.is_layer]


def feeding_layers(calls: Iterable[Call]) -> set[Call]:
    """The calls whose results go on into a layer."""
    return upstream(each for call in calls if call.is_layer for each in call.inputs)


def is_routed(trace: Trace) -> bool:
    """Whether the model picks its next layers by its own outputs, as a mixture of experts does."""
    last = max((index for index, call in enumerate(trace.calls) if call.is_layer), default=0)
    return any(call.learned and call.op in _CHOICES for call in trace.calls[:last])


def maker(call: Call, through: frozenset[str] = RESHAPES) -> Call:
    """The call that computed the values which `call` only passes on."""
    while call.op in through and call.inputs:
        call = call.inputs[0]
    return call


def consumers(calls: list[Call]) -> dict[Call, list[Call]]:
    found = defaultdict(list)
    for call in calls:
        for each in call.inputs:
            found[each].append(call)
    return found


def source_line() -> str | None:
    """For a watcher: the file and line of the user's code that made the current call."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
