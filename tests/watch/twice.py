"""Run one program bare and watched, and compare: in this process, in a forked child or on two ranks."""

import contextlib
import ctypes
import hashlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from functools import cache, partial
from multiprocessing.connection import wait
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hacks import Hacks, load_report
from tests.helpers import fit
from tests.programs import Program

CHECKS = ("input-range", "logit-mismatch")
STATUS = Path("/proc/self/status")
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


# The program


def rows(count=256, seed=0):
    """A data set of (input, label, index)."""
    x = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :4].argmax(1), torch.arange(count))


def splits(train=None):
    """A shuffled loader over `train`, by default `rows()`, and a validation loader."""
    return DataLoader(train or rows(), 32, shuffle=True), DataLoader(rows(128, seed=1), 16)


class Small(Program):
    """The default layers have buffers and draw random numbers, so that an extra forward pass shows in the weights."""

    def __init__(self, *layers):
        layers = layers or (nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
        super().__init__(nn.Sequential(*layers))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(self.net, batch))


def train(module, callbacks, data=None, **options):
    """Fit for three epochs on `data`, by default `splits()`, and return the module."""
    fit(module, data or splits(), *callbacks, **{"max_epochs": 3, **options})
    return module


def digests(tensors):
    """Equal digests mean equal bits."""
    return {name: hashlib.sha1(repr(each.tolist()).encode()).hexdigest()[:8] for name, each in tensors.items()}


def weights(module):
    return digests(module.state_dict())


# Bare against watched


def here(job):
    return job()


def twice(program, *, watcher=Hacks, launch=here):
    """`program(callbacks)` bare and then watched, from one seed, in the working folders `bare` and `watched`."""

    def job(callbacks):
        L.seed_everything(0, verbose=False)
        return program(callbacks)

    def run_in(folder, callbacks):
        Path(folder).mkdir()
        with contextlib.chdir(folder):
            return launch(partial(job, callbacks))

    return run_in("bare", []), run_in("watched", [watcher()])


def watched_reports():
    """Every report of the watched run, including those that were moved aside."""
    return [load_report(path) for path in sorted(Path("watched").rglob("report*.json"))]


def assert_judged(checks=CHECKS):
    """Each of `checks` passed or fired in the watched run, so that a watcher that does nothing fails."""
    reports = watched_reports()
    assert reports, "the watched run wrote no report"
    entries = [check for report in reports for check in report.checks if check.code in checks]
    missing = set(checks) - {check.code for check in entries if check.status in ("passed", "fired")}
    assert not missing, f"{sorted(missing)} not judged: {entries}"


def assert_as_bare(program, *, checks=CHECKS, **options):
    """`program(callbacks)` returns the same watched as bare, and `checks` were judged. Returns that result."""
    bare, watched = twice(program, **options)
    assert watched == bare
    assert_judged(checks)
    return watched


# Other ways to launch a job, which is a function without arguments


def _tiny_watched_fit():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train(Small(), [Hacks()], max_epochs=1)


_load_lazy_imports = cache(_tiny_watched_fit)


def _child(job, path):
    try:
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        outcome = None, job()
    except BaseException:
        outcome = traceback.format_exc(), None
    path.write_bytes(pickle.dumps(outcome))
    os._exit(0)


def _result(child, path):
    child.join()
    if not path.exists():
        pytest.fail(f"{child.name} died with code {child.exitcode}", pytrace=False)
    error, result = pickle.loads(path.read_bytes())
    if error:
        pytest.fail(f"{child.name} raised:\n{error}", pytrace=False)
    return result


def in_children(jobs, timeout):
    """Run each job in a fork of its own, and return the results. Fails if one raises, dies or outlasts `timeout`."""
    _load_lazy_imports()
    running, results, deadline = {}, [None] * len(jobs), time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for index, job in enumerate(jobs):
            path = Path(folder, str(index))
            child = multiprocessing.get_context("fork").Process(target=_child, args=(job, path), name=f"job {index}")
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
            running[child.sentinel] = index, child, path
        while running:
            if not (ended := wait(running, max(deadline - time.monotonic(), 0))):
                pytest.fail(f"{[child.name for _, child, _ in running.values()]} hung for {timeout} s", pytrace=False)
            for index, child, path in map(running.pop, ended):
                results[index] = _result(child, path)
    return results


def on_two_ranks(job):
    """Each rank's result. The ranks meet through a file, and talk over loopback."""

    def main(rank, store):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", NODE_RANK="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        rank_zero_only.rank = rank
        torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
        return job()

    with tempfile.TemporaryDirectory() as folder:
        return in_children([partial(main, rank, Path(folder, "store")) for rank in range(2)], timeout=25)


def peak_memory(job):
    """The MB by which resident memory peaks during `job`."""

    def resident(key):
        return next(int(line.split()[1]) for line in STATUS.read_text().splitlines() if line.startswith(key)) / 1024

    def main():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 500_000)  # hand freed blocks back at once
        _tiny_watched_fit()  # so that code pages are not counted
        libc.malloc_trim(0)
        before = resident("VmRSS")
        job()
        return resident("VmHWM") - before

    if not STATUS.exists():
        pytest.skip("peak memory is read as Linux reports it")
    return in_children([main], timeout=120)[0]
