"""The shared record: where it goes, what is kept, and the boundary around the checks."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_hacks import FindingError, Hacks, LossMonitor, load_report
from lightning_hacks.core.catalog import catalog
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.recorder import Recorder
from tests.helpers import (
    Classifier,
    alarms,
    digits,
    fit,
    loaders,
    record_of,
    status,
)


class Planted(Observer):
    """Reports a plateau on its `at`-th batch."""

    def __init__(self, dirpath=None, at=3, subject="net.1.weight"):
        super().__init__(dirpath)
        self.at, self.subject = at, subject

    def after_batch(self, run, outputs, batch):
        if run.batches == self.at:
            run.report(catalog()["plateau"].finding("secret __sample__ | 7", subject=self.subject))


def short_fit(*callbacks, **options):
    return fit(Classifier(), loaders(), *callbacks, **{"limit_train_batches": 6, **options})


def test_the_report_goes_to_the_loggers_folder_and_findings_to_tensorboard():
    short_fit(Planted(), logger=TensorBoardLogger("logs"))
    (finding,) = load_report("logs/lightning_logs/version_0").findings
    assert (finding.code, finding.step, finding.rank) == ("plateau", 2, None)
    events = EventAccumulator("logs/lightning_logs/version_0").Reload()
    (event,) = events.Tensors("hacks/findings/plateau/net.1.weight/text_summary")
    assert event.step == 2 and b"secret __sample__ | 7" in event.tensor_proto.string_val[0]


def test_a_hosted_logger_gets_numbers_alone_and_the_users_csv_gets_nothing():
    class Hosted(Logger):
        name, version, log_hyperparams = "hosted", 0, print

        def log_metrics(self, metrics, step=None):
            received.update(metrics)

    received = {}
    short_fit(Hacks(), Planted(), logger=[Hosted(), CSVLogger("logs")])
    assert received["hacks/findings/plateau"] == 1 and all(isinstance(each, int | float) for each in received.values())
    assert "hacks" not in Path("logs/lightning_logs/version_0/metrics.csv").read_text()


def test_two_dirpaths_are_refused():
    with pytest.raises(ValueError, match="one dirpath"):
        short_fit(Hacks("a"), Planted("b"))


def test_the_report_is_written_after_a_crash_with_what_the_last_window_held():
    class Crashing(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                raise KeyError("boom")

    with pytest.raises(KeyError):
        fit(Crashing(), loaders(), Planted("out"))
    report = load_report("out")
    assert alarms(report) == {"plateau"} and "boom" in report.sections["crash"]


def test_a_check_that_raises_is_skipped_and_the_run_goes_on(monkeypatch):
    class Broken(Observer):
        rules = (catalog()["plateau"],)

        def after_batch(self, run, outputs, batch):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        short_fit(Broken())
    monkeypatch.delenv("LIGHTNING_HACKS_STRICT")
    trainer = short_fit(Broken())
    (check,) = record_of(trainer).checks
    assert trainer.global_step == 6 and check.status == "skipped" and "ZeroDivisionError" in check.reason


@pytest.mark.parametrize(
    ("entry", "heard"),
    [("plateau", False), ("plateau:net.1.weight", False), ("plateau:net.1", False), ("plateau:ne", True)],
)
def test_ignore(entry, heard):
    record = record_of(short_fit(Hacks(ignore=[entry], fail_on=[] if heard else "plateau"), Planted()))
    assert ("plateau" in alarms(record)) == heard == (status(record, "plateau") == "fired")


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 6}, {"save_on_train_epoch_end": True}])
def test_fail_on_comes_before_the_checkpoint(when, weights_only):
    saver = ModelCheckpoint(".", save_weights_only=weights_only, **when)
    with pytest.raises(FindingError, match="plateau at step 4"):
        short_fit(Hacks("out", fail_on="warning"), Planted(at=5), saver, enable_checkpointing=True, limit_val_batches=0)
    assert not list(Path().rglob("*.ckpt")) and "plateau" in alarms(load_report("out"))


def test_a_severity_in_fail_on_spares_milder_findings():
    assert short_fit(Hacks(fail_on="error"), Planted()).global_step == 6


@pytest.mark.parametrize(
    ("options", "nearest"),
    [({"ignore": ["platau:x"]}, "plateau"), ({"fail_on": "eror"}, "error"), ({"failon": []}, "fail_on")],
)
def test_a_misspelling_is_refused_with_the_nearest_name(options, nearest):
    with pytest.raises((ValueError, TypeError), match=f"Did you mean '{nearest}'"):
        Hacks(**options)


def test_a_member_that_the_user_added_is_not_added_again():
    own = LossMonitor()
    assert [
        each for each in Recorder.of(short_fit(Hacks(), own, Hacks())).observers if isinstance(each, LossMonitor)
    ] == [own]


def test_the_terminal_shows_the_cause_first_and_closes_with_a_summary(capsys):
    x, y = digits()
    torch.manual_seed(0)
    fit(Classifier(), loaders(x * 255, y), Hacks("out"))
    shown = capsys.readouterr().out
    assert "input-range" in shown.splitlines()[0] and "explains" in shown
    assert all(word in shown for word in ("fired", "passed", "skipped: ", "out/report.html"))


def test_a_checkpoint_callback_of_the_users_own_needs_no_step_interval():
    class Saver(Checkpoint):
        save_weights_only = True

    assert short_fit(Planted(), Saver(), enable_checkpointing=True).global_step == 6
