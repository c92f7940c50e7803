"""Read norms, runs of linear layers and modes from the calls of a recording."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from lightning_hacks.checks.wiring.rules.structure import Norm, Stack, WrongMode
from lightning_hacks.watch.calls import DROPOUTS, RECURRENT, UNREGISTERED, Call
from lightning_hacks.watch.graph import RESHAPES, consumers, feeding_layers, live, maker
from lightning_hacks.watch.recording import Recording

_LINEAR = frozenset({"linear", "conv1d", "conv2d", "conv3d"})
_SPLITS = frozenset({"chunk", "split", "unbind"})
_ATTENTION = frozenset({"matmul", "bmm", "einsum", "scaled_dot_product_attention"})
_UNCHANGING = RESHAPES | DROPOUTS
_AFFINE = _UNCHANGING | {"batch_norm", "mean", *(f"{a}avg_pool{n}d" for a in ("", "adaptive_") for n in "123")}


def norms(recording: Recording, modules: dict[str, nn.Module], world_size: int) -> list[Norm]:
    """For each normalisation, the most values that it saw: a shared layer may also meet a small input."""
    most: dict[tuple[str, str], int] = {}
    for call in live(recording):
        if values := _values_per_mean(call):
            layer = call.layer or "the input"
            values *= world_size if isinstance(modules.get(layer), nn.SyncBatchNorm) else 1
            most[layer, call.op] = max(values, most.get((layer, call.op), 0))
    return [Norm(layer, op, values) for (layer, op), values in most.items()]


def _values_per_mean(call: Call) -> int | None:
    size, settings = math.prod(call.shape), call.settings
    if not size:
        return None
    if call.op == "batch_norm" and _mode(call):
        return size // call.shape[1]
    if call.op == "instance_norm" and settings.get("use_input_stats", True):
        return math.prod(call.shape[2:])
    if call.op == "group_norm" and 1 in settings:
        return size // call.shape[0] // settings[1]
    return math.prod(settings[1]) if call.op == "layer_norm" and 1 in settings else None


class Stacks(NamedTuple):
    found: list[Stack]
    ran: set[str]
    """The layers of that step."""

    def confirmed(self, suspects: list[Stack]) -> list[Stack]:
        """Those of another step that this one shows too, or says nothing of."""
        again = {stack.layers for stack in self.found}
        return [stack for stack in suspects if stack.layers in again or not self.ran.issuperset(stack.layers)]


def stacks(recording: Recording, modules: dict[str, nn.Module]) -> Stacks:
    calls = live(recording)
    users, inner = consumers(calls), feeding_layers(calls)
    linear = [call for call in calls if call.op in _LINEAR and call.is_layer and _trains(modules, call.layer)]
    found = []
    for chain in _chains(linear, users, _AFFINE):
        if not any(each.learned for each in chain[0].inputs) and chain[-1] not in inner:
            found.append(_stack(chain, whole_model=True))
    for chain in _chains(linear, users, _UNCHANGING):
        factorised = len({call.shapes[1][2:] for call in chain}) > 1
        if not factorised and not (len(chain) == 2 and _borders_attention(chain, users)):
            found.append(_stack(chain, whole_model=False))
    distinct = list({stack.layers: stack for stack in reversed(found)}.values())[::-1]
    return Stacks(distinct, {layer for call in calls for layer in call.layers})


def _chains(linear: list[Call], users: dict[Call, list[Call]], through: frozenset[str]) -> Iterator[list[Call]]:
    """Runs of two or more of `linear` in which each result goes, by way of `through`, to the next alone."""
    waiting = dict.fromkeys(linear)
    while waiting:
        chain = [call := next(iter(waiting))]
        del waiting[call]
        while len(users[call]) == 1 and ((call := users[call][0]) in waiting or call.op in through):
            if call in waiting:
                chain.append(call)
                del waiting[call]
        if len(chain) > 1:
            yield chain


def _borders_attention(chain: list[Call], users: dict[Call, list[Call]]) -> bool:
    """Attention brings projections of its own, whatever comes before or after it."""
    call = chain[-1]
    while len(users[call]) == 1 and (call := users[call][0]).op in RESHAPES:
        pass
    return call.op in _SPLITS or any(maker(each).op in _ATTENTION for each in chain[0].inputs)


def _stack(chain: list[Call], whole_model: bool) -> Stack:
    layers = tuple(call.layers[0] for call in chain)
    widths = (chain[0].shapes[1][1], *(call.shapes[1][0] for call in chain))
    one_block = len(layers) > 2 or any(a.rpartition(".")[0] == b.rpartition(".")[0] for a, b in pairwise(layers))
    return Stack(layers, widths, whole_model, one_block)


def _trains(modules: dict[str, nn.Module], layer: str | None) -> bool:
    if layer == UNREGISTERED:
        return True
    return layer in modules and any(weight.requires_grad for weight in modules[layer].parameters())


def _mode(call: Call) -> bool | None:
    """Whether a call acts as in training. None if that makes no difference to it."""
    settings = call.settings
    if call.op == "batch_norm":
        return bool(settings.get("training", settings.get(5)))
    if call.op in DROPOUTS:
        rate, on = settings.get("p", settings.get(1)), settings.get("training", settings.get("train", settings.get(2)))
    elif call.op == "multi_head_attention_forward":
        rate, on = settings.get(10), settings.get("training")
    elif call.op == "scaled_dot_product_attention":
        rate, on = settings.get("dropout_p", settings.get(4)), True
    elif call.op in RECURRENT:
        _, depth, rate, on, *_ = settings.values()
        rate *= depth > 1
    else:
        return None
    return bool(on) if rate else None


def off_in_training(recording: Recording, modules: dict[str, nn.Module]) -> list[WrongMode]:
    """The outermost parts in eval mode whose trainable layers ran only with dropout or BatchNorm off."""
    calls = live(recording)
    on = {(call.layer, call.op) for call in calls if _mode(call)}
    parts = defaultdict(list)
    for call in calls:
        layer = call.layer or ""
        off = _mode(call) is False and call.tracked and (layer, call.op) not in on
        if off and layer and layer in modules and not modules[layer].training and _trains(modules, layer):
            parts[_outermost_in_eval(modules, layer)].append(call)
    # A BatchNorm in eval mode inside a part that is not was picked out to keep its statistics.
    picked = {part for part, found in parts.items() if all(c.op == "batch_norm" and c.layer == part for c in found)}
    wrong = [WrongMode(p or "the module", tuple(c.op for c in found)) for p, found in parts.items() if p not in picked]
    return wrong or [WrongMode(min(picked), ("batch_norm",) * len(picked), deliberate=True) for _ in picked][:1]


def _outermost_in_eval(modules: dict[str, nn.Module], name: str) -> str:
    while name and not modules[parent := name.rpartition(".")[0]].training:
        name = parent
    return name


def passes(recording: Recording) -> Counter[tuple[str | None, str]]:
    """How often each layer's calls ran."""
    return Counter((call.layer, call.op) for call in recording.calls)


def on_in_validation(recording: Recording, modules: dict[str, nn.Module]) -> tuple[WrongMode, int] | None:
    """With the number of passes through the first such call, which are several for Monte Carlo dropout.

    Dropout on the raw input is left alone, as a denoiser needs it. So is BatchNorm with no running statistics.
    """
    calls = [
        call
        for call in recording.calls
        if call.layer
        and _mode(call)
        and (call.op != "batch_norm" or getattr(modules.get(call.layer), "running_mean", None) is not None)
    ]
    if not calls:
        return None
    first = calls[0]
    return WrongMode(str(first.layer), tuple(call.op for call in calls)), passes(recording)[first.layer, first.op]
