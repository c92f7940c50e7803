"""Watching adds little to the peak memory of a fit, and does not undo the user's ways to save it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from tests.programs import Manual, Net, Program, loader
from tests.watch.twice import CHECKS, Small, assert_judged, peak_memory, rows, train, twice

RATIO, ALLOWANCE_MB = 1.05, 40  # the allowance is for what does not grow with the model, such as the report
VOCABULARY = 150_000


def assert_little_more_memory(make_module, make_loader, checks=CHECKS):
    def program(callbacks):
        train(make_module(), callbacks, [make_loader()], max_epochs=1)

    bare, watched = twice(program, launch=peak_memory)
    assert watched <= RATIO * bare + ALLOWANCE_MB, f"{watched:.0f} MB watched, {bare:.0f} MB bare"
    assert_judged(checks)


def test_batches_that_carry_numpy_images_are_not_hoarded():
    def collate(samples):
        x, y, _ = default_collate(samples)
        return x, y, [np.full((640, 320, 3), 7, "uint8") for _ in samples]  # 5 MB a batch

    assert_little_more_memory(Small, lambda: DataLoader(rows(8 * 260), 8, collate_fn=collate))


def test_micro_batches_still_save_memory():
    class MicroBatches(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            for part in zip(batch[0].split(8), batch[1].split(8)):
                self.manual_backward(self.loss(self.net, part))
            self.optimizers().step()

    def module():
        layers = nn.Conv2d(1, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4)
        return MicroBatches(nn.Sequential(*layers))

    def images():
        return loader(torch.randn(256, 1, 96, 96), torch.randint(4, (256,)), batch_size=256)

    assert_little_more_memory(module, images)


def whole(head, hidden, target):
    return F.cross_entropy(head(hidden), target, reduction="sum")


def chunked(head, hidden, target):
    chunks = zip(hidden.split(32), target.split(32))
    return sum(checkpoint(whole, head, *chunk, use_reentrant=False) for chunk in chunks)


@pytest.mark.parametrize("summed_loss", [whole, chunked])
def test_a_large_vocabulary_needs_little_more_memory(summed_loss):
    def loss(net, batch):
        hidden, target = net(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten()
        return summed_loss(net.head, hidden, target) / len(target)

    def module():
        layers = {"embed": nn.Embedding(VOCABULARY, 8), "head": nn.Linear(8, VOCABULARY)}
        return Program(Net(lambda net, ids: net.embed(ids), **layers), loss)

    checks = ["logit-mismatch"]  # token ids have no range to judge
    assert_little_more_memory(module, lambda: loader(torch.randint(VOCABULARY, (2, 193))), checks)
