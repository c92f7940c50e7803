"""What TensorBoard shows, as its own plugins serve it."""

import json
import re
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin

from lightning_hacks import GapAnalysis, Hacks, load_report
from lightning_hacks.core.catalog import catalog
from lightning_hacks.core.record import Record
from lightning_hacks.logs.runs import find_runs
from lightning_hacks.render import loggers
from tests.helpers import Classifier, digits, fit, loaders, make_trainer


class Dashboard:
    def __init__(self, folder):
        self.events = EventMultiplexer(tensor_size_guidance={}, size_guidance={"tensors": 0})
        self.events.AddRunsFromDirectory(str(folder)).Reload()
        self.data = MultiplexerDataProvider(self.events, str(folder))

    def charts(self):
        """The Custom Scalars tab: each chart's tags, by category and title."""
        layout = CustomScalarsPlugin(TBContext(data_provider=self.data)).layout_impl(RequestContext(), "")
        return {
            (category["title"], chart["title"]): chart["multiline"]["tag"]
            for category in (json.loads(layout) if isinstance(layout, str) else layout)["category"]
            for chart in category["chart"]
        }

    def lines(self, patterns):
        """The run and the tag of each line of a chart."""
        runs = self.data.list_scalars(RequestContext(), experiment_id="", plugin_name="scalars")
        return {(run, tag) for run in runs for tag in runs[run] if any(re.match(each, tag) for each in patterns)}

    def texts(self, run, tag):
        events = self.events.Tensors(run, f"{tag}/text_summary")
        return [(each.step, each.tensor_proto.string_val[0].decode()) for each in events]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    logger = TensorBoardLogger(folder, name="", version="")
    fit(Classifier(), loaders(), Hacks(), GapAnalysis(human_level=0.01), logger=logger)
    return folder


def test_the_levels_are_drawn_together_and_each_loss_with_its_smoothed_curve(folder):
    board = Dashboard(folder)
    drawn = [board.lines(tags) for tags in board.charts().values()]
    assert drawn[0] == {(f"hacks/{level}", "hacks/gaps/all_levels") for level in ("human", "train", "dev")}
    assert drawn[1] == {(".", "hacks/loss/loss/raw"), (".", "hacks/loss/loss/smooth")}
    assert len(drawn) == 5 and all(drawn)


def test_a_levels_own_run_has_the_values_of_its_tag_in_the_users_run(folder):
    events = Dashboard(folder).events
    for level, value in load_report(folder).gaps["levels"].items():
        own, users = (
            events.Tensors(f"hacks/{level}", "hacks/gaps/all_levels"),
            events.Tensors(".", f"hacks/gaps/{level}"),
        )
        assert [(each.step, each.tensor_proto) for each in own] == [(each.step, each.tensor_proto) for each in users]
        assert own[-1].tensor_proto.float_val[0] == pytest.approx(value)


def test_our_runs_are_not_taken_for_the_users_when_logs_are_read(folder):
    assert [(run.path, set(run.files.values())) for run in find_runs(folder)] == [(folder, {""})]


def test_the_users_layout_is_kept_whenever_it_is_written():
    """Its category has a title that ours could have had."""

    def writes(hook):
        def write(self, trainer, *_, **__):
            trainer.logger.experiment.add_custom_scalars({"Losses": {hook: ["Multiline", ["val_loss"]]}})

        return type("Writes", (Callback,), {hook: write})()

    hooks = ["on_fit_start", "on_train_epoch_end", "teardown"]
    for hook in hooks:
        fit(Classifier(), loaders(), Hacks(), writes(hook), logger=TensorBoardLogger("logs"), limit_train_batches=4)
        charts = Dashboard(max(Path("logs/lightning_logs").iterdir())).charts()
        assert charts["Losses", hook] == ["val_loss"] and ("Losses (hacks)", "loss") in charts
    assert {("Losses", hook) for hook in hooks} <= Dashboard("logs").charts().keys()


@pytest.mark.parametrize("version", [0, 1])
def test_a_resumed_run_shows_an_open_finding_at_its_own_first_step(version):
    x, y = digits()
    data, limits = loaders(255 * x, y), {"limit_train_batches": 4}
    fit(Classifier(), data, Hacks(), logger=TensorBoardLogger("logs"), **limits).save_checkpoint("last.ckpt")
    logger = TensorBoardLogger("logs", version=version, purge_step=4)
    fit(Classifier(), data, Hacks(), logger=logger, ckpt_path="last.ckpt", max_epochs=2, **limits)
    events = Dashboard(logger.log_dir)
    (tag,) = (each for each in events.events.Runs()["."]["tensors"] if "findings/input-range" in each)
    steps = [step for step, _ in events.texts(".", tag.removesuffix("/text_summary"))]
    assert steps[-1] >= 4 and steps == sorted(steps) and (0 in steps) == (version == 0)


def test_a_finding_that_ends_says_so_once():
    trainer, record, rule = make_trainer(logger=TensorBoardLogger("logs")), Record(), catalog()["plateau"]
    loggers.log_findings(trainer, record.add([rule.finding("flat", step=3)]))
    record.add([rule.resolved(step=7)])
    loggers.log_progress(trainer, record, 8)
    loggers.log_summary(trainer, record, 9)
    trainer.logger.finalize("success")
    texts = Dashboard(trainer.logger.log_dir).texts(".", "hacks/findings/plateau")
    assert [(step, "ended at step 7" in text) for step, text in texts] == [(3, False), (8, True)]
