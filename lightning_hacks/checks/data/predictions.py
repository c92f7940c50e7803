"""What the model made of a batch, and which of the batch's values it saw."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_hacks.core.findings import Skip
from lightning_hacks.watch.arrays import to_array
from lightning_hacks.watch.probe import probe
from lightning_hacks.watch.recording import Recording
from lightning_hacks.watch.task import Task

MAX_SCORES = 64  # outputs of one sample that are compared with its label
MAX_LABELS = 1 << 14  # of one batch, which masks exceed


class Answers(NamedTuple):
    labels: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    """[labels, outputs]"""
    samples: int


def answers(task: Task) -> Answers:
    """The labels that count in one batch, beside the model's answers."""
    if task.predicted().numel() != task.labels().numel():
        raise Skip("the predictions and targets differ in shape")
    scores = task.prediction.movedim(1, -1)[..., :MAX_SCORES] if task.kind == "multiclass" else task.prediction
    counted = task.counted().flatten()
    columns = task.labels().flatten(), task.predicted().flatten(), scores.reshape(len(counted), -1)
    stride = math.ceil(len(counted) / MAX_LABELS)
    if stride > 1:  # the same places in each sample's mask
        counted = counted & (
            torch.arange(len(counted), device=counted.device) % (len(counted) // len(scores)) % stride == 0
        )
    labels, predicted, outputs = (to_array(each[counted]) for each in columns)
    return Answers(labels, predicted, outputs, len(scores))


def joined(parts: Sequence[Answers]) -> Answers:
    labels, predicted, scores, samples = zip(*parts)
    return Answers(np.concatenate(labels), np.concatenate(predicted), np.concatenate(scores), sum(samples))


def reaches_model(recording: Recording, name: str, position: Sequence[int]) -> bool:
    """Whether the model sees this position of each sample. The step may cut the target out of its table itself."""
    entering = [entry.value for entry in recording.entries if name in entry.sources]
    altered = recording.batch[name].clone()
    if not entering or any(index >= size for index, size in zip(position, altered.shape[1:])):
        return False
    place: Any = (slice(None), *position[: altered.ndim - 1])
    altered[place] = (altered[place] == 0).to(altered.dtype)
    return not all(map(torch.equal, probe(recording, entering), probe(recording, entering, {name: altered})))
