"""What `EarlyStopping` and `BadStepGuard` cost a fit, by the method of `overhead.py`, with validation added.

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000 python benchmarks/stopping_overhead.py

Every 100 steps the fit validates on 10 batches. The two variables keep glibc from handing memory back between
steps: its page faults add noise to the large model's times. "bare again" shows the noise that is left.
"""

import contextlib
import io
import logging
import tempfile
import warnings
from unittest import mock

import lightning as L
import overhead
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_hacks import BadStepGuard, EarlyStopping


def wide():
    blocks = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.ReLU())]
    return nn.Sequential(nn.Linear(32, 1024), *blocks, nn.Linear(1024, 10))


def wide_batch():
    x = torch.randn(128, 32)
    return x, x[:, :10].argmax(1)


WORKLOADS = {"tiny": (overhead.mlp, overhead.mlp_batch, 3000), "large": (wide, wide_batch, 200)}


class Classifier(overhead.Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))


def fit(net, batches, baton, callbacks):
    try:
        with tempfile.TemporaryDirectory() as folder:
            trainer = L.Trainer(
                accelerator="cpu",
                max_epochs=1,
                min_steps=len(batches),
                val_check_interval=100,
                default_root_dir=folder,
                logger=False,
                callbacks=[baton, *callbacks],
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(Classifier(net), *(DataLoader(each, batch_size=None) for each in (batches, batches[:10])))
    finally:
        baton.done.release(len(batches))


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    for workload, (network, batch, steps) in WORKLOADS.items():
        variants = {
            "bare": [],
            "bare again": [],
            "EarlyStopping": [EarlyStopping("val_loss")],
            "BadStepGuard": [BadStepGuard()],
        }
        with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(overhead, "fit", fit):
            ratios = overhead.measure(network, batch, steps, variants)
        size = sum(weight.numel() for weight in network().parameters())
        print(f"{workload}, {size:,} weights: " + ", ".join(f"{name} {ratio:.3f}x" for name, ratio in ratios.items()))


if __name__ == "__main__":
    main()
