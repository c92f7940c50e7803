"""Two ranks, whose children check what they restored. The launcher of `ddp_fork` is that of `ddp_spawn`."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_hacks import EarlyStopping
from tests.control.stopping_helpers import DIP, Calibrated, Ema, data, same, weights_of
from tests.helpers import fit

OPTIONS = {"devices": 2, "max_epochs": 10, "enable_checkpointing": True}


class Ranked(Calibrated):
    def configure_model(self):
        if getattr(self, "device_mesh", None) is not None:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def test_step(self, batch, batch_idx):
        self.log("threshold", self.threshold)


class AsInTheBestCheckpoint(L.Callback):
    def on_train_end(self, trainer, module):
        assert same(weights_of(module), torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"])


def stopper():
    return EarlyStopping("val_loss", patience=2)


def in_children():
    strategy = "ddp_spawn" if os.environ.get("TEST_SPAWN") else "ddp_fork"
    savers = ModelCheckpoint("ranked", monitor="val_loss"), ModelCheckpoint("latest")
    fit(Ranked(), data(4), AsInTheBestCheckpoint(), stopper(), savers[0], strategy=strategy, **OPTIONS)
    trainer = fit(Ranked(), data(4), callback := stopper(), savers[1], strategy=strategy, **OPTIONS)
    assert abs(callback.report.best["value"] - min(DIP)) < 1e-6
    for path, threshold in ((None, 3), (savers[1].best_model_path, 5)):
        assert trainer.test(dataloaders=data()[1], ckpt_path=path, verbose=False) == [{"threshold": threshold}]


def sharded():
    module, strategy = Ranked(), ModelParallelStrategy(2, 1)
    trainer = fit(module, data(4), stopper(), Ema("net.3"), strategy=strategy, devices=2, max_epochs=10)
    head = weights_of(module.net[3])
    assert all(torch.equal(each, module.validated[2][f"net.3.{name}"]) for name, each in head.items())
    assert (module.threshold, module.epochs, trainer.current_epoch) == (3, 3, 5)


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:
        in_children()
    if hasattr(torch.distributed.fsdp, "fully_shard"):
        sharded()
