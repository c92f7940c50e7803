"""From the trace of one step to its samples: what went in, what came out, and what should have."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.findings import Skip, UsageError, unknown
from lightning_hacks.measure.nests import tensors
from lightning_hacks.measure.samples.forms import Form, Hints, Job, correlation, guess_form, to_array
from lightning_hacks.measure.task import Task, infer_task
from lightning_hacks.measure.trace import Trace

IGNORED = -1
"""The label of what the loss leaves out."""


@dataclass
class Sample:
    """`error` ranks the samples from best to worst, and is 0 where every label is right."""

    input: np.ndarray
    target: Any = None
    prediction: Any = None
    confidence: float | None = None
    error: float = 0.0
    saliency: np.ndarray | None = None


@dataclass
class Reading:
    """The samples of one or more batches. `source` names the batch tensor that the inputs were made from."""

    source: str
    form: Form
    job: Job = "none"
    classes: int = 0
    target_form: Form | None = None
    samples: list[Sample] = field(default_factory=list)


def read(trace: Trace, hints: Hints, like: Reading | None = None) -> Reading:
    """`like` is a reading of an earlier batch from the same loader, whose guesses are kept."""
    source, tensor, op = model_input(trace, hints)
    values = to_array(tensor)
    if hints.image_shape and (size := math.prod(hints.image_shape)) != values[0].size:
        raise UsageError(f"image_shape has {size} values, and a sample has {values[0].size} in {source}.")
    form = like.form if like else guess_form(values, hints, op)
    reading = Reading(source, form, samples=[Sample(each) for each in form.arrange(values)])
    if hints.task != "none" and (task := _labelled_task(trace, len(values))):
        if task.kind == "regression":
            _add_values(reading, task, hints, like)
        else:
            _add_labels(reading, task, hints)
    return reading


def model_input(trace: Trace, hints: Hints) -> tuple[str, Tensor, str]:
    """The name of the main input, its values as the first layer gets them, and that layer's function.

    Where the model has cut the input up before that layer, as into patches, the values are the batch's own.
    """
    batch = {name: each for name, each in tensors(trace.batch).items() if _is_plain(each)}
    entered = {name for entry in trace.entries for name in entry.sources}
    names = [name for name in batch if name in entered] or list(batch)
    if hints.input_key is not None:
        names = [name for name in batch if name.endswith((f"[{hints.input_key!r}]", f".{hints.input_key}"))]
        names = names or [name for name in batch if name == hints.input_key]
        if not names:
            raise UsageError(unknown("input_key", str(hints.input_key), batch))
    if not names:
        raise Skip("the batch holds no dense tensor")
    source = max(names, key=lambda name: batch[name].numel())
    given = batch[source]
    for entry in trace.entries:
        if source in entry.sources and _is_plain(entry.tensor) and len(entry.tensor) == len(given):
            if entry.op.startswith(("conv", "embedding")) or entry.tensor.shape == given.shape:
                return source, entry.tensor, entry.op
            flattened = entry.tensor.ndim == 2 and entry.tensor.numel() == given.numel()
            if flattened and correlation(to_array(entry.tensor[:16]), to_array(given[:16])) > 0.5:
                return source, entry.tensor.reshape(given.shape), ""
    return source, given, ""


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.ndim > 0 and tensor.numel() > 0


def _labelled_task(trace: Trace, count: int) -> Task | None:
    """The task, if its targets come from the data and can be dealt out to `count` samples."""
    try:
        task = infer_task(trace)
    except Skip:
        return None
    labels = task.labels()
    paired = labels.ndim and labels.numel() and labels.numel() == task.predicted().numel()
    return task if task.sources and paired and len(labels) % count == 0 else None


def _add_values(reading: Reading, task: Task, hints: Hints, like: Reading | None) -> None:
    count = len(reading.samples)
    target = to_array(task.target.float())
    target = target if len(target) == count and target.ndim > 1 else target.reshape(count, -1)
    prediction = to_array(task.prediction).reshape(target.shape)
    first = reading.samples[0].input
    if like and like.target_form:
        form = like.target_form
    elif target.ndim == 2 and target[0].size == first.size and reading.form.kind == "image":
        channels_last = reading.form.channels_last
        form = Form("image", channels_last, first.shape if channels_last else (first.shape[2], *first.shape[:2]))
    else:
        form = guess_form(target, Hints(layout=hints.layout, image_shape=hints.image_shape))
        if form.kind == "table" and reading.form.kind == "signal" and target[0].size > 4:  # a forecast
            form = Form("signal")
    reading.job = "reconstruction" if form.kind in ("image", "signal") else "regression"
    if hints.task in ("reconstruction", "regression") and hints.task != reading.job:
        reading.job = hints.task
        form = Form("table") if hints.task == "regression" else Form("signal")
    reading.target_form = form
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.square(prediction - target).reshape(count, -1).mean(1), nan=math.inf)
    for sample, *values in zip(reading.samples, form.arrange(target), form.arrange(prediction), errors.tolist()):
        sample.target, sample.prediction, sample.error = values


def _add_labels(reading: Reading, task: Task, hints: Hints) -> None:
    count = len(reading.samples)
    target = to_array(task.labels().masked_fill(~task.counted(), IGNORED))
    shape = target.shape if len(target) == count and target.ndim > 1 else (count, -1)
    target, prediction = target.reshape(shape), to_array(task.predicted()).reshape(shape)
    reading.job, reading.classes = _job(reading, task, target, hints), task.classes or 0
    if reading.job == "segmentation":
        target, prediction = (_masks(each, reading, task) for each in (target, prediction))
        reading.classes = max(reading.classes, int(target.max()) + 1, int(prediction.max()) + 1)
    else:
        target, prediction = target.reshape(count, -1), prediction.reshape(count, -1)
    counted = (target != IGNORED).reshape(count, -1)
    errors = ((target != prediction).reshape(count, -1) & counted).sum(1) / np.maximum(counted.sum(1), 1)
    for sample, *values in zip(reading.samples, target, prediction, errors.tolist()):
        sample.target, sample.prediction, sample.error = values
    if reading.job == "classification" and target.shape[1] == 1:
        for sample, confidence in zip(reading.samples, _confidences(task).tolist()):
            sample.confidence = confidence if math.isfinite(confidence) else None
            sample.error *= sample.confidence or 1.0


def _job(reading: Reading, task: Task, target: np.ndarray, hints: Hints) -> Job:
    first = reading.samples[0].input
    is_map = reading.form.kind == "image" and (target.ndim > 2 or target[0].size == math.prod(first.shape[:2]))
    if hints.task in ("classification", "tokens"):
        return hints.task
    if target[0].size == 1:
        return "classification"
    if is_map or (hints.task == "segmentation" and target.ndim > 2):
        return "segmentation"
    return "classification" if task.kind == "binary" else "tokens"


def _masks(labels: np.ndarray, reading: Reading, task: Task) -> np.ndarray:
    """As [n, height, width]. Of several binary masks, a pixel takes the number of the first that covers it."""
    if labels.ndim == 2:
        return labels.reshape(len(labels), *reading.samples[0].input.shape[:2])
    if task.kind == "binary" and labels.ndim > 3:
        axis = -1 if labels.shape[-1] < labels.shape[1] else 1
        labels = (labels.argmax(axis) + 1) * labels.max(axis)
    return labels[:, labels.shape[1] // 2] if labels.ndim > 3 else labels


def _confidences(task: Task) -> Tensor:
    """The probability that the model gives to each of its own predictions."""
    scores = task.prediction.float()
    if task.kind == "binary":
        chance = (scores if task.loss == "binary_cross_entropy" else scores.sigmoid()).flatten()
        return torch.maximum(chance, 1 - chance)
    normalised = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all())
    return (scores if normalised else scores.softmax(1)).amax(1).flatten()
