import copy
from functools import cache

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import verdicts
from lightning_hacks import TransferMonitor
from lightning_hacks.analysis.scoring.score import Score
from lightning_hacks.analysis.transfer import rules as transfer
from lightning_hacks.core.intervals import Level, Scale
from tests.helpers import Classifier, alarms, digits, fit, loaders, record_of, status

X, Y = digits()
OLD = TensorDataset(X[1000:1400], Y[1000:1400])
SAME, NEW = ((DataLoader(TensorDataset(x[:640], Y[:640]), 32),) for x in (X, X.mT))


@cache
def _pretrained():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU())
    module = Classifier(nn.Sequential(body, nn.Linear(32, 10)), 1e-2)
    fit(module, SAME, max_epochs=3)
    return module.net


def pretrained(kind=Classifier, lr=1e-2):
    net = copy.deepcopy(_pretrained())
    net.zero_grad()
    return kind(net, lr)


def error(module):
    with torch.no_grad():
        return (module.eval()(OLD.tensors[0]).argmax(1) != OLD.tensors[1]).float().mean().item()


@pytest.mark.parametrize("metric", [None, tm.Accuracy("multiclass", num_classes=10)])
@pytest.mark.parametrize(("data", "lr", "expected"), [(NEW, 1e-2, "fired"), (SAME, 1e-3, "passed")])
def test_forgetting_needs_a_fall_on_the_old_task(data, lr, expected, metric):
    module = pretrained(lr=lr)
    record = record_of(fit(module, data, TransferMonitor(OLD, metric)))
    assert status(record, "forgetting") == expected
    old_task, errors = record.sections["transfer"]["old_task"], np.array([error(pretrained()), error(module)])
    assert [old_task["before"], old_task["now"]] == pytest.approx(errors if metric is None else 1 - errors, abs=1e-6)


def test_forgetting_is_announced_during_the_fit_unless_it_is_tolerated():
    trainer = fit(pretrained(), NEW, TransferMonitor(OLD, budget=1, sample_size=100), max_epochs=3)
    assert record_of(trainer).findings[0].step < trainer.global_step
    assert not alarms(record_of(fit(pretrained(), NEW, TransferMonitor(OLD, tolerance=0.9))))


def test_the_same_examples_show_a_fall_that_separate_ones_would_not():
    def score(wrong):
        parts = np.column_stack([np.arange(300) < wrong, np.ones(300)])
        return Score(Level(wrong / 300, 300), parts)

    outcomes = [
        transfer.forgetting(score(30), score(wrong), Scale(), None, transfer.TAIL)[-1] for wrong in (32, 34, 40)
    ]
    assert [getattr(each, "status", "fired") for each in outcomes] == ["passed", "skipped", "fired"]


def test_a_model_that_never_knew_the_old_task_cannot_forget_it():
    torch.manual_seed(0)
    record = record_of(fit(Classifier(), NEW, TransferMonitor(OLD)))
    assert "no better than guessing" in next(check.reason for check in record.checks if check.code == "forgetting")


def test_a_resumed_fit_is_compared_with_the_start():
    fit(pretrained(), NEW, TransferMonitor(OLD)).save_checkpoint("half.ckpt")
    resumed = fit(pretrained(), NEW, TransferMonitor(OLD), ckpt_path="half.ckpt", max_epochs=2)
    unbroken = fit(pretrained(), NEW, TransferMonitor(OLD), max_epochs=2)
    assert record_of(resumed).sections["transfer"] == record_of(unbroken).sections["transfer"]


def test_drift_is_each_layers_relative_change():
    module, start = pretrained(), _pretrained()
    found = {
        row["name"]: row["drift"]
        for row in record_of(fit(module, NEW, TransferMonitor())).sections["transfer"]["drift"]
    }
    assert list(found) == ["net.0.1", "net.0.2", "net.1"]
    for name, value in found.items():
        layers = (net.get_submodule(name.removeprefix("net.")) for net in (start, module.net))
        first, last = (nn.utils.parameters_to_vector(each.parameters()).detach() for each in layers)
        assert value == pytest.approx(float((last - first).norm() / first.norm()), rel=0.05)


def test_a_large_model_is_charted_by_block():
    blocks = (nn.Sequential(nn.Linear(10, 10), nn.LayerNorm(10), nn.Linear(10, 10)) for _ in range(20))
    module = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 10), *blocks))
    fit(module, loaders(), TransferMonitor(), logger=(logger := TensorBoardLogger("logs")), limit_train_batches=2)
    tags = EventAccumulator(logger.log_dir).Reload().Tags()["scalars"]
    assert {tag for tag in tags if "drift" in tag} == {f"hacks/drift/net.{index}" for index in range(1, 22)}


class HeadOnly(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[1].parameters())


class Teacher(Classifier):
    """A frozen copy that follows the student, and keeps statistics of its own."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher(batch[0])
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters()):
            slow.lerp_(fast.detach(), 1e-4)


class Schedule(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.net[0])


def frozen(mode=True):
    module = pretrained()
    module.net[0].requires_grad_(False).train(mode)
    return module


@pytest.mark.parametrize(
    ("module", "callbacks", "expected"),
    [
        (frozen, [], "fired"),
        (lambda: pretrained(HeadOnly), [], "fired"),
        (lambda: frozen(mode=False), [], "passed"),
        (lambda: pretrained(Teacher), [], "passed"),
        (pretrained, [Schedule()], "passed"),
        (pretrained, [], "skipped"),
    ],
)
def test_statistics_that_move_under_frozen_weights(module, callbacks, expected):
    record = record_of(fit(module(), NEW, TransferMonitor(), *callbacks, max_epochs=2))
    assert status(record, "frozen-drift") == expected
    assert [finding.subject for finding in record.findings] == ["net.0.2"] * (expected == "fired")


@pytest.mark.parametrize("set_to_none", [False, True])
def test_an_old_gradient_that_keeps_a_frozen_weight_moving(set_to_none):
    class Late(Classifier):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none)

    freeze = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, module, *_: module.net[1].requires_grad_(trainer.global_step < 3)
    )
    record = record_of(fit(pretrained(Late), NEW, TransferMonitor(), freeze))
    assert [(each.subject, "old gradient" in each.message) for each in record.findings] == [("net.1", True)] * (
        not set_to_none
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_the_configs_with_lightnings_own_callbacks_forget_less():
    plain, *gentle = (verdicts.run_config(name, 0) for name in ("forgetting", "freezing", "weight-averaging"))
    falls = [verdicts.outcome(record, "forgetting")[1] for record in (plain, *gentle)]
    assert max(falls[1:]) < falls[0] and status(gentle[0], "frozen-drift") == "passed"


@pytest.mark.parametrize("arguments", [{"tolerance": -1}, {"sample_size": 0}, {"old_task": "mnist"}, {"mode": "max"}])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        TransferMonitor(**arguments)
