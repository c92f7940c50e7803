"""The networks and LightningModules of the cases."""

import itertools

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import SGD, Adam

from tests.zoo.data import PAD, VOCAB, split


def mlp(*widths, act=nn.ReLU, norm=None):
    layers = [nn.Flatten()]
    for n_in, n_out in itertools.pairwise(widths[:-1]):
        layers += [nn.Linear(n_in, n_out), *([norm(n_out)] if norm else []), act()]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cnn(channels=1, classes=10, norm=nn.Identity):
    return nn.Sequential(
        nn.Conv2d(channels, 12, 3, padding=1),
        norm(12),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(12 * 16, classes),
    )


def tone_net():
    return nn.Sequential(nn.Conv1d(1, 16, 9), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))


def linears(net):
    return [m for m in net.modules() if isinstance(m, nn.Linear)]


def pretrained(x, y):
    """A 48-wide backbone fitted to the training digits 0-4 and returned in eval mode, as model hubs do."""
    (x, y), _ = split(x, y)
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.2))
    net = nn.Sequential(backbone, nn.Linear(48, 5))
    optimizer = Adam(net.parameters(), 3e-3)
    for _ in range(40):
        F.cross_entropy(net(x[y < 5]), y[y < 5]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return backbone.eval()


class Transformer(nn.Module):
    def __init__(self, causal, width=32):
        super().__init__()
        self.causal = causal
        self.words, self.positions = nn.Embedding(VOCAB, width, padding_idx=PAD), nn.Embedding(14, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCAB))

    def forward(self, input_ids, attention_mask):
        length = input_ids.size(1)
        future = torch.ones(length, length, dtype=torch.bool, device=input_ids.device).triu(1) if self.causal else None
        hidden = self.words(input_ids) + self.positions.weight[:length]
        return self.head(self.block(hidden, future, attention_mask == 0))


def adam(lr, **kwargs):
    return lambda module: Adam(module.parameters(), lr, **kwargs)


def sgd(lr, **kwargs):
    return lambda module: SGD(module.parameters(), lr, **kwargs)


def scheduled(lr, scheduler, interval):
    def configure(module):
        optimizer = Adam(module.parameters(), lr)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler(optimizer), "interval": interval}}

    return configure


class Base(L.LightningModule):
    def __init__(self, net, optim=adam(2e-3)):
        super().__init__()
        self.net, self.optim = net, optim

    def configure_optimizers(self):
        return self.optim(self)


class Classifier(Base):
    """Tuple batches, `self(x)`, a functional loss."""

    def forward(self, x):
        return self.net(x)

    def loss(self, logits, y):
        return F.cross_entropy(logits, y)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = self.loss(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val_loss", self.loss(logits, y))
        self.log("val_acc", (logits.argmax(1) == y).float().mean())


class Binary(Base):
    """Tuple batches, no `forward`, a loss module, torchmetrics."""

    def __init__(self, net, optim=adam(1e-3), criterion=None):
        super().__init__(net, optim)
        self.criterion = criterion or nn.BCEWithLogitsLoss()
        self.accuracy, self.recall = torchmetrics.Accuracy("binary"), torchmetrics.Recall("binary")

    def training_step(self, batch, batch_idx):
        return self.criterion(self.net(batch[0]).squeeze(1), batch[1].float())

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0]).squeeze(1)
        self.accuracy(logits > 0, batch[1])
        self.recall(logits > 0, batch[1])
        self.log("valid_loss", self.criterion(logits, batch[1].float()))
        self.log_dict({"valid_acc": self.accuracy, "valid_recall": self.recall})


class Regressor(Base):
    """Dict batches, and a dict returned from the step."""

    def forward(self, features):
        return self.net(features).squeeze(-1)

    def loss(self, batch):
        return F.mse_loss(self(batch["features"]), batch["target"])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train/loss", loss, on_epoch=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))


class Segmenter(Base):
    def __init__(self):
        net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
        super().__init__(net, adam(1e-3))

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.net(batch["image"]), batch["mask"])

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch["image"])
        found, truth = logits > 0, batch["mask"] > 0
        self.log("val_bce", F.binary_cross_entropy_with_logits(logits, batch["mask"]))
        self.log("val_iou", (found & truth).sum() / (found | truth).sum())


class LanguageModel(Base):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.net(input_ids, attention_mask)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=-100)
        return {"loss": loss, "logits": logits}

    def training_step(self, batch, batch_idx):
        return self(**batch)["loss"]

    def validation_step(self, batch, batch_idx):
        loss = self(**batch)["loss"]
        self.log_dict({"val/loss": loss, "val/ppl": loss.exp()})


class ManualClassifier(Classifier):
    def __init__(self, net, optim):
        super().__init__(net, optim)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.update(*batch)

    def update(self, x, y):
        loss = self.loss(self(x), y)
        self.manual_backward(loss)
        self.optimizers().step()
        self.log("train_loss", loss)
