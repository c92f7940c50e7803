import copy
import dataclasses
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from lightning_hacks.findings import Skip
from lightning_hacks.measure.nests import map_tensors, tensors
from lightning_hacks.measure.replay import replay
from lightning_hacks.measure.sandbox import undisturbed
from lightning_hacks.measure.task import infer_task
from tests.helpers import Classifier, digits, fit, loaders


def batch():
    return [column[:16].clone() for column in digits()]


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


def test_a_replay_leaves_no_mark():
    module, data = Restless(), batch()
    module.net[1].weight.grad = torch.ones(10, 64)
    before = copy.deepcopy(module.state_dict())
    first, second = (replay(module, data).loss for _ in range(2))
    assert first == second  # so every stream of random numbers was put back
    assert all(torch.equal(value, module.state_dict()[key]) for key, value in before.items())
    assert torch.equal(data[0], batch()[0]) and len(data) == 2
    assert (module.outputs, module.calls, module.meters["loss"].history, module.auroc.preds) == ([], 0, [], [])
    assert not module.confusion.any() and module.meters["loss"].total == 0 and module.accuracy.tp.sum() == 0
    assert module.net.training and module.net[1].bias.requires_grad and module.net[1].weight.grad.all()
    assert not {"last", "log"} & vars(module).keys()


GENERATOR, CALLS = np.random.default_rng(0), 0


def jitter():
    global CALLS
    CALLS += 1
    return GENERATOR.random()


def test_state_outside_the_module_is_put_back_too():
    seen, count, stream = [], 0, torch.Generator()

    class Scattered(Classifier):
        history = []  # noqa: RUF012

        def training_step(self, batch, batch_idx):
            nonlocal count
            count += 1
            seen.append(batch_idx)
            self.history.append(batch_idx)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
            return super().training_step(batch, batch_idx) + jitter() + torch.rand((), generator=stream)

    module = Scattered()
    trainer = fit(module, loaders(), limit_train_batches=2)
    calls = CALLS
    assert replay(module, batch()).loss == replay(module, batch()).loss
    assert (seen, module.history, count, CALLS) == ([0, 1], [0, 1], 2, calls)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.81 * module.lr)


def test_hooks_and_weights_are_put_back_after_an_exception():
    module = Classifier()
    weight = module.net[1].weight.detach().clone()
    with pytest.raises(KeyError), undisturbed(module):
        module.net.register_forward_hook(print)
        nn.init.zeros_(module.net[1].weight)
        raise KeyError
    assert not module.net._forward_hooks and torch.equal(module.net[1].weight, weight)


def test_a_metric_whose_state_was_made_in_inference_mode_can_be_replayed():
    module = Restless()
    with torch.inference_mode():
        module.accuracy.reset()
        assert replay(module, batch(), "val", step="train").loss > 0
    assert module.accuracy.tp.sum() == 0


def test_a_step_that_draws_from_its_own_iterator_is_not_replayed():
    class SemiSupervised(Classifier):
        def training_step(self, batch):
            return self.loss(self(batch[0] + next(self.extra)), batch[1])

    module = SemiSupervised()
    module.extra = iter(range(5))
    with pytest.raises(Skip, match="iterator"):
        replay(module, batch())
    assert next(module.extra) == 0


def test_the_entry_is_the_tensor_that_meets_the_first_weights():
    class Normalising(Classifier):
        def forward(self, x):
            return self.net((x - self.mean) * 3)

    module = Normalising()
    module.mean = nn.Parameter(torch.tensor([0.5]), requires_grad=False)
    (entry,) = replay(module, batch()).entries
    assert (entry.layer, entry.op, entry.sources) == ("net.1", "linear", {"batch[0]"})
    assert torch.equal(entry.tensor, (batch()[0].flatten(1) - 0.5) * 3)


def one_hot(y):
    return F.one_hot(y, 10).float()


LOSSES = {
    "functional": (F.cross_entropy, "multiclass", "cross_entropy"),
    "module": (nn.CrossEntropyLoss(), "multiclass", "cross_entropy"),
    "gathered": (lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean(), "multiclass", "cross_entropy"),
    "indexed": (lambda z, y: -z.softmax(1)[torch.arange(len(y)), y].log().mean(), "multiclass", "cross_entropy"),
    "one-hot": (lambda z, y: -(one_hot(y) * z.log_softmax(1)).sum(1).mean(), "multiclass", "cross_entropy"),
    "other formula": (lambda z, y: (1 - z.softmax(1).gather(1, y[:, None])).mean(), "multiclass", None),
    "squared": (lambda z, y: (z[:, 0] - y.float()).pow(2).mean(), "regression", "mse_loss"),
    "swapped": (lambda z, y: F.l1_loss(y.float(), z[:, 0]), "regression", "l1_loss"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_task_is_told_from_any_way_of_writing_the_loss(name):
    module = Classifier()
    module.loss, kind, loss = LOSSES[name]
    task = infer_task(replay(module, batch()))
    assert (task.kind, task.loss, task.whole, task.sources) == (kind, loss, loss is not None, {"batch[1]"})
    assert torch.equal(task.labels().long(), batch()[1])


def test_chance_is_the_loss_of_a_model_that_knows_nothing():
    module = Classifier()
    assert infer_task(replay(module, batch())).chance() == pytest.approx(math.log(10))
    module.loss = LOSSES["squared"][0]
    assert infer_task(replay(module, batch())).chance() == pytest.approx(np.var(batch()[1].numpy()))


def test_any_nest_can_be_read_and_copied():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        parts: dict

    nest = Batch({"a": [torch.ones(1), "text"], "b": SimpleNamespace(c=torch.ones(2))})
    doubled = tensors(map_tensors(nest, lambda name, tensor: 2 * tensor))
    assert {name: tensor.sum().item() for name, tensor in doubled.items()} == {
        "batch.parts['a'][0]": 2,
        "batch.parts['b'].c": 4,
    }
    assert nest.parts["a"][0] == 1
