"""State that a step reaches by any other way than its module is copied for a rehearsal too."""

import csv
import logging
import queue
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

from lightning_hacks import GapAnalysis, Hacks
from lightning_hacks.watch.rehearse import copies
from tests.programs import apply, mlp
from tests.watch.test_capture import Unlogged
from tests.watch.twice import Small, assert_as_bare, rows, splits, train, watched_reports, weights

NOISE, SEEN, CALLS, REGISTRY = np.random.default_rng(), [], 0, []


def jitter(x):
    global CALLS
    CALLS += 1
    SEEN.append(len(x))
    return x + float(NOISE.normal(0, 0.1))


class Registered(nn.Linear):
    def __init_subclass__(cls):
        REGISTRY.append(cls)

    def forward(self, x):
        return super(Registered, self).forward(jitter(x))  # noqa: UP008


class Expert(Registered):
    penalties = []  # noqa: RUF012

    def forward(self, x):
        output = super().forward(x)
        Expert.penalties.append(output.square().mean())
        return output


class Jittered(Dataset):
    def __init__(self):
        self.rows, self.draw = rows(), np.random.default_rng(0).normal

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return jitter(self.rows[index][0]) + self.draw(0, 0.1), self.rows[index][1]


def with_penalties(net, batch):
    loss = F.cross_entropy(net(batch[0]), batch[1]) + 0.1 * sum(Expert.penalties)
    Expert.penalties.clear()
    return loss


@pytest.mark.parametrize("watcher", [GapAnalysis, Hacks])
def test_globals_and_class_attributes(watcher):
    def program(callbacks):
        global NOISE, CALLS
        NOISE, CALLS, SEEN[:] = np.random.default_rng(0), 0, []
        module = Unlogged(Expert(16, 32), nn.ReLU(), nn.Linear(32, 4))
        module.loss = with_penalties
        if watcher is Hacks:  # which rehearses only the inside of a compiled region
            module.net = torch.compile(module.net, backend="eager")
        return weights(train(module, callbacks, splits(Jittered()), max_epochs=1)), CALLS, list(SEEN), list(REGISTRY)

    assert assert_as_bare(program, watcher=watcher, checks=["input-range"] * (watcher is Hacks))[-1] == [Expert]
    assert watcher is Hacks or watched_reports()[0].gaps["levels"].keys() == {"train", "dev"}


@pytest.mark.timeout(60)
def test_queues_writers_log_files_and_long_containers():
    class Connected(Small):
        def on_fit_start(self):
            self.items, self.file, self.history = queue.Queue(1), open("rows.csv", "w"), {n: [] for n in range(2000)}  # noqa: SIM115
            self.writer, self.journal = csv.writer(self.file), logging.Logger("journal")
            self.journal.addHandler(logging.StreamHandler(self.file))
            threading.Thread(target=lambda: [*iter(self.items.get, None)], daemon=True).start()
            self.register_buffer("count", torch.zeros(1))

        def validation_step(self, batch, batch_idx):
            self.items.put(1), self.items.put(2), self.writer.writerow([1]), self.journal.error("validated")
            self.history.get(3).append(1), next(iter(self.history.values())).append(1)
            self.count.numpy()[0] += 1
            super().validation_step(batch, batch_idx)

    def program(callbacks):
        module = train(Connected(), callbacks, max_epochs=1)
        module.items.put(None)
        return weights(module), module.file.tell(), module.history

    assert_as_bare(program, watcher=GapAnalysis, checks=())
    assert "dev" in watched_reports()[0].gaps["levels"]


def test_a_large_array_gives_copies_of_its_rows(monkeypatch):
    monkeypatch.setattr(copies, "ARRAYS", 0)
    array = np.zeros((3, 2))
    copied = copies.Copier().copy(array)
    row, doubled = copied[0], 2 * copied
    row += 1
    copied[1] = doubled[1] = 5
    assert np.shares_memory(copied, array) and not array.any() and (row.sum(), doubled.sum()) == (2, 10)


def test_a_part_in_train_mode_under_a_root_in_eval_mode_is_scored_in_eval_mode():
    module = Small().eval()
    module.net.train()
    train(module, [gaps := GapAnalysis()])
    x, y, _ = rows(128, seed=1)[:]
    assert gaps.report.gaps["levels"]["dev"] == (module.eval().net(x).argmax(1) != y).float().mean()


class Auxiliary(Small):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 0.3 * F.cross_entropy(self.net[0](batch[0])[:, :4], batch[1]) + self.loss(self.net, batch))


class Taught(Small):
    def validation_step(self, batch, batch_idx):
        self.log("teacher", F.cross_entropy(-self.net(batch[0]), batch[1]))
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("kind", [Auxiliary, Taught])
def test_the_models_own_loss_is_scored_where_another_comes_first(kind):
    module = train(kind(), [gaps := GapAnalysis()], num_sanity_val_steps=0)
    x, y, _ = rows(128, seed=1)[:]
    assert gaps.report.gaps["levels"]["dev"] == (module.eval().net(x).argmax(1) != y).float().mean()


def test_a_recording_that_has_gone_stale_judges_nothing():
    """The first step's warm-up factor is a constant of its recording, under which the model finds no rare sample."""

    class Warming(Small):
        def training_step(self, batch, batch_idx):
            share = min(1, self.global_step / 8)
            return F.cross_entropy(share * self.net(batch[0]) + (1 - share) * torch.tensor([1.0, 0]), batch[1])

    y = torch.arange(2048) % 16 == 0
    data = torch.utils.data.TensorDataset(torch.randn(2048, 16) + 2 * y[:, None], y.long())
    module = train(Warming(apply(lambda x: x), *mlp(16, 32, 2)), [hacks := Hacks()], splits(data)[:1])
    assert module.net(data.tensors[0][y]).argmax(1).float().mean() > 0.9
    assert [each.severity for each in hacks.report.findings if each.code == "class-imbalance"] == ["info"]


class Stats:
    count = 0


def test_assignments_through_a_module_or_a_plain_class(tmp_path, monkeypatch):
    (tmp_path / "tally.py").write_text("count = 0\ndef doubled(): return 2 * count")
    monkeypatch.syspath_prepend(tmp_path)
    import tally

    def step():
        tally.count += 1
        Stats.count += 1
        return tally.doubled(), Stats.count, torch.ops.aten.neg(torch.ones(())).item()

    assert copies.Copier().copy(step)() == (2, 1, -1)
    assert (tally.count, Stats.count) == (0, 0)
