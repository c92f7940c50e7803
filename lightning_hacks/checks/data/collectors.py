"""What the audit holds while batches go by."""

import math

import torch
from torch import Tensor

from lightning_hacks.checks.data.rules.labels import LABEL_ORDER, ORDER_BATCHES, judge_order
from lightning_hacks.checks.data.rules.rows import Layout, Rows
from lightning_hacks.checks.data.rules.tables import spaced
from lightning_hacks.checks.data.sampling import SHARES, Sample, labels_of
from lightning_hacks.checks.inputs.rules.values import LayerInput
from lightning_hacks.core.findings import Finding, Verdict
from lightning_hacks.engine.run import Run

FOLLOWED_ROWS = 128  # of training, followed into the model
VAL_BATCHES, VAL_RECORDINGS = 32, 8  # sampled evenly from the first validation
ORDER_LABELS = 8192  # the latest labels are kept while their order is undecided


class Split:
    """A sample of one split's batches, and of what enters the first layers. `rows` takes the sample's place."""

    def __init__(self) -> None:
        self.sample: Sample | None = None
        self.collecting = True
        self.latest: int | None = None
        """The index of the latest batch that was taken: before its step if it can be, or else from the recording."""
        self.rows: Rows | None = None
        self.layer_inputs: dict[str, LayerInput] = {}

    def read(self, batches: float) -> Rows:
        assert self.sample
        sample, self.sample, self.collecting = self.sample, None, False
        self.rows = sample.read(batches)
        return self.rows


class TrainingSplit(Split):
    """The first batches of an epoch."""

    def wants_layer_inputs(self, run: Run) -> bool:
        return run.probing and min((len(each.values) for each in self.layer_inputs.values()), default=0) < FOLLOWED_ROWS

    def take(self, run: Run, batch: dict[str, Tensor]) -> None:
        self.latest, batches = run.batch_idx, run.trainer.num_training_batches
        if self.sample and self.collecting:
            self.sample.add(batch, run.batch_idx, int(min(batches, SHARES)))
            self.collecting = not self.sample.full and run.batch_idx + 1 < batches


class ValidationSplit(Split):
    """Batches from all over the first validation."""

    def chosen(self, run: Run) -> range:
        batches = run.trainer.num_val_batches[0]
        return spaced(range(VAL_BATCHES if batches == math.inf else int(batches)), VAL_BATCHES)

    def wants_layer_inputs(self, run: Run) -> bool:
        return self.collecting and run.batch_idx in spaced(self.chosen(run), VAL_RECORDINGS)

    def take(self, run: Run, batch: dict[str, Tensor]) -> None:
        if self.sample and self.latest != run.batch_idx:
            self.latest = run.batch_idx
            self.sample.add(batch, run.batch_idx, len(self.chosen(run)))


class LabelHistory:
    """The latest training labels, on their device, for as long as their order is undecided."""

    def __init__(self) -> None:
        self.is_open = False
        self.batches: list[Tensor] = []
        self._batch_size = 1

    def add(self, layout: Layout, batch: dict[str, Tensor]) -> None:
        if self.is_open and (labels := labels_of(layout, batch)) is not None:
            self.batches.append(labels)
            self._batch_size = max(self._batch_size, len(labels))

    def judge(self, *, whole: bool, last: bool) -> Verdict:
        served = torch.cat(self.batches)[-max(ORDER_LABELS, ORDER_BATCHES * self._batch_size) :]
        verdict = judge_order(served.nan_to_num().cpu().numpy(), self._batch_size, whole)
        self.is_open = not (last or isinstance(verdict, Finding) or (whole and verdict == LABEL_ORDER.passed()))
        self.batches = [served] if self.is_open else []
        return verdict
