"""What a model scores by ignoring its input, from the first few batches."""

import math
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F

from lightning_hacks.checks.curves.rules.context import Chance
from lightning_hacks.watch.task import Task

SKILL = 0.05  # share of the loss that is saved by giving each sample its own prediction instead of its neighbour's
PLAIN_SKILL = 3 * SKILL  # the same in a single batch, with a margin for its noise
FEWEST = 3  # batches from which the skill is averaged, and the scatter of a regression's chance is estimated
NEAR = 0.3  # of chance; about twice the error of its estimate from the first batches


class ChanceEstimate:
    """Pools the targets of the batches that it is shown."""

    def __init__(self) -> None:
        self.classes: int | None = None
        self.counts: np.ndarray | None = None
        """For each output, how often each class was the target."""
        self.spreads: list[float] = []
        self.meaning = ""
        self.skills: list[float] = []
        self._estimate: Chance | None = None

    def add(self, task: Task) -> None:
        if not task.whole or (chance := task.chance()) is None:
            return
        self.classes, rows = task.classes, len(task.target)
        if task.classes:
            counts = _class_counts(task)
            self.counts = counts + (self.counts if self.counts is not None and self.counts.shape == counts.shape else 0)
        elif rows > 1 and math.isfinite(chance):
            is_squared = task.loss == "mse_loss"
            self.spreads.append(chance * (rows / (rows - 1)) ** (1 if is_squared else 0.5))
            self.meaning = "the variance of the targets" if is_squared else "the loss of the best constant"
        self._estimate = self._estimated()
        self.skills.append(_skill(task.excerpt()))

    def levels(self) -> list[Chance]:
        """The exact level first. An estimated one is left out while the model is seen to use its input."""
        exact = [Chance(math.log(self.classes), 0.0, f"chance for {self.classes} classes")] if self.classes else []
        uses_input = bool(self.skills) and (fmean(self.skills[-FEWEST:]) > SKILL or self.skills[-1] > PLAIN_SKILL)
        estimated = None if uses_input else self._estimate
        is_distinct = estimated and not (exact and estimated.value > (1 - SKILL) * exact[0].value)
        return [*exact, estimated] if estimated and is_distinct else exact

    def rough(self) -> float | None:
        """What the best constant scores, however uncertain."""
        return self._estimate.value if self._estimate else None

    def is_near(self, loss: float) -> bool:
        return bool((rough := self.rough()) and abs(loss / rough - 1) < NEAR)

    def _estimated(self) -> Chance | None:
        if self.counts is not None and (total := self.counts.sum(1)).all():
            shares = self.counts / total[:, None]
            surprise = -np.log(np.where(shares > 0, shares, 1))
            entropy, square = (shares * surprise).sum(1), (shares * surprise**2).sum(1)
            unseen = ((shares > 0).sum(1) - 1) / (2 * total)  # the Miller-Madow correction
            value = min(float((entropy + unseen).mean()), math.log(shares.shape[1]))
            return Chance(value, math.sqrt(max(0, ((square - entropy**2) / total).mean())), "the entropy of the labels")
        if len(self.spreads) >= FEWEST:
            error = np.std(self.spreads, ddof=1) / math.sqrt(len(self.spreads))
            return Chance(float(np.mean(self.spreads)), float(error), self.meaning)
        return None


def _class_counts(task: Task) -> np.ndarray:
    if task.kind == "multiclass":
        return torch.bincount(task.labels()[task.counted()], minlength=task.classes or 0)[None].cpu().numpy()
    labels = task.labels() if task.target.ndim == 2 else task.labels().reshape(-1, 1)
    positive = labels.sum(0).cpu().numpy()
    return np.stack([len(labels) - positive, positive], axis=1)


def _skill(task: Task) -> float:
    """A model that ignores its input scores the same when the predictions are handed to the wrong samples."""
    if len(task.prediction) < 2 or task.prediction.shape[0] != task.target.shape[0]:
        return 0.0
    prediction = task.prediction.float()
    options = {"ignore_index": task.ignore_index} if task.kind == "multiclass" else {}
    target = task.target.float() if task.target.is_floating_point() else task.target
    if task.kind != "multiclass" and prediction.shape != target.shape:
        return 0.0
    own, other = (getattr(F, str(task.loss))(each, target, **options) for each in (prediction, prediction.roll(1, 0)))
    return float((1 - own / other).nan_to_num(0, 0, 0))
