"""Follow a batch through one step: where it meets the first weights, and what reaches the loss."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_hacks.measure.nests import tensors

_LOSSES = {"cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}
_LOSSES |= {name for name in dir(F) if name.endswith("_loss")}
_SHAPED_BY_SECOND = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "rsub", "truediv"}
_PLAIN = {bool, int, float, str, torch.Size}
UNREGISTERED = "an unregistered layer"
CHANNELS_FIRST = ("conv", "batch_norm", "group_norm", "instance_norm")  # how the names of such ops begin


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """One torch call of the step, without its tensors. Each tensor of the batch starts as a call named "batch"."""

    op: str
    shape: tuple[int, ...]
    learned: bool = False
    """Whether any weight went into the result, here or earlier."""
    inputs: tuple["Call", ...] = ()
    """The calls that made the operands."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of all operands, weights included."""
    layers: tuple[str, ...] = ()
    """The modules whose weights this call used."""
    after: "Call | None" = None
    """The nearest layer upstream."""
    settings: dict[int | str, Any] = field(default_factory=dict)
    """The plain arguments, by position or by keyword, as they were passed."""
    tracked: bool = False
    """Whether autograd follows the result."""
    grad_enabled: bool = True

    @property
    def is_layer(self) -> bool:
        """A learned scale or offset, such as a temperature, uses weights and yet is no layer."""
        return bool(self.layers) and self.op not in _ELEMENTWISE

    @property
    def layer(self) -> str | None:
        """The name of this layer or, for any other call, of the nearest one upstream."""
        nearest = self if self.is_layer else self.after
        return nearest.layers[0] if nearest else None


Watcher = Callable[[Call, Tensor], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Show `watcher` each call of the replays made inside, with its result, before anything can overwrite that."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class Origin(NamedTuple):
    """What a tensor was computed from."""

    sources: frozenset[str] = frozenset()
    """The names of the batch's tensors."""
    learned: bool = False
    """Whether any weight went into it."""
    layer: str | None = None
    """Set for a weight, and for what was made from weights alone: the module that owns it."""
    call: Call | None = None


@dataclass
class Entry:
    """Data from the batch as it meets its first weights. `op` is the function, such as `conv2d` or `layer_norm`."""

    layer: str
    op: str
    tensor: Tensor
    sources: frozenset[str]


@dataclass
class Comparison:
    """A model's output set against a target: a call of one of torch's losses, or a step of a hand-written one."""

    op: str
    prediction: Tensor
    target: Tensor
    value: Tensor
    sources: frozenset[str]
    """The batch tensors that the target was made from. Empty for a made-up target, or a teacher's."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Trace:
    """What one replayed step did."""

    batch: Any = None
    output: Any = None
    """What the step returned."""
    backward: list[Tensor] = field(default_factory=list)
    """The losses that the step called backward on, under manual optimisation."""
    logged: dict[str, Any] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    losses: list[Comparison] = field(default_factory=list)
    meetings: list[Comparison] = field(default_factory=list)
    """The other operations, after the last layer, that combine the model's output with data from the batch."""
    last_output: Tensor | None = None
    """The output of the last layer that has weights."""
    inputs: frozenset[str] = frozenset()
    """The batch tensors that reached a layer, masks included."""
    calls: list[Call] = field(default_factory=list)
    unregistered: list[Tensor] = field(default_factory=list)
    """The parameters that the step used and that `module.parameters()` lacks."""
    origins: dict[int, tuple[weakref.ref[Tensor], Origin]] = field(default_factory=dict, repr=False)

    def origin(self, tensor: Tensor) -> Origin:
        """An id outlives its tensor, so the reference is checked."""
        found = self.origins.get(id(tensor))
        return found[1] if found and found[0]() is tensor else Origin()

    @property
    def loss(self) -> Tensor | None:
        """The loss that the step returned or, failing that, the first that it called backward on."""
        returned = self.output.get("loss") if hasattr(self.output, "get") else self.output
        if isinstance(returned, Tensor) and returned.numel() == 1:
            return returned
        return self.backward[0] if self.backward else None


class Tracer(TorchFunctionMode):
    """Fills a `Trace` from the torch calls made under it. Calls of backward are noted and not run."""

    def __init__(self, module: nn.Module, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self._watcher = _watcher.get()
        self._constants = {id(buffer) for buffer in module.buffers()}
        for name, weight in module.named_parameters():
            self._mark(weight, Origin(learned=True, layer=owner(name)))
        for name, tensor in tensors(trace.batch).items():
            self._mark(tensor, Origin(self._origin(tensor).sources | {name}, call=Call("batch", _shape(tensor))))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        op = name.strip("_")
        if func in (Tensor.backward, torch.autograd.backward):
            self.trace.backward += _flat(args[:1])
            return None
        result = func(*args, **kwargs)
        outputs = _flat(args[:1] if op == "setitem" else [result])
        if outputs and not op.endswith("_like") and not op.startswith("new_"):
            operands = _flat(args[:1] if op in _SHAPED_BY_SECOND else [*args, *kwargs.values()])
            origin = self._follow(op, operands, outputs[0], kwargs)
            if not origin.layer:
                call = self._note_call(op, operands, outputs[0], origin, [*enumerate(args), *kwargs.items()])
                origin = Origin(origin.sources, origin.learned, call=call)
            if (name == f"{op}_" or op == "setitem") and outputs[0]._base is not None:  # a write through a view
                outputs.append(outputs[0]._base)
            for output in outputs:
                if not isinstance(output, nn.Parameter):
                    self._mark(output, origin)
        return result

    def _follow(self, op: str, operands: list[Tensor], output: Tensor, options: dict[str, Any]) -> Origin:
        if op in _ELEMENTWISE:  # a frozen mean or scale is normalisation, not a layer
            operands = [each for each in operands if each.requires_grad or not self._origin(each).layer] or operands
        known = [(each, self._origin(each)) for each in operands]
        layer = next((origin.layer for _, origin in known if origin.layer), None)
        values = [(each, origin) for each, origin in known if not origin.layer and id(each) not in self._constants]
        sources = frozenset[str]().union(*(origin.sources for _, origin in values))
        if layer and not any(each.ndim or origin.sources for each, origin in values):
            return Origin(learned=True, layer=layer)
        if op in _LOSSES and len(known) > 1:
            self._note_loss(op, known, output, options)
        elif layer:
            self._note_layer(op, layer, *values[0], sources, output)
        else:
            self._note_meeting(op, values, output)
        return Origin(sources, any(origin.learned for _, origin in known))

    def _note_call(
        self, op: str, operands: list[Tensor], output: Tensor, origin: Origin, arguments: list[tuple[Any, Any]]
    ) -> Call:
        known = [self._origin(each) for each in operands]
        inputs = tuple(each.call for each in known if each.call)
        call = Call(
            op,
            _shape(output),
            origin.learned,
            inputs,
            shapes=tuple(map(_shape, operands)),
            layers=tuple(dict.fromkeys(each.layer for each in known if each.layer)),
            after=next((each if each.is_layer else each.after for each in inputs if each.layer), None),
            settings={key: value for key, value in arguments if _is_setting(value)},
            tracked=output.requires_grad,
            grad_enabled=torch.is_grad_enabled(),
        )
        self.trace.calls.append(call)
        if self._watcher:
            self._watcher(call, output)
        return call

    def _note_loss(self, op: str, known: list[tuple[Tensor, Origin]], value: Tensor, options: dict[str, Any]) -> None:
        (prediction, made), (target, given) = known[:2]
        if given.learned and not made.learned and op in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"):
            prediction, target, given = target, prediction, made
        sources = frozenset() if given.learned else given.sources
        self.trace.losses.append(Comparison(op, prediction, target, value, sources, options))

    def _note_layer(
        self, op: str, layer: str, first: Tensor, origin: Origin, sources: frozenset[str], output: Tensor
    ) -> None:
        if origin.sources and not origin.learned:
            self.trace.entries.append(Entry(layer, op, first, origin.sources))
        if sources and output.ndim:
            self.trace.inputs |= sources
            self.trace.last_output = output
            self.trace.meetings.clear()

    def _note_meeting(self, op: str, values: list[tuple[Tensor, Origin]], value: Tensor) -> None:
        prediction = next((each for each, origin in values if origin.learned), None)
        for target, origin in values:
            if prediction is not None and origin.sources and not origin.learned:
                self.trace.meetings.append(Comparison(op, prediction, target, value, origin.sources))

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        self.trace.origins[id(tensor)] = weakref.ref(tensor), origin

    def _origin(self, tensor: Tensor) -> Origin:
        origin = self.trace.origin(tensor)
        if not origin.layer and isinstance(tensor, nn.Parameter):
            origin = Origin(learned=True, layer=UNREGISTERED)
            self.trace.unregistered.append(tensor)
            self._mark(tensor, origin)
        return origin


def owner(parameter: str) -> str:
    """The name of the layer that holds the parameter of this name."""
    before, parametrized, _ = parameter.partition(".parametrizations.")
    return before if parametrized else parameter.rpartition(".")[0] or parameter


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tensor.shape


def _is_setting(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) in (tuple, list) and all(type(each) is int for each in value))


def _flat(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _flat(value)
    return found
