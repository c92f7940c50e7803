"""Watched, the user's program makes the calls, writes the files and reaches the state that it does bare."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_hacks import GapAnalysis
from tests.helpers import make_trainer
from tests.programs import classify, mlp
from tests.watch.twice import (
    CHECKS,
    Small,
    assert_as_bare,
    digests,
    on_two_ranks,
    rows,
    splits,
    train,
    watched_reports,
    weights,
)


def append_line(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def read_lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


# Calls


def count(name):
    """In a file, where neither a copy of the model nor a rollback can hide the call."""
    append_line("calls.txt", name)


def counts():
    return dict(Counter(read_lines("calls.txt")))


def test_the_users_code_is_called_as_often_in_a_fit_and_a_test():
    class Rows(TensorDataset):
        def __getitem__(self, index):
            count("__getitem__")
            return super().__getitem__(index)

    class Layer(nn.Linear):
        def forward(self, x):
            count("forward")
            return super().forward(x)

    class Model(Small):
        def __init__(self):
            super().__init__(Layer(16, 32), nn.ReLU(), nn.Linear(32, 4))
            self.net[2].register_forward_hook(lambda *_: count("forward hook"))

        def training_step(self, batch, batch_idx):
            count("training_step")
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            count("validation_step")
            super().validation_step(batch, batch_idx)

        def test_step(self, batch, batch_idx):
            count("test_step")
            super().test_step(batch, batch_idx)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            count("on_before_batch_transfer")
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            count("transfer_batch_to_device")
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            count("on_after_batch_transfer")
            return batch

    def program(callbacks):
        first, second, third = (Rows(*rows(size, seed).tensors) for seed, size in enumerate([256, 128, 64]))
        model = train(Model(), callbacks, (DataLoader(first, 32, shuffle=True), DataLoader(second, 16)))
        model.trainer.test(model, DataLoader(third, 16), verbose=False)
        return counts()

    assert len(assert_as_bare(program)) == 9


def test_records_that_the_data_module_merely_holds_are_left_alone():
    touches = Counter()

    class Sample:
        def __init__(self, index):
            self.path, self.label, self.box = f"{index}.jpg", index % 4, [0, 0, 1, 1]

        def __getattribute__(self, name):  # copying, pickling and `isinstance` all come through here
            touches[name] += 1
            return super().__getattribute__(name)

    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.records = [Sample(index) for index in range(30_000)]

        def train_dataloader(self):
            return splits()[0]

        def val_dataloader(self):
            return splits()[1]

    def program(callbacks):
        touches.clear()
        make_trainer(*callbacks).fit(Small(), datamodule=Data())
        return dict(touches)

    assert assert_as_bare(program) == {}


# Steps that fetch their own batches


def test_a_step_that_takes_dataloader_iter_is_unchanged_and_checked():
    class Model(Small):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            append_line("trained.txt", batch[2].tolist())
            return super().training_step(batch, batch_idx)

    def program(callbacks):
        return weights(train(Model(*mlp(16, 32, 4)), callbacks)), read_lines("trained.txt")

    _, batches = assert_as_bare(program, checks=(*CHECKS, "batch-mixing"))
    assert len(batches) == 24


def test_a_step_that_draws_from_an_iterator_of_its_own_is_unchanged_and_checked():
    class Model(Small):
        def on_train_start(self):
            self.batches = (batch for batch in cycle(splits()[0]))  # a generator cannot be copied or rewound

        def training_step(self, _, batch_idx):
            batch = next(self.batches)
            append_line("trained.txt", batch[2].tolist())
            return super().training_step(batch, batch_idx)

    def program(callbacks):
        ticks = DataLoader(range(8))
        return weights(train(Model(*mlp(16, 32, 4)), callbacks, [ticks])), read_lines("trained.txt")

    _, batches = assert_as_bare(program, checks=(*CHECKS, "batch-mixing"))
    assert len(batches) == 24


# Effects outside the model


class WritesPredictions(Small):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        torch.save({"ids": batch[2], "scores": self.net(batch[0])}, f"val_{batch_idx}.pt")
        append_line("validated.txt", batch[2].tolist())

    def test_step(self, batch, batch_idx):
        super().test_step(batch, batch_idx)
        for index, label in zip(batch[2].tolist(), self.net(batch[0]).argmax(1).tolist()):
            append_line("submission.csv", f"{index},{label}")


def prediction_files():
    saved = {path.name: digests(torch.load(path)) for path in Path().glob("val_*.pt")}
    return saved | {name: read_lines(name) for name in ("validated.txt", "submission.csv")}


def test_prediction_files_are_neither_overwritten_nor_duplicated():
    def program(callbacks):
        model = train(WritesPredictions(), callbacks)
        model.trainer.test(model, splits()[1], verbose=False)
        return prediction_files()

    assert len(assert_as_bare(program)["submission.csv"]) == 128


def test_what_another_thread_appends_to_the_modules_list_is_kept():
    class Model(Small):
        def on_train_start(self):
            self.experience, self.done = [], threading.Event()
            self.actor = threading.Thread(target=self.act, daemon=True)
            self.actor.start()

        def act(self):
            appended = 0
            while not self.done.wait(0.001):
                self.experience.append(appended)
                appended += 1
            self.appended = appended

        def training_step(self, batch, batch_idx):
            time.sleep(0.005)  # the actor gets a turn during every step
            return super().training_step(batch, batch_idx)

        def on_train_end(self):
            self.done.set()
            self.actor.join()

    def program(callbacks):
        model = train(Model(), callbacks)
        return {"lost": model.appended - len(model.experience)}

    assert assert_as_bare(program) == {"lost": 0}


def test_a_step_that_reduces_over_its_own_process_group_does_not_hang():
    class Model(Small):
        def setup(self, stage):
            self.group = torch.distributed.new_group([0, 1])

        def mean_over_ranks(self, loss):
            total = loss.detach().clone()
            torch.distributed.all_reduce(total, group=self.group)
            return total / 2

        def training_step(self, batch, batch_idx):
            loss = classify(self.net, batch)
            return loss / self.mean_over_ranks(loss)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.mean_over_ranks(classify(self.net, batch)))

    def program(callbacks):
        model = train(Model(), callbacks, devices=2, strategy="ddp", max_epochs=1)
        return weights(model), float(model.trainer.callback_metrics["val_loss"])

    assert_as_bare(program, launch=on_two_ranks)


# State that the step changes


def test_soft_labels_that_the_step_writes_into_the_dataset_are_unchanged():
    class SoftLabels(Dataset):
        def __init__(self):
            self.rows = rows()
            self.soft = F.one_hot(self.rows.tensors[1]).float()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return *self.rows[index], self.soft[index].clone()

    class Model(Small):
        def __init__(self):
            super().__init__()
            self.data = SoftLabels()

        def training_step(self, batch, batch_idx):
            x, _, index, soft = batch
            logits = self.net(x)
            self.data.soft[index] = 0.9 * self.data.soft[index] + 0.1 * logits.detach().softmax(1)
            return F.cross_entropy(logits, soft)

    def program(callbacks):
        model = Model()
        train(model, callbacks, splits(model.data))
        return weights(model) | digests({"soft labels": model.data.soft})

    assert_as_bare(program)


def test_a_large_numpy_memory_bank_is_unchanged():
    class Model(Small):
        def __init__(self):
            super().__init__()
            self.bank = np.zeros((100_000, 4), "float32")

        def training_step(self, batch, batch_idx):
            logits, index = self.net(batch[0]), batch[2].numpy()
            self.bank[index] = 0.6 * self.bank[index] + 0.4 * logits.detach().softmax(1).numpy()
            consistency = F.mse_loss(logits.softmax(1), torch.from_numpy(self.bank[index]))
            return F.cross_entropy(logits, batch[1]) + consistency

    def program(callbacks):
        model = train(Model(), callbacks)
        return weights(model) | digests({"bank": model.bank})

    assert_as_bare(program)


def test_a_counter_in_an_object_with_slots_is_unchanged():
    @dataclass(slots=True)
    class Ramp:
        steps: int = 0

    class Model(Small):
        def __init__(self):
            super().__init__()
            self.ramp = Ramp()

        def training_step(self, batch, batch_idx):
            self.ramp.steps += 1
            return classify(self.net, batch) + self.ramp.steps / 100 * self.net[0].weight.square().sum()

    def program(callbacks):
        model = train(Model(), callbacks)
        return weights(model) | {"steps": model.ramp.steps}

    assert_as_bare(program)


def test_an_environment_inside_many_wrappers_is_stepped_as_often():
    class Environment:
        def __init__(self, inner=None):
            self.inner, self.time = inner, 0

        def step(self):
            self.time += 1
            return self.inner.step() if self.inner else self.time

    class Model(Small):
        def __init__(self):
            super().__init__()
            self.environment = None
            for _ in range(6):
                self.environment = Environment(self.environment)

        def training_step(self, batch, batch_idx):
            return classify(self.net, (batch[0] + np.sin(self.environment.step()), batch[1]))

    def program(callbacks):
        model = train(Model(), callbacks)
        return weights(model) | {"time": model.environment.step()}

    assert_as_bare(program)


def test_a_torchscript_submodule_trains_in_train_mode():
    def program(callbacks):
        scripted = torch.jit.script(nn.Sequential(nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2)))
        model = train(Small(nn.Linear(16, 32), scripted, nn.Linear(32, 4)), callbacks)
        updates = int(scripted.state_dict()["0.num_batches_tracked"])
        return {"training": scripted.training, "BatchNorm updates": updates, "weights": weights(model)}

    assert_as_bare(program)


def test_a_step_with_its_own_grad_scaler_runs_to_the_same_weights():
    class Model(Small):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.scaler = torch.amp.GradScaler("cpu")

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.scaler.scale(classify(self.net, batch)).backward()
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.scaler.step(optimizer)
            self.scaler.update()

    assert_as_bare(lambda callbacks: weights(train(Model(), callbacks)))


# GapAnalysis


def test_gap_analysis_leaves_prediction_files_the_dataset_and_the_weights_unchanged():
    class Curriculum(Dataset):
        """Each sample gets noisier each time that it is read."""

        def __init__(self):
            self.rows, self.reads, self.rng = rows(), np.zeros(256), np.random.default_rng(0)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            x, y, _ = self.rows[index]
            self.reads[index] += 1
            return x + float(self.rng.normal(0, 0.05 * self.reads[index])), y, index

    def program(callbacks):
        data = Curriculum()
        model = train(WritesPredictions(), callbacks, splits(data))
        state = data.reads.tolist(), data.rng.bit_generator.state
        return {"files": prediction_files(), "dataset": state, "weights": weights(model)}

    assert_as_bare(program, watcher=GapAnalysis, checks=())
    (report,) = watched_reports()
    assert report.gaps and report.gaps["levels"].get("dev") is not None
