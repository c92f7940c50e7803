"""The data of the cases."""

from functools import partial

import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from torch.utils.data import DataLoader, Dataset, TensorDataset


def shuffled(x, y):
    order = torch.randperm(len(x))
    return x[order], y[order]


def standardise(x):
    return (x - x.mean(0)) / x.std(0)


def digits():
    x, y = load_digits(return_X_y=True)
    return shuffled(torch.tensor(x / 16).float().view(-1, 1, 8, 8), torch.tensor(y))


def cancer(scale=True):
    x, y = (torch.tensor(a).float() for a in load_breast_cancer(return_X_y=True))
    return shuffled(standardise(x) if scale else x, y)


def diabetes():
    return shuffled(*(standardise(torch.tensor(a).float()) for a in load_diabetes(return_X_y=True)))


def houses(n=1600):
    """Eight standardised columns and a standardised, non-linear price."""
    x = torch.randn(n, 8)
    price = x[:, 0] * x[:, 1] + (2 * x[:, 2]).sin() + x[:, 3].abs() + 0.6 * x[:, 4:].sum(1)
    return x, standardise(price + 0.2 * torch.randn(n))


def tones(n=1600, classes=4):
    """Noisy sine waves [n, 1, 32] of random phase; the class is the frequency."""
    y = torch.randint(classes, (n,))
    angle = (0.4 + 0.35 * y[:, None]) * torch.arange(32) + 6.28 * torch.rand(n, 1)
    return (angle.sin() + 0.6 * torch.randn(n, 32)).unsqueeze(1), y


def fabrics(n=1600):
    """Warm-toned RGB swatches [n, 3, 8, 8] in [0, 1]; the class is one of three dyes times two weaves."""
    y = torch.randint(6, (n,))
    dye = torch.tensor([[0.70, 0.45, 0.30], [0.60, 0.55, 0.30], [0.60, 0.45, 0.42]])[y % 3] + 0.03 * torch.randn(n, 3)
    stripes = (2 * torch.arange(8) + 6.28 * torch.rand(n, 1)).sin()
    weave = torch.where(y[:, None, None] < 3, stripes[:, :, None], stripes[:, None, :])
    return (dye[:, :, None, None] + 0.1 * weave[:, None] + 0.08 * torch.randn(n, 3, 8, 8)).clamp(0, 1), y


def cells(n=800):
    """Noisy images [n, 1, 12, 12] of one disc, and its 0/1 mask."""
    row, col = 3 + 6 * torch.rand(2, n, 1, 1, 1)
    axis = torch.arange(12)
    mask = (((axis[:, None] - row) ** 2 + (axis - col) ** 2).sqrt() < 2.5 + 2 * torch.rand(n, 1, 1, 1)).float()
    return mask + 0.7 * torch.randn_like(mask) - 0.3, mask


PAD, MASK, VOCAB = 0, 1, 40
TEXT = ("input_ids", "attention_mask", "labels")


def sentences(n=800):
    """Right-padded walks through a random grammar in which every word has four successors."""
    successors = torch.stack([2 + torch.randperm(VOCAB - 2)[:4] for _ in range(VOCAB)])
    words = [torch.randint(2, VOCAB, (n,))]
    for _ in range(13):
        words.append(successors[words[-1], torch.randint(4, (n,))])
    keep = torch.arange(14) < torch.randint(9, 15, (n, 1))
    return torch.stack(words, 1) * keep, keep.long()


def next_word_data():
    ids, keep = sentences()
    return loaders(ids[:, :-1], keep[:, :-1], ids[:, 1:].masked_fill(keep[:, 1:] == 0, -100), keys=TEXT, batch=20)


class Rows(Dataset):
    def __init__(self, keys, tensors):
        self.columns = dict(zip(keys, tensors))

    def __len__(self):
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index):
        return {key: column[index] for key, column in self.columns.items()}


def split(*tensors):
    cut = int(0.8 * len(tensors[0]))
    return [t[:cut] for t in tensors], [t[cut:] for t in tensors]


def pair(train, val, batch=32, shuffle=True, keys=None):
    """Train and validation loaders, with tuple batches or, given `keys`, dict batches."""
    train, val = (s if isinstance(s, Dataset) else Rows(keys, s) if keys else TensorDataset(*s) for s in (train, val))
    return DataLoader(train, batch, shuffle=shuffle), DataLoader(val, 128)


def loaders(*tensors, **kwargs):
    return pair(*split(*tensors), **kwargs)


table_loaders = partial(loaders, keys=("features", "target"))
image_loaders = partial(loaders, keys=("image", "mask"), batch=20)
