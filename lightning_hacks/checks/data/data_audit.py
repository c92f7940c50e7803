"""Balance, order, repeats, leaks and shortcuts, from a sample of the first epoch and the first validation."""

from collections.abc import Sized
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_hacks.checks.data.collectors import LabelHistory, TrainingSplit, ValidationSplit
from lightning_hacks.checks.data.predictions import PredictionStore, predictions_of
from lightning_hacks.checks.data.rules.labels import CLASS_IMBALANCE, LABEL_ORDER, ClassBalance
from lightning_hacks.checks.data.rules.leaks import SPLIT_LEAK, judge_leak
from lightning_hacks.checks.data.rules.noise import LABEL_NOISE, LabelRelation
from lightning_hacks.checks.data.rules.preprocessing import PREPROCESSING_MISMATCH, judge_mismatch
from lightning_hacks.checks.data.rules.repeats import REPEATED_BATCH, LoaderInfo, judge_repeats
from lightning_hacks.checks.data.rules.rows import Layout
from lightning_hacks.checks.data.rules.shortcuts import LABEL_SHORTCUT, judge_shortcut
from lightning_hacks.checks.data.sampling import SHARES, Sample, find_layout
from lightning_hacks.checks.inputs.first_layers import add_layer_inputs
from lightning_hacks.core.findings import NotApplicable, Skip
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.run import Run
from lightning_hacks.watch.nests import tensors
from lightning_hacks.watch.recording import Recording

MIN_STEPS = 50  # before which an untrained model is not held against the data
LONG_RUN = 2048  # steps; from here the model is judged at each probe, and not only at the end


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
        self._layout: Layout | None = None
        self._loader = LoaderInfo()
        self._epoch: int | None = None
        """The epoch that is being sampled, for as long as any batch of it is wanted."""
        self._train, self._val = TrainingSplit(), ValidationSplit()
        self._order, self._predictions = LabelHistory(), PredictionStore()
        self._balance, self._relation = ClassBalance(), LabelRelation()

    def begin(self, run: Run) -> None:
        self.reset()
        self._epoch, self._loader = run.trainer.current_epoch, _describe(run.trainer)

    def is_resting(self, run: Run) -> bool:
        return self._epoch is None

    def before_batch(self, run: Run) -> None:
        train = self._train
        if self._layout and (run.trainer.current_epoch != self._epoch or not (train.collecting or self._order.is_open)):
            self._epoch, train.collecting = None, False
        if run.probing and self._predictions.training.batches:
            run.watch(self)
        if self._epoch is None:
            return
        if self._layout and run.batch is not None:
            self._take_training(run, self._layout, tensors(run.batch))
        if train.latest != run.batch_idx or (train.collecting and train.wants_layer_inputs(run)):
            run.watch(self)

    def after_step(self, run: Run) -> None:
        if run.probing:
            self._predictions.training.renew(run.recording())
        if self._epoch is None:
            return
        is_first, layout = self._layout is None, self._layout or self._start(run)
        if self._train.wants_layer_inputs(run):
            with run.attempt(PREPROCESSING_MISMATCH):
                add_layer_inputs(self._train.layer_inputs, run.recording())
            if (task := run.find_task()) and task.classes and task.sources:
                classes, counts = task.labels()[task.counted()].unique(return_counts=True)
                self._balance.counts.update(dict(zip(classes.tolist(), counts.tolist())))
        if self._train.latest != run.batch_idx:
            self._take_training(run, layout, run.recording().served, run.recording() if is_first else None)

    def close_window(self, run: Run) -> None:
        train = self._train
        if self._order.batches:
            run.report(self._order.judge(whole=not train.collecting, last=self._epoch is None))
        if train.sample and train.collecting and run.batches == SHARES and not run.trainer.overfit_batches:
            with run.attempt(REPEATED_BATCH):  # early, in case the sample is slow to fill
                run.report(judge_repeats(train.sample.read(run.trainer.num_training_batches), self._loader))
        self._judge_training(run)
        if run.probing and run.batches >= LONG_RUN:
            self._judge_model(run)

    def before_eval_batch(self, run: Run) -> None:
        if not (self._layout and run.stage == "val" and run.dataloader_idx == 0):
            return
        if not run.batch_idx:
            self._judge_training(run)
            if self._needs_predictions():
                self._predictions.renew_if_due(run)
        val, is_scored = self._val, self._predictions.is_due(run)
        if not (val.collecting or is_scored) or run.batch_idx not in val.chosen(run):
            return
        if val.collecting:
            val.sample = val.sample or Sample(self._layout)
            if run.batch is not None:
                val.take(run, tensors(run.batch))
        if is_scored or run.batch is None or val.wants_layer_inputs(run):
            run.watch(self)

    def after_eval_step(self, run: Run) -> None:
        if self._val.wants_layer_inputs(run):
            with run.attempt(PREPROCESSING_MISMATCH):
                add_layer_inputs(self._val.layer_inputs, run.recording())
        with suppress(Skip):
            self._val.take(run, run.recording().served)
            if self._predictions.is_due(run):
                self._predictions.validation.append(predictions_of(run.task()))

    def after_eval(self, run: Run) -> None:
        self._judge_training(run)
        if self._val.sample:
            with run.attempt(SPLIT_LEAK):
                self._val.read(run.trainer.num_val_batches[0])
            self._compare_splits(run)
        if self._predictions.validation:
            latest = next(self._predictions.by_split())
            self._predictions.are_poor = self._balance.would_warn(latest) or self._relation.would_warn(latest)

    def finish(self, run: Run) -> None:
        self._train.collecting = False
        self._judge_training(run)
        if run.batches >= MIN_STEPS:
            self._judge_model(run)
        if self._layout and self._val.collecting:
            skip = (Skip if run.trainer.enable_validation else NotApplicable)("no validation ran")
            run.report(map(skip.of, (SPLIT_LEAK, PREPROCESSING_MISMATCH)))
        self.reset()

    def _start(self, run: Run) -> Layout:
        if run.batches > 1:  # the last try, after a first step that was skipped
            self._epoch = None
        recording, task = run.recording(), run.find_task()
        self._layout = layout = find_layout(recording, task, self._loader.batch_size)
        self._epoch, self._train.sample = run.trainer.current_epoch, Sample(layout)
        self._order.is_open = layout.single_label and not run.trainer.overfit_batches
        if not (task and task.classes and task.sources):
            run.report(layout.without_labels("the loss uses no class labels of the batch").of(CLASS_IMBALANCE))
        if not layout.single_label:
            run.report(layout.without_labels().of(LABEL_ORDER))
        if run.trainer.overfit_batches:
            reason = "overfit_batches repeats batches on purpose"
            run.report(rule.not_applicable(reason) for rule in (LABEL_ORDER, REPEATED_BATCH, SPLIT_LEAK))
        return layout

    def _take_training(self, run: Run, layout: Layout, batch: dict[str, Tensor], step: Recording | None = None) -> None:
        self._order.add(layout, batch)
        if self._train.collecting and (layout.label or layout.recall_matters):
            self._predictions.training.add(step.batch if step else batch, step)
        self._train.take(run, batch)

    def _needs_predictions(self) -> bool:
        return bool(self._train.collecting or self._balance.needs_model or self._relation.undecided)

    def _judge_training(self, run: Run) -> None:
        """Once, when its sample is complete."""
        if self._layout and self._train.sample and not self._train.collecting:
            with run.attempt(*self.rules):
                rows = self._train.read(run.trainer.num_training_batches)
                with run.attempt(REPEATED_BATCH):
                    if not run.trainer.overfit_batches:
                        run.report(judge_repeats(rows, self._loader))
                with run.attempt(CLASS_IMBALANCE):
                    run.report(self._balance.judge_sample(rows, self._layout, run.fired(LABEL_ORDER.code)))
                with run.attempt(LABEL_SHORTCUT):
                    run.report(judge_shortcut(rows, self._layout, self._predictions.reaches_model))
                with run.attempt(LABEL_NOISE):
                    run.report(self._relation.judge_sample(rows, self._layout))
            self._compare_splits(run)
        if not self._needs_predictions():
            self._predictions = PredictionStore()

    def _compare_splits(self, run: Run) -> None:
        """Once, when the later of the two samples has been read."""
        train, val = self._train, self._val
        if train.collecting or val.collecting:
            return
        with run.attempt(SPLIT_LEAK):
            if train.rows and val.rows and not run.trainer.overfit_batches:
                run.report(judge_leak(train.rows, val.rows))
        with run.attempt(PREPROCESSING_MISMATCH):
            run.report(judge_mismatch(train.layer_inputs, val.layer_inputs, train.rows, val.rows))
        train.layer_inputs, val.layer_inputs, train.rows, val.rows = {}, {}, None, None

    def _judge_model(self, run: Run) -> None:
        with run.attempt(CLASS_IMBALANCE):
            run.report(self._balance.judge_model(self._predictions.by_split()))
        with run.attempt(LABEL_NOISE):
            run.report(self._relation.judge_model(self._predictions.by_split(), run.fired))


def _describe(trainer: Any) -> LoaderInfo:
    loader = trainer.train_dataloader
    dataset = getattr(loader, "dataset", loader)
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset | dict)
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
    workers, length = getattr(loader, "num_workers", 0), len(dataset) if indexed else None
    return LoaderInfo(size, workers, length, sampler is not None, trainer.num_training_batches)
