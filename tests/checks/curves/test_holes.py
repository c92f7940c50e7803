"""Stretches of NaN that end, and the metrics that are only drawn."""

import math

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hacks import EarlyStopping, LossMonitor, diagnose
from lightning_hacks.checks.curves.curve_set import CurveSet
from lightning_hacks.checks.curves.rules.context import Context
from lightning_hacks.checks.curves.rules.spikes import LOSS_SPIKE
from lightning_hacks.checks.curves.rules.summary import points
from lightning_hacks.checks.curves.rules.values import NON_FINITE
from lightning_hacks.core.record import Record
from tests.helpers import Classifier, fit, loaders, record_of


def holed(*steps):
    loss = np.linspace(2, 1, 1000)
    loss[list(steps)] = math.nan
    return loss


def span(record):
    return next((each.measured_at, each.resolved_at) for each in record.findings if each.code == "non-finite")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([100], (100, 101)),
        ([100, 101, 110], (100, 111)),
        ([997], (997, 998)),
        (range(900, 1000), (900, None)),
        (range(100, 1000, 7), (100, None)),
        ([100, *range(900, 1000)], (900, None)),
    ],
)
def test_the_finding_ends_only_if_the_loss_stays_finite(steps, expected):
    assert span(diagnose(holed(*steps))) == expected


@pytest.mark.parametrize("size", [1, 7, 128])
def test_windows_and_resumes_change_nothing(size):
    loss, curves, record = holed(100, 101, 110, 400), CurveSet(), Record()
    curves.follow(Context("loss"))
    for start in range(0, 1000, size):
        record.add(curves.push({"loss": points(np.arange(1000), loss)[:, start : start + size]}))
        curves = CurveSet.restore(curves.state()) if start % 16 == 0 else curves
    assert span(record) == span(diagnose(loss)) == (400, 401)
    assert curves.charts()["loss"]["non_finite"] == [[100, 101], [110, 110], [400, 400]]


def test_a_validation_loss_recovers_with_its_next_value():
    assert span(diagnose(holed(), val=[1, math.nan, 0.8, 0.7], val_step=[1, 2, 3, 4])) == (2, 3)


def test_the_stretches_that_are_kept_are_bounded_and_reach_the_last():
    spans = diagnose(holed(*range(1, 1000, 2))).sections["curves"]["loss"]["non_finite"]
    assert (len(spans), spans[-1]) == (64, [999, 999])


class Scored(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_acc", 0.5 + self.current_epoch / 8)


def test_the_metric_of_early_stopping_is_drawn_beside_the_validation_loss_also_after_a_resume():
    def run(epochs, **options):
        callbacks = LossMonitor(), EarlyStopping("val_acc", mode="max"), ModelCheckpoint("saved", save_last=True)
        return record_of(fit(Scored(), loaders(), *callbacks, max_epochs=epochs, enable_checkpointing=True, **options))

    run(2)
    record = run(3, ckpt_path="saved/last.ckpt")
    curves = record.sections["curves"]
    assert curves["val_acc"]["value"] == pytest.approx([0.5, 0.625, 0.75])
    assert curves["val_acc"]["step"] == curves["val_loss"]["step"] and record.best["step"] in curves["val_acc"]["step"]


@pytest.mark.parametrize("validates", [True, False])
def test_a_metric_from_the_end_of_a_training_epoch_is_drawn_at_its_own_step(validates):
    class Model(Classifier):
        def on_train_epoch_end(self):
            self.log("score", float(self.current_epoch))

    stopper = EarlyStopping("score", mode="max")
    record = record_of(fit(Model(), loaders()[: 1 + validates], LossMonitor(), stopper, max_epochs=3))
    assert (record.sections["curves"]["score"]["step"], record.sections["curves"]["score"]["value"]) == (
        [44, 89, 134],
        [0, 1, 2],
    )


def test_what_began_after_the_recovery_is_not_blamed_on_the_nan():
    record = Record()
    record.add([NON_FINITE.finding("", subject="loss", step=5), LOSS_SPIKE.finding("", subject="loss", step=60)])
    record.add([NON_FINITE.resolved("loss", 6)])
    assert record.findings[1].caused_by is None
