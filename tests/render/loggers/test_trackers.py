"""What W&B and MLflow are given, read back from a real offline W&B run and a local MLflow store."""

import io
import json
import os
import struct
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from lightning_hacks import EarlyStopping, GapAnalysis, Hacks, Rule, check
from lightning_hacks.core.findings import Check, Finding
from lightning_hacks.core.record import Record
from lightning_hacks.render import loggers, terminal
from lightning_hacks.render.loggers import compat, trackers
from tests.helpers import Classifier, digits, fit, loaders, make_trainer, record_of

SECRET = "patient-4711"
LEAK = Rule(code="leak", severity="error", detects="A record in the batch.")
NOTE = Rule(code="note", severity="info", detects="Something to note.")


@check(LEAK)
def leak(step):
    return LEAK.finding(f"The batch holds {SECRET}.", fix=f"Drop {SECRET}.", value=SECRET)


@check(NOTE)
def note(step):
    return NOTE.finding(f"Note {SECRET}.")


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("trackers")
    settings = {f"WANDB_{name}_DIR": str(home / name) for name in ("CACHE", "CONFIG", "DATA")}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    with mock.patch.dict(os.environ, settings):
        wandb = import_module("wandb")  # which wraps the `sys.stdout` of this moment
        yield
        wandb.teardown()


def wandb_logger(kind=WandbLogger, **options):
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    return kind(save_dir=Path.cwd(), settings=import_module("wandb").Settings(**quiet), **options)


def mlflow_logger(kind=MLFlowLogger, **options):
    return kind(tracking_uri=Path("mlruns").absolute().as_uri(), **options)


class WandbRun:
    """Finishes the run, and reads the file that `wandb sync` would upload, which is in LevelDB's log format."""

    BLOCK, HEAD, LAST_PIECES = 2**15, 7, (1, 4)

    def __init__(self, logger):
        from wandb.proto.wandb_internal_pb2 import Record

        self.folder = Path(logger.experiment.dir)
        logger.experiment.finish()
        (file,) = self.folder.parent.glob("*.wandb")
        self.bytes, at, piece, self.records = file.read_bytes(), self.HEAD, b"", []
        while at + self.HEAD <= len(self.bytes):
            _, size, kind = struct.unpack_from("<IHB", self.bytes, at)
            piece += self.bytes[at + self.HEAD : (at := at + self.HEAD + size)]
            if kind in self.LAST_PIECES:
                self.records.append(Record.FromString(piece))
                piece = b""
            at += left if (left := -at % self.BLOCK) < self.HEAD else 0
        self.history = [self._values(each.item) for each in self.of("history")]
        self.summaries = [self._values(each.update) for each in self.of("summary")]
        self.summary = {key: value for each in self.summaries for key, value in each.items()}

    def of(self, kind):
        return [getattr(each, kind) for each in self.records if each.HasField(kind)]

    def _values(self, items):
        return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}

    def series(self, key):
        return [row[key] for row in self.history if key in row]

    def table(self):
        return rows_of(self.folder / self.summary["hacks/findings_table"]["path"])


def rows_of(file):
    table = json.loads(file.read_text())
    return {row[1]: dict(zip(table["columns"], row, strict=True)) for row in table["data"]}


def stored(logger):
    return logger.experiment.get_run(logger.run_id)


def files_with(text, *folders):
    found = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    return [file for file in found if text.encode() in file.read_bytes()]


def faulty_fit(logger, *callbacks, **options):
    x, y = digits()
    callbacks = Hacks("report", checks=[leak, note], **options), *callbacks
    return fit(Classifier(), loaders(255 * x, y), *callbacks, logger=logger, max_epochs=2, log_every_n_steps=10)


def assert_tells_all(verdict, table, record):
    assert verdict["hacks/verdict/status"] == "finished" and "finished at step" in verdict["hacks/verdict/run"]
    assert int(verdict["hacks/verdict/passed"]) == sum(each.status == "passed" for each in record.checks) > 10
    assert f"errors: {verdict['hacks/verdict/errors']}," in verdict["hacks/verdict/tally"]
    assert verdict["hacks/verdict/gaps"] == record.gaps["summary"]
    assert verdict["hacks/verdict/stopping"] == record.sections["stopping"]["summary"]
    assert table.keys() == {each.code for each in record.findings} >= {"leak", "note", "input-range"}
    assert [table[code]["severity"] for code in ("leak", "note")] == ["error", "info"]
    assert (table["leak"]["message"], table["leak"]["state"]) == (LEAK.detects, "open")


def test_wandb_gets_the_findings_and_the_verdict_and_no_data():
    logger = wandb_logger(name="brave-sun-3")
    record = record_of(faulty_fit(logger, GapAnalysis(), EarlyStopping("val_loss")))
    print("the user's own line")
    run = WandbRun(logger)
    assert b"the user's own line" in run.bytes, "W&B copies the terminal, where findings are shown in full"
    assert_tells_all(run.summary, run.table(), record)
    assert record.run["name"] == "brave-sun-3" and len(list(Path("wandb").glob("offline-run-*"))) == 1
    assert next(filter(None, (each.get("hacks/verdict/status") for each in run.summaries))) == "running"
    assert (run.series("hacks/findings/leak")[-1], run.series("hacks/findings/note")[-1]) == (2, 0)
    assert files_with(SECRET, "report") and not files_with(SECRET, "wandb", os.environ["WANDB_DATA_DIR"])
    assert "hacks-report" not in {each.type for each in run.of("artifact")}


def test_mlflow_gets_the_findings_and_the_verdict_and_no_data():
    logger = mlflow_logger(run_name="brave-sun-3")
    record = record_of(faulty_fit(logger, GapAnalysis(), EarlyStopping("val_loss")))
    (run,) = logger.experiment.search_runs([logger.experiment_id])
    (table,) = Path("mlruns").rglob("artifacts/hacks/findings.json")
    assert_tells_all(run.data.tags, rows_of(table), record)
    assert record.run["name"] == "brave-sun-3" and run.info.status == "FINISHED"
    assert json.loads(run.data.tags["mlflow.loggedArtifacts"]) == [{"path": "hacks/findings.json", "type": "table"}]
    assert (run.data.metrics["hacks/findings/leak"], run.data.metrics["hacks/findings/note"]) == (2, 0)
    assert "hacks/gaps/dev" in run.data.metrics
    assert files_with(SECRET, "report") and not files_with(SECRET, "mlruns")


def test_the_page_is_uploaded_when_asked():
    both = [wandb_logger(), mlflow_logger()]
    faulty_fit(both, upload_page=True)
    (artifact,) = (each for each in WandbRun(both[0]).of("artifact") if each.type == "hacks-report")
    (entry,) = artifact.manifest.contents
    (copy,) = Path("mlruns").rglob("artifacts/hacks/report.html")
    assert entry.path == "report.html"
    assert Path(entry.local_path).read_bytes() == copy.read_bytes() == Path("report/report.html").read_bytes()


def test_wandbs_axes_are_those_of_a_run_without_us():
    class OwnSteps(Callback):
        """W&B drops a row whose step it has passed, and dates a row with the latest `trainer/global_step`."""

        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            trainer.logger.experiment.log({"own": batch_idx}, step=trainer.global_step)

    def users_rows(*callbacks):
        logger, (x, y) = wandb_logger(), digits()
        fit(Classifier(), loaders(255 * x, y), OwnSteps(), *callbacks, logger=logger, log_every_n_steps=10)
        run = WandbRun(logger)
        rows = [{key: row.get(key) for key in ("_step", "trainer/global_step", "own", "epoch")} for row in run.history]
        return run, [row for row in rows if (row["own"], row["epoch"]) != (None, None)]

    (run, rows), (_, bare) = users_rows(Hacks()), users_rows()
    assert rows == bare and len(rows) > 10
    axes = {each.name: each.step_metric for each in run.of("metric")}
    assert axes["hacks/findings/input-range"] == "hacks/step/findings" and run.series("hacks/step/findings")[0] == 0


def test_a_crash_is_told_without_its_text():
    class Breaks(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            raise KeyError(SECRET)

    both = [wandb_logger(), mlflow_logger()]
    with pytest.raises(KeyError):
        faulty_fit(both, Breaks())
    run = stored(both[1])
    assert WandbRun(both[0]).summary["hacks/verdict/status"] == run.data.tags["hacks/verdict/status"] == "crashed"
    assert run.info.status == "FAILED" and not files_with(SECRET, "wandb", "mlruns")


def test_wandbs_copy_of_the_terminal_lacks_our_lines_and_the_terminal_has_them():
    shown = io.StringIO()
    copier = shown.write = mock.Mock(wraps=shown.write, __module__="wandb.sdk.lib.console_capture")
    with redirect_stdout(shown):
        terminal.say(SECRET)
        print("own", end="")
    assert copier.call_args_list[0] == mock.call("own") and shown.getvalue().split() == [SECRET, "own"]


def test_the_reason_of_a_skip_is_not_sent_and_a_thin_run_is_not_cleared():
    verdict = trackers.verdict(Record(checks=[Check("leak", "skipped", f"the check failed: {SECRET}")]))
    assert SECRET not in str(verdict) and "Too few checks" in verdict["hacks/verdict/tally"]


def test_a_run_that_the_user_finished_is_not_started_again(capsys):
    class Finishes(Callback):
        def on_train_end(self, trainer, pl_module):
            trainer.logger.experiment.finish()

    faulty_fit(wandb_logger(), Finishes(), upload_page=True)
    assert import_module("wandb").run is None and len(list(Path("wandb").glob("offline-run-*"))) == 1
    assert capsys.readouterr().out.count("could not write to WandbLogger") == 1


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_prefix_is_kept_an_override_is_passed_and_asking_for_a_name_starts_no_run(package):
    kinds, refuses = import_module(f"{package}.loggers"), {"log_metrics": mock.Mock(side_effect=KeyError)}
    first = wandb_logger(type("Own", (kinds.WandbLogger,), refuses), prefix="fold1")
    second = mlflow_logger(type("Own", (kinds.MLFlowLogger,), refuses), prefix="fold1")
    trainer = mock.Mock(loggers=[first, second], is_global_zero=True)
    assert loggers.run_name(trainer) is None and not any(map(compat.has_run, trainer.loggers))
    assert not Path("wandb").exists() and not list(Path("mlruns").rglob("artifacts"))
    loggers.log_scalars(trainer, {"hacks/gaps/dev": 0.5}, 3)
    loggers.log_summary(trainer, Record(), 3)
    assert loggers.run_name(trainer) == first.version and all(map(compat.has_run, trainer.loggers))
    run = WandbRun(first)
    assert (run.series("fold1-hacks/gaps/dev"), run.series("fold1-hacks/step/gaps")) == ([0.5], [3])
    assert (
        stored(second).data.metrics == {compat.prefixed(second, "hacks/gaps/dev"): 0.5} == {"fold1-hacks/gaps/dev": 0.5}
    )


def test_mlflow_takes_any_name_and_keeps_names_apart():
    names = ["猫", "犬", "a(1)", "a[1]", "a//b", "..", "x/", "é" * 200 + "1", "é" * 200 + "2", "plain.0"]
    trainer = make_trainer(logger=mlflow_logger())
    loggers.log_scalars(trainer, {f"hacks/grad_norm/{name}": index for index, name in enumerate(names)}, 1)
    loggers.log_summary(trainer, Record(), 1)
    metrics = stored(trainer.logger).data.metrics
    assert sorted(metrics.values()) == [*range(len(names))]
    assert {"hacks/grad_norm/猫", "hacks/grad_norm/plain.0"} <= metrics.keys()


def test_mlflow_gets_one_request_an_update_and_the_table_only_when_it_changes():
    trainer = make_trainer(logger=mlflow_logger())
    record = Record([Finding("plateau", "warning", "flat", step=0)])
    loggers.log_progress(trainer, record, 0)
    client = trainer.logger.experiment
    with mock.patch.object(type(trainer.logger), "experiment", mock.Mock(wraps=client)) as spy:
        for step in range(1, 50):
            loggers.log_scalars(trainer, {"hacks/loss/loss/raw": 1 / step}, step)
        record.findings[0].step = 49
        loggers.log_progress(trainer, record, 49)
        assert [call[0] for call in spy.method_calls] == ["log_batch"]
    record.findings[0].resolved_at = 60
    loggers.log_progress(trainer, record, 60)
    (table,) = Path("mlruns").rglob("findings.json")
    assert (rows_of(table)["plateau"]["state"], rows_of(table)["plateau"]["ended_at"]) == ("ended", 60)
    grades = client.get_metric_history(trainer.logger.run_id, "hacks/findings/plateau")
    assert [(each.step, each.value) for each in grades] == [(0, 1), (60, 0)]
    assert len(client.get_metric_history(trainer.logger.run_id, "hacks/loss/loss/raw")) == 49
