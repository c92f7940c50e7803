"""What the user's loggers are given, and what happens when one of them fails."""

from importlib import import_module
from unittest import mock

import pytest
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_hacks import Hacks
from lightning_hacks.core.catalog import catalog
from lightning_hacks.core.record import Record
from lightning_hacks.render import loggers, raster
from tests.helpers import QUIET, Classifier, digits, fit, loaders, make_trainer, record_of

SCALAR, FINDING = {"hacks/gaps/dev": 0.5}, {"hacks/findings/plateau": 1.0}


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return import_module(request.param)


class Collects:
    """Keeps what `log_metrics` is given, as NeuralProphet's logger does."""

    given = ()

    def log_metrics(self, metrics, step=None):
        self.given += ((step, metrics),)
        super().log_metrics(metrics, step)


class Remote(Logger):
    """Raises `error` at the steps in `outage`."""

    name, version = "remote", 0

    def __init__(self, outage=(), error=ConnectionError):
        self.outage, self.error, self.given = outage, error, []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if step in self.outage:
            raise self.error("503")
        self.given += [(step, tag) for tag in metrics]


def send(package, *to):
    """A scalar at step 3 and a finding at step 4."""
    trainer = package.Trainer(**{**QUIET, "logger": list(to)})
    finding = catalog()["plateau"].finding("flat")
    finding.step = 4
    loggers.log_scalars(trainer, SCALAR, 3)
    loggers.log_findings(trainer, [finding])


def faulty_fit(*to):
    """The record of a fit with inputs out of range. Only `Hacks` writes to the loggers."""
    x, y = digits()
    data = loaders(x * 255, y, batch_size=8)[:1]
    with mock.patch.object(Classifier, "log"):
        return record_of(fit(Classifier(), data, Hacks(), logger=list(to), max_epochs=2, limit_val_batches=0))


def statuses(record):
    return {check.code: check.status for check in record.checks}


def test_a_tensorboard_subclass_is_given_only_the_users_own_keys():
    class Table(Collects, TensorBoardLogger):
        pass

    table = Table("logs")
    fit(Classifier(), loaders(), Hacks(), logger=table, max_epochs=3)
    assert {tag for _, metrics in table.given for tag in metrics} == {"train_loss", "val_loss", "epoch"}
    assert sum("val_loss" in metrics for _, metrics in table.given) == 3
    assert any(tag.startswith("hacks/loss/") for tag in EventAccumulator(table.log_dir).Reload().Tags()["scalars"])


def test_each_tensorboard_logger_is_written_to_through_its_writer(package):
    class Table(Collects, package.loggers.TensorBoardLogger):
        pass

    tables = Table("first"), Table("second")
    send(package, *tables)
    for table in tables:
        table.finalize("success")
        events = EventAccumulator(table.log_dir).Reload()
        assert [(each.step, each.value) for each in events.Scalars("hacks/gaps/dev")] == [(3, 0.5)]
        assert [each.step for each in events.Tensors("hacks/findings/plateau/text_summary")] == [4]
        assert not table.given


def test_a_subclass_of_a_hosted_logger_is_written_to_by_lightnings_own_method(package):
    def log_metrics(self, metrics, step=None):
        sent.append((step, metrics))

    members = {"__module__": f"{package.__name__}.loggers.comet", "log_metrics": log_metrics, "log_hyperparams": None}
    hosted = type("CometLogger", (package.loggers.Logger,), members | {"name": "hosted", "version": 0})

    class Table(Collects, hosted):
        pass

    table, sent = Table(), []
    send(package, table)
    assert sent == [(3, SCALAR), (4, FINDING)] and not table.given


def test_a_code_has_the_grade_of_its_worst_open_finding():
    def update(step, *verdicts):
        loggers.log_findings(trainer, record.add(verdicts))
        loggers.log_progress(trainer, record, step)

    class Own(Collects, DummyLogger):
        pass

    trainer, record, rule = make_trainer(logger=Own()), Record(), catalog()["plateau"]
    for step, severity in enumerate(["info", "warning", "error"]):
        update(step, rule.finding("flat", subject=severity, severity=severity, step=step))
    update(3, rule.finding("flat", subject="other", severity="info", step=3))
    update(4, rule.resolved("error", 4))
    update(5, rule.resolved("warning", 5))
    grades = [(step, values["hacks/findings/plateau"]) for step, values in trainer.logger.given]
    assert grades == [(0, 0), (1, 1), (2, 2), (4, 1), (5, 0)]


@pytest.mark.parametrize("kind", ["TensorBoardLogger", "CSVLogger"])
def test_a_run_is_named_as_its_folder_is(package, kind):
    logger = getattr(package.loggers, kind)("logs", version=3)
    assert loggers.run_name(package.Trainer(**{**QUIET, "logger": [Remote(), logger]})) == "lightning_logs/version_3"
    assert loggers.run_name(package.Trainer(**QUIET)) is None


@pytest.mark.parametrize("base", ["Logger", "DummyLogger"])
def test_a_logger_of_the_users_own_is_given_the_values(package, base):
    class Own(Collects, getattr(package.loggers.logger, base)):
        name, version, log_hyperparams = "own", 0, None

    own = Own()
    send(package, own)
    assert own.given == ((3, SCALAR), (4, FINDING))


def test_a_csv_logger_gets_nothing(package):
    class Table(Collects, package.loggers.CSVLogger):
        pass

    table = Table("logs")
    send(package, table)
    assert not table.given and not table.experiment.metrics


@pytest.mark.parametrize(("outage", "error"), [([0], RuntimeError), (range(150), ConnectionError)])
def test_an_outage_costs_only_that_loggers_values_while_it_lasts(outage, error, capsys):
    flaky, other, steady = Remote(outage, error), Remote(), Remote()
    record = faulty_fit(flaky, other)
    assert capsys.readouterr().out.count("could not write to Remote") == 1
    assert statuses(record) == statuses(faulty_fit(steady))
    assert (0, "hacks/findings/input-range") in other.given
    assert flaky.given and flaky.given == [(step, tag) for step, tag in other.given if step not in outage]


def test_a_tensorboard_writer_that_raises_stops_nothing(capsys):
    board, other = TensorBoardLogger("logs"), Remote()
    for method in ("add_scalar", "add_text", "add_custom_scalars"):
        setattr(board.experiment, method, mock.Mock(side_effect=RuntimeError("closed")))
    board.log_hyperparams = mock.Mock()  # Lightning's own write at the start
    record = faulty_fit(board, other)
    assert capsys.readouterr().out.count("could not write") == 1
    assert statuses(record) == statuses(faulty_fit(Remote()))
    assert (0, "hacks/findings/input-range") in other.given


def test_samples_reach_one_tensorboard_logger_when_another_raises(package, capsys):
    broken, working = (package.loggers.TensorBoardLogger(name) for name in ("broken", "working"))
    broken.experiment.add_text = mock.Mock(side_effect=RuntimeError("closed"))
    view = {"name": "inputs", "kind": "table", "note": "", "columns": ["input"], "rows": [[{"text": "a"}]]}
    loggers.log_views(package.Trainer(**{**QUIET, "logger": [broken, working]}), [view], 5)
    working.finalize("success")
    (event,) = EventAccumulator(working.log_dir).Reload().Tensors("hacks/samples/inputs/text_summary")
    assert event.step == 5 and "could not write to TensorBoardLogger" in capsys.readouterr().out


def confusion(*names):
    return {"name": "confusion", "kind": "confusion", "note": "", "names": names, "counts": [[3, 1], [0, 4]]}


def test_pictures_reach_a_writer_that_an_earlier_stage_closed(package):
    board = package.loggers.TensorBoardLogger("logs")
    board.experiment.close()
    loggers.log_views(package.Trainer(**{**QUIET, "logger": board}), [confusion("a", "b")], 5)
    board.finalize("success")
    events = EventAccumulator(board.log_dir).Reload()
    assert [each.step for each in events.Images("hacks/samples/confusion")] == [5] and not events.Tags()["scalars"]


@pytest.mark.parametrize("letter", "éłğệλΩжЇ✗…")
def test_latin_greek_and_cyrillic_names_are_drawn(letter):
    missing = "\N{CJK UNIFIED IDEOGRAPH-732B}"
    drawn, box, blank = (raster.draw(confusion(name, "b")).tobytes() for name in (letter, missing, ""))
    assert drawn not in (box, blank)
