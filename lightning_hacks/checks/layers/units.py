"""Watch a step for dead or saturated units, and for the growth of the signal."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_hacks.checks.layers.rules.magnitudes import Signal
from lightning_hacks.checks.layers.rules.units import FEWEST_SAMPLES, Units
from lightning_hacks.watch.arrays import norm, on_one_device
from lightning_hacks.watch.calls import CHANNELS_FIRST, Call
from lightning_hacks.watch.graph import consumers, feeding_layers, live, maker
from lightning_hacks.watch.recording import Recording

_KINDS = {"relu": "relu", "relu6": "relu", "rnn_relu": "relu", "tanh": "tanh", "rnn_tanh": "tanh", "sigmoid": "sigmoid"}
_MATRICES = ("linear", "conv", "addmm", "matmul", "rnn_relu")
FLAT = 0.97  # beyond this, tanh has under 6% of its greatest slope


@dataclass
class _Tally:
    """`value` holds each ReLU's largest output, or the number of saturated values."""

    value: Tensor
    width: int
    samples: int
    output: bool = False
    always_on: Tensor | None = None

    def add(self, other: "_Tally", kind: str) -> None:
        if other.width == self.width:
            self.value = torch.maximum(self.value, other.value) if kind == "relu" else self.value + other.value
            self.samples += other.samples
            self.always_on = None


class UnitWatch:
    """A watcher for recorded steps. Small batches are pooled until a layer has seen enough samples to be judged."""

    def __init__(self) -> None:
        self._seen: dict[Call, _Tally] = {}
        self._sizes: dict[Call, Tensor] = {}
        self._pooled: dict[tuple[str, str], _Tally] = {}
        self.untrained = True
        self.signal = Signal()
        self.dead_shares: dict[str, float] = {}

    def __call__(self, call: Call, output: Tensor) -> None:
        if len(call.shape) < 2 or not math.prod(call.shape) or not call.layer or output.layout is not torch.strided:
            return
        if kind := _KINDS.get(call.op):
            self._seen[call] = _tally(call, output.detach(), kind, self.untrained)
        if call.is_layer and call.op.startswith(_MATRICES):
            self._sizes[call] = norm(output.detach())

    def collect(self, recording: Recording, trainable: set[str]) -> list[Units]:
        """The activations of trainable layers, but for outputs and gates that are meant to saturate."""
        seen, sizes, self._seen, self._sizes = self._seen, self._sizes, {}, {}
        calls = live(recording)
        hidden, users = feeding_layers(calls), consumers(calls)
        for call, tally in seen.items():
            kind = _KINDS[call.op]
            exempt = kind != "relu" and (_is_gate(call, users) or _is_output(call, users, trainable))
            tally.output = (
                kind == "relu" and call not in hidden and bool(users[call]) and maker(call.inputs[0]).is_layer
            )
            if exempt or not (call in hidden or tally.output) or call.layer not in trainable:
                continue
            if (pooled := self._pooled.setdefault((call.layer, kind), tally)) is not tally:
                pooled.add(tally, kind)
        self.signal = _signal(sizes, hidden, any(call.op == "batch_norm" for call in calls))
        found = [_units(*key, tally) for key, tally in self._pooled.items()]
        self._pooled = {key: tally for key, tally in self._pooled.items() if tally.samples < FEWEST_SAMPLES}
        self.dead_shares |= {each.layer: each.share for each in found if each.samples >= FEWEST_SAMPLES}
        return found


def _signal(norms: dict[Call, Tensor], hidden: set[Call], batch_norm: bool) -> Signal:
    values = torch.stack(on_one_device([*norms.values()])).tolist() if norms else []
    sizes = {call: size / math.sqrt(math.prod(call.shape)) for call, size in zip(norms, values)}
    inner = {call: size for call, size in sizes.items() if call in hidden}
    first = next((1.0 if call.op == "rnn_relu" else size for call, size in inner.items()), 1.0)  # it grows within
    return Signal(max(inner.values(), default=1.0) / max(first, 1.0), max(sizes.values(), default=1.0), batch_norm)


def _is_gate(call: Call, users: dict[Call, list[Call]]) -> bool:
    """Whether it scales another signal, as in an LSTM or, with 1 added, in a hand-written GELU."""
    shifted = [each for user in users[call] if user.op == "add" and len(user.inputs) == 1 for each in users[user]]
    return any(user.op == "mul" and len(user.inputs) == 2 for user in [*users[call], *shifted])


def _is_output(call: Call, users: dict[Call, list[Call]], trainable: set[str]) -> bool:
    """A generator's last tanh feeds a critic or a frozen feature network, and is an output all the same."""
    return any(user.op == "detach" or user.layer not in trainable for user in users[call])


def _tally(call: Call, output: Tensor, kind: str, untrained: bool) -> _Tally:
    source = call if call.is_layer else call.after
    channels_first = source is not None and source.op.startswith(CHANNELS_FIRST)
    axis = 1 if channels_first else output.ndim - 1
    if source and not channels_first and source.shape and call.shape[-1] != source.shape[-1] == call.shape[1]:
        axis = 1  # transposed since the layer
    width, always_on = call.shape[axis], None
    if kind == "relu":
        others = [each for each in range(output.ndim) if each != axis]
        value = output.amax(others)
        always_on = output.amin(others).count_nonzero() if untrained else None
    else:
        value = ((output if kind == "tanh" else 2 * output - 1).abs() > FLAT).sum()
    return _Tally(value, width, math.prod(call.shape) // width, always_on=always_on)


def _units(layer: str, kind: str, tally: _Tally) -> Units:
    count = (tally.value == 0).sum() if kind == "relu" else tally.value / tally.samples
    always_on = None if tally.always_on is None else int(tally.always_on)
    return Units(layer, kind, tally.width, tally.samples, count.item() / tally.width, tally.output, always_on)
