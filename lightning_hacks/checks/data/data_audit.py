"""Balance, order, repeats, leaks and shortcuts, from a sample of the first epoch and the first validation."""

import math
from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from lightning_hacks.checks.data.predictions import Answers, answers, joined, reaches_model
from lightning_hacks.checks.data.rules import labels, noise, shortcuts
from lightning_hacks.checks.data.rules.labels import CLASS_IMBALANCE, LABEL_ORDER
from lightning_hacks.checks.data.rules.leaks import SPLIT_LEAK, judge_leak
from lightning_hacks.checks.data.rules.noise import LABEL_NOISE
from lightning_hacks.checks.data.rules.preprocessing import PREPROCESSING_MISMATCH, judge_mismatch
from lightning_hacks.checks.data.rules.repeats import REPEATED_BATCH, Serving, judge_repeats
from lightning_hacks.checks.data.rules.rows import Rows
from lightning_hacks.checks.data.rules.shortcuts import LABEL_SHORTCUT
from lightning_hacks.checks.data.sampling import MIN_BATCHES, Layout, Sample, find_layout
from lightning_hacks.checks.inputs.first_layers import add_arrivals
from lightning_hacks.checks.inputs.rules.values import Arrival
from lightning_hacks.core.findings import Finding, Skip
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.run import Run
from lightning_hacks.watch.nests import tensors
from lightning_hacks.watch.recording import Recording
from lightning_hacks.watch.stored import StoredBatches
from lightning_hacks.watch.task import find_task

KEPT_BATCHES, KEPT_BYTES = 32, 2**23  # of training, to score the trained model on where validation cannot
FOLLOWED_ROWS = 128  # of each split, followed into the model
VAL_BATCHES, VAL_RECORDINGS = 32, 8  # sampled evenly from the first validation
ORDER_LABELS = 8192  # the latest labels are kept while their order is undecided
MIN_STEPS = 50  # before which an untrained model is not held against the data
LONG_RUN = 2048  # steps; from here the model is judged at each probe, and not only at the end
_NO_LABEL = "the batch has no single label for each sample"
# A model with one of these faults fails to learn whatever its labels are.
_BROKEN = ("input-constant", "non-finite", "batch-mixing", "degenerate-norm", "loss-broadcast", "not-optimized")


class _Turn(NamedTuple):
    """What is still to be taken from the validation batch that is being recorded."""

    shares: int
    rows: bool
    arrivals: bool
    answers: bool


class _Split:
    """What is collected from one split, and then what was read from it."""

    def __init__(self) -> None:
        self.sample: Sample | None = None
        self.collecting = True
        self.rows: Rows | None = None
        self.arrivals: dict[str, Arrival] = {}


class _Answers:
    """What the trained model says: in real validations, and to training batches that were put aside."""

    def __init__(self) -> None:
        self.training = StoredBatches(KEPT_BATCHES, KEPT_BYTES)
        self.validation: list[Answers] = []
        self._noted_at = 0
        self.are_poor = False
        """Whether the latest ones would be reported. Then they must not be left to grow stale."""

    def are_due(self, run: Run) -> bool:
        """In the last validation, and each time that the run has doubled in length."""
        if not run.batch_idx and (run.batches >= 2 * self._noted_at or run.is_last_validation or self.are_poor):
            self.validation, self._noted_at = [], run.batches
        return self._noted_at == run.batches

    def by_split(self) -> Iterator[Answers]:
        if self.validation:
            yield joined(self.validation)
        if parts := [answers(task) for task in map(find_task, self.training.reruns()) if task]:
            yield joined(parts)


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
        self._train, self._val = _Split(), _Split()
        self._answers = _Answers()
        self._turn: _Turn | None = None
        self._layout: Layout | None = None
        self._serving = Serving()
        self._epoch: int | None = None
        """The epoch that is being sampled, for as long as any batch of it is wanted."""
        self._order: list[torch.Tensor] | None = None
        self._batch_size = 1
        self._counts: Counter[int] = Counter()
        self._is_taken = self._may_warn = self._warned = self._lopsided = self._unrelated = self._compared = False

    def begin(self, run: Run) -> None:
        self.reset()
        self._epoch, self._serving = run.trainer.current_epoch, _serving(run.trainer.train_dataloader)

    def before_batch(self, run: Run) -> None:
        train = self._train
        if self._epoch is None:
            return
        if self._layout and (
            run.trainer.current_epoch != self._epoch or not (train.collecting or self._order is not None)
        ):
            self._epoch, train.collecting = None, False
            return
        self._is_taken = bool(self._layout) and run.batch is not None
        if self._is_taken:
            self._take(run, tensors(run.batch))
        if not self._is_taken or (run.probing and train.collecting and _wanting(train.arrivals)):
            run.watch(self)

    def after_step(self, run: Run) -> None:
        is_first = self._layout is None
        if is_first:
            self._start(run)
        if run.probing and _wanting(self._train.arrivals):
            self._follow(run)
        if not self._is_taken:
            self._take(run, run.recording().served, run.recording() if is_first else None)

    def _take(self, run: Run, found: dict[str, torch.Tensor], recording: Recording | None = None) -> None:
        assert self._layout
        train = self._train
        if self._order is not None and (served := self._layout.labels(found)) is not None:
            self._order.append(served)
            self._batch_size = max(self._batch_size, len(served))
        if train.sample and train.collecting:
            batches = run.trainer.num_training_batches
            train.sample.add(found, run.batch_idx, int(min(batches, MIN_BATCHES)))
            if self._layout.label or self._may_warn:
                self._answers.training.add(recording.batch if recording else found, recording)
            train.collecting = not train.sample.full and run.batch_idx + 1 < batches

    def is_resting(self, run: Run) -> bool:
        return self._epoch is None

    def before_eval_batch(self, run: Run) -> None:
        if not (self._layout and run.stage == "val" and run.dataloader_idx == 0):
            return
        val = self._val
        if not run.batch_idx:
            self._audit(run)
        listening = (self._lopsided or self._unrelated or self._train.collecting) and self._answers.are_due(run)
        batches = _val_batches(run.trainer)
        stride = 1 if batches == math.inf else math.ceil(batches / VAL_BATCHES)
        turn, skipped = divmod(run.batch_idx, stride)
        if not (val.collecting or listening) or skipped or turn >= VAL_BATCHES:
            return
        turns = math.ceil(min(batches / stride, VAL_BATCHES))
        if val.collecting:
            val.sample = val.sample or Sample(self._layout)
            if run.batch is not None:
                val.sample.add(tensors(run.batch), run.batch_idx, turns)
        follows = val.collecting and turn % math.ceil(turns / VAL_RECORDINGS) == 0
        self._turn = _Turn(turns, val.collecting and run.batch is None, follows, listening)
        if any(self._turn[1:]):
            run.watch(self)

    def after_eval_step(self, run: Run) -> None:
        val, turn = self._val, self._turn
        assert turn
        if turn.arrivals:
            with run.attempt(PREPROCESSING_MISMATCH):
                add_arrivals(val.arrivals, run.recording())
        with suppress(Skip):
            if turn.rows and val.sample:
                val.sample.add(run.recording().served, run.batch_idx, turn.shares)
            if turn.answers:
                self._answers.validation.append(answers(run.task()))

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
        if self._answers.validation and (self._lopsided or self._unrelated):
            given = joined(self._answers.validation)
            misses = self._lopsided and isinstance(labels.judge_recall(self._counts, *given[:2]), Finding)
            self._answers.are_poor = misses or (
                self._unrelated and not noise.has_learned(given.scores, given.labels, given.samples)
            )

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
        if run.batches > 1:  # the last try, after a first step that was skipped
            self._epoch = None
        recording, task = run.recording(), run.find_task()
        self._layout = layout = find_layout(recording, task, self._serving.batch_size)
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
            add_arrivals(self._train.arrivals, run.recording())
        if (task := run.find_task()) and task.classes and task.sources:
            classes, counts = task.labels()[task.counted()].unique(return_counts=True)
            self._counts.update(dict(zip(classes.tolist(), counts.tolist())))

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
            self._answers = _Answers()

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
        suspect = shortcuts.find_shortcut(rows)
        if suspect and self._answers.training.batches and not (self._layout.listed or self._layout.time_major):
            position = suspect.part.position(suspect.column)
            suspect = suspect if reaches_model(self._answers.training.inputs(), suspect.part.name, position) else None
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
        for given in self._answers.by_split():
            if verdict := labels.judge_recall(self._counts, given.labels, given.predicted):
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
            given = next(self._answers.by_split(), None)
            if not given or given.samples < noise.MIN_RARE:
                raise Skip("too few samples to score the model on")
            if not noise.has_learned(given.scores, given.labels, given.samples):
                run.report(noise.unrelated(rows, given.samples))
                return
        self._unrelated = False
        run.report([LABEL_NOISE.resolved(), LABEL_NOISE.passed()])


def _wanting(arrivals: dict[str, Arrival]) -> bool:
    return not arrivals or any(len(each.values) < FOLLOWED_ROWS for each in arrivals.values())


def _val_batches(trainer: Any) -> float:
    return trainer.num_val_batches[0]


def _serving(loader: Any) -> Serving:
    dataset = getattr(loader, "dataset", loader)
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset | dict)
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
    return Serving(size, getattr(loader, "num_workers", 0), len(dataset) if indexed else None, sampler is not None)
