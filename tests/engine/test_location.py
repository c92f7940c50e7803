"""Each run has one report, in a place that the user chose, and no file is lost."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_hacks import Hacks, load_report
from lightning_hacks.cli import main
from lightning_hacks.core.report_files import ReportFiles
from tests.engine.test_recorder import Planted, short_fit
from tests.helpers import Classifier, digits, loaders, loads_state_for_tests, make_trainer, status
from tests.watch.twice import in_children


def subjects(folder="."):
    """Those of each report's findings, by its path."""
    found = {path.as_posix(): load_report(path).findings for path in Path(folder).rglob("report*.json")}
    return {path: [each.subject for each in findings if each.code == "plateau"] for path, findings in found.items()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("dirpath", [None, "same"])
def test_one_run_never_overwrites_anothers_report(dirpath):
    callback = Planted(dirpath)
    for callback.subject in ("first", "second"):
        short_fit(callback)
    assert sorted(subjects().values()) == [["first"], ["second"]]


def test_runs_that_overlap_in_one_folder_each_keep_a_report_and_its_page(capsys):
    class StartOthers(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                short_fit(Planted("out", subject=f"inner{trainer.current_epoch}"))

    short_fit(Planted("out", at=15, subject="outer"), StartOthers(), max_epochs=3)
    expected = {"out/report-1": "outer", "out/report-2": "inner1", "out/report": "inner2"}
    assert subjects() == {f"{stem}.json": [subject] for stem, subject in expected.items()}
    assert all(subject in Path(f"{stem}.html").read_text() for stem, subject in expected.items())
    assert capsys.readouterr().out.split()[-1] == "out/report-1.html"


def test_a_run_whose_report_was_written_over_by_another_process_takes_the_next_name():
    class Race(L.Callback):
        def on_train_end(self, trainer, module):
            Path("out/report.json").write_text('{"format": 1, "findings": [], "checks": []}')

    short_fit(Planted("out"), Race())
    assert subjects() == {"out/report.json": [], "out/report-1.json": ["net.1.weight"]}


@pytest.mark.parametrize("same_module", [True, False])
def test_each_fold_on_one_trainer_has_its_own_report_and_curves(same_module):
    planted, module = Planted(), Classifier()
    trainer = make_trainer(Hacks("out"), planted, limit_train_batches=6)
    for planted.subject in ("first", "second"):
        trainer.fit_loop.epoch_progress.reset()
        trainer.fit(module if same_module else Classifier(), *loaders())
    assert subjects() == {"out/report-1.json": ["first"], "out/report.json": ["second"]}
    assert len(load_report("out").sections["curves"]["val_loss"]["step"]) == 1


def test_more_epochs_of_the_same_fit_go_on_with_its_report():
    trainer = short_fit(Hacks("out"), Planted())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module, *loaders())
    assert subjects() == {"out/report.json": ["net.1.weight"]}
    assert len(load_report("out").sections["curves"]["val_loss"]["step"]) == 2


@pytest.mark.parametrize("same_module", [True, False])
def test_a_fit_after_a_validation_inherits_nothing_from_an_earlier_run(same_module):
    earlier = short_fit(Planted("out", subject="earlier")).lightning_module
    module, trainer = earlier if same_module else Classifier(), make_trainer(Planted("out"), limit_train_batches=6)
    trainer.validate(module, loaders()[1], verbose=False)
    trainer.fit(module, *loaders())
    assert subjects() == {"out/report-1.json": ["earlier"], "out/report.json": ["net.1.weight"]}


def test_a_resumed_run_keeps_its_folder_and_its_findings():
    short_fit(Planted()).save_checkpoint("a.ckpt")
    short_fit(Planted(subject="later"), ckpt_path="a.ckpt", max_epochs=2)
    (path,) = Path().rglob("report.json")
    assert [each.subject for each in load_report(path).findings] == ["net.1.weight", "later"]
    assert load_report(path).run["id"] == load_report(path.with_stem("report-1")).run["id"]


@pytest.mark.parametrize("how", ["same trainer", "same weights", pytest.param("same run", marks=loads_state_for_tests)])
def test_a_test_adds_to_the_report_of_the_fit_that_made_its_model(how):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = short_fit(Hacks("out"), Planted(), saver, enable_checkpointing=True)
    curves, module = load_report("out").sections["curves"], Classifier()
    module.load_state_dict(trainer.lightning_module.state_dict())
    tester = trainer if how == "same trainer" else make_trainer(Hacks("out"))
    tester.test(module, loaders()[1], ckpt_path=None if how == "same weights" else "step=1.ckpt", verbose=False)
    assert subjects() == {"out/report.json": ["net.1.weight"]}
    assert load_report("out").sections["curves"] == curves and load_report("out").run["step"] == 6


@pytest.mark.parametrize("logger", [True, False])
@pytest.mark.parametrize("stage", ["test", "fit"])
def test_a_colleagues_checkpoint_leaves_their_folder_alone(stage, logger):
    theirs = Path("theirs").absolute()
    short_fit(Hacks(), Planted(), default_root_dir=theirs, logger=logger and CSVLogger(theirs)).save_checkpoint(
        "a.ckpt"
    )
    before = contents(theirs)
    trainer = make_trainer(Hacks(), default_root_dir="mine", logger=logger and CSVLogger("mine"), max_epochs=2)
    getattr(trainer, stage)(Classifier(), loaders()[1], ckpt_path="a.ckpt")
    assert contents(theirs) == before
    assert [*subjects("mine").values()] == [["net.1.weight"] * (stage == "fit")]


@pytest.mark.parametrize("folder", ["", ".", "teamstore://bucket/run"])
def test_the_folder_that_a_checkpoint_names_is_not_even_opened(folder):
    short_fit(Hacks("out")).save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt")
    saved["callbacks"]["lightning_hacks"]["folder"] = folder
    torch.save(saved, "a.ckpt")
    Path("report.json").write_text("mine")
    make_trainer(Hacks()).test(Classifier(), loaders()[1], ckpt_path="a.ckpt", verbose=False)
    short_fit(Hacks(), ckpt_path="a.ckpt", max_epochs=2)
    assert Path("report.json").read_text() == "mine" and len(subjects("hacks")) == 2


def test_the_users_own_files_are_moved_aside_whenever_they_appear():
    class Notes(L.Callback):
        def on_train_end(self, trainer, module):
            Path("out/report.html").write_text("written during the fit")

    Path("out").mkdir()
    for name in ("report.html", "report.json", "report-1.html"):
        Path("out", name).write_text(f"my {name}")
    short_fit(Planted("out"), Notes())
    Path("out/report.html").write_text("written after it")
    assert main(["report", "out"]) == 0
    mine = {"my report.html", "my report.json", "my report-1.html", "written during the fit", "written after it"}
    assert mine <= {each.decode() for each in contents("out").values()}
    assert "plateau" in Path("out/report.html").read_text()


def test_a_search_for_the_learning_rate_in_mid_run_does_not_end_the_report():
    class Finder(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    short_fit(Planted("out"), Finder(num_training_steps=5, update_attr=False), max_epochs=3)
    assert subjects() == {"out/report.json": ["net.1.weight"]} and load_report("out").run["status"] == "finished"


def test_a_run_that_writes_before_the_newcomers_first_step_does_not_take_its_name():
    old, new = ReportFiles("out"), ReportFiles("out")
    old.write_json("old")
    new.claim()
    old.write_json("old, later")
    new.write_json("new")
    assert contents("out") == {Path("out/report-1.json"): b"old, later", Path("out/report.json"): b"new"}


def test_a_test_of_a_live_runs_checkpoint_leaves_its_report_alone():
    class Sidecar(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                trainer.save_checkpoint("live.ckpt")
                make_trainer(Hacks("out")).test(Classifier(), loaders()[1], ckpt_path="live.ckpt", verbose=False)

    short_fit(Planted("out"), Sidecar(), max_epochs=2)
    assert subjects() == {"out/report.json": ["net.1.weight"], "out/report-1.json": []}
    assert load_report("out").run["status"] == "finished"


@loads_state_for_tests
def test_folds_that_are_tested_afterwards_each_find_their_fit():
    for fold in "ab":
        short_fit(Planted("out", subject=fold)).save_checkpoint(f"{fold}.ckpt")
    for fold in "ab":
        make_trainer(Hacks("out")).test(Classifier(), loaders()[1], ckpt_path=f"{fold}.ckpt", verbose=False)
    assert subjects() == {"out/report-1.json": ["a"], "out/report.json": ["b"]}
    assert all(status(load_report(path), "input-range") == "passed" for path in subjects())


@pytest.mark.parametrize("scales", [(1, 255), (255, 1)])
def test_each_validation_of_a_trainer_that_has_not_trained_is_a_run(scales):
    (x, y), module, trainer = digits(), Classifier(), make_trainer(hacks := Hacks("out"))
    for scale in scales:
        trainer.validate(module, loaders(x * scale, y)[1], verbose=False)
        assert status(hacks.report, "input-range") == ("passed" if scale == 1 else "fired")
    assert len(subjects()) == 2


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_a_finished_run_that_is_resumed_keeps_its_report(validates, at_epoch_end):
    if validates and not at_epoch_end and L.__version__.startswith("2.4."):
        pytest.skip("on Lightning 2.4 this counts as a resume, and the full report is kept as report-1")
    saver = ModelCheckpoint(".", "end", save_on_train_epoch_end=at_epoch_end or not validates)
    options = {"limit_val_batches": int(validates), "max_epochs": 2}
    short_fit(Hacks("out"), Planted(), saver, enable_checkpointing=True, **options)
    before = load_report("out")
    short_fit(hacks := Hacks("out"), ckpt_path="end.ckpt", **options)
    assert list(subjects()) == ["out/report.json"]
    assert hacks.report.findings == before.findings and hacks.report.sections["layers"] == before.sections["layers"]
    assert hacks.report.run["step"] == 12 and hacks.report.sections["samples"]


@pytest.mark.timeout(120)
def test_each_forked_trial_has_its_own_report_attribute():
    def job():
        trials = [Planted(folder, subject=str(n)) for n, folder in enumerate(["out", "out", "memory://gone"])]
        for each in trials:
            short_fit(each, strategy="ddp_fork", devices=1)
        seen = [each.report.findings[0].subject for each in trials]
        short_fit(trials[0], strategy="ddp_fork", devices=1)
        trials[0].subject = "alone"
        short_fit(trials[0])
        return [*seen, trials[0].report.findings[0].subject]

    assert in_children([job], 100) == [["0", "1", "2", "alone"]]
