"""The costs of `Hacks()` that `overhead.py` leaves out: slow steps, fixed cost, memory, scaling and start-up.

    python -m benchmarks.costs [slow] [fixed] [memory] [scaling] [start]

Each fit has a fresh process, so that imports and peak memory count.
"""

import contextlib
import io
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.profilers import Profiler
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_hacks
from benchmarks import overhead


class Block(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def tower(width, depth, side=16):
    blocks = (Block(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth))
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, width), *blocks, nn.Linear(width, 10))


class Images(Dataset):
    """Made on demand, so that the data set itself takes no memory."""

    def __init__(self, size, side, seed=0):
        self.size, self.seed = size, seed
        self.patterns = torch.randn(10, 3, side, side, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.randn(self.patterns.shape[1:], generator=torch.Generator().manual_seed(2 * index + self.seed))
        return noise + 0.1 * self.patterns[index % 10], index % 10


class Classifier(overhead.Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))


class Stopwatch(Profiler):
    """Adds up the CPU time in our callbacks. The difference between two fits would be mostly noise."""

    seconds = 0.0

    def start(self, action_name):
        if action_name.startswith(("[Callback]Hacks", "[Callback]lightning_hacks")):
            self.seconds -= time.process_time()

    def stop(self, action_name):
        if action_name.startswith(("[Callback]Hacks", "[Callback]lightning_hacks")):
            self.seconds += time.process_time()


@contextlib.contextmanager
def hushed():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def one_fit(watched, width=64, depth=2, steps=200, size=20_000, side=16):
    """CPU seconds in the callback named `watched`, with its import, and outside it; and peak memory in MB."""
    torch.manual_seed(0)
    module = Classifier(tower(width, depth, side))
    train, val = DataLoader(Images(size, side), 32, shuffle=True), DataLoader(Images(128, side, seed=1), 32)
    with hushed(), tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        callbacks, watch = [getattr(lightning_hacks, watched)()] if watched else [], Stopwatch()
        watch.seconds = time.process_time() - began
        trainer = L.Trainer(
            profiler=watch,
            accelerator="cpu",
            max_steps=steps,
            val_check_interval=min(steps, 500),
            check_val_every_n_epoch=None,
            logger=TensorBoardLogger(folder),
            callbacks=callbacks,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, train, val)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return watch.seconds, time.process_time() - began - watch.seconds, peak


def fresh_fit(watched="Hacks", **options):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(one_fit, watched, **options).result()


def slow():
    short, long = (fresh_fit(width=2048, depth=4, steps=steps) for steps in (100, 1100))
    ours, rest = long[0] - short[0], long[1] - short[1]
    print(f"steps 101 to 1,100, of {rest:.0f} ms each: {1 + ours / rest:.3f}x")


def fixed():
    sizes = {"small": {}, "25M parameters": {"width": 2048, "depth": 6}, "224-pixel images": {"side": 224}}
    for name, options in sizes.items():
        for watched in ("Hacks", "SampleLogger"):
            ours, rest, _ = fresh_fit(watched, steps=100, **options)
            print(f"{watched}, 100 steps, {name}: {ours:.2f} s, the time of {100 * ours / rest:.0f} steps")


@mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072")  # or freed blocks linger, and peaks vary by 5%
def memory():
    bare, watched = (fresh_fit(watched, width=2048, depth=24, steps=9)[2] for watched in (None, "Hacks"))
    print(f"peak memory, 100M parameters: {watched:.0f} MB against {bare:.0f} MB, {watched / bare:.3f}x")


def scaling():
    base = {"steps": 1000, "size": 40_000, "depth": 4}
    for name in ("base", *base):
        options = {key: n * (10 if key == name else 1) for key, n in base.items()}
        (ours, _, peak), (*_, bare_peak) = fresh_fit(**options), fresh_fit(None, **options)
        print(f"{name}{'' if name == 'base' else ' x10'}: {ours:.2f} s, {peak - bare_peak:+.0f} MB")


def start():
    command = str(Path(sys.executable).with_name("lightning-hacks"))
    for words in (
        [sys.executable, "-c", "import lightning_hacks"],
        [command, "--help"],
        [command, "explain", "plateau"],
    ):
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run(words, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(f"{' '.join(words[1:])}: {sorted(seconds)[2]:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (slow, fixed, memory, scaling, start)}
    for name in sys.argv[1:] or parts:
        parts[name]()
