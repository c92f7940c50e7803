"""A small digit classifier, and short ways to fit it and read what was found."""

import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hacks.engine.recorder import Recorder

ROOT = Path(__file__).parents[1]
loads_state_for_tests = pytest.mark.skipif(
    L.__version__.startswith("2.4."), reason="Lightning 2.4 gives callbacks their state only when a fit resumes"
)
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
_digits = cache(load_digits)


def digits():
    """1,797 shuffled images [n, 1, 8, 8] in [0, 1], and their labels."""
    x, y = torch.tensor(_digits().images / 16).float()[:, None], torch.tensor(_digits().target)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return x[order], y[order]


def loaders(*columns, batch_size=32, **options):
    """Train and validation loaders over an 80:20 split of `columns`, by default the digits."""
    columns = columns or digits()
    cut = int(0.8 * len(columns[0]))
    train, val = TensorDataset(*(c[:cut] for c in columns)), TensorDataset(*(c[cut:] for c in columns))
    return DataLoader(train, batch_size, **{"shuffle": True, **options}), DataLoader(val, 128)


class Classifier(L.LightningModule):
    def __init__(self, net=None, lr=3e-3):
        super().__init__()
        self.net = net or nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.lr = lr

    def forward(self, x):
        return self.net(x)

    def loss(self, output, target):
        return F.cross_entropy(output, target)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def make_trainer(*callbacks, **options):
    return L.Trainer(callbacks=list(callbacks), **{**QUIET, "max_epochs": 1, **options})


def fit(module, data, *callbacks, ckpt_path=None, **options):
    """Fit `module` on `data`, a tuple of loaders, and return the Trainer."""
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, *data, ckpt_path=ckpt_path)
    return trainer


def record_of(trainer):
    return Recorder.of(trainer).run.record


def alarms(record):
    """The codes that were reported as a warning or an error."""
    return {finding.code for finding in record.findings if finding.severity != "info"}


def status(record, code):
    return next(check.status for check in record.checks if check.code == code)


def python(*arguments, timeout=240, cwd=None):
    """Run Python, with `tests` importable, and return its output. On a timeout, end every process that it started."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "120"}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, cwd=cwd, **options) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output
