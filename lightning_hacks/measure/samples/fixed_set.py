"""The batches that are looked at again and again, kept on the host."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_hacks.findings import Skip
from lightning_hacks.measure.arrays import host_copy, to_array
from lightning_hacks.measure.nests import map_tensors, tensors
from lightning_hacks.measure.replay import Stage, replay
from lightning_hacks.measure.samples.forms import Hints
from lightning_hacks.measure.samples.reading import Reading, model_input, read
from lightning_hacks.measure.sandbox import undisturbed
from lightning_hacks.measure.task import infer_task
from lightning_hacks.measure.trace import Trace

# A look runs the model on every kept batch, so these bound its time as well as the memory.
MOST_BATCHES, MOST_SAMPLES, MOST_BYTES = 6, 1024, 2**26


class FixedSet:
    """Batches spread evenly over a pass of `total`, since validation sets are often sorted by class."""

    def __init__(self, stage: Stage, total: float = math.inf) -> None:
        self.stage = stage
        self._step: Stage = stage
        self._total = total
        self._wanted: set[int] = set()
        self._batches: list[Any] = []
        self._on_device: set[str] = set()
        self._sizes: list[int] = []
        self._first: Reading | None = None

    def offer(self, batch: Any, index: int) -> None:
        if self._batches and index not in self._wanted:
            return
        found = tensors(batch)
        if not self._batches:
            size = sum(each.nbytes for each in found.values() if each.layout is torch.strided)
            rows = max((each.size(0) for each in found.values() if each.ndim), default=1)
            count = max(1, min(MOST_BATCHES, MOST_SAMPLES // max(rows, 1), MOST_BYTES // max(size, 1)))
            span = self._total if count < self._total < math.inf else count
            self._wanted = {int(place * span / count) for place in range(count)}
        self._wanted.discard(index)
        self._on_device |= {name for name, each in found.items() if not each.is_cpu}
        self._batches.append(host_copy(batch))

    def read(self, module: Any, hints: Hints) -> Reading:
        """Run the model on the kept batches. The seed is fixed, so that only the weights differ from look to look."""
        with undisturbed(module, seed=0):
            reading = self._read_first(module, hints)
            self._sizes = [len(reading.samples)]
            for batch in self._batches[1:]:
                more = read(self._replay(module, batch), hints, reading)
                samples = more.samples if more.job == reading.job else []
                reading.classes = max(reading.classes, more.classes)
                reading.samples += samples
                self._sizes.append(len(samples))
        return reading

    def add_saliency(self, module: Any, reading: Reading, chosen: list[int], hints: Hints) -> None:
        """Give the chosen samples the gradient of their winning score with respect to the input.

        They run as one small batch, so the graph needs little memory. A step that cannot take such a batch, or that
        predicts something else for it, gets no saliency.
        """
        chosen = sorted(set(chosen))
        with suppress(Skip, RuntimeError), undisturbed(module, seed=0), torch.enable_grad():
            trace = self._replay(module, self._rows(chosen, reading.source), grad=True)
            task = infer_task(trace)
            before = [reading.samples[index].prediction.tolist() for index in chosen]
            if task.predicted().reshape(len(chosen), -1).tolist() == before:
                gradients = reading.form.arrange(to_array(_input_gradient(trace, task.prediction, hints)))
                for index, gradient in zip(chosen, gradients):
                    reading.samples[index].saliency = abs(gradient)

    def _read_first(self, module: Any, hints: Hints) -> Reading:
        """A validation step may compute metrics alone, in which case the training step tells more."""
        reading = read(self._replay(module, self._batches[0]), hints, self._first)
        if self._first is None and reading.job == "none" and self._step != "train" and hints.task != "none":
            self._step = "train"
            with suppress(Skip):
                reading = read(self._replay(module, self._batches[0]), hints)
            self._step = "train" if reading.job != "none" else self.stage
        self._first = Reading(reading.source, reading.form, target_form=reading.target_form)
        return reading

    def _replay(self, module: Any, batch: Any, grad: bool = False) -> Trace:
        batch = map_tensors(batch, lambda name, each: each.to(module.device) if name in self._on_device else each)
        return replay(module, batch, "test" if self.stage == "test" else "val", step=self._step, grad=grad)

    def _rows(self, chosen: list[int], source: str) -> Any:
        """One batch of the chosen samples, whose `source` tensor takes gradients."""
        places = [(batch, row) for batch, size in enumerate(self._sizes) for row in range(size)]
        columns = [tensors(batch) for batch in self._batches]

        if self._on_device and may_index_rows(columns[0], self._sizes[0]):
            raise Skip("an index past the end of a smaller batch would be fatal on a GPU")

        def gather(name: str, first: Tensor) -> Tensor:
            if not first.ndim or len(first) != self._sizes[0] or any(name not in each for each in columns):
                return first
            rows = torch.stack([columns[batch][name][row] for batch, row in (places[index] for index in chosen)])
            return (rows if rows.is_floating_point() else rows.float()).requires_grad_() if name == source else rows

        return map_tensors(self._batches[0], gather)


def may_index_rows(batch: dict[str, Tensor], rows: int) -> bool:
    """Whether a tensor beside the labels could point at the batch's own rows, as a stored permutation does."""
    indices = [each for each in batch.values() if each.dtype in (torch.int32, torch.int64) and each.numel()]
    return sum(int(each.max()) < rows for each in indices) > 1


def _input_gradient(trace: Trace, detached: Tensor, hints: Hints) -> Tensor:
    candidates = [call.prediction for call in trace.losses if call.prediction.data_ptr() == detached.data_ptr()]
    scores = candidates[0] if candidates else trace.last_output
    source, shown, _ = model_input(trace, hints)
    if scores is None:
        raise Skip("the model has no output")
    scores = scores.float().reshape(len(shown), -1)
    margin = scores.amax(1) - scores.mean(1) if scores.shape[1] > 1 else scores
    # What is shown may be a reshaped copy, outside the graph. It then has the shape of the batch's own tensor.
    gradients = torch.autograd.grad(margin.sum(), [shown, tensors(trace.batch)[source]], allow_unused=True)
    if all(each is None for each in gradients):
        raise Skip("no gradient reaches the input")
    return next(each for each in gradients if each is not None)
