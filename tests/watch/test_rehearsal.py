"""A rehearsal shares the module's weights, leaves the step early, and changes nothing of the user's."""

import copy
import gc
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_hacks import GapAnalysis, SampleLogger, TransferMonitor, overfit_check
from lightning_hacks.core.findings import Skip
from lightning_hacks.watch.rehearse import copies
from lightning_hacks.watch.rehearse.rehearsal import Rehearsal
from tests.helpers import Classifier, digits, fit, loaders, record_of
from tests.watch.test_capture import Labelled
from tests.watch.twice import Small, assert_as_bare, on_two_ranks, rows, splits, train, watched_reports, weights


def batch():
    return [column[:16].clone() for column in digits()]


def rehearsed(module, data=None, stage="train"):
    with (rehearsal := Rehearsal(module)).running(stage):
        return rehearsal.step(data or batch(), "train")


class Meter:
    def __init__(self):
        self.total, self.history = torch.zeros(()), []


class Restless(Classifier):
    """A step with every side effect that real steps have."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10), nn.Dropout()))
        self.teacher = nn.Linear(64, 10).requires_grad_(False)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=10)
        self.outputs, self.meters, self.calls, self.confusion = [], {"loss": Meter()}, 0, np.zeros(3)
        self.generators = SimpleNamespace(torch=torch.Generator(), numpy=np.random.default_rng(0))

    def training_step(self, batch):
        y, x = batch.pop(), batch.pop().mul_(2)
        logits = self(x + torch.rand(1, generator=self.generators.torch) + self.generators.numpy.random())
        loss = self.loss(logits, y) + random.random() + np.random.rand()
        self.teacher.weight.data.mul_(0.5)
        self.teacher.bias.data = self.teacher.bias.data + 1
        self.accuracy(logits, y)
        self.auroc.update(logits, y)
        self.outputs.append(loss)
        self.meters["loss"].total += loss.detach()
        self.meters["loss"].history.append(1)
        self.calls += 1
        self.confusion += 1
        self.last = logits
        self.net[1].bias.requires_grad_(False)
        self.zero_grad(set_to_none=False)
        self.net.eval()
        return loss


def test_a_step_with_every_side_effect_leaves_no_mark():
    module, data = Restless(), batch()
    module.net[1].weight.grad = torch.ones(10, 64)
    before, streams = copy.deepcopy(module.state_dict()), (random.getstate(), torch.get_rng_state().tolist())
    first, second = (rehearsed(module, data).loss.item() for _ in range(2))
    assert first == second and streams == (random.getstate(), torch.get_rng_state().tolist())
    assert all(torch.equal(value, module.state_dict()[key]) for key, value in before.items())
    assert torch.equal(data[0], batch()[0]) and len(data) == 2
    assert (module.outputs, module.calls, module.meters["loss"].history, module.auroc.preds) == ([], 0, [], [])
    assert not module.confusion.any() and module.meters["loss"].total == 0 and module.accuracy.tp.sum() == 0
    assert module.net.training and module.net[1].bias.requires_grad and module.net[1].weight.grad.all()
    assert not {"last", "log"} & vars(module).keys()


def test_the_copy_shares_the_weights_and_a_function_that_has_captured_the_module_follows_it():
    module = Classifier(nn.utils.weight_norm(nn.Linear(4, 2)))
    module.shortcut = lambda: module
    copied = Rehearsal(module).module
    assert copied.net.weight_v is not module.net.weight_v
    assert copied.net.weight_v.data_ptr() == module.net.weight_v.data_ptr() and copied.shortcut() is copied


def test_a_metric_whose_state_was_made_in_inference_mode_can_be_updated():
    module = Restless()
    with torch.inference_mode():
        module.accuracy.reset()
        assert rehearsed(module, stage="val").loss.item() > 0
    assert module.accuracy.tp.sum() == 0


def test_an_iterator_of_the_steps_own_loses_nothing():
    class SemiSupervised(Classifier):
        def training_step(self, batch):
            return self.loss(self(batch[0] + next(self.extra)), batch[1])

    module = SemiSupervised()
    module.extra = iter(range(5))
    assert rehearsed(module).loss.item() > 0 and next(module.extra) == 0
    module.extra = (each for each in range(5))
    with pytest.raises(Skip, match="iterator"):
        rehearsed(module)
    assert next(module.extra) == 0


def test_what_the_step_reaches_through_the_trainer_is_a_copy_too():
    class Data(L.LightningDataModule):
        seen = 0

        def train_dataloader(self):
            return loaders()[0]

    class Reaching(Classifier):
        def training_step(self, batch, batch_idx):
            self.trainer.datamodule.seen += 1
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
            self.trainer.should_stop = self.global_step > 0
            self.trainer.save_checkpoint(f"{self.global_step}.ckpt")
            return super().training_step(batch, batch_idx)

    module, data = Reaching(), Data()
    trainer = fit(module, [data], limit_train_batches=1)
    assert rehearsed(module).loss.item() > 0
    assert (data.seen, trainer.should_stop, [path.name for path in Path().iterdir()]) == (1, False, ["0.ckpt"])
    assert trainer.optimizers[0].param_groups[0]["lr"] == module.lr / 2


def test_a_copy_that_is_dropped_closes_nothing():
    class Reader:
        def __init__(self):
            self.lock = threading.Lock()
            self.lock.acquire()

        def __del__(self):
            self.lock.release()

    reader = Reader()
    assert copies.Copier().copy(reader).lock is reader.lock
    gc.collect()
    assert reader.lock.locked()


AFTER_THE_LOSS = []


class Scribbler(Small):
    """Writes before its loss is known, and reaches for a global after that."""

    def on_fit_start(self):
        self.file = open("handle.txt", "w")  # noqa: SIM115

    def on_fit_end(self):
        self.file.close()

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        os.makedirs(folder := f"dump-{len(batch[0])}-{int(batch[2][0])}", exist_ok=True)
        torch.save(logits, f"{folder}/logits.pt")
        np.save(f"{folder}/labels.npy", batch[1].numpy())
        Path("latest.txt").write_text(str(batch[2].tolist()))
        self.file.write("validated\n")
        self.log("val_loss", self.formula(logits, batch[1]))
        AFTER_THE_LOSS.append(batch_idx)

    formula = staticmethod(F.cross_entropy)

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.formula(self.net(batch[0]), batch[1]))
        AFTER_THE_LOSS.append(batch_idx)
        return loss


def generate(module):
    Path("generated.txt").write_text("x")
    return module.train().net(torch.randn(8, 16))


WATCHERS = {
    "gaps": lambda: GapAnalysis(budget=1),
    "transfer": lambda: TransferMonitor(rows(64, seed=3), budget=1),
    "generate": lambda: SampleLogger(generate=generate),
}


@pytest.mark.parametrize("formula", [F.cross_entropy, lambda logits, y: (logits[:, 0] - y).square().mean()])
@pytest.mark.parametrize("name", WATCHERS)
def test_no_file_is_written_and_what_follows_the_loss_never_runs(name, formula):
    def program(callbacks):
        AFTER_THE_LOSS.clear()
        module = Scribbler()
        module.formula = formula
        train(module, callbacks)
        files = {str(path): path.read_bytes() for path in Path().rglob("*.*") if "hacks" not in path.parts}
        return weights(module), files, list(AFTER_THE_LOSS)

    assert_as_bare(program, watcher=WATCHERS[name], checks=())
    (report,) = watched_reports()
    assert report.gaps or report.sections.get("transfer", {}).get("old_task") or report.sections["samples"]["views"]


def test_overfit_check_leaves_the_step_at_its_loss():
    AFTER_THE_LOSS.clear()
    torch.manual_seed(0)  # with which the first example's logits look like probabilities
    assert overfit_check(Scribbler(), rows(8)[:]) and not AFTER_THE_LOSS


def test_a_data_set_that_changes_itself_as_it_is_read_is_left_as_it_was():
    class Drifting(Dataset):
        def __init__(self):
            self.x, self.y, _ = rows(2000)[:]
            self.records = [{"reads": 0} for _ in self.y]

        def __len__(self):
            return len(self.y)

        def __getitem__(self, index):
            self.records[index]["reads"] += 1
            return self.x[index].mul_(0.9).as_subclass(Labelled).as_subclass(torch.Tensor), self.y[index]

    def program(callbacks):
        data = Drifting()
        return weights(train(Small(), callbacks, splits(data), max_epochs=1)), data.x.tolist(), data.records

    assert_as_bare(program, watcher=GapAnalysis, checks=())
    assert "train" in watched_reports()[0].gaps["levels"]


def test_a_step_that_takes_dataloader_iter_is_scored():
    class Fetching(Small):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

        def validation_step(self, dataloader_iter):
            super().validation_step(*next(dataloader_iter)[:2])

    module = train(Fetching(), [GapAnalysis()])
    x, y, _ = rows(128, seed=1)[:]
    assert record_of(module.trainer).gaps["levels"]["dev"] == (module.eval().net(x).argmax(1) != y).float().mean()


def test_a_step_that_gathers_from_the_other_ranks_is_refused_and_hangs_nothing():
    class Contrastive(Small):
        def training_step(self, batch, batch_idx):
            queries = self.net(batch[0])
            keys = self.all_gather(queries.detach()).flatten(0, 1)
            return F.cross_entropy(queries @ keys.T, torch.arange(len(queries)) + self.global_rank * len(queries))

        validation_step = test_step = training_step

    def program(callbacks):
        data = DataLoader(rows(96), 16), DataLoader(rows(80, seed=1), 8)
        return weights(train(Contrastive(), callbacks, data, devices=2, strategy="ddp", max_epochs=1))

    assert_as_bare(program, watcher=GapAnalysis, launch=on_two_ranks, checks=())
    assert all("other ranks" in check.reason for check in watched_reports()[0].checks)
