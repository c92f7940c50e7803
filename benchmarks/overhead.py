"""What `Hacks()` costs a fit, beside a bare fit and Lightning's own monitors in the same run.

    python -m benchmarks.overhead

The fits run in lockstep, one thread each and one at a time, five steps a turn, so that a noisy
machine slows them alike. Figures are ratios of process CPU time after the first 100 steps.
"""

import contextlib
import io
import logging
import random
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import SpikeDetection
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import grad_norm
from torch import nn

WARM_UP, TURN, LIMIT = 100, 5, 1.05


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
        self.words, self.head = nn.Embedding(256, 32), nn.Linear(32, 10)
        self.blocks = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids)).mean(1))


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def mlp_batch():
    x = torch.randn(32, 32)
    return x, x[:, :10].argmax(1)


def token_batch():
    y = torch.randint(10, (8,))
    return torch.randint(200, (8, 16)) + 6 * y[:, None], y


# name: network, batch, timed steps. Both are tiny, so that any fixed cost per step or per tensor shows.
WORKLOADS = {"mlp": (mlp, mlp_batch, 4000), "transformer": (Encoder, token_batch, 2000)}


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-4)


class GradNorm(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        pl_module.log_dict(grad_norm(pl_module, 2))


class Baton(L.Callback):
    """Runs its fit for one turn each time it is told to, and adds up the CPU time."""

    def __init__(self):
        self.go, self.done, self.seconds, self.began = threading.Semaphore(0), threading.Semaphore(0), 0.0, 0.0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx % TURN == 0:
            if batch_idx > WARM_UP:
                self.seconds += time.process_time() - self.began
            self.done.release()
            self.go.acquire(timeout=120)
            self.began = time.process_time()


def fit(net, batches, baton, callbacks):
    try:
        with tempfile.TemporaryDirectory() as folder:
            trainer = L.Trainer(
                accelerator="cpu",
                max_epochs=1,
                logger=TensorBoardLogger(folder),
                callbacks=[baton, *callbacks],
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(Classifier(net), torch.utils.data.DataLoader(batches, batch_size=None))
    finally:
        baton.done.release(len(batches))


def measure(network, batch, steps, variants):
    batches = [batch() for _ in range(WARM_UP + steps + 1)]
    batons = {name: Baton() for name in variants}
    with ThreadPoolExecutor(len(variants)) as pool:
        fits = []
        for name, baton in batons.items():
            torch.manual_seed(0)
            fits.append(pool.submit(fit, network(), batches, baton, variants[name]))
            baton.done.acquire()
        for _ in range((WARM_UP + steps) // TURN + 1):
            for baton in random.sample(list(batons.values()), len(batons)):
                baton.go.release()
                baton.done.acquire()
        for finished in fits:
            finished.result()
    return {name: baton.seconds / batons["bare"].seconds for name, baton in batons.items() if name != "bare"}


def main():
    from lightning_hacks import Hacks

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    lines, passed = [], True
    for workload, (network, batch, steps) in WORKLOADS.items():
        spikes = SpikeDetection(rtol=1e9)
        variants = {
            "bare": [],
            "bare again": [],
            "SpikeDetection + grad_norm": [spikes, GradNorm()],
            "Hacks": [Hacks()],
        }
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            ratios = measure(network, batch, steps, variants)
        print(f"{workload}: " + ", ".join(f"{name} {ratio:.3f}x" for name, ratio in ratios.items()), flush=True)
        lines.append(f"{workload} {ratios['Hacks']:.3f}x")
        passed &= ratios["Hacks"] <= LIMIT + abs(ratios["bare again"] - 1)
    print(f"Hacks() against a bare fit (limit {LIMIT}x): " + ", ".join(lines))
    return passed


if __name__ == "__main__":
    sys.exit(not main())
