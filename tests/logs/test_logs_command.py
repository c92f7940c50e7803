"""`lightning-hacks diagnose`, from a path to its output and exit status."""

import argparse
import json
import subprocess
import sys

import numpy as np
import pytest

from lightning_hacks import diagnose
from lightning_hacks.cli import diagnose as command
from lightning_hacks.logs import runs
from tests.logs.test_logs_formats import write_events

STEPS = np.arange(300)
HEALTHY = (0.2 + 2 * (1 + STEPS / 20) ** -0.7) * np.random.default_rng(0).lognormal(0, 0.02, len(STEPS))
BROKEN = np.where(STEPS < 200, HEALTHY, np.nan)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [",".join(map(str, row)) for row in zip(STEPS, *columns.values())]
    path.write_text("\n".join([",".join(["step", *columns]), *rows, ""]))
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        status = command.main(parser.parse_args(list(map(str, arguments))))
        captured = capsys.readouterr()
        return status, json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return run


def test_a_healthy_log_is_clean_and_its_columns_are_named(run, tmp_path):
    status, text = run(write(tmp_path / "metrics.csv", **{"[red]loss": HEALTHY, "val_loss": HEALTHY + 0.1}))
    assert status == 0
    assert "loss: [red]loss" in text and "monitor: val_loss (min)" in text
    assert f"best val_loss: {HEALTHY.min() + 0.1:.5g} at step {HEALTHY.argmin()}" in text


def test_a_log_gets_the_verdicts_of_its_curve(run, tmp_path):
    status, report = run(write(tmp_path / "metrics.csv", loss=BROKEN, val_loss=HEALTHY), "--json")
    expected = diagnose(BROKEN, step=STEPS, val=HEALTHY, val_step=STEPS).to_dict()
    assert status == 1
    assert ("non-finite", 200) in [(each["code"], each["step"]) for each in report["findings"]]
    assert all(report[key] == expected[key] for key in ("findings", "checks", "best"))


@pytest.mark.parametrize(("other", "broken"), [("d_loss", "g_loss"), ("val_loss", "val_mask_loss")])
def test_nan_in_a_second_loss_is_found(run, tmp_path, other, broken):
    path = write(tmp_path / "log.csv", recon_loss=HEALTHY, **{other: HEALTHY, broken: BROKEN})
    findings = run(path, "--json")[1]["findings"]
    assert [each["subject"] for each in findings if each["code"] == "non-finite"] == [broken]


@pytest.mark.parametrize("options", [(), ("--loss", "val_loss"), ("--loss", "val_loss", "--monitor", "val_loss")])
def test_a_log_of_validation_alone_is_judged(run, tmp_path, options):
    status, report = run(write(tmp_path / "log.csv", val_loss=BROKEN), "--json", *options)
    assert (status, report["findings"][0]["code"]) == (1, "non-finite")


def test_a_folder_of_runs_reports_each_in_order(run, tmp_path):
    write(tmp_path / "version_10/metrics.csv", loss=BROKEN)
    write(tmp_path / "version_2/metrics.csv", loss=HEALTHY)
    write_events(tmp_path / "version_2/events.out.tfevents.1", [(0, "loss", 1)])
    write_events(tmp_path / "version_3/events.out.tfevents.1", [(0, "hp_metric", -1)])
    (tmp_path / "config.json").write_text('{"loss": "mse", "loss_weight": 2}')
    status, report = run(tmp_path, "--json")
    assert status == 1
    assert [each["source"]["path"] for each in report["runs"]] == [
        str(tmp_path / f"version_{number}/metrics.csv") for number in (2, 10)
    ]
    assert str(tmp_path / "version_3") in [each["path"] for each in report["skipped"]]


def test_a_damaged_run_is_named_and_the_others_are_judged(run, tmp_path):
    write(tmp_path / "a/metrics.csv", loss=BROKEN)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/trainer_state.json").write_text('{"log_history": [')
    status, text = run(tmp_path)
    assert status == 2
    assert "non-finite" in text and "cut short" in " ".join(text.split())


def test_hugging_face_checkpoints_are_one_run(run, tmp_path):
    for last in (9, 10):
        (folder := tmp_path / f"checkpoint-{last}").mkdir()
        history = [{"step": step, "loss": 1 / step} for step in range(1, last + 1)]
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    write_events(tmp_path / "runs/today/events.out.tfevents.1", [(0, "train/loss", 1)])
    assert run(tmp_path, "--json")[1]["source"]["points"] == 10


def test_event_files_of_a_resumed_run_and_of_its_splits_are_one_run(run, tmp_path):
    write_events(tmp_path / "train/events.out.tfevents.b", [(step, "epoch_loss", 9 - step) for step in range(6)])
    write_events(tmp_path / "train/events.out.tfevents.a", [(step, "epoch_loss", 2) for step in (4, 5, 6)], clock=50)
    write_events(tmp_path / "validation/events.out.tfevents.c", [(5, "epoch_loss", 1), (6, "epoch_loss", 3)], clock=60)
    report = run(tmp_path, "--json")[1]
    assert (report["source"]["loss"], report["source"]["points"]) == (["train/epoch_loss"], 7)
    assert report["best"] == {"monitor": "validation/epoch_loss", "value": 1, "step": 5}


def test_a_run_called_test_is_not_a_split(tmp_path):
    for name in ("baseline", "test"):
        write_events(tmp_path / name / "events.out.tfevents.1", [(0, "loss", 1)])
    assert [each.path.name for each in runs.find_runs(tmp_path)] == ["baseline", "test"]


def test_paths_without_a_log_are_refused(run, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no such file"):
        run(tmp_path / "missing")
    with pytest.raises(ValueError, match="no event file"):
        run(tmp_path)
    (tmp_path / "metrics.csv").touch()
    with pytest.raises(ValueError, match=r"metrics\.csv: the file is empty"):
        run(tmp_path)
    monkeypatch.setattr(runs, "MAX_ENTRIES", 0)
    with pytest.raises(ValueError, match="name the folder"):
        run(tmp_path)


def test_html_is_written_for_one_run_and_never_over_a_log(run, tmp_path):
    log = write(tmp_path / "a/metrics.csv", loss=BROKEN)
    run(log, "--html", tmp_path / "report.html")
    assert "non-finite" in (tmp_path / "report.html").read_text()
    with pytest.raises(ValueError, match="would replace"):
        run(log, "--html", log)
    write(tmp_path / "b/metrics.csv", loss=HEALTHY)
    with pytest.raises(ValueError, match="one run"):
        run(tmp_path, "--html", tmp_path / "report.html")


def test_neither_torch_nor_lightning_is_imported(tmp_path):
    write(tmp_path / "a/metrics.csv", loss=HEALTHY)
    write_events(tmp_path / "b/events.out.tfevents.1", [(0, "loss", 2), (1, "loss", 1)])
    script = (
        "import argparse, sys; from lightning_hacks.cli import diagnose as command\n"
        "assert 'numpy' not in sys.modules\n"
        "command.add_arguments(parser := argparse.ArgumentParser()); command.main(parser.parse_args())\n"
        "assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True, timeout=60)


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [("epoch,loss", "{n},2.3026", 1), ("loss,val_loss", "2.3026,2.3026", 1), ("epoch,step,loss", "0,{n},2.3026", 0)],
)
def test_a_dozen_epochs_are_judged_and_a_dozen_batches_are_not(run, tmp_path, header, row, expected):
    (path := tmp_path / "log.csv").write_text("\n".join([header, *(row.format(n=n) for n in range(12)), ""]))
    status, text = run(path)
    assert status == expected
    assert ("Below, a step is one" in text) == bool(expected)
