"""What the model makes of batches that were put aside."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.findings import Skip
from lightning_hacks.measure.arrays import to_array
from lightning_hacks.measure.nests import map_tensors
from lightning_hacks.measure.replay import Stage, replay
from lightning_hacks.measure.sandbox import undisturbed
from lightning_hacks.measure.task import Task, infer_task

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


def replayed(module: Any, batches: Sequence[Any], step: Stage) -> list[Answers]:
    """The answers to `batches` in eval mode."""
    with undisturbed(module):
        return [answers(infer_task(replay(module, batch, "val", step=step))) for batch in batches]


def joined(parts: Sequence[Answers]) -> Answers:
    labels, predicted, scores, samples = zip(*parts)
    return Answers(np.concatenate(labels), np.concatenate(predicted), np.concatenate(scores), sum(samples))


def reaches_model(module: Any, batch: Any, name: str, position: Sequence[int]) -> bool:
    """Whether the model sees this position of each sample. The step may cut the target out of its table itself."""

    def altered(path: str, tensor: Tensor) -> Tensor:
        if path == name and all(index < size for index, size in zip(position, tensor.shape[1:])):
            tensor = tensor.clone()
            place: Any = (slice(None), *position[: tensor.ndim - 1])
            column = tensor[place]
            column.copy_(column == 0)
        return tensor

    with undisturbed(module, seed=0):
        before = replay(module, batch).entries
    with undisturbed(module, seed=0):
        after = replay(module, map_tensors(batch, altered)).entries
    return not all(torch.equal(one.tensor, other.tensor) for one, other in zip(before, after))
