"""Balance, order, repeats, leaks and shortcuts, from a sample of the first epoch and the first validation."""

import math
from collections import Counter
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lightning_hacks.callbacks.observer import Observer
from lightning_hacks.findings import Finding, Skip
from lightning_hacks.measure.answers import Answers, answers, joined, reaches_model, replayed
from lightning_hacks.measure.arrivals import add_arrivals
from lightning_hacks.measure.nests import tensors
from lightning_hacks.measure.replay import Stage
from lightning_hacks.measure.rows import MIN_BATCHES, Layout, Sample, Shelf, find_layout
from lightning_hacks.measure.task import Task
from lightning_hacks.rules.data import labels, noise, shortcuts
from lightning_hacks.rules.data.inputs import Arrival
from lightning_hacks.rules.data.labels import CLASS_IMBALANCE, LABEL_ORDER
from lightning_hacks.rules.data.leaks import SPLIT_LEAK, judge_leak
from lightning_hacks.rules.data.noise import LABEL_NOISE
from lightning_hacks.rules.data.preprocessing import PREPROCESSING_MISMATCH, judge_mismatch
from lightning_hacks.rules.data.repeats import REPEATED_BATCH, Serving, judge_repeats
from lightning_hacks.rules.data.rows import Rows
from lightning_hacks.rules.data.shortcuts import LABEL_SHORTCUT
from lightning_hacks.run import Run

REPLAYED_ROWS = 128  # of each split, followed into the model
VAL_BATCHES, VAL_REPLAYS = 32, 8  # sampled evenly from the first validation
ORDER_LABELS = 8192  # the latest labels are kept while their order is undecided
MIN_STEPS = 50  # before which an untrained model is not held against the data
LONG_RUN = 2048  # steps; from here the model is judged at each probe, and not only at the end
_NO_LABEL = "the batch has no single label for each sample"
# A model with one of these faults fails to learn whatever its labels are.
_BROKEN = ("input-constant", "non-finite", "batch-mixing", "degenerate-norm", "loss-broadcast", "not-optimized")


class _Split:
    """What is collected from one split, and then what was read from it."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sample: Sample | None = None
        self.collecting = True
        self.rows: Rows | None = None
        self.arrivals: dict[str, Arrival] = {}
        self.shelf = Shelf()
        self.answers: list[Answers] = []
        """Noted as validation runs, where its batches are too large for the shelf."""
        self.answered_at = 0

    def latest_answers(self, module: Any) -> Answers | None:
        parts = self.answers or replayed(module, self.shelf.batches, self.stage)
        return joined(parts) if parts else None


class DataAudit(Observer):
    """Audits the data as it is served. It never touches the loaders, and its memory does not grow with the dataset.

    Args:
        dirpath: The folder for the report. By default, `hacks/` in the logger's folder.
    """

    rules = (
        CLASS_IMBALANCE,
        LABEL_ORDER,
        REPEATED_BATCH,
        SPLIT_LEAK,
        PREPROCESSING_MISMATCH,
        LABEL_SHORTCUT,
        LABEL_NOISE,
    )

    def reset(self) -> None:
        self._train, self._val = _Split("train"), _Split("val")
        self._layout: Layout | None = None
        self._serving = Serving()
        self._epoch: int | None = None
        """The epoch that is being sampled, for as long as any batch of it is wanted."""
        self._order: list[torch.Tensor] | None = None
        self._batch_size = 1
        self._counts: Counter[int] = Counter()
        self._may_warn = self._warned = self._lopsided = self._unrelated = self._compared = False

    def begin(self, run: Run) -> None:
        self.reset()
        self._epoch, self._serving = run.trainer.current_epoch, _serving(run.trainer.train_dataloader)

    def before_batch(self, run: Run) -> None:
        if self._epoch is None:
            return
        if self._layout is None:
            self._start(run)
        train = self._train
        if run.trainer.current_epoch != self._epoch or not (train.collecting or self._order is not None):
            self._epoch, train.collecting = None, False
            return
        assert self._layout
        found = tensors(run.batch)
        if self._order is not None and (served := self._layout.labels(found)) is not None:
            self._order.append(served)
            self._batch_size = max(self._batch_size, len(served))
        if train.sample and train.collecting:
            batches = run.trainer.num_training_batches
            train.sample.add(found, run.batch_idx, int(min(batches, MIN_BATCHES)))
            train.shelf.add(run.batch, found)
            if run.probing and _wanting(train.arrivals):
                self._follow(run)
            train.collecting = not train.sample.full and run.batch_idx + 1 < batches

    def is_resting(self, run: Run) -> bool:
        return self._epoch is None

    def before_eval_batch(self, run: Run) -> None:
        val = self._val
        listening = val.shelf.overflowed and (self._lopsided or self._unrelated)
        if not ((val.collecting or listening) and self._layout and run.stage == "val" and run.dataloader_idx == 0):
            return
        batches = _val_batches(run.trainer)
        stride = 1 if batches == math.inf else math.ceil(batches / VAL_BATCHES)
        turn, skipped = divmod(run.batch_idx, stride)
        if skipped or turn >= VAL_BATCHES:
            return
        if val.collecting:
            val.sample = val.sample or Sample(self._layout)
            self._sample_validation(run, val.sample, turn, math.ceil(min(batches / stride, VAL_BATCHES)))
        if listening:
            self._note_answers(run, first=turn == 0)

    def close_window(self, run: Run) -> None:
        if self._order:
            self._judge_order(run, self._order)
        train = self._train
        if train.sample and train.collecting and run.batches == MIN_BATCHES:
            with run.attempt(REPEATED_BATCH):  # early, in case the sample is slow to fill
                self._judge_repeats(run, train.sample.read(run.trainer.num_training_batches))
        self._audit(run)
        if run.probing and run.batches >= LONG_RUN:
            self._judge_model(run)

    def after_eval(self, run: Run) -> None:
        val = self._val
        if val.sample:
            sample, val.sample, val.collecting = val.sample, None, False
            with run.attempt(SPLIT_LEAK):
                val.rows = sample.read(_val_batches(run.trainer))
        self._audit(run)

    def finish(self, run: Run) -> None:
        self._train.collecting = False
        self._audit(run)
        if run.batches >= MIN_STEPS:
            self._judge_model(run)
        if self._layout and not self._compared:
            run.report(rule.skipped("no validation ran") for rule in (SPLIT_LEAK, PREPROCESSING_MISMATCH))
        self.reset()

    def _start(self, run: Run) -> None:
        epoch = run.trainer.current_epoch
        if run.batches > 1:  # the last try: lazy layers have their weights by the second batch
            self._epoch = None
        trace, task = run.trace(), _task(run)
        self._layout = layout = find_layout(trace, task, self._serving.batch_size)
        self._epoch, self._train.sample = epoch, Sample(layout)
        # Focal and weighted losses on masks are made for rare positives, and keep their outputs low on purpose.
        self._may_warn = bool(task and (layout.single_label or task.whole))
        if not (task and task.classes and task.sources):
            run.report(CLASS_IMBALANCE.skipped("the batch has no class labels"))
        if not layout.single_label:
            run.report(LABEL_ORDER.skipped(_NO_LABEL))
        elif not run.trainer.overfit_batches:
            self._order = []
        if run.trainer.overfit_batches:
            reason = "overfit_batches repeats batches on purpose"
            run.report(rule.skipped(reason) for rule in (LABEL_ORDER, REPEATED_BATCH, SPLIT_LEAK))

    def _follow(self, run: Run) -> None:
        with run.attempt(PREPROCESSING_MISMATCH):
            add_arrivals(self._train.arrivals, run.trace())
        if (task := _task(run)) and task.classes and task.sources:
            classes, counts = task.labels()[task.counted()].unique(return_counts=True)
            self._counts.update(dict(zip(classes.tolist(), counts.tolist())))

    def _sample_validation(self, run: Run, sample: Sample, turn: int, turns: int) -> None:
        found = tensors(run.batch)
        sample.add(found, run.batch_idx, turns)
        self._val.shelf.add(run.batch, found)
        if turn % math.ceil(turns / VAL_REPLAYS) == 0:
            with run.attempt(PREPROCESSING_MISMATCH):
                add_arrivals(self._val.arrivals, run.trace())

    def _note_answers(self, run: Run, first: bool) -> None:
        """In the last epoch, and each time that the run has doubled in length."""
        val, trainer = self._val, run.trainer
        if first and (run.batches >= 2 * val.answered_at or trainer.current_epoch + 1 == trainer.max_epochs):
            val.answers, val.answered_at = [], run.batches
        if val.answered_at == run.batches:
            with suppress(Skip):
                val.answers.append(answers(run.task()))

    def _judge_order(self, run: Run, batches: list[torch.Tensor]) -> None:
        served = torch.cat(batches)[-max(ORDER_LABELS, 4 * self._batch_size) :]
        verdict = labels.judge_order(
            served.nan_to_num().cpu().numpy(), self._batch_size, whole=not self._train.collecting
        )
        run.report(verdict or LABEL_ORDER.skipped("an epoch has too few batches, or too few labels of a second class"))
        decided = isinstance(verdict, Finding) or (verdict and not self._train.collecting)
        self._order = None if decided or self._epoch is None else [served]

    def _judge_repeats(self, run: Run, rows: Rows) -> None:
        if not run.trainer.overfit_batches:
            run.report(judge_repeats(rows, self._serving))

    def _audit(self, run: Run) -> None:
        """Judge each sample once it is complete, and compare the two once both are."""
        train, val = self._train, self._val
        if train.sample and not train.collecting:
            sample, train.sample = train.sample, None
            with run.attempt(*self.rules):
                train.rows = sample.read(run.trainer.num_training_batches)
                self._judge_sample(run, train.rows)
        if self._layout and not (self._compared or train.collecting or val.collecting):
            self._compared = True
            with run.attempt(SPLIT_LEAK):
                if train.rows and val.rows and not run.trainer.overfit_batches:
                    run.report(judge_leak(train.rows, val.rows))
            with run.attempt(PREPROCESSING_MISMATCH):
                run.report(judge_mismatch(train.arrivals, val.arrivals, train.rows, val.rows))
            train.arrivals, val.arrivals, val.rows = {}, {}, None
        if not (train.collecting or self._lopsided or self._unrelated):
            train.shelf = val.shelf = Shelf()

    def _judge_sample(self, run: Run, rows: Rows) -> None:
        with run.attempt(REPEATED_BATCH):
            self._judge_repeats(run, rows)
        with run.attempt(CLASS_IMBALANCE):
            self._judge_balance(run, rows)
        if rows.labels is None:
            run.report(rule.skipped(_NO_LABEL) for rule in (LABEL_SHORTCUT, LABEL_NOISE))
            return
        with run.attempt(LABEL_SHORTCUT):
            self._judge_shortcut(run, rows)
        with run.attempt(LABEL_NOISE):
            if self._layout and self._layout.weighted:
                raise Skip("the loss weighs the labels by other data, so they may be actions taken at random")
            if not noise.can_tell(rows):
                raise Skip("too few distinct samples of each class, or inputs that are only ids")
            self._unrelated = not noise.plainly_related(rows)
            run.report(
                LABEL_NOISE.skipped("the model has not trained yet") if self._unrelated else LABEL_NOISE.passed()
            )

    def _judge_balance(self, run: Run, rows: Rows) -> None:
        if self._layout and self._layout.counts_as_is and rows.classes is not None:
            self._counts = Counter(rows.classes.tolist())
        if not self._counts:
            return
        if rows.coverage < 1 and (run.fired(LABEL_ORDER.code) or len(self._counts) == 1):
            raise Skip("the first batches do not show all the classes")
        run.report(labels.note_baseline(self._counts))
        self._lopsided = self._may_warn and labels.is_lopsided(self._counts)

    def _judge_shortcut(self, run: Run, rows: Rows) -> None:
        assert self._layout
        if not self._layout.single_label:
            raise Skip(_NO_LABEL)
        if len(rows.distinct) < shortcuts.MIN_ROWS:
            raise Skip("too few distinct samples")
        suspect, batches = shortcuts.find_shortcut(rows), self._train.shelf.batches
        if suspect and batches and not (self._layout.listed or self._layout.time_major):
            position = suspect.part.position(suspect.column)
            suspect = suspect if reaches_model(run.module, batches[0], suspect.part.name, position) else None
        run.report(suspect.finding if suspect else LABEL_SHORTCUT.passed())

    def _judge_model(self, run: Run) -> None:
        """Two rules need the trained model's answers."""
        if self._lopsided:
            with run.attempt(CLASS_IMBALANCE):
                self._judge_recall(run)
        if self._unrelated:
            with run.attempt(LABEL_NOISE):
                self._judge_noise(run)

    def _judge_recall(self, run: Run) -> None:
        """On validation where it has enough rare samples, since the model may have memorised the training ones."""
        for split in (self._val, self._train):
            given = split.latest_answers(run.module)
            if given and (verdict := labels.judge_recall(self._counts, given.labels, given.predicted)):
                if self._warned or isinstance(verdict, Finding):  # the note of the baseline stays true
                    run.report(verdict)
                self._warned = isinstance(verdict, Finding)
                return

    def _judge_noise(self, run: Run) -> None:
        rows = self._train.rows
        assert rows
        if not noise.subtly_related(rows):
            if any(map(run.fired, _BROKEN)):
                raise Skip("another fault keeps the model from learning")
            given = self._val.latest_answers(run.module) or self._train.latest_answers(run.module)
            if not given or given.samples < noise.MIN_RARE:
                raise Skip("too few samples to score the model on")
            if not noise.has_learned(given.scores, given.labels, given.samples):
                run.report(noise.unrelated(rows, given.samples))
                return
        self._unrelated = False
        run.report([LABEL_NOISE.resolved(), LABEL_NOISE.passed()])


def _task(run: Run) -> Task | None:
    with suppress(Skip):
        return run.task()
    return None


def _wanting(arrivals: dict[str, Arrival]) -> bool:
    return not arrivals or any(len(each.values) < REPLAYED_ROWS for each in arrivals.values())


def _val_batches(trainer: Any) -> float:
    return trainer.num_val_batches[0]


def _serving(loader: Any) -> Serving:
    dataset = getattr(loader, "dataset", loader)
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset | dict)
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
    return Serving(size, getattr(loader, "num_workers", 0), len(dataset) if indexed else None, sampler is not None)
