"""Replace some samples of a batch, and see whether the predictions for the others change."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor

from lightning_hacks.checks.wiring.rules import structure as rules
from lightning_hacks.checks.wiring.rules.structure import Mixing
from lightning_hacks.core.findings import NotApplicable, Skip
from lightning_hacks.engine.run import Run
from lightning_hacks.watch.calls import Call
from lightning_hacks.watch.graph import feeding_layers, is_routed, live, tail
from lightning_hacks.watch.probe import has_running_statistics, probe, require_same_path
from lightning_hacks.watch.recording import Recording
from lightning_hacks.watch.tape import Value
from lightning_hacks.watch.task import Task

FAINT = 1e-3  # of the largest change; untouched values are usually equal to the bit
ROUNDING = 2e-6  # of the largest value: 16 times the spacing of float32
NO_EFFECT = 10 * ROUNDING  # a largest change below this leaves too little room above rounding to compare
PARTS = 4  # one sample in this many is replaced
MOST = 0.75  # of the other samples; mixup or sorting can spread the replaced quarter to two thirds of them
WIDE = 251  # classes that are compared, so that several copies of a vocabulary's logits need not fit in memory
_PAIRWISE = {"matmul", "mm", "bmm", "einsum", "cdist", "cosine_similarity", "stack", "std", "var"}
_REORDERING = {"randperm", "sort", "argsort", "roll", "flip", "index_select", "index_add", "scatter_add"}


class Undecided(Skip):
    """A later step may tell: a last layer that starts at zero hides everything before it."""


class Outputs:
    """Some tensors of a recorded step, in eval mode, as they are and as they would be for another batch."""

    def __init__(self, recording: Recording, task: Task | None, goals: list[Value]) -> None:
        self._recording, self._task, self.goals = recording, task, goals
        recording.tape.verify(goals)
        self.before = self.given({})

    def given(self, changed: Mapping[str, Tensor]) -> list[Tensor]:
        return [self._narrowed(*each) for each in zip(self.goals, probe(self._recording, self.goals, changed))]

    def require_trustworthy(self, changed: Mapping[str, Tensor]) -> None:
        """For a result that would become a finding."""
        require_same_path(self._recording, self.goals, changed)
        with suppress(Undecided):
            changes(self.before[0], self.given({})[0])
            raise Skip("two runs of the recording give different predictions")

    def _narrowed(self, goal: Value, output: Tensor) -> Tensor:
        task = self._task
        if task and goal is task.output:
            output = task.arrange(output)
        if task and (task.classes or 0) > WIDE and task.classes in output.shape[1:]:
            axis = 1 if goal is task.output else 1 + output.shape[1:].index(task.classes)
            return output.narrow(axis, 0, WIDE).clone()
        return output


class Mixed(NamedTuple):
    seen: Mixing
    in_training_only: bool = False
    """Whether the code that mixes reads `training`, as a hand-written BatchNorm does."""


class MixingCheck:
    """A training step is probed with dropout and BatchNorm switched off. Where the user's own code reads `training`,
    or the training step cannot be probed, a validation step decides."""

    def __init__(self) -> None:
        self._is_open = True
        self._in_validation: Mixing | None = None

    def in_training(self, run: Run) -> None:
        seen, in_training_only = mixing(run.recording(), run.find_task(), _batch_size(run.trainer.train_dataloader))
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
            self._in_validation = mixing(run.recording(), run.find_task(), size).seen
            if run.batches:
                self._judge(run, self._in_validation)

    def _judge(self, run: Run, seen: Mixing) -> None:
        self._is_open = False
        run.report(rules.batch_mixing(seen))


def _batch_size(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def changes(before: Tensor, after: Tensor) -> Tensor:
    """Which values differ by more than rounding."""
    if before.shape != after.shape or not before.numel():
        raise Skip("the shape of the predictions depends on the values of the batch")
    distance = (after.float() - before.float()).abs_().nan_to_num_(0, 0, 0)
    largest = before.float().abs().nan_to_num_(0, 0, 0).max()
    if distance.max() <= NO_EFFECT * largest:
        raise Undecided("the predictions do not depend on the batch")
    return distance > torch.maximum(FAINT * distance.max(), ROUNDING * largest)


def model_inputs(recording: Recording) -> dict[str, Tensor]:
    """The batch's tensors whose values enter a layer."""
    names = {name for entry in recording.entries for name in entry.sources}
    return {name: tensor for name, tensor in recording.batch.items() if name in names and tensor.ndim}


def mixing(recording: Recording, task: Task | None, batch_size: int | None) -> Mixed:
    """Where two axes could be the batch's, the samples mix only if they do along both."""
    if not all(has_running_statistics(each) for each in recording.tape.operations if each.name == "batch_norm"):
        raise NotApplicable("BatchNorm uses the batch's statistics in eval mode too")
    inputs = model_inputs(recording)
    sequences = {name: each for name, each in inputs.items() if each.ndim > 1 or each.is_floating_point()}
    inputs = sequences or inputs  # lengths stay as they are: packing may need them sorted
    is_drawn = not inputs.keys() & recording.served.keys()
    count = batch_size if batch_size and not is_drawn else _guessed_size(inputs, recording, is_drawn)
    layouts = _input_layouts(inputs, count)
    if count < 2 or not layouts:
        raise Skip("the inputs have no axis that is known to run over two or more samples")
    outputs = Outputs(recording, task, _compared(recording, task))
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[: max(1, count // PARTS)]
    replaced = torch.zeros(count, dtype=torch.bool).index_fill(0, chosen, True)
    results = []
    for axes in layouts:
        other = _with_replaced(inputs, axes, replaced)
        if not (disturbed := _disturbed(recording, outputs.before, outputs.given(other), replaced)):
            return Mixed(Mixing(count, len(chosen), 0.0))
        results.append((disturbed, other))
    disturbed, other = results[0]
    outputs.require_trustworthy(other)
    if not ((call := _first_mixer(recording, outputs.goals, other, replaced)) and call.site):
        return Mixed(Mixing(count, len(chosen), disturbed))
    line = f"{os.path.basename(call.site.file)}:{call.site.line}"
    return Mixed(Mixing(count, len(chosen), disturbed, call.op, call.layer, line), call.site.reads_mode)


def _guessed_size(inputs: dict[str, Tensor], recording: Recording, is_drawn: bool) -> int:
    """A vector of labels beside sequences or images counts samples. Beside a matrix of floats it may count nodes,
    unless the step drew that from its own iterator and no other tensor reaches a layer."""
    batch = {name: each for name, each in recording.batch.items() if (name in recording.served) != is_drawn}
    vectors = {len(each) for each in batch.values() if each.ndim == 1}
    is_clear = all(x.ndim > 1 + x.is_floating_point() for x in inputs.values()) or (
        is_drawn and len(recording.inputs) == 1
    )
    return vectors.pop() if len(vectors) == 1 and is_clear else 0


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


def _with_replaced(inputs: dict[str, Tensor], axes: dict[str, int], replaced: Tensor) -> dict[str, Tensor]:
    changed = {name: x.clone() for name, x in inputs.items()}
    rows, others = replaced.nonzero()[:, 0], (~replaced).nonzero()[: int(replaced.sum()), 0]
    for name, x in changed.items():
        x.index_copy_(axes[name], rows.to(x.device), x.index_select(axes[name], others.to(x.device)))
    return changed


def _compared(recording: Recording, task: Task | None) -> list[Value]:
    """The predictions or, where the loss sets samples against each other, the last layer's output."""
    if (last := recording.last_layer_output) is None:
        raise Skip("the batch reaches no layer")
    if not (task and task.sources) or any(call.op in _PAIRWISE for call in tail(recording)):
        return [last]
    predicted, emitted = task.shape.numel(), torch.Size(last.shape).numel()
    if predicted == emitted and not is_routed(recording):
        return [task.output, last]
    return [task.output if predicted < emitted or is_routed(recording) else last]


def _disturbed(recording: Recording, base: list[Tensor], other: list[Tensor], replaced: Tensor) -> float:
    count = len(replaced)
    reordered = is_routed(recording) or any(map(_reorders, feeding_layers(live(recording))))
    worst = 0.0
    for before, after in zip(base, other):
        changed = changes(before, after).cpu()
        shares = [rows[~replaced].float().mean().item() for rows in _by_sample(changed, count)]
        if shares and not min(shares):
            continue
        if changed.squeeze().shape in ((count, count), (count * count,)):
            raise NotApplicable("the model gives a score for each pair of samples")
        in_rows = count in changed.shape[:2]
        share = min(shares) if in_rows else changed.float().mean().item()
        if (in_rows and not reordered) or (count >= PARTS and share > MOST):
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


def _first_mixer(recording: Recording, goals: list[Value], other: dict[str, Tensor], replaced: Tensor) -> Call | None:
    """The first call whose result differs for the untouched samples."""

    def sums(changed: dict[str, Tensor]) -> dict[Call, list[Tensor]]:
        found = {}

        def note(call: Call, output: Tensor) -> None:
            axes = [axis for axis, size in enumerate(call.shape) if size == len(replaced)]
            if axes and output.layout is torch.strided and output.dtype is not torch.bool:
                rows = (reduce(output.movedim(axis, 0).abs().float(), "n ... -> n", "sum") for axis in axes)
                found[call] = [each.cpu()[~replaced] for each in rows]

        probe(recording, goals, changed, watcher=note)
        return found

    before, after = sums({}), sums(other)
    return next((call for call, rows in before.items() if not any(map(torch.equal, rows, after[call]))), None)
