"""The report says which run it is and how that stands, also after a kill or a resume."""

import json
import multiprocessing
import os
import re
import signal
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_hacks import FindingError, Hacks, Record, Rule, check, load_report
from lightning_hacks.core.catalog import catalog
from lightning_hacks.engine import publisher
from tests.engine.test_recorder import Planted, short_fit
from tests.helpers import Classifier, digits, fit, loaders, make_trainer


class InSecondEpoch(L.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 2):
            self.action(trainer)


def still_open(folder="out"):
    return {each.code for each in load_report(folder).findings if each.severity != "info" and each.resolved_at is None}


@dataclass
class Decay:
    rate: float = 0.1


def test_a_finished_run_has_its_name_plan_seed_and_settings():
    module = Classifier()
    given = {"lr": 0.01, "optim": Namespace(betas=(0.9, 0.99), decay=Decay()), "mean": torch.ones(3), "act": nn.ReLU}
    module.hparams.update(given, api_key="abc123", pad_token="<pad>")
    torch.manual_seed(17)
    fit(module, loaders(), Hacks("out"), logger=CSVLogger("logs", "mine"), max_epochs=2, limit_train_batches=6)
    run = load_report("out").run
    expected = {"status": "finished", "name": "mine/version_0", "step": 12, "epoch": 2, "seed": 17, "resumed_at": None}
    assert run.items() >= expected.items() and run["plan"] == {"steps": 12, "epochs": 2}
    assert run["started"] <= run["updated"]
    plain = {"lr": 0.01, "optim.betas": [0.9, 0.99], "optim.decay.rate": 0.1, "pad_token": "<pad>"}
    assert run["settings"] == plain | {"mean": "Tensor", "act": "ReLU", "api_key": "(hidden)"}


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError, "crashed"), (KeyboardInterrupt, "interrupted"), (FindingError, "stopped")]
)
def test_a_run_that_an_exception_ends(error, status):
    def throw(trainer):
        raise error

    with pytest.raises((error, SystemExit, NameError)):  # Lightning 2.4 calls `exit`
        short_fit(Hacks("out"), InSecondEpoch(throw), max_epochs=3)
    assert load_report("out").run.items() >= {"status": status, "step": 8, "epoch": 1}.items()


def test_a_run_that_is_told_to_stop_stays_stopped_after_its_test():
    trainer = short_fit(
        Hacks("out"), InSecondEpoch(lambda trainer: setattr(trainer, "should_stop", True)), max_epochs=3
    )
    trainer.test(trainer.lightning_module, loaders()[1], verbose=False)
    assert load_report("out").run.items() >= {"status": "stopped", "step": 9}.items()


def test_a_live_run_has_its_page_and_says_that_it_is_running():
    seen = []
    short_fit(
        Hacks("out"),
        InSecondEpoch(lambda _: seen.extend([load_report("out"), Path("out/report.html").read_text()])),
        max_epochs=2,
    )
    assert seen[0].run.items() >= {"status": "running", "step": 5}.items() and "val_loss" in seen[0].sections["curves"]
    assert "No problems found" not in seen[1] and "No problems found" in Path("out/report.html").read_text()


def test_validations_do_not_each_cost_a_page(monkeypatch):
    pages = []
    monkeypatch.setattr(publisher, "write_page", lambda path, page: pages.append(path))
    monkeypatch.setattr(publisher, "PATIENCE", 10**6)
    fit(Classifier(), loaders(), Planted(at=0), val_check_interval=1, limit_val_batches=1)
    assert len(pages) == 3  # at the first step, the first validation and the end


@pytest.mark.timeout(60)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_killed_reads_as_interrupted(number):
    def job():
        torch.set_num_threads(1)
        short_fit(Hacks("out"), InSecondEpoch(lambda _: os.kill(os.getpid(), number)), max_epochs=3)

    (child := multiprocessing.get_context("fork").Process(target=job)).start()
    child.join()
    assert load_report("out").run["status"] == "interrupted"
    assert "No problems found" not in Path("out/report.html").read_text()
    stored = json.loads(Path("out/report.json").read_text())
    stored["run"] |= {"status": "running", "process": stored["run"]["process"] | {"machine": 0}}
    Path("out/report.json").write_text(json.dumps(stored))
    assert load_report("out").run["status"] == "running"  # on another machine, for all that is known here


def test_a_finding_has_the_step_of_its_latest_numbers():
    record, rule = Record(), catalog()["variance"]
    for step, message in ((188, "35.4 points"), (376, "35.4 points")):
        record.add([rule.finding(message, step=step)])
    assert (record.findings[0].step, record.findings[0].updated_at) == (188, None)
    assert record.add([rule.finding("26.9 points", step=940)]) == []
    (finding,) = Record.from_dict(record.to_dict()).findings
    assert (finding.message, finding.measured_at, finding.step) == ("26.9 points", 940, 188)


class Reversed(Classifier):
    def loss(self, output, target):
        return nn.functional.nll_loss(output, target)


def leaking():
    return loaders()[0], loaders()[0]


FAULTS = {
    "input-range": lambda: (Classifier(), loaders(digits()[0] * 255, digits()[1])),
    "logit-mismatch": lambda: (Reversed(), loaders()),
    "split-leak": lambda: (Classifier(), leaking()),
}


@pytest.mark.parametrize("is_mended", [True, False])
@pytest.mark.parametrize("code", FAULTS)
def test_after_a_resume_a_finding_stands_only_if_it_is_found_again(code, is_mended, capsys):
    torch.manual_seed(0)
    fit(*FAULTS[code](), Hacks("out")).save_checkpoint("a.ckpt")
    assert code in still_open()
    capsys.readouterr()
    module, data = (Classifier(), loaders()) if is_mended else FAULTS[code]()
    fit(module, data, Hacks("out"), ckpt_path="a.ckpt", max_epochs=2)
    finding = next(each for each in load_report("out").findings if each.code == code)
    assert (finding.resolved_at, finding.carried) == (45 if is_mended else None, False)
    assert not is_mended or not still_open() & {code, "initial-loss", "negative-loss"}
    assert (finding.fix[:20] in " ".join(capsys.readouterr().out.split())) != is_mended


def test_a_finding_that_no_callback_checks_again_says_so_and_reaches_the_new_tensorboard():
    short_fit(Planted("out")).save_checkpoint("a.ckpt")
    short_fit(Planted("out", at=0), ckpt_path="a.ckpt", max_epochs=2, logger=TensorBoardLogger("logs"))
    (finding,) = load_report("out").findings
    assert finding.carried and finding.resolved_at is None and load_report("out").run["resumed_at"] == 6
    tags = EventAccumulator("logs/lightning_logs/version_0").Reload().Tags()["tensors"]
    assert "hacks/findings/plateau/net.1.weight/text_summary" in tags


def test_fail_on_holds_for_a_fault_that_a_resume_did_not_mend():
    fit(*FAULTS["input-range"](), Hacks()).save_checkpoint("a.ckpt")
    with pytest.raises(FindingError, match="input-range"):
        fit(*FAULTS["input-range"](), Hacks(fail_on="input-range"), ckpt_path="a.ckpt", max_epochs=2)


def test_no_value_of_the_data_reaches_a_checkpoint():
    quoted, broken = (Rule(code=code, severity="warning", detects="Mine.") for code in ("quoted", "broken"))

    @check(quoted)
    def quote(step):
        return quoted.finding(f"It is {step.batch[0].max()}.", fix="Divide by 8419.", top=step.batch[0].max())

    x, y = digits()
    trainer = make_trainer(Hacks("out", checks=[quote]))
    trainer.fit(Classifier(), *loaders(6173 + x * (8419 - 6173), y))
    trainer.save_checkpoint("a.ckpt")
    values = re.compile(r"(?<![\d.])(6,?173|8,?419)(?!\d)")
    assert values.search(str(load_report("out").findings)) and {"quoted", "input-range"} <= still_open()
    assert not values.search(str(torch.load("a.ckpt")["callbacks"]))
    failed = Record(checks=[broken.skipped("the check failed: KeyError: 'Ada Lovelace'")]).shareable()
    assert failed.checks[0].reason == "the check failed: KeyError"


def test_a_finding_that_is_ignored_from_the_resume_on_is_gone():
    fit(*FAULTS["input-range"](), Hacks()).save_checkpoint("a.ckpt")
    fit(*FAULTS["input-range"](), Hacks("out", ignore="input-range"), ckpt_path="a.ckpt", max_epochs=2)
    report = load_report("out")
    assert "input-range" not in {each.code for each in report.findings} | {each.caused_by for each in report.findings}


def test_a_later_fold_is_no_resume_and_has_its_own_plan():
    stopper = InSecondEpoch(lambda trainer: setattr(trainer, "should_stop", True))
    trainer = make_trainer(Hacks("out"), stopper, max_epochs=2, limit_train_batches=6)
    for _ in range(2):
        trainer.should_stop = False
        trainer.fit_loop.epoch_progress.reset()
        trainer.fit(Classifier(), *loaders())
    expected = {"status": "stopped", "step": 18, "resumed_at": None, "plan": {"steps": 21, "epochs": 2}}
    assert load_report("out").run.items() >= expected.items()


def test_a_failed_test_is_forgotten_once_it_has_worked():
    trainer = short_fit(Hacks("out"))
    with pytest.raises(RuntimeError):
        trainer.test(trainer.lightning_module, loaders(torch.ones(10, 3), torch.ones(10))[1], verbose=False)
    assert "crash" in load_report("out").sections and load_report("out").run["status"] == "finished"
    trainer.test(trainer.lightning_module, loaders()[1], verbose=False)
    assert "crash" not in load_report("out").sections
