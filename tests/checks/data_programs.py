"""Small programs of several modalities, each with one fault in its data or an innocent look-alike of one."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hacks import BatchInspector, DataAudit
from tests.helpers import Classifier, fit, loaders, record_of


class Program(L.LightningModule):
    """`step(net, batch)` gives the loss, in training and in validation."""

    def __init__(self, net, step):
        super().__init__()
        self.net, self.step = net, step

    def training_step(self, batch, batch_idx):
        return self.step(self.net, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.step(self.net, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-3)


def mlp(n_in, n_out):
    return nn.Sequential(nn.Flatten(), nn.Linear(n_in, 24), nn.ReLU(), nn.Linear(24, n_out))


def cnn(channels, n_out):
    return nn.Sequential(nn.Conv2d(channels, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(3), mlp(54, n_out))


def bag(tokens, n_out):
    return nn.Sequential(nn.EmbeddingBag(tokens, 16), nn.Linear(16, n_out))


def regressor(n_in, n_out=1):
    return Program(mlp(n_in, n_out), lambda net, batch: F.mse_loss(net(batch[0]).view_as(batch[1]), batch[1]))


def classify(x, y, net=None, **options):
    return Classifier(net or mlp(x[0].numel(), int(y.max()) + 1)), loaders(x, y.long(), **options)


def regress(x, y, **options):
    return regressor(x[0].numel(), y[0].numel()), loaders(x, y, **options)


def pair(train, val, **options):
    train = train if isinstance(train, torch.utils.data.Dataset) else TensorDataset(*train)
    return DataLoader(train, 32, **{"shuffle": True, **options}), DataLoader(TensorDataset(*val), 64)


def split(*columns):
    cut = int(0.8 * len(columns[0]))
    return [each[:cut] for each in columns], [each[cut:] for each in columns]


def shuffled(*columns):
    order = torch.randperm(len(columns[0]))
    return [each[order] for each in columns]


def table(n=800, width=10):
    x = torch.randn(n, width)
    return x, (x[:, :4].sum(1) + 0.7 * torch.randn(n) > 0).long()


def photos(n=600, side=12):
    """Smooth, warm RGB images in [0, 1]; the class adds a tint."""
    y = torch.randint(3, (n,))
    smooth = F.interpolate(torch.randn(n, 3, 3, 3), size=side, mode="bilinear")
    colour = torch.tensor([0.55, 0.47, 0.38]) + 0.08 * F.one_hot(y, 3) + 0.08 * torch.randn(n, 1)
    return (colour[:, :, None, None] + 0.15 * smooth + 0.04 * torch.randn_like(smooth)).clamp(0, 1), y


def sounds(n=600, length=128):
    y = torch.randint(3, (n,))
    angle = (0.3 + 0.3 * y[:, None]) * torch.arange(length) + 6.28 * torch.rand(n, 1)
    return (0.3 * angle.sin() + 0.1 * torch.randn(n, length))[:, None], y


def series(n=1000, memory=0.95):
    values = [0.0]
    for shock in torch.randn(n - 1).tolist():
        values.append(memory * values[-1] + shock)
    values = torch.tensor(values)
    return (values - values.mean()) / values.std()


def windows(values, length=24, stride=1):
    cut = values.unfold(0, length + 1, stride)
    return cut[..., :-1], cut[..., -1]


def text(n=3000, words=40, successors=4):
    table, stream = torch.randint(words, (words, successors)).tolist(), [0]
    for choice in torch.randint(successors, (n - 1,)).tolist():
        stream.append(table[stream[-1]][choice])
    return torch.tensor(stream)


def language_model(words=40):
    def step(net, batch):
        return F.cross_entropy(net(batch[0][:, :-1]).transpose(1, 2), batch[0][:, 1:])

    return Program(nn.Sequential(nn.Embedding(words, 8), nn.Linear(8, words)), step)


def audit(module, data, **options):
    members = BatchInspector(), DataAudit()
    for member in members:
        member.quiet = True
    return record_of(fit(module, data, *members, **options))


def found(record, code):
    return next(each for each in record.findings if each.code == code)


class Cases(list):
    """Builders of `(module, loaders)`, each with the warnings that it must raise, and no others."""

    def __call__(self, codes="", says="", **options):
        return lambda build: self.append((build, set(codes.split()), says, options)) or build

    def each(self):
        return pytest.mark.parametrize("case", self, ids=lambda case: case[0].__name__)


def check(case, seed=0):
    build, codes, says, options = case
    torch.manual_seed(seed)
    record = audit(*build(), **options)
    loud = [each for each in record.findings if each.severity != "info"]
    words = " ".join(f"{each.code}: {each.message} {each.fix}" for each in loud)
    assert {each.code for each in loud} == codes, words
    assert says in words
