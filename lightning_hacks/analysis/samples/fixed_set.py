"""The batches that samples are shown from, kept so that they can be run with later weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor

from lightning_hacks.analysis.samples.forms import Hints
from lightning_hacks.analysis.samples.samples import (
    MOST_SAMPLES,
    SamplePool,
    TrainingStep,
    model_input,
    read,
    shown_task,
)
from lightning_hacks.core.findings import Skip
from lightning_hacks.watch.arrays import byte_size, to_array
from lightning_hacks.watch.probe import probe, with_fewer_rows
from lightning_hacks.watch.recording import Recording
from lightning_hacks.watch.stored import StoredBatches

MOST_BATCHES, MOST_BYTES = 6, 12 * 2**20  # these bound the time of an update as well as the memory


class FixedSet:
    """Batches spread evenly over a pass of `total`, since validation sets are often sorted by class."""

    def __init__(self, hints: Hints, training: TrainingStep, split: str, step: int, total: float = math.inf) -> None:
        self.stored = StoredBatches(MOST_BATCHES, MOST_BYTES)
        self.pool: SamplePool | None = None
        self.split, self.step, self._hints, self._training, self._total = split, step, hints, training, total
        self.weights: tuple[float, ...] | None = None
        """A sample of the weights that gave `pool` in a real step."""
        self._wanted = {0}
        self._places: list[tuple[int, int]] = []
        """The stored batch and the row of each sample."""

    def wants(self, index: int) -> bool:
        return index in self._wanted or not (self.stored.batches or self.pool)

    def store(self, batch: Mapping[str, Tensor], recording: Recording | None = None) -> bool:
        if not (self.stored.batches or self.pool):
            rows = max((each.size(0) for each in batch.values() if each.ndim), default=1)
            size = byte_size(batch.values())
            count = max(1, min(MOST_BATCHES, MOST_SAMPLES // max(rows, 1), MOST_BYTES // max(size, 1)))
            span = self._total if count < self._total < math.inf else count
            self._wanted = {int(place * span / count) for place in range(count)}
        return self.stored.add(batch, recording)

    def add(self, recording: Recording, choose: Callable[[SamplePool], tuple[list[int], list[int]]]) -> None:
        """Take the samples of a real step. Of a batch too large to keep, only those that `choose` gives are shown."""
        if self.store(recording.batch, recording):
            self._read(len(self.stored.batches) - 1, recording)
        elif self.pool is None:
            self._read(0, recording)
            assert self.pool
            self.add_saliency(chosen := [*chain(*choose(self.pool))], recording)
            for index, sample in enumerate(self.pool.samples):
                for name in ("input", "target", "prediction") if self.pool.job == "reconstruction" else ("input",):
                    setattr(sample, name, getattr(sample, name).copy() if index in chosen else None)

    def read_again(self) -> SamplePool:
        """The samples with the weights as they are now, from the recordings."""
        self.stored.refresh()
        if not (recordings := [self.stored.rerun(index) for index in range(len(self.stored.batches))]):
            raise Skip("the batches are too large to keep")
        self.pool, self._places = None, []
        for index, recording in enumerate(recordings):
            self._read(index, recording)
        assert self.pool
        return self.pool

    def add_saliency(self, chosen: list[int], live: Recording | None = None) -> None:
        """Give the chosen samples the gradient of their winning score with respect to the input.

        They run in batches no larger than in training, so the graph needs no more memory than there. A recording that
        cannot take such a batch, or that predicts something else for it, gives no saliency.
        """
        assert self.pool
        if self.pool.job != "classification" or self.pool.form.kind not in ("image", "signal"):
            return
        chosen, most_rows = sorted(set(chosen)), self._training.rows
        with suppress(Skip, RuntimeError, IndexError), torch.inference_mode(False), torch.enable_grad():
            recording = live or self.stored.rerun(0)
            parts = (chosen[start : start + most_rows] for start in range(0, len(chosen), most_rows))
            gradients = torch.cat([self._gradients(recording, part, self.pool) for part in parts])
            for index, gradient in zip(chosen, self.pool.form.arrange(to_array(gradients))):
                self.pool.samples[index].saliency = abs(gradient)

    def _read(self, index: int, recording: Recording) -> None:
        more = read(recording, self._hints, self._training, self.pool)
        if self.pool is None:
            self.pool = more
        elif more.job == self.pool.job:
            self.pool.classes = max(self.pool.classes, more.classes)
            self.pool.samples += more.samples
        else:
            return
        self._places += [(index, row) for row in range(len(more.samples))]

    def _gradients(self, recording: Recording, chosen: list[int], pool: SamplePool) -> Tensor:
        task, shown = shown_task(recording, self._training), model_input(recording, self._hints)
        size, batch = len(shown.tensor), dict(self._rows(recording, chosen, len(shown.tensor)))
        if task is None or shown.source not in batch:
            raise Skip("the model has no output")
        source = batch[shown.source]
        batch[shown.source] = source = (source if source.is_floating_point() else source.float()).requires_grad_()
        goals = [task.output, *([shown.entry] if shown.entry else [])]
        output, *entering = probe(recording, goals, batch, rewrite=with_fewer_rows(size, len(chosen)), grad=True)
        scores = output.float().reshape(len(chosen), -1)
        before = [pool.samples[index].prediction.tolist() for index in chosen]
        if task.decided(task.arrange(output.detach())).reshape(len(chosen), -1).tolist() != before:
            raise Skip("a smaller batch gives other predictions")
        margin = scores.amax(1) - scores.mean(1) if scores.shape[1] > 1 else scores
        (gradient,) = torch.autograd.grad(margin.sum(), entering or source)
        return gradient.reshape(len(chosen), *shown.tensor.shape[1:])

    def _rows(self, recording: Recording, chosen: list[int], size: int) -> Iterator[tuple[str, Tensor]]:
        """One batch of the chosen samples."""
        batches, places = self.stored.batches or [recording.batch], [self._places[index] for index in chosen]
        for name, first in recording.batch.items():
            if first.ndim and len(first) == size and all(name in each for each in batches):
                yield name, torch.stack([batches[batch][name][row] for batch, row in places]).to(first.device)
