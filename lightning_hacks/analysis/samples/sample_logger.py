"""Inputs and outputs to look at, in TensorBoard and in the report."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from torch import Tensor

from lightning_hacks.analysis.samples.album import Album, View
from lightning_hacks.analysis.samples.fixed_set import MOST_BATCHES, MOST_BYTES, FixedSet
from lightning_hacks.analysis.samples.forms import Hints, Job, Kind
from lightning_hacks.analysis.samples.generated import generated, real_like
from lightning_hacks.analysis.samples.rules import COLLAPSED_OUTPUTS, VarietyWatch
from lightning_hacks.analysis.samples.samples import Labels, Reading, read
from lightning_hacks.core.findings import Skip, UsageError, unknown
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.run import Run
from lightning_hacks.render import loggers
from lightning_hacks.watch.arrays import byte_size
from lightning_hacks.watch.compat import local
from lightning_hacks.watch.nests import tensors
from lightning_hacks.watch.recording import Recording
from lightning_hacks.watch.weights import sample, trainable

SOONEST = 32  # steps between looks; one costs as much as a few steps of a large model
THRIFT = 50  # as a member of Hacks, it waits this many times as long as its last look took: 2% of a run at most
MOST = 32  # samples in a view
_SPLITS = {"train": "training", "val": "validation", "test": "test"}


class SampleLogger(Observer):
    """Shows what the model receives and what it makes of it. The view is guessed from the tensors and the loss.

    It looks at the first validation, again whenever the run has doubled in length, and at the final weights.

    Args:
        dirpath: The folder for the report.
        class_names: A name for each class. By default the dataset's `classes`, or else the numbers.
        decode: Turns a list of token ids into text, as a tokenizer's `decode` does.
        generate: Takes the module and returns new samples: a tensor with one in each row, or a list of strings.
        sample_rate: Makes signals audible, at this many values a second.
        count: The number of samples in a view.
        inputs: What the inputs are, in place of the guess.
        input_key: The key, index or attribute of the batch that holds the input. By default the largest input.
        task: What to make of targets and predictions, in place of the guess. "none" shows the inputs alone.
        layout: Where an image's channels are, in place of the guess.
        image_shape: The shape of one image, for a batch that holds images flat.
        bgr: Whether the colour channels run blue, green, red.
        value_range: The values to show as black and white, in place of the guess.
    """

    rules = (COLLAPSED_OUTPUTS,)

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        class_names: Sequence[str] | None = None,
        decode: Callable[[list[int]], str] | None = None,
        generate: Callable[[Any], Any] | None = None,
        sample_rate: int | None = None,
        count: int = 10,
        inputs: Kind | None = None,
        input_key: int | str | None = None,
        task: Job | None = None,
        layout: Literal["CHW", "HWC"] | None = None,
        image_shape: Sequence[int] | None = None,
        bgr: bool = False,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        if isinstance(class_names, str | dict):
            raise TypeError(f"class_names must be a list in the order of the classes, not {class_names!r:.60}")
        names = None if class_names is None else [str(name) for name in class_names]
        self.hints = Hints(
            inputs, input_key, task, layout, image_shape, bgr, value_range, names, decode, sample_rate, count
        )
        self.generate = generate
        _check_arguments(self.hints, generate)
        super().__init__(dirpath)

    def reset(self) -> None:
        self._album = Album(self.hints)
        self._fixed: FixedSet | None = None
        self._split: str | None = None
        """Where the fixed set comes from."""
        self._labels: Labels | None = None
        self._has_pictures = self._is_due = self._is_new_split = False
        self._training_rows = 1
        self._looked_at: int | None = None
        self._weights_seen: tuple[float, ...] | None = None
        """A sample of the weights at the latest real validation that was looked at."""
        self._rests_until = 0.0
        self._problem: str | None = None
        self._made: np.ndarray | None = None
        self._real: list[np.ndarray] = []
        self._variety = VarietyWatch()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.reset()
        super().setup(trainer, pl_module, stage)

    def before_batch(self, run: Run) -> None:
        if run.batches == 1 or (run.batches <= MOST_BATCHES and run.batch is None):
            run.watch(self)
        elif run.batches <= MOST_BATCHES:
            self._take(run, tensors(run.batch))

    def after_step(self, run: Run) -> None:
        with self._excused(run, first=True):
            if run.batches == 1:
                self._first_look(run)
            self._take(run, run.recording().batch, run.recording() if run.batches == 1 else None)
        if run.batches == 1:
            with run.attempt(COLLAPSED_OUTPUTS):
                self._first_generated(run)

    def is_resting(self, run: Run) -> bool:
        return run.batches >= MOST_BATCHES

    def close_window(self, run: Run) -> None:
        """Without validation the looks are at training data, where only pictures and text are worth following."""
        worthwhile = self.generate or self._has_pictures
        is_time = not (run.alone or run.trainer.enable_validation) and run.batches >= SOONEST
        if worthwhile and is_time and self._becomes_due(run):
            self._look(run, again=True)

    def before_eval_batch(self, run: Run) -> None:
        if run.stage == "sanity" or run.dataloader_idx or _has_samples(run):
            return
        if not run.batch_idx and self._becomes_due(run) and run.trainer.is_global_zero:
            totals = run.trainer.num_test_batches if run.stage == "test" else run.trainer.num_val_batches
            self._fixed = FixedSet(self.hints, self._labels, totals[0])
            self._is_new_split, self._split = self._split != _SPLITS[run.stage], _SPLITS[run.stage]
        if self._is_due and self._fixed is not None and self._fixed.wants(run.batch_idx):
            run.watch(self)

    def after_eval_step(self, run: Run) -> None:
        assert self._fixed
        with self._excused(run):
            self._fixed.add(run.recording())
            self._weights_seen = _weight_sample(run.module)

    def after_eval(self, run: Run) -> None:
        if self._is_due and not (run.is_last_validation and not self._is_new_split and run.trainer.state.fn == "fit"):
            self._look(run)
        self._is_due = False
        if run.trainer.state.fn != "fit":
            self._fixed = None

    def finish(self, run: Run) -> None:
        """The final weights are put through the recordings, unless the last validation has shown them."""
        if self._looked_at is not None and self._looked_at >= run.step - 1:
            self._album.forget(self._looked_at)
        self._look(run, last=True, again=self._weights_seen != _weight_sample(run.module))
        self._fixed, self._real = None, []

    def describe(self, run: Run) -> None:
        if self._album.views() or self._problem:
            run.record.sections["samples"] = {"views": self._album.views(), "problem": self._problem}

    def _first_look(self, run: Run) -> None:
        """Wrong arguments surface here, on all ranks and before any time is spent on training."""
        if (task := run.find_task()) and task.classes:
            self._labels = Labels(task.sources, task.classes)
        reading = read(run.recording(), self.hints)
        self._training_rows = len(reading.samples)
        self._album.hints = replace(self.hints, class_names=_class_names(run, reading, self.hints))
        self._has_pictures = reading.form.kind in ("image", "signal") or self.hints.decode is not None
        self._show(run, self._album.add_inputs(reading, "training"))

    def _first_generated(self, run: Run) -> None:
        if self.generate is None:
            raise Skip("SampleLogger was given no generate")
        self._made = generated(run.module, self.generate)
        real = real_like(self._made, run.recording().batch)
        self._real += [] if real is None else [real]
        self._show(run, self._album.add_generated(self._made, real, run.step))

    def _take(self, run: Run, batch: dict[str, Tensor], recording: Recording | None = None) -> None:
        """Training batches stand in until a validation has run."""
        if self._made is not None and (real := real_like(self._made, batch)) is not None:
            self._real.append(real)
        validates = run.trainer.enable_validation
        if recording and run.trainer.is_global_zero and not (validates and byte_size(batch.values()) > MOST_BYTES):
            self._fixed, self._split = FixedSet(self.hints, None), "training"
        if (
            self._fixed
            and self._split == "training"
            and (recording or not validates)
            and self._fixed.wants(run.batches - 1)
        ):
            with self._excused(run):
                self._fixed.store(batch, recording)

    def _becomes_due(self, run: Run) -> bool:
        before = self._looked_at
        is_time = before is None or (
            run.step >= max(2 * before, before + SOONEST) and time.monotonic() >= self._rests_until
        )
        self._is_due = is_time or run.is_last_validation
        self._looked_at = run.step if self._is_due else before
        return self._is_due

    def _look(self, run: Run, *, last: bool = False, again: bool = False) -> None:
        """`again` runs the recordings with the present weights, where no real validation has just done so."""
        began, step = time.monotonic(), None if last else run.step
        if self._fixed is not None:
            with self._excused(run):
                self._show(run, self._outputs(run, self._fixed, step, again))
        if self.generate is not None:
            with run.attempt(COLLAPSED_OUTPUTS):
                made = generated(run.module, self.generate)
                real = np.concatenate(self._real) if self._real and self._real[0].shape[1:] == made.shape[1:] else None
                run.report(self._variety.judge(made, real, run.step, last=last))
                self._show(run, self._album.add_generated(made, real, step))
        self._rests_until = began + self.quiet * THRIFT * (time.monotonic() - began)

    def _outputs(self, run: Run, fixed: FixedSet, step: int | None, again: bool) -> list[View]:
        reading, split = fixed.reading, str(self._split)
        try:
            reading = fixed.read_again() if again else reading
        except Skip:
            if reading is None:
                raise
            step = self._looked_at  # the latest real validation stays the latest look
        if reading is None:
            return []
        if reading.job == "classification" and reading.form.kind in ("image", "signal"):
            shown, worst = self._album.choose(reading)
            fixed.add_saliency(shown + worst, self._training_rows)
        inputs = self._album.add_inputs(reading, split) if self._is_new_split else []
        self._is_new_split = False
        return inputs + self._album.add_outputs(reading, split, step)

    def _show(self, run: Run, views: list[View]) -> None:
        loggers.log_views(run.trainer, views, run.step)

    @contextmanager
    def _excused(self, run: Run, *, first: bool = False) -> Iterator[None]:
        """No rule stands for the views, so why one is missing goes into their own section."""
        try:
            yield
        except Exception as error:
            self._problem = str(error) if isinstance(error, Skip) else f"{type(error).__name__}: {error}"
            if first or not isinstance(error, UsageError):  # later, only rank 0 is here, and the run is worth keeping
                run.absorb(error, ())


def _weight_sample(module: Any) -> tuple[float, ...]:
    """Enough to tell that the weights were trained on, restored or averaged."""
    weights = [part for each in trainable(module).values() if (part := local(each)).untyped_storage().nbytes()]
    return tuple(sample(each).sum().item() for each in weights[:1] + weights[-1:])


def _has_samples(run: Run) -> bool:
    """A later `validate` or `test` adds to the fit's report, and leaves its samples."""
    return run.trainer.state.fn != "fit" and "samples" in run.record.sections


def _class_names(run: Run, reading: Reading, hints: Hints) -> Sequence[str] | None:
    if hints.class_names is not None:
        if len(hints.class_names) < reading.classes:
            raise UsageError(f"class_names has {len(hints.class_names)} names for {reading.classes} classes.")
        return hints.class_names
    dataset = getattr(run.trainer.train_dataloader, "dataset", None)
    names = getattr(getattr(dataset, "dataset", dataset), "classes", None)  # through a Subset
    return [str(name) for name in names] if isinstance(names, list | tuple) and len(names) == reading.classes else None


def _check_arguments(hints: Hints, generate: Any) -> None:
    for name, valid in (("inputs", get_args(Kind)), ("task", get_args(Job)), ("layout", ("CHW", "HWC"))):
        if (value := getattr(hints, name)) not in (None, *valid):
            raise ValueError(unknown(name, str(value), valid))
    for name, function in (("decode", hints.decode), ("generate", generate)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r:.60}")
    if not (isinstance(hints.count, int) and 1 <= hints.count <= MOST):
        raise ValueError(f"count must be a whole number from 1 to {MOST}, not {hints.count!r}")
    if hints.sample_rate is not None and not (isinstance(hints.sample_rate, int) and hints.sample_rate > 0):
        raise ValueError(f"sample_rate must be a positive whole number of Hz, not {hints.sample_rate!r}")
    if (span := hints.value_range) is not None and not (len(span) == 2 and -math.inf < span[0] < span[1] < math.inf):
        raise ValueError(f"value_range must be (low, high), not {span!r}")
    if (shape := hints.image_shape) is not None and not (len(shape) in (2, 3) and min(shape) > 0):
        raise ValueError(f"image_shape must be (height, width), with the channels before or after, not {shape!r}")
