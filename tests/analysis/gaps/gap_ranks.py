"""Several fits on three ranks, on sets that do not divide evenly. Each rank writes what it found, and the truth."""

import json
import os
from pathlib import Path

import torch
import torchmetrics as tm
from lightning.pytorch.strategies import ModelParallelStrategy
from scipy.stats import pearsonr
from sklearn import metrics as sk
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_hacks import GapAnalysis, TransferMonitor
from tests.helpers import Classifier, digits, fit, record_of, status

X, Y = digits()
ROWS = {"train": slice(0, 200), "train_dev": slice(200, 301), "dev": slice(301, 561)}
SETS = {name: TensorDataset(X[rows], Y[rows]) for name, rows in ROWS.items()}


class Sharded(Classifier):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def trained(*callbacks, module=None, strategy="ddp"):
    torch.manual_seed(0)
    module = module or Classifier(nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10)), 2e-2)
    train = DataLoader(TensorDataset(X, Y), 16, sampler=SubsetRandomSampler(range(200)))
    # No validation follows the last step, so each rank ends with BatchNorm statistics of its own.
    options = {"devices": 3, "strategy": strategy, "max_epochs": 3, "check_val_every_n_epoch": 2}
    return fit(module, (train, DataLoader(SETS["dev"], 64)), *callbacks, **options)


def truth(trainer, reference):
    with torch.no_grad():
        scores = {name: trainer.lightning_module.eval()(each.tensors[0]) for name, each in SETS.items()}
    return {name: float(reference(SETS[name].tensors[1], each)) for name, each in scores.items()}


def error(labels, logits):
    return sk.zero_one_loss(labels, logits.argmax(1))


def levels(reference, *others, module=None, strategy="ddp", **arguments):
    callback = GapAnalysis(train_dev=SETS["train_dev"], budget=1, **arguments)
    trainer = trained(callback, *others, module=module, strategy=strategy)
    return {"found": record_of(trainer).gaps["levels"], "expected": truth(trainer, reference)}


def first_logit(module, batch):
    return module(batch[0])[:, 0], batch[1].float()


def fails_on_rank_one(module, batch):
    if module.global_rank == 1 and module.global_step:
        raise RuntimeError("planted")
    return module(batch[0]), batch[1]


if __name__ == "__main__":
    auroc = tm.AUROC("multiclass", num_classes=10)
    results = {
        "error rate": levels(error),
        "auroc": levels(lambda y, logits: sk.roc_auc_score(y, logits.softmax(1), multi_class="ovr"), metric=auroc),
        "pearson": levels(
            lambda y, logits: pearsonr(y, logits[:, 0])[0], metric=tm.PearsonCorrCoef(), mode="max", predict=first_logit
        ),
    }
    strategy, monitor = ModelParallelStrategy(data_parallel_size=3, tensor_parallel_size=1), TransferMonitor()
    results["sharded"] = levels(error, monitor, module=Sharded(), strategy=strategy)

    taught = trained().lightning_module
    trainer = trained(TransferMonitor(SETS["dev"]), module=taught)
    found = record_of(trainer).sections["transfer"]["old_task"]["now"]
    results["forgetting"] = {"found": found, "expected": truth(trainer, error)["dev"]}

    del os.environ["LIGHTNING_HACKS_STRICT"]
    trainer = trained(GapAnalysis(predict=fails_on_rank_one))
    results["one rank fails"] = {"found": status(record_of(trainer), "variance"), "expected": "skipped"}
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(results))
