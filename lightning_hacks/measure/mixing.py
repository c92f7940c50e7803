"""Replace some samples of a batch, and see whether the predictions for the others change."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor

from lightning_hacks.findings import Skip
from lightning_hacks.measure.graph import feeding_layers, is_routed, live, source_line, tail
from lightning_hacks.measure.nests import map_tensors, tensors
from lightning_hacks.measure.task import Task, find_task
from lightning_hacks.measure.trace import Call, Trace, Watcher
from lightning_hacks.rules.wiring import Mixing

Look = Callable[[Any, Watcher], Trace]
"""Replays the training step on a batch, in eval mode."""

FAINT = 1e-3  # of the largest change; untouched values are usually equal to the bit
ROUNDING = 2e-6  # of the largest value: 16 times the spacing of float32
MOST = 0.75  # A quarter of the samples is replaced, which mixup or sorting can spread to two thirds of the rest
WIDE = 251  # classes that are compared, so that several copies of a vocabulary's logits need not fit in memory
_PAIRWISE = {"matmul", "mm", "bmm", "einsum", "cdist", "cosine_similarity", "stack", "std", "var"}
_REORDERING = {"randperm", "sort", "argsort", "roll", "flip", "index_select", "index_add", "scatter_add"}


class Undecided(Skip):
    """A later step may tell: a last layer that starts at zero hides everything before it."""


class Outcome(NamedTuple):
    """One replay, with the output of its last layer."""

    trace: Trace
    last: Tensor | None
    task: Task | None


def outcome(look: Look, batch: Any) -> Outcome:
    last: list[Tensor | None] = [None]

    def keep(call: Call, output: Tensor) -> None:
        if call.is_layer and call.inputs:
            last[0] = output.detach()

    trace = look(batch, keep)
    if (task := find_task(trace)) is None:
        return Outcome(trace, last[0], None)
    if (task.classes or 0) > WIDE and last[0] is not None and last[0].shape[-1] == task.classes:
        task, last[0] = replace(task, prediction=task.prediction[:, :WIDE].clone()), last[0][..., :WIDE].clone()
        trace = replace(trace, losses=[], meetings=[], last_output=None, output=trace.loss)
    return Outcome(trace, last[0], task)


def changes(before: Tensor, after: Tensor) -> Tensor:
    """Which values differ by more than rounding."""
    if before.shape != after.shape or not before.numel():
        raise Skip("the shape of the predictions depends on the values of the batch")
    distance = (after.float() - before.float()).abs_().nan_to_num_(0, 0, 0)
    largest = before.float().abs().nan_to_num_(0, 0, 0).max()
    if distance.max() <= 10 * ROUNDING * largest:
        raise Undecided("the predictions do not depend on the batch")
    return distance > torch.maximum(FAINT * distance.max(), ROUNDING * largest)


def require_repeatable(look: Look, batch: Any, base: Outcome) -> None:
    with suppress(Undecided):
        changes(_compared(base)[0], _compared(outcome(look, batch))[0])
        raise Skip("two runs of the step on one batch give different predictions")


def model_inputs(trace: Trace) -> dict[str, Tensor]:
    """The batch's tensors whose values enter a layer."""
    names = {name for entry in trace.entries for name in entry.sources}
    return {name: tensor for name, tensor in tensors(trace.batch).items() if name in names and tensor.ndim}


def mixing(look: Look, batch: Any, base: Outcome, batch_size: int | None) -> Mixing:
    """Where two axes could be the batch's, the samples mix only if they do along both."""
    if any(call.op == "batch_norm" and call.settings.get("training") for call in base.trace.calls):
        raise Skip("BatchNorm uses the batch's statistics in eval mode too")
    inputs = model_inputs(base.trace)
    sequences = {name: each for name, each in inputs.items() if each.ndim > 1 or each.is_floating_point()}
    inputs = sequences or inputs  # lengths stay as they are: packing may need them sorted
    count = batch_size or _guessed_size(inputs, base.trace)
    layouts = _input_layouts(inputs, count)
    if count < 2 or not layouts:
        raise Skip("the inputs have no axis that is known to run over two or more samples")
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[: max(1, count // 4)]
    replaced = torch.zeros(count, dtype=torch.bool).index_fill(0, chosen, True)
    results = []
    for axes in layouts:
        other = _with_replaced(batch, axes, replaced)
        if not (disturbed := _disturbed(base, outcome(look, other), replaced)):
            return Mixing(count, len(chosen), 0.0)
        results.append((disturbed, other))
    require_repeatable(look, batch, base)
    return Mixing(count, len(chosen), results[0][0], *_first_mixer(look, batch, results[0][1], replaced))


def _guessed_size(inputs: dict[str, Tensor], trace: Trace) -> int:
    """A vector of labels beside sequences or images counts samples. Beside a matrix of floats it may count nodes."""
    vectors = {len(each) for each in tensors(trace.batch).values() if each.ndim == 1}
    return (
        vectors.pop() if len(vectors) == 1 and all(x.ndim > 1 + x.is_floating_point() for x in inputs.values()) else 0
    )


def _input_layouts(inputs: dict[str, Tensor], count: int) -> list[dict[str, int]]:
    """Each input's sample axis: the first or, in a time-major sequence, the second."""
    options = {
        name: [axis for axis in range(min(2, x.ndim - x.is_floating_point()) or 1) if x.shape[axis] == count]
        for name, x in inputs.items()
    }
    if not options or not all(options.values()) or any(x.layout is not torch.strided for x in inputs.values()):
        return []
    first, last = ({name: axes[end] for name, axes in options.items()} for end in (0, -1))
    return [first] if first == last else [first, last]


def _with_replaced(batch: Any, axes: dict[str, int], replaced: Tensor) -> Any:
    rows = torch.arange(len(replaced))
    rows[replaced] = rows[~replaced][: int(replaced.sum())]
    return map_tensors(batch, lambda name, x: x.index_select(axes[name], rows.to(x.device)) if name in axes else x)


def _compared(seen: Outcome) -> list[Tensor]:
    """The predictions or, where the loss sets samples against each other, the last layer's output."""
    if seen.last is None:
        raise Skip("the batch reaches no layer")
    if not (seen.task and seen.task.sources) or any(call.op in _PAIRWISE for call in tail(seen.trace)):
        return [seen.last]
    prediction = seen.task.prediction
    if prediction.numel() == seen.last.numel() and not is_routed(seen.trace):
        return [prediction, seen.last]
    return [prediction if prediction.numel() < seen.last.numel() or is_routed(seen.trace) else seen.last]


def _disturbed(base: Outcome, other: Outcome, replaced: Tensor) -> float:
    count, calls = len(replaced), live(base.trace)
    reordered = is_routed(base.trace) or any(map(_reorders, feeding_layers(calls)))
    worst = 0.0
    for before, after in zip(_compared(base), _compared(other)):
        changed = changes(before, after).cpu()
        shares = [rows[~replaced].float().mean().item() for rows in _by_sample(changed, count)]
        if shares and not min(shares):
            continue
        if changed.squeeze().shape in ((count, count), (count * count,)):
            raise Skip("the model gives a score for each pair of samples")
        in_rows = count in changed.shape[:2]
        share = min(shares) if in_rows else changed.float().mean().item()
        if (in_rows and not reordered) or (count >= 4 and share > MOST):
            worst = max(worst, share)
    return worst


def _reorders(call: Call) -> bool:
    """Mixup, sorting by length and message passing move samples about on purpose."""
    return call.op in _REORDERING or (call.op == "getitem" and len(call.shapes) == 2 and not call.is_layer)


def _by_sample(changed: Tensor, count: int) -> Iterator[Tensor]:
    """Whether each sample changed, for every way in which the samples could lie in this tensor."""
    for axis in range(changed.ndim):
        if changed.shape[axis] == count:
            yield reduce(changed.movedim(axis, 0), "sample ... -> sample", "any")
    if changed.ndim and len(changed) > count and not len(changed) % count:
        for pattern in ("(sample part) ... -> sample (part ...)", "(part sample) ... -> sample (part ...)"):
            yield rearrange(changed, pattern, sample=count).any(1)


def _first_mixer(look: Look, batch: Any, other: Any, replaced: Tensor) -> tuple[str | None, ...]:
    """The op, layer and source line of the first call whose result differs for the untouched samples."""

    def sums(batch: Any) -> list[tuple[Call, str | None, list[Tensor]]]:
        found = []

        def note(call: Call, output: Tensor) -> None:
            axes = [axis for axis, size in enumerate(call.shape) if size == len(replaced)]
            if axes and output.layout is torch.strided:
                rows = (reduce(output.detach().movedim(a, 0).abs().float(), "n ... -> n", "sum") for a in axes)
                found.append((call, source_line(), [each.cpu()[~replaced] for each in rows]))

        used = set(live(look(batch, lambda call, output: None if output.dtype is torch.bool else note(call, output))))
        return [each for each in found if each[0] in used]

    for (call, line, before), (_, _, after) in zip(sums(batch), sums(other)):
        if not any(map(torch.equal, before, after)):
            return call.op, call.layer, line
    return ()
