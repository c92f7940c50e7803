"""What kind of problem a step solves, with its predictions and targets, read from a trace."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_hacks.findings import Skip
from lightning_hacks.measure.nests import tensors
from lightning_hacks.measure.trace import Comparison, Trace

Kind = Literal["multiclass", "binary", "regression"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "multi_margin_loss"), "multiclass"),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), "binary"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"), "regression"),
}
_PLAIN_LOSSES = {
    "multiclass": ("cross_entropy",),
    "binary": ("binary_cross_entropy_with_logits",),
    "regression": ("mse_loss", "l1_loss"),
}
SAME = 0.02  # two losses this close are the same formula; bfloat16 agrees to about 1%


@dataclass
class Task:
    """The step's main comparison of predictions and targets, detached.

    For "multiclass", `prediction` has its classes on axis 1, as `F.cross_entropy` wants them, and `target` holds
    indices or, for soft labels, probabilities. "binary" covers several labels or a mask per sample too.
    """

    kind: Kind
    prediction: Tensor
    target: Tensor
    sources: frozenset[str]
    """The batch tensors that the target came from. Empty where the step makes it up, as contrastive losses do."""
    loss: str | None
    """The name of the torch loss that is used or that a hand-written one equals; None for any other formula."""
    whole: bool = False
    """Whether the step's loss is the unweighted mean of `loss` and nothing else, so that `chance` applies to it."""
    ignore_index: int = -100

    @property
    def classes(self) -> int | None:
        return {"multiclass": self.prediction.shape[1:2], "binary": [2], "regression": [None]}[self.kind][0]

    def labels(self) -> Tensor:
        """The targets, as class indices for a classifier."""
        if self.kind == "multiclass":
            return self.target.argmax(1) if self.target.is_floating_point() else self.target.long()
        return (self.target > 0.5).long() if self.kind == "binary" else self.target

    def predicted(self) -> Tensor:
        """The predictions, in the form of `labels`."""
        if self.kind == "multiclass":
            return self.prediction.argmax(1)
        threshold = 0.5 if self.loss == "binary_cross_entropy" else 0.0
        return (self.prediction > threshold).long() if self.kind == "binary" else self.prediction

    def counted(self) -> Tensor:
        """Which of `labels` the loss does not ignore."""
        labels = self.labels()
        return labels != self.ignore_index if self.kind == "multiclass" else torch.ones_like(labels, dtype=torch.bool)

    def chance(self) -> float | None:
        """What `loss` gives for a uniform guess or, in regression, for the best constant on this batch."""
        if self.classes:
            return math.log(self.classes) if self.loss not in (None, "multi_margin_loss") else None
        if self.loss not in ("mse_loss", "l1_loss", "smooth_l1_loss") or self.target.numel() < 2:
            return None
        target = torch.atleast_1d(self.target.float()).cpu()  # deterministic mode refuses a median on CUDA
        constant = target.median(0).values if self.loss == "l1_loss" else target.mean(0)
        return getattr(F, self.loss)(constant.expand_as(target), target).item()


def infer_task(trace: Trace) -> Task:
    """`find_task` for a check that cannot do without one."""
    if (task := find_task(trace)) is None:
        raise Skip("the step's predictions and targets could not be told")
    return task


def find_task(trace: Trace) -> Task | None:
    """The comparison that best stands for the step: one with real labels, and of those the one that is the loss."""
    tasks = [_from_call(call, trace) for call in trace.losses if call.op in _KINDS and call.prediction.ndim]
    if not any(task.sources for task in tasks):
        explained = any(task.whole for task in tasks)  # then an index into the outputs, such as an action, is no label
        tasks += [task for task in _from_hand_written(trace) if task.whole or not explained]
    return max(tasks, key=lambda task: (bool(task.sources), task.whole), default=None)


def _from_call(call: Comparison, trace: Trace) -> Task:
    kind, prediction, target = _KINDS[call.op], call.prediction.detach(), call.target.detach()
    if kind == "multiclass" and prediction.ndim == 1:
        prediction, target = prediction[None], target[None]
    unweighted = call.options.get("weight") is None and call.options.get("pos_weight") is None
    whole = unweighted and call.options.get("reduction") != "sum" and _is_the_loss(call.value.mean(), trace)
    return Task(kind, prediction, target, call.sources, call.op, whole, call.options.get("ignore_index", -100))


def _from_hand_written(trace: Trace) -> Iterator[Task]:
    """Guess from the shapes of what meets after the last layer, then test the guess against the plain losses."""
    if trace.last_output is None:
        return
    batch = tensors(trace.batch)
    meetings = sorted(trace.meetings, key=lambda meeting: meeting.sources <= trace.inputs)  # targets before masks
    for meeting in meetings:
        for target in [*(batch[name] for name in meeting.sources - trace.inputs), meeting.target]:
            if task := _guess(meeting, trace.last_output.detach(), target.detach().to(trace.last_output.device)):
                yield _identified(task, trace)
                break


def _guess(meeting: Comparison, output: Tensor, target: Tensor) -> Task | None:
    if meeting.op in ("sub", "rsub") and meeting.target.is_floating_point():
        return Task("regression", meeting.prediction.detach(), meeting.target.detach(), meeting.sources, None)
    if not target.ndim or not target.numel():
        return None
    if target.numel() == output.numel() and bool(((target == 0) | (target == 1)).all()):
        target = target.reshape(output.shape).float()
        one_hot = output.ndim == 2 and output.shape[1] > 1 and bool((target.sum(1) == 1).all())
        return Task("multiclass" if one_hot else "binary", output, target, meeting.sources, None)
    if target.is_floating_point() or target.dtype is torch.bool or output.ndim < 2:
        return None
    for scores in (output.movedim(-1, 1), output):
        shape = (len(scores), *scores.shape[2:])
        if target.squeeze().shape == tuple(n for n in shape if n != 1) and target.max() < scores.shape[1]:
            labels = target.reshape(shape).long()
            return Task("multiclass", scores, labels.masked_fill(labels < 0, -100), meeting.sources, None)
    return None


def _identified(task: Task, trace: Trace) -> Task:
    for name in _PLAIN_LOSSES[task.kind]:
        if _is_the_loss(getattr(F, name)(task.prediction.float(), task.target), trace):
            return replace(task, loss=name, whole=True)
    return task


def _is_the_loss(value: Tensor, trace: Trace) -> bool:
    """A validation step often logs its loss and returns nothing."""
    logged = [each for each in trace.logged.values() if isinstance(each, Tensor) and each.numel() == 1]
    candidates = logged if trace.loss is None else [trace.loss]
    return any(math.isclose(value.item(), each.item(), rel_tol=SAME) for each in candidates)
