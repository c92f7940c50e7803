"""What the model makes of batches that were put aside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.findings import Skip
from lightning_hacks.measure.nests import map_tensors
from lightning_hacks.measure.replay import Stage, replay
from lightning_hacks.measure.sandbox import undisturbed
from lightning_hacks.measure.task import infer_task

MAX_SCORES = 64  # outputs of one sample that are compared with its label


class Answers(NamedTuple):
    labels: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    """[labels, outputs]"""
    samples: int


def answers(module: Any, batches: Sequence[Any], step: Stage) -> Answers:
    """The labels that count in `batches`, beside the model's answers in eval mode."""
    found, samples = [], 0
    with undisturbed(module):
        for batch in batches:
            task = infer_task(replay(module, batch, "val", step=step))
            scores = task.prediction.movedim(1, -1)[..., :MAX_SCORES] if task.kind == "multiclass" else task.prediction
            if task.predicted().numel() != task.labels().numel():
                raise Skip("the predictions and targets differ in shape")
            samples += len(task.prediction)
            counted = task.counted().flatten()
            labels, predicted = (each.flatten()[counted] for each in (task.labels(), task.predicted()))
            found.append((labels, predicted, scores.reshape(len(counted), -1)[counted].float()))
    if not found:
        raise Skip("the batches are too large to keep for a second look")
    return Answers(labels=_joined(found, 0), predicted=_joined(found, 1), scores=_joined(found, 2), samples=samples)


def _joined(found: list[tuple[Tensor, Tensor, Tensor]], field: int) -> np.ndarray:
    values = torch.cat([each[field] for each in found])
    return (values.float() if values.is_floating_point() else values).cpu().numpy()


def reaches_model(module: Any, batch: Any, name: str, position: Sequence[int]) -> bool:
    """Whether the model sees this position of each sample. The step may cut the target out of its table itself."""

    def altered(path: str, tensor: Tensor) -> Tensor:
        if path == name and all(index < size for index, size in zip(position, tensor.shape[1:])):
            tensor = tensor.clone()
            column = tensor[(slice(None), *position[: tensor.ndim - 1])]
            column.copy_(column == 0)
        return tensor

    with undisturbed(module, seed=0):
        before = replay(module, batch).entries
    with undisturbed(module, seed=0):
        after = replay(module, map_tensors(batch, altered)).entries
    return not all(torch.equal(one.tensor, other.tensor) for one, other in zip(before, after))
