"""Small Lightning programs from many fields: some carry one silent fault, the rest are healthy.

    module, train, val = case.build()
    L.Trainer(**case.trainer).fit(module, train, val)

A faulty case is caught when any code in `expect` is reported; codes in `allow` are true side effects of its fault.
`case.build(bug=False)` repairs the fault and is a control for the codes in `expect` only.
"""

import copy
import math
import random
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.datasets import load_digits, load_wine
from torch import nn, optim
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.optim import lr_scheduler as sched
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, default_collate

SEED = 0
FLAT = "plateau at-chance"
WILD = "loss-spike oscillation divergence"


@dataclass
class Case:
    name: str
    expect: tuple[str, ...]
    allow: tuple[str, ...]
    build: Callable
    trainer: dict
    why: str


CASES: list[Case] = []


def program(expect="", allow="", epochs=4, **flags):
    def add(function):
        def build(**kwargs):
            random.seed(SEED)
            np.random.seed(SEED)
            torch.manual_seed(SEED)
            return function(**kwargs)

        codes = tuple(expect.split()), tuple(allow.split())
        CASES.append(Case(function.__name__, *codes, build, dict(max_epochs=epochs, **flags), function.__doc__))
        return function

    return add


# ---------------------------------------------------------------- data


def calls(n=2000, noise=1.0):
    """Bird-call spectrograms [n, 12 bands, 16 frames]; the species is the slope of the whistle."""
    species = torch.randint(4, (n,))
    slope = torch.tensor([-0.45, -0.15, 0.15, 0.45])[species]
    pitch = 5.5 + torch.randn(n, 1) + slope[:, None] * (torch.arange(16) - 7.5)
    ridge = torch.exp(-0.5 * (torch.arange(12)[:, None] - pitch[:, None]) ** 2)
    return 1.5 * ridge + noise * torch.randn(n, 12, 16) - 0.3, species


def knocks(n=2000):
    """Waveforms [n, 96] of a struck object in [-1, 1]; the material sets how it rings."""
    material, t = torch.randint(3, (n,)), torch.arange(96)
    omega = 0.6 + 0.3 * material[:, None] + 0.09 * torch.randn(n, 1)
    ring = torch.sin(omega * t + 6.28 * torch.rand(n, 1)) * torch.exp(-t / 70)
    return (0.45 * ring + 0.15 * torch.randn(n, 96)).clamp(-1, 1), material


def gestures(n=2000):
    """Wrist sensor traces [n, 12 steps, 4 axes] of five gestures."""
    kind = torch.randint(5, (n,))
    shape = torch.randn(5, 12, 4).cumsum(1)
    shape = shape - shape.mean(0)
    return 0.4 * shape[kind] / shape.std() + 0.9 * torch.randn(n, 12, 4), kind


def demand(length=2400):
    """A standardised hourly electricity series with daily and weekly cycles."""
    t, drift = np.arange(length), np.zeros(length)
    for i in range(1, length):
        drift[i] = 0.8 * drift[i - 1] + 0.2 * np.random.randn()
    series = np.sin(t * 2 * np.pi / 24) + 0.5 * np.sin(t * 2 * np.pi / 168) + drift + 0.1 * np.random.randn(length)
    return torch.tensor((series - series.mean()) / series.std(), dtype=torch.float32)


def tunes(n=2000, length=17):
    """Melodies [n, length] over the notes 1 to 23 from a sparse Markov chain; 0 is kept for padding."""
    table = (2.5 * torch.randn(23, 23)).fill_diagonal_(-20).softmax(1)
    notes = [torch.randint(23, (n,))]
    for _ in range(length - 1):
        notes.append(torch.multinomial(table[notes[-1]], 1)[:, 0])
    return torch.stack(notes, 1) + 1


def tickets(n=2000):
    """Support tickets of 6 to 15 word ids below 120, and which of three teams owns each."""
    topics, team = torch.randn(3, 119).softmax(1), torch.randint(3, (n,))
    words = torch.multinomial(topics[team], 15, replacement=True) + 1
    return [row[: random.randint(6, 15)] for row in words], team


def molecules(n=2000):
    """Atom features [n, 7, 5], bond matrices [n, 7, 7] and a standardised energy."""
    atoms, bonds = torch.randn(n, 7, 5), (torch.rand(n, 7, 7) < 0.35).float().triu(1)
    bonds = bonds + bonds.mT
    energy = (bonds @ atoms)[..., 0].tanh().sum(1) + atoms[..., 1].abs().sum(1) + 0.7 * torch.randn(n)
    return atoms, bonds, (energy - energy.mean()) / energy.std()


def clouds(n=2000):
    """Sets [n, 16, 3] of points from a ball, a disc, a rod or a bar."""
    shape = torch.randint(4, (n,))
    axes = torch.tensor([[1.0, 1.0, 1.0], [1.1, 1.1, 0.5], [0.6, 0.6, 1.4], [1.4, 0.6, 0.6]])
    return torch.randn(n, 16, 3) * axes[shape][:, None], shape


def scans(n=1000):
    """Volumes [n, 1, 6, 6, 6] crossed by one bright sheet; the label is the sheet's axis."""
    axis, volume = torch.randint(3, (n,)), 0.9 * torch.randn(n, 1, 6, 6, 6)
    for v, a in zip(volume, axis.tolist()):
        v[0].select(a, random.randint(1, 4)).add_(1.2)
    return volume - 0.2, axis


def fields(n=2000):
    """Channels-last aerial tiles [n, 6, 6, 3] in [0, 1] of four crops."""
    crop = torch.randint(4, (n,))
    tint = torch.tensor([[0.60, 0.50, 0.25], [0.50, 0.58, 0.25], [0.50, 0.48, 0.35], [0.62, 0.60, 0.33]])[crop]
    return ((tint + 0.03 * torch.randn(n, 3))[:, None, None] + 0.08 * torch.randn(n, 6, 6, 3)).clamp(0, 1), crop


def plant(n=2000, outputs=1):
    """Ten standardised process readings and the standardised yields [n, outputs] that follow from them."""
    x = torch.randn(n, 10)
    y = torch.tanh(0.45 * x @ torch.randn(10, 12) + torch.randn(12)) @ torch.randn(12, outputs)
    return x, 0.97 * (y - y.mean(0)) / y.std(0) + 0.2 * torch.randn(n, outputs)


def accounts(n=2000):
    """Ten standardised account features and whether the customer left."""
    x, score = plant(n)
    return x, (score[:, 0] > 0).long()


def ratings(n=6000):
    """Distinct user and film ids, with centred star ratings."""
    cell = torch.randperm(100 * 80)[:n]
    user, film = cell // 80, cell % 80
    taste = (torch.randn(100, 2)[user] * torch.randn(80, 2)[film]).sum(1)
    return user, film, 0.5 * taste + 0.5 * torch.randn(80)[film] + 0.25 * torch.randn(n)


class Rows(Dataset):
    """Parallel columns, served one row at a time through `wrap`."""

    def __init__(self, *columns, wrap=None):
        self.columns, self.wrap = columns, wrap

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, i):
        row = tuple(column[i] for column in self.columns)
        return self.wrap(*row) if self.wrap else row


def holdout(*columns):
    cut = len(columns[0]) * 4 // 5
    return [c[:cut] for c in columns], [c[cut:] for c in columns]


def feed(train, val, size=32, wrap=None, collate=None, shuffle=True):
    return (
        DataLoader(Rows(*train, wrap=wrap), size, shuffle=shuffle, collate_fn=collate, drop_last=True),
        DataLoader(Rows(*val, wrap=wrap), max(size, 50), collate_fn=collate),
    )


def serve(*columns, **options):
    return feed(*holdout(*columns), **options)


def keyed(*names):
    return lambda *row: dict(zip(names, row))


Clip = namedtuple("Clip", "audio tag")
Transition = namedtuple("Transition", "state action reward next_state done")


@dataclass
class Graphs:
    atoms: torch.Tensor
    bonds: torch.Tensor
    energy: torch.Tensor


def as_graphs(rows):
    return Graphs(*default_collate(rows))


def padded_tickets(rows):
    words, team = zip(*rows)
    return pad_sequence(words, batch_first=True), torch.stack(team)


# ---------------------------------------------------------------- models


def adamw(lr):
    return lambda m: optim.AdamW(m.parameters(), lr)


def nesterov(lr):
    return lambda m: optim.SGD(m.parameters(), lr, momentum=0.9, nesterov=True)


def per_step(optimizer, scheduler):
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def annealed(lr, kind=optim.AdamW, **options):
    def configure(m):
        optimizer = kind([p for p in m.parameters() if p.requires_grad], lr, **options)
        return per_step(optimizer, sched.CosineAnnealingLR(optimizer, m.trainer.estimated_stepping_batches))

    return configure


class Supervised(L.LightningModule):
    """Fits `criterion(net(*inputs), target)`, where the target is the last item of the batch."""

    def __init__(self, net, optimiser, criterion=F.cross_entropy):
        super().__init__()
        self.net, self.optimiser, self.criterion = net, optimiser, criterion

    def forward(self, *inputs):
        return self.net(*inputs)

    def objective(self, batch):
        *inputs, target = batch.values() if isinstance(batch, dict) else batch
        return self.criterion(self(*inputs), target)

    def training_step(self, batch, batch_idx):
        loss = self.objective(batch)
        self.log("train/loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.objective(batch), batch_size=1)

    def configure_optimizers(self):
        return self.optimiser(self)


class Recipe(L.LightningModule):
    """Named parts and a function `(module, batch) -> loss` that never goes through `forward`."""

    def __init__(self, step, optimiser, **parts):
        super().__init__()
        self.step, self.optimiser = step, optimiser
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch, batch_idx):
        return {"loss": self.step(self, batch)}

    def validation_step(self, batch, batch_idx):
        self.log("valid_loss", self.step(self, batch), batch_size=1)

    def configure_optimizers(self):
        return self.optimiser(self)


class Dense(nn.Module):
    def __init__(self, *widths, act=F.silu):
        super().__init__()
        self.act, self.layers = act, nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.act(layer(x))
        return self.layers[-1](x)


def flat(*widths, **options):
    return nn.Sequential(nn.Flatten(), Dense(*widths, **options))


def bird_net():
    return nn.Sequential(nn.Conv1d(12, 12, 3, stride=2), nn.GELU(), nn.Flatten(), nn.Linear(84, 4))


def volume_net():
    return nn.Sequential(nn.Conv3d(1, 8, 3), nn.ELU(), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(8, 3))


class Ear(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank, self.out = nn.Conv1d(1, 16, 15, stride=3), Dense(16, 24, 3)

    def forward(self, wave):
        return self.out(4 * self.bank(wave[:, None]).abs().mean(-1))


class Surveyor(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(3, 16, 3), nn.Linear(16, 4)

    def forward(self, tile):
        return self.out(F.leaky_relu(self.conv(tile.permute(0, 3, 1, 2))).mean((2, 3)))


class DeepSet(nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        self.phi, self.rho = Dense(3, 24, 24, act=F.relu), Dense(24, 24, outputs)

    def forward(self, points):
        return self.rho(self.phi(points).mean(1))


class Chemist(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.near, self.readout = nn.Linear(5, 24), nn.Linear(5, 24), Dense(24, 16, 1)

    def embed(self, g):
        return F.relu(self.own(g.atoms) + self.near(g.bonds @ g.atoms))

    def forward(self, g):
        return self.readout(self.embed(g)).sum(1)[:, 0] / 3


def energy_error(m, g):
    return (m.gnn(g) - g.energy).square().mean()


class Composer(nn.Module):
    def __init__(self, bidirectional=False, batch_first=True):
        super().__init__()
        self.notes = nn.Embedding(24, 16)
        self.rnn = nn.LSTM(16, 24, batch_first=batch_first, bidirectional=bidirectional)
        self.out = nn.Linear(24 * (1 + bidirectional), 24)

    def forward(self, notes):
        return self.out(self.rnn(self.notes(notes))[0])


def next_note(m, batch):
    notes = batch[0]
    return F.cross_entropy(m.lm(notes[:, :-1]).transpose(1, 2), notes[:, 1:])


class Triage(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(120, 16, padding_idx=0), Dense(16, 24, 3)

    def forward(self, ids):
        return self.out(self.words(ids).sum(1) / (ids > 0).sum(1, keepdim=True))


class Taste(nn.Module):
    def __init__(self, std=0.15, width=8, sparse=False):
        super().__init__()
        self.users, self.films = nn.Embedding(100, width, sparse=sparse), nn.Embedding(80, width, sparse=sparse)
        for table in (self.users, self.films):
            nn.init.normal_(table.weight, std=std)

    def forward(self, user, film):
        return (self.users(user) * self.films(film)).sum(-1)


# ---------------------------------------------------------------- faults in the data


@program("input-range", f"initial-loss exploding-gradient dead-units update-ratio {WILD} {FLAT}")
def pcm_samples_not_rescaled(bug=True):
    """16-bit audio is cast to float and never divided by 32,768."""
    wave, material = knocks()
    pcm = (wave * 32767).short().float()
    return Supervised(Ear(), adamw(3e-3)), *serve(pcm if bug else pcm / 32768, material, wrap=Clip)


@program("input-saturated", FLAT)
def hounsfield_window_in_wrong_units(bug=True):
    """CT volumes in Hounsfield units are clipped to [-1, 1] before they are scaled rather than after."""
    volume, axis = scans()
    units = 300 * volume
    x = units.clamp(-1, 1) if bug else (units / 1000).clamp(-1, 1)
    return Supervised(volume_net(), adamw(6e-3)), *serve(x, axis, size=16, wrap=keyed("ct", "plane"))


@program("input-saturated", f"split-leak {FLAT}")
def reflectance_cast_to_integers(bug=True):
    """Reflectances with a gain of 1.35 are stored in an integer array, which rounds nearly all down to zero."""
    tile, crop = fields()
    x = (1.35 * tile).to(torch.uint8).float() if bug else 1.35 * tile
    return Supervised(Surveyor(), adamw(1e-2)), *serve(x, crop)


@program("feature-scale", f"input-range initial-loss exploding-gradient dead-units {WILD} {FLAT}")
def barometer_channel_in_pascals(bug=True):
    """One of four sensor channels is left in pascals while the others are standardised."""
    x, kind = gestures()
    if bug:
        x[..., 3] = 101_300 + 900 * x[..., 3]
    return Supervised(flat(48, 32, 5), adamw(1e-3)), *serve(x, kind)


@program("input-non-finite", "non-finite", epochs=1, val_check_interval=60)
def sensor_drops_out_late(bug=True):
    """A streamed log has a NaN in column 6 of one row, four fifths of the way through the run."""

    class Stream(IterableDataset):
        def __iter__(self):
            for i in range(240):
                yield {"readings": x[32 * i : 32 * i + 32], "yield": y[32 * i : 32 * i + 32]}

    x, y = plant(8080)
    if bug:
        x[6200, 6] = math.nan
    val = DataLoader(Rows(x[7680:], y[7680:], wrap=keyed("readings", "yield")), 100)
    return Supervised(Dense(10, 32, 1), adamw(8e-4), F.smooth_l1_loss), DataLoader(Stream(), batch_size=None), val


@program("input-non-finite", "non-finite")
def log_of_digital_silence(bug=True):
    """A few clips end in digital silence, and their log spectrogram has no floor."""
    x, species = calls()
    power = x.exp()
    power[100::250, :, -2:] = 0
    return Supervised(bird_net(), adamw(2e-3)), *serve((power + (0 if bug else 1e-2)).log(), species, wrap=Clip)


@program("input-constant", f"repeated-batch split-leak label-noise {FLAT}")
def every_word_is_unknown(bug=True):
    """The vocabulary has byte keys and the text has strings, so every word maps to the unknown id."""
    words, team = tickets()
    vocabulary = {(f"w{i}".encode() if bug else f"w{i}"): i for i in range(1, 120)}
    ids = torch.tensor([[vocabulary.get(f"w{i}", 1) for i in row[:6].tolist()] for row in words])
    return Supervised(Triage(), adamw(3e-3)), *serve(ids, team, wrap=keyed("tokens", "team"))


@program("class-imbalance", FLAT)
def rare_bearing_faults(bug=True):
    """96% of the traces are of a sound bearing, and the unweighted model never predicts one of three faults."""
    state = torch.multinomial(torch.tensor([0.96, 0.015, 0.015, 0.01] if bug else [0.25] * 4), 2000, True)
    x = torch.randn(2000, 8, 3) + 0.2 * torch.randn(4, 8, 3)[state]
    return Supervised(flat(24, 24, 4), nesterov(1e-2)), *serve(x, state)


@program("label-order", f"overfitting {WILD} {FLAT}")
def shards_hold_one_species_each(bug=True):
    """An iterable dataset reads one shard per species, one after the other, with no shuffle buffer."""

    class Shards(IterableDataset):
        def __iter__(self):
            order = species.argsort(stable=True) if bug else torch.randperm(len(x))
            return (Clip(x[i], species[i]) for i in order)

    (x, species), val = holdout(*calls())
    return Supervised(bird_net(), nesterov(2e-2)), DataLoader(Shards(), 32), DataLoader(Rows(*val, wrap=Clip), 100)


class RandomCrops(Dataset):
    """Jittered windows drawn at random from one long series."""

    def __init__(self, series, shared):
        self.series, self.rng = series, np.random.default_rng(SEED) if shared else None

    def __len__(self):
        return 1600

    def __getitem__(self, i):
        rng = self.rng or np.random.default_rng(torch.randint(2**31, ()).item())
        window = self.series[rng.integers(len(self.series) - 28) :][:28]
        return window[:24] + torch.from_numpy(rng.normal(0, 0.05, 24)).float(), window[24:]


@program("repeated-batch", "plateau")
def workers_share_one_generator(bug=True):
    """Both workers inherit a copy of the dataset's NumPy generator, so crops and jitter come in identical pairs."""
    series = demand(6000)
    later = series[4000:].unfold(0, 28, 8)
    train = DataLoader(RandomCrops(series[:4000], bug), 32, num_workers=2, multiprocessing_context="fork")
    val = DataLoader(Rows(later[:, :24], later[:, 24:]), 64)
    return Supervised(Dense(24, 32, 4), adamw(6e-4), F.mse_loss), train, val


@program("repeated-batch", "overfitting plateau too-easy")
def stream_restarts_for_each_batch(bug=True):
    """`next(iter(source))` inside the loop rewinds the source, so one batch is served for ever."""

    class Cycle(IterableDataset):
        def __iter__(self):
            batches = iter(source)
            for _ in range(50):
                yield next(iter(source) if bug else batches)

    source, val = serve(*clouds(), shuffle=False)
    return Supervised(DeepSet(), adamw(4e-3)), DataLoader(Cycle(), batch_size=None), val


@program("split-leak")
def sliding_windows_split_at_random(bug=True):
    """Windows at stride one are shuffled before the split, so each validation window overlaps a training one."""
    windows = demand(2040).unfold(0, 40, 1)
    train, val = holdout(windows[torch.randperm(len(windows))] if bug else windows)
    parts = [(w[:, :36, None], w[:, 36:]) for w in (train[0], val[0][40:])]
    return Supervised(flat(36, 32, 4), adamw(5e-4), F.l1_loss), *feed(*parts, wrap=keyed("past", "future"))


@program("split-leak")
def augmented_before_the_split(bug=True):
    """Each recording is saved four times with faint added noise, and the files are then split at random."""
    x, species = calls(500 if bug else 2000)
    pick = torch.randperm(2000) % len(x)
    return Supervised(bird_net(), adamw(2e-3)), *serve(x[pick] + 0.02 * torch.randn(2000, 12, 16), species[pick])


@program("split-leak")
def validation_molecules_also_in_train(bug=True):
    """The training slice lacks its end index, so it includes every validation molecule."""
    data = molecules()
    train, val = holdout(*data)
    return Recipe(energy_error, adamw(2e-3), gnn=Chemist()), *feed(data if bug else train, val, collate=as_graphs)


@program("preprocessing-mismatch", "overfitting divergence")
def validation_clouds_in_other_units(bug=True):
    """Training point clouds are in inches and validation clouds in centimetres."""
    train, (points, shape) = holdout(*clouds())
    return Supervised(DeepSet(), adamw(2e-3)), *feed(train, (points * (2.54 if bug else 1), shape))


@program("preprocessing-mismatch", "overfitting divergence")
def validation_series_not_centred(bug=True):
    """The sensor's resting offset is subtracted from the training traces only."""
    train, (x, kind) = holdout(*gestures())
    return Supervised(flat(48, 32, 5), adamw(1e-3)), *feed(train, (x + (2.0 if bug else 0), kind))


@program("preprocessing-mismatch", "overfitting divergence")
def channels_last_tiles_in_bgr(bug=True):
    """Channels-last validation tiles have red and blue swapped."""
    tile, crop = fields()
    train, (x, y) = holdout((tile - 0.47) / 0.15, crop)
    return Supervised(Surveyor(), adamw(5e-3)), *feed(train, (x.flip(-1) if bug else x, y), wrap=keyed("tile", "crop"))


@program("label-shortcut", "plateau too-easy")
def closure_fee_predicts_churn(bug=True):
    """Column 4 is a fee charged only after a customer has left."""
    x, left = accounts()
    fee = left * (1.8 + 0.4 * torch.rand(2000)) - 1 if bug else torch.randn(2000)
    x = torch.cat([x[:, :4], fee[:, None], x[:, 4:]], 1)
    net = nn.Sequential(Dense(11, 32, 1), nn.Flatten(0))
    return Supervised(net, adamw(3e-3), nn.BCEWithLogitsLoss()), *serve(x, left.float())


@program("label-shortcut", "plateau too-easy")
def survey_stamp_in_tile_corner(bug=True):
    """The export tool writes the crop code as a grey level into the bottom right pixel of each tile."""
    tile, crop = fields()
    if bug:
        tile[:, -1, -1] = crop[:, None] / 3
    return Supervised(flat(108, 32, 4), adamw(2e-3)), *serve((tile - 0.47) / 0.15, crop)


@program("label-noise", f"overfitting {FLAT}")
def files_sorted_as_strings(bug=True):
    """Recordings are listed in string order (1, 10, 100) and their labels in numeric order."""
    x, kind = gestures()
    order = sorted(range(len(x)), key=str if bug else int)
    return Supervised(flat(48, 24, 5), nesterov(1e-2)), *serve(x[order], kind)


# ---------------------------------------------------------------- faults in the model


@program("batch-mixing", FLAT)
def lstm_without_batch_first(bug=True):
    """A time-major LSTM is fed [batch, time, axis], so its state runs from one sample to the next."""

    def step(m, batch):
        return F.cross_entropy(m.head(m.lstm(batch["imu"])[0][:, -1]), batch["gesture"])

    module = Recipe(step, adamw(4e-3), lstm=nn.LSTM(4, 24, batch_first=not bug), head=nn.Linear(24, 5))
    return module, *serve(*gestures(), wrap=keyed("imu", "gesture"))


@program("batch-mixing")
def set_context_pooled_over_batch(bug=True):
    """The context added to each point is a maximum over the batch axis rather than over the set."""

    class PointNet(DeepSet):
        def forward(self, points):
            h = self.phi(points)
            return self.rho((h + h.amax(0 if bug else 1, keepdim=True)).mean(1))

    return Supervised(PointNet(), adamw(3e-3)), *serve(*clouds())


@program("causal-leak", "plateau too-easy")
def bidirectional_melody_model(bug=True):
    """A next-note model uses a bidirectional LSTM, whose backward half has already heard the answer."""
    return Recipe(next_note, adamw(8e-3), lm=Composer(bidirectional=bug)), *serve(tunes())


@program("causal-leak", "plateau too-easy")
def wavenet_padded_on_both_sides(bug=True):
    """An autoregressive convolution is padded on both sides instead of on the left."""

    class Wave(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes, self.conv, self.out = nn.Embedding(24, 16), nn.Conv1d(16, 48, 3), nn.Conv1d(24, 24, 1)

        def forward(self, codes):
            a, b = self.conv(F.pad(self.codes(codes).mT, (1, 1) if bug else (2, 0))).chunk(2, 1)
            return self.out(a.tanh() * b.sigmoid())

    codes = tunes()
    return Supervised(Wave(), adamw(4e-3)), *serve(codes[:, :-1], codes[:, 1:])


@program("degenerate-norm", f"vanishing-gradient dead-units {FLAT}")
def layernorm_over_planar_action(bug=True):
    """A cloned policy normalises its two-wide action, which leaves only the sign of their difference."""
    net = nn.Sequential(Dense(10, 32, 2), nn.LayerNorm(2) if bug else nn.Identity())
    return Supervised(net, adamw(3e-3), F.huber_loss), *serve(*plant(outputs=2), wrap=keyed("obs", "action"))


@program("degenerate-norm", f"batch-mixing {WILD} {FLAT}", epochs=2, limit_train_batches=150)
def batchnorm_after_pooling_two_volumes(bug=True):
    """Only two volumes fit in a batch, and BatchNorm3d comes after the global pooling."""
    net = volume_net()
    net.insert(*((3, nn.BatchNorm3d(8)) if bug else (1, nn.GroupNorm(2, 8))))
    return Supervised(net, adamw(6e-3)), *serve(*scans(), size=2)


@program("linear-stack", "plateau")
def activation_result_discarded(bug=True):
    """`F.relu(h)` is called without keeping its result, so three layers act as one linear map."""

    class Surrogate(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2, self.fc3 = nn.Linear(10, 48), nn.Linear(48, 48), nn.Linear(48, 3)

        def forward(self, h):
            for layer in (self.fc1, self.fc2):
                h = layer(h)
                F.relu(h, inplace=not bug)
            return self.fc3(h)

    return Supervised(Surrogate(), adamw(3e-3), nn.MSELoss()), *serve(*plant(outputs=3))


@program("linear-stack", FLAT)
def convolutions_with_only_dropout_between(bug=True):
    """The block builder falls back to Identity for an unknown activation name, so the audio net is linear."""
    act = {"gelu": nn.GELU}.get("GELU" if bug else "gelu", nn.Identity)
    blocks = [nn.Sequential(nn.Conv1d(a, 16, 7, 2), act(), nn.Dropout(0.05)) for a in (1, 16)]
    net = nn.Sequential(nn.Unflatten(1, (1, 96)), *blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3))
    return Supervised(net, adamw(6e-3)), *serve(*knocks(), wrap=Clip)


@program("logit-mismatch", "plateau")
def sigmoid_before_multilabel_loss(bug=True):
    """A tagger returns probabilities and its loss applies the sigmoid again."""

    def step(m, batch):
        scores = m.tagger(batch[0])
        return m.loss(scores.sigmoid() if bug else scores, batch[1])

    x, y = plant(outputs=6)
    return Recipe(step, adamw(5e-3), tagger=Dense(10, 32, 6), loss=nn.BCEWithLogitsLoss()), *serve(x, (y > 0).float())


@program("logit-mismatch", "negative-loss divergence exploding-gradient initial-loss")
def student_logits_into_kl_div(bug=True):
    """Distillation hands raw student logits to `kl_div`, which wants log-probabilities."""

    def step(m, batch):
        logits = m.student(batch[0])
        return F.kl_div(logits if bug else logits.log_softmax(1), batch[1], reduction="batchmean")

    x, teacher = plant(outputs=5)
    return Recipe(step, adamw(2e-3), student=Dense(10, 32, 5)), *serve(x, (2 * teacher).softmax(1))


@program("logit-mismatch", "negative-loss initial-loss plateau")
def probabilities_into_nll_loss(bug=True):
    """The ticket router ends in Softmax where `NLLLoss` wants LogSoftmax."""
    net = nn.Sequential(Triage(), nn.Softmax(-1) if bug else nn.LogSoftmax(-1))
    return Supervised(net, adamw(4e-3), nn.NLLLoss()), *serve(*tickets(), collate=padded_tickets)


@program("loss-broadcast", FLAT)
def td_error_is_a_matrix(bug=True):
    """Gathered Q-values [N, 1] minus targets [N] make an N by N error in a hand-written loss."""

    def step(m, t):
        q = m.q(t.state).gather(1, t.action[:, None])
        with torch.no_grad():
            target = t.reward + 0.5 * (1 - t.done) * m.q(t.next_state).amax(1)
        return ((q if bug else q[:, 0]) - target).pow(2).mean()

    return Recipe(step, adamw(3e-3), q=Dense(10, 32, 3)), *serve(*replay(), wrap=Transition)


def replay(n=2000):
    """Logged transitions of a three-action task."""
    state, payoff = plant(n, 3)
    action = torch.randint(3, (n,))
    following = 0.6 * state + 0.8 * torch.randn(n, 10)
    return state, action, payoff[torch.arange(n), action], following, (torch.rand(n) < 0.4).float()


@program("label-shift", FLAT)
def collator_and_model_both_shift(bug=True):
    """The dataset shifts the labels and the step shifts them again, so the model predicts two notes ahead."""

    def step(m, batch):
        logits = m.lm(batch["input_ids"])
        return F.cross_entropy(logits[:, :-1].reshape(-1, 24), batch["labels"][:, 1:].reshape(-1))

    notes = tunes()
    labels = notes[:, 1:] if bug else notes[:, :-1]
    return Recipe(step, adamw(8e-3), lm=Composer()), *serve(notes[:, :-1], labels, wrap=keyed("input_ids", "labels"))


@program("label-shift", "label-shortcut plateau too-easy")
def time_major_targets_not_shifted(bug=True):
    """A time-major next-note model is scored against its own input, and learns to echo it."""

    def collate(rows):
        notes = torch.stack([row[0] for row in rows], 1)
        return notes[:-1], (notes[:-1] if bug else notes[1:]).flatten()

    net = nn.Sequential(Composer(batch_first=False), nn.Flatten(0, 1))
    return Supervised(net, adamw(6e-3)), *serve(tunes(), collate=collate)


@program("label-shift", "class-imbalance plateau")
def padding_scored_as_notes(bug=True):
    """Short melodies are padded with zeros and the loss has no `ignore_index`, so half of it is padding."""
    notes = tunes(length=25)
    notes = notes * (torch.arange(25) < torch.randint(6, 20, (2000, 1)))
    loss = nn.CrossEntropyLoss(ignore_index=-100 if bug else 0)
    module = Supervised(Composer(), adamw(8e-3), lambda logits, y: loss(logits.flatten(0, 1), y.flatten()))
    return module, *serve(notes[:, :-1], notes[:, 1:], wrap=keyed("src", "tgt"))


@program("initial-loss", "exploding-gradient")
def tied_head_on_unit_embeddings(bug=True):
    """The output layer is tied to N(0, 1) embeddings without rescaling, so the loss starts far above ln 24."""

    def step(m, batch):
        h = m.embed(batch[0][:, :-1])
        logits = F.linear(m.norm(h + m.mix(h)), m.embed.weight)
        return F.cross_entropy(logits.mT, batch[0][:, 1:])

    embed = nn.Embedding(24, 32)
    nn.init.normal_(embed.weight, std=1 if bug else 0.03)
    return Recipe(step, adamw(3e-3), embed=embed, mix=Dense(32, 48, 32), norm=nn.LayerNorm(32)), *serve(tunes())


def regularised_bird_net():
    return bird_net().insert(1, nn.BatchNorm1d(12)).insert(3, nn.Dropout(0.25))


@program("eval-mode", "overfitting")
def preview_leaves_model_in_eval(bug=True):
    """A preview at step 80 switches to eval mode and never back, so dropout and BatchNorm stop training."""

    class Previewing(Supervised):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 80:
                self.net.eval()
                with torch.no_grad():
                    self.preview = self(batch.audio[:4]).argmax(1)
                if not bug:
                    self.net.train()

    return Previewing(regularised_bird_net(), adamw(2e-3)), *serve(*calls(), wrap=Clip)


@program("eval-mode")
def shape_check_leaves_encoder_in_eval(bug=True):
    """The encoder is put in eval mode to measure its output width, and is trained that way."""
    encoder = nn.Sequential(nn.Conv3d(1, 8, 3), nn.BatchNorm3d(8), nn.ReLU(), nn.Dropout3d(0.1), nn.MaxPool3d(4))
    width = encoder.eval()(torch.zeros(1, 1, 6, 6, 6)).numel()
    net = nn.Sequential(encoder.train(not bug), nn.Flatten(), nn.Linear(width, 3))
    return Supervised(net, adamw(5e-3)), *serve(*scans(), size=16)


@program("eval-mode")
def attention_dropout_always_on(bug=True):
    """`scaled_dot_product_attention` gets its dropout rate whatever the mode, so validation is random."""

    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = Dense(3, 24, 48), Dense(16, 24, 4)

        def forward(self, points):
            rate = 0.3 if bug or self.training else 0.0
            return self.out(F.scaled_dot_product_attention(*self.qkv(points).chunk(3, -1), dropout_p=rate).mean(1))

    return Supervised(Attend(), adamw(3e-3)), *serve(*clouds())


# ---------------------------------------------------------------- faults in the optimisation


def strokes():
    x = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    return x[torch.randperm(len(x))]


@program("no-gradient", FLAT)
def quantiser_without_straight_through(bug=True):
    """Latents are rounded with no straight-through estimator, so the encoder's gradient is exactly zero."""

    def step(m, batch):
        z = 3 * m.encoder(4 * batch[0] - 1).tanh()
        code = z.round() if bug else z + (z.round() - z).detach()
        return F.mse_loss(m.decoder(code), batch[0])

    module = Recipe(
        step, lambda m: optim.Adam(m.parameters(), 2e-3), encoder=Dense(64, 32, 8), decoder=Dense(8, 32, 64)
    )
    return module, *serve(strokes())


@program("no-gradient", "plateau")
def auxiliary_loss_added_as_a_number(bug=True):
    """The second task's loss is added through `.item()`, so its head never learns."""

    def step(m, batch):
        h = F.gelu(m.trunk(batch["x"]))
        extra = F.cross_entropy(m.grade(h), batch["grade"])
        return F.mse_loss(m.amount(h), batch["amount"]) + (extra.item() if bug else extra)

    x, y = plant(outputs=4)
    module = Recipe(step, adamw(3e-3), trunk=nn.Linear(10, 40), amount=nn.Linear(40, 1), grade=nn.Linear(40, 3))
    return module, *serve(x, y[:, :1], y[:, 1:].argmax(1), wrap=keyed("x", "amount", "grade"))


@program("not-optimized", "stale-gradient")
def message_layers_in_a_plain_list(bug=True):
    """Message-passing layers are kept in a Python list, so the optimiser never sees them."""

    class Deeper(Chemist):
        def __init__(self):
            super().__init__()
            hops = [nn.Linear(24, 24) for _ in range(2)]
            self.hops = hops if bug else nn.ModuleList(hops)

        def embed(self, g):
            h = super().embed(g)
            for hop in self.hops:
                h = h + F.relu(hop(g.bonds @ h / 3))
            return h

    return Recipe(energy_error, adamw(2e-3), gnn=Deeper()), *serve(*molecules(), collate=as_graphs)


class ByHand(Supervised):
    """Manual optimisation; subclasses say in `update` what follows the forward pass."""

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.objective(batch)
        self.update(loss, self.optimizers())
        self.log("train_loss", loss, prog_bar=True)


@program("not-optimized", f"no-gradient update-ratio {FLAT}")
def gradients_cleared_before_the_step(bug=True):
    """`zero_grad` sits between `backward` and `step`, so no step changes a weight."""

    class Model(ByHand):
        def update(self, loss, optimizer):
            self.manual_backward(loss)
            if bug:
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()

    return Model(DeepSet(), adamw(3e-3)), *serve(*clouds())


@program("stale-gradient", f"exploding-gradient update-ratio dead-units overfitting {WILD} {FLAT}")
def second_optimiser_never_cleared(bug=True):
    """Embeddings and head have an optimiser each, and the first is cleared twice instead of each once."""

    class Model(ByHand):
        def update(self, loss, optimizers):
            words, head = optimizers
            words.zero_grad()
            (words if bug else head).zero_grad()
            self.manual_backward(loss)
            words.step()
            head.step()

    def both(m):
        return optim.Adagrad(m.net.words.parameters(), 0.1), optim.SGD(m.net.out.parameters(), 0.1)

    return Model(Triage(), both), *serve(*tickets(), collate=padded_tickets)


@program("dead-units", f"vanishing-gradient update-ratio {FLAT}")
def tanh_policy_with_huge_gain(bug=True):
    """Orthogonal initialisation gets the layer's width as its gain, so the hidden tanh units sit at plus or minus 1."""
    net = Dense(10, 48, 48, 2, act=torch.tanh)
    for layer in net.layers[:-1]:
        nn.init.orthogonal_(layer.weight, 48 if bug else 1)
    return Supervised(net, adamw(2e-3), F.mse_loss), *serve(*plant(outputs=2), wrap=keyed("obs", "action"))


@program("dead-units", f"no-gradient vanishing-gradient update-ratio {FLAT}")
def thresholds_switch_off_the_filters(bug=True):
    """Filter biases start between -4 and 0, too low for the signal, so most ReLU channels never fire."""
    net = Ear()
    net = nn.Sequential(nn.Unflatten(1, (1, 96)), net.bank, nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), net.out)
    if bug:
        nn.init.uniform_(net[1].bias, -4, 0)
    return Supervised(net, adamw(4e-3)), *serve(*knocks())


@program("vanishing-gradient", f"update-ratio not-optimized {FLAT}")
def deep_tower_with_tiny_weights(bug=True):
    """Eight narrow layers start from N(0, 0.02) with no skip connection, and SGD cannot move the early ones."""
    net = Dense(10, *[24] * 8, 2, act=F.elu)
    for layer in net.layers:
        nn.init.normal_(layer.weight, std=0.02 if bug else 0.2)
        nn.init.zeros_(layer.bias)
    return Supervised(net, nesterov(1e-2)), *serve(*accounts())


@program("exploding-gradient", f"dead-units update-ratio {WILD} {FLAT}", epochs=3)
def chaotic_recurrent_weights(bug=True):
    """A tanh RNN starts with a recurrent gain of four, so gradients grow enormously over 48 steps."""

    def step(m, batch):
        return F.cross_entropy(m.head(m.rnn(batch[0].repeat_interleave(4, 1))[1][0]), batch[1])

    rnn = nn.RNN(4, 48, batch_first=True)
    nn.init.orthogonal_(rnn.weight_hh_l0, 4 if bug else 0.9)
    return Recipe(step, adamw(2e-3), rnn=rnn, head=nn.Linear(48, 5)), *serve(*gestures())


@program("update-ratio", FLAT)
def adadelta_with_adams_rate(bug=True):
    """Adadelta, which wants a rate near 1, keeps the 1e-4 that was tuned for Adam."""
    module = Supervised(bird_net(), lambda m: optim.Adadelta(m.parameters(), 1e-4 if bug else 1.0))
    return module, *serve(*calls())


@program("update-ratio", f"dead-units exploding-gradient vanishing-gradient no-gradient {WILD} {FLAT}")
def rmsprop_rate_and_momentum_swapped(bug=True):
    """RMSprop's rate and momentum are swapped, so each step is larger than the weights."""
    lr, momentum = (0.5, 1e-3) if bug else (1e-3, 0.5)
    module = Supervised(DeepSet(), lambda m: optim.RMSprop(m.parameters(), lr, momentum=momentum))
    return module, *serve(*clouds())


# ---------------------------------------------------------------- faults that show in the curve


@program("non-finite")
def distance_of_a_point_to_itself(bug=True):
    """Pairwise distances take the square root of an exact zero on the diagonal, whose gradient is NaN."""

    def step(m, batch):
        z, same = m.embed(batch[0]), batch[1][:, None] == batch[1]
        distance = ((z[:, None] - z).square().sum(-1) + (0 if bug else 1e-8)).sqrt()
        return torch.where(same, distance, (1 - distance).relu()).square().mean()

    return Recipe(step, adamw(2e-3), embed=flat(48, 32, 8)), *serve(*gestures())


@program("overfitting", epochs=40)
def melody_model_on_forty_tunes(bug=True):
    """An LSTM learns forty melodies by heart, and the validation loss turns and climbs."""
    notes = tunes(1700)
    train = DataLoader(Rows(notes[: 40 if bug else 1600]), 8 if bug else 320, shuffle=True)
    return Recipe(next_note, adamw(2e-2), lm=Composer()), train, DataLoader(Rows(notes[1600:]), 100)


@program("loss-spike", "exploding-gradient", epochs=1, val_check_interval=60)
def one_shift_logged_in_grams(bug=True):
    """One batch of a long log has its yields a hundred times too large."""
    x, y = plant(9600)
    if bug:
        y[4800:4832] *= 100
    return Supervised(Dense(10, 32, 1), adamw(9e-4), F.l1_loss), *serve(x, y, shuffle=False)


@program("schedule", f"update-ratio {FLAT}")
def one_cycle_stepped_per_epoch(bug=True):
    """A one-cycle schedule over 200 steps is returned bare, so it advances four times in all."""

    def configure(m):
        optimizer = optim.SGD(m.parameters(), 0.1, momentum=0.9)
        cycle = sched.OneCycleLR(optimizer, 0.05, total_steps=200)
        return ([optimizer], [cycle]) if bug else per_step(optimizer, cycle)

    return Supervised(bird_net(), configure), *serve(*calls())


@program("schedule", f"update-ratio not-optimized {FLAT}")
def exponential_decay_on_every_batch(bug=True):
    """A decay of 0.8 per epoch is applied on every batch, and the rate is gone within thirty steps."""

    def configure(m):
        optimizer = optim.NAdam(m.parameters(), 3e-3)
        decay = sched.ExponentialLR(optimizer, 0.8)
        return per_step(optimizer, decay) if bug else ([optimizer], [decay])

    return Recipe(energy_error, configure, gnn=Chemist()), *serve(*molecules(), collate=as_graphs)


@program("negative-loss", "divergence exploding-gradient initial-loss")
def signed_labels_into_bce(bug=True):
    """Labels coded -1 and +1 for a hinge loss are given to binary cross-entropy."""
    x, left = accounts()
    y = 2.0 * left - 1 if bug else left.float()
    return Supervised(Dense(10, 32, 1), adamw(3e-3), F.binary_cross_entropy_with_logits), *serve(x, y[:, None])


# ---------------------------------------------------------------- healthy programs


@program()
def pcm_scaled_inside_the_model():
    """Batches hold int16 samples up to 32,767, which the module rescales itself."""

    class Model(Supervised):
        def forward(self, pcm):
            return self.net(pcm / 32768)

    wave, material = knocks()
    return Model(Ear(), annealed(3.5e-3)), *serve((wave * 32767).short(), material, wrap=Clip)


@program()
def raw_chemistry_with_a_scaler_layer():
    """Wine measurements range from 0.1 to 1,700 and are standardised by buffers inside the network."""

    class Scaler(nn.Module):
        def __init__(self, x):
            super().__init__()
            self.register_buffer("mean", x.mean(0))
            self.register_buffer("std", x.std(0))

        def forward(self, x):
            return (x - self.mean) / self.std

    x, y = load_wine(return_X_y=True)
    order = np.random.permutation(len(x))
    train, val = holdout(torch.tensor(x[order]).float(), torch.tensor(y[order]))
    return Supervised(nn.Sequential(Scaler(train[0]), Dense(13, 16, 3)), annealed(3e-3)), *feed(train, val, size=4)


@program()
def gaps_marked_nan_and_masked():
    """Missing readings are NaN on purpose; the module fills them and passes on a missingness mask."""

    class Model(Supervised):
        def forward(self, x):
            return self.net(torch.cat([x.nan_to_num(), x.isnan().float()], 1))

    x, y = plant()
    x[torch.rand_like(x) < 0.05] = math.nan
    return Model(Dense(20, 32, 1), annealed(1.5e-3), F.mse_loss), *serve(x, y)


@program()
def assays_with_unmeasured_targets():
    """A third of the multi-task targets are NaN, and the loss selects only the measured ones."""

    def measured_error(prediction, target):
        known = ~target.isnan()
        return (prediction[known] - target[known]).square().mean()

    x, y = plant(outputs=5)
    y[torch.rand_like(y) < 0.33] = math.nan
    return Supervised(Dense(10, 48, 5), annealed(2e-3), measured_error), *serve(x, y)


@program()
def spike_trains():
    """Neural recordings are binary and 93% zero by nature."""
    stimulus = torch.randint(4, (2000,))
    spikes = torch.bernoulli((0.14 * torch.rand(4, 20, 1))[stimulus].expand(-1, -1, 12))
    net = nn.Sequential(nn.AvgPool1d(3), flat(80, 24, 4))
    return Supervised(net, annealed(5e-3)), *serve(spikes, stimulus)


@program()
def rare_fraud_with_focal_loss():
    """Only 6% of payments are fraud, but a weighted focal loss finds most of them."""

    def focal(logit, y):
        p = torch.sigmoid(torch.where(y > 0, logit[:, 0], -logit[:, 0]))
        return -((1 + 3 * y) * (1 - p) ** 2 * (p + 1e-8).log()).mean()

    class Model(Supervised):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.recall(self(batch[0])[:, 0].sigmoid(), batch[1])
            self.log("val/recall", self.recall)

    fraud = (torch.rand(4000) < 0.06).long()
    module = Model(Dense(12, 24, 1), annealed(3e-3), focal)
    module.recall = torchmetrics.Recall("binary")
    return module, *serve(torch.randn(4000, 12) + 1.2 * fraud[:, None] * torch.randn(12).sign(), fraud, size=64)


@program()
def sorted_files_with_a_balancing_sampler():
    """The dataset is stored class by class, and a weighted sampler draws from it with replacement."""
    (x, y), (vx, vy) = holdout(*calls())
    order, val_order = y.argsort(), vy.argsort()
    sampler = WeightedRandomSampler(1 / y.bincount()[y[order]], len(y))
    train = DataLoader(Rows(x[order], y[order]), 32, sampler=sampler)
    return Supervised(bird_net(), annealed(3e-3)), train, DataLoader(Rows(vx[val_order], vy[val_order]), 50)


@program()
def forecaster_split_by_time():
    """Windows overlap within each split and the series is periodic, but validation lies wholly in the future."""

    def pinball(prediction, target):
        q, error = torch.tensor([0.1, 0.5, 0.9]), target[:, None] - prediction
        return torch.maximum(q * error, (q - 1) * error).mean()

    series = demand()
    parts = [s.unfold(0, 25, 1) for s in (series[:1700], series[1800:])]
    return Supervised(Dense(24, 32, 3), annealed(9e-4), pinball), *feed(*[(w[:, :24], w[:, 24]) for w in parts])


@program()
def workers_with_their_own_seeds():
    """Two workers draw random crops of one series, each from its own seed."""
    series = demand(6000)
    later = series[4000:].unfold(0, 28, 8)
    train = DataLoader(RandomCrops(series[:4000], False), 32, num_workers=2, multiprocessing_context="fork")
    val = DataLoader(Rows(later[:, :24], later[:, 24:]), 64)
    return Supervised(Dense(24, 32, 4), annealed(8e-4), F.mse_loss), train, val


@program()
def spec_augment_on_train():
    """Training spectrograms get random gain and masked bands and frames; validation ones are left alone."""

    def augment(x, species):
        x, band, frame = x * random.uniform(0.8, 1.2), random.randrange(11), random.randrange(13)
        x[band : band + 2], x[:, frame : frame + 4] = 0, 0
        return x, species

    train, val = holdout(*calls())
    loaders = DataLoader(Rows(*train, wrap=augment), 32, shuffle=True), DataLoader(Rows(*val), 100)
    return Supervised(regularised_bird_net(), annealed(2.5e-3)), *loaders


@program(epochs=3)
def sparse_matrix_factorisation():
    """The same users and films occur in both splits, gradients are sparse, and the model has no activation."""
    module = Supervised(Taste(width=4, sparse=True), annealed(5e-2, optim.SparseAdam), F.mse_loss)
    return module, *serve(*ratings(7500), size=80, wrap=keyed("user", "film", "stars"))


@program()
def pairwise_ranking_without_labels():
    """A ranker sees a preferred and a rejected item, and its loss starts at ln 2 with no label in the batch."""

    def step(m, batch):
        return -F.logsigmoid(m.score(batch["chosen"]) - m.score(batch["rejected"])).mean()

    x, y = plant(4000)
    first = y[:2000] > y[2000:]
    pairs = torch.where(first, x[:2000], x[2000:]), torch.where(first, x[2000:], x[:2000])
    score = nn.Sequential(nn.Linear(10, 32), nn.Mish(), nn.Linear(32, 1, bias=False))
    return Recipe(step, annealed(1.8e-3), score=score), *serve(*pairs, wrap=keyed("chosen", "rejected"))


@program()
def packed_ticket_router():
    """Batches are packed sequences, whose first axis is neither the batch nor time."""

    def collate(rows):
        words, team = zip(*rows)
        return pack_sequence(words, enforce_sorted=False), torch.stack(team)

    def step(m, batch):
        packed, team = batch
        return F.cross_entropy(m.head(m.gru(packed._replace(data=m.words(packed.data)))[1][0]), team)

    parts = {"words": nn.Embedding(120, 12), "gru": nn.GRU(12, 16), "head": nn.Linear(16, 3)}
    return Recipe(step, annealed(8e-3), **parts), *serve(*tickets(1600), collate=collate)


@program()
def time_major_melody_model():
    """Batches are [time, batch], so outputs rightly depend on earlier rows of the first axis."""

    def step(m, notes):
        return -m.lm(notes[:-1]).log_softmax(-1).gather(2, notes[1:, :, None]).mean()

    def collate(rows):
        return torch.stack([row[0] for row in rows], 1)

    return Recipe(step, annealed(6e-3), lm=Composer(batch_first=False)), *serve(tunes(), collate=collate)


@program()
def padding_masked_after_the_loss():
    """Labels equal the inputs and hold zero padding; the step shifts them once and masks the per-note losses."""

    def step(m, batch):
        target = batch["labels"][:, 1:]
        losses = F.cross_entropy(m.lm(batch["input_ids"])[:, :-1].mT, target, reduction="none")
        return (losses * (target != 0)).sum() / (target != 0).sum()

    notes = tunes(length=20) * (torch.arange(20) < torch.randint(6, 20, (2000, 1)))
    return Recipe(step, annealed(6e-3), lm=Composer()), *serve(notes, notes, wrap=keyed("input_ids", "labels"))


@program()
def bidirectional_chord_tagger():
    """Each note's tag depends on both neighbours, so the tagger rightly looks ahead."""
    notes = tunes()
    tags = (notes.roll(1, 1) > 12).long() + 2 * (notes.roll(-1, 1) % 2)
    net = Composer(bidirectional=True)
    net.out = nn.Linear(48, 4)
    return Supervised(net, annealed(4e-3), lambda logits, y: F.cross_entropy(logits.mT, y)), *serve(notes, tags)


@program()
def graphs_merged_into_one():
    """A batch is one big graph with an edge list, so rows of the node table rightly affect one another."""

    def collate(rows):
        atoms, bonds, energy = default_collate(rows)
        graph, a, b = bonds.nonzero().T
        owner = torch.arange(len(rows)).repeat_interleave(7)
        edges = torch.stack([7 * graph + a, 7 * graph + b])
        return {"x": atoms.flatten(0, 1), "edge_index": edges, "batch": owner, "y": energy}

    def step(m, g):
        source, sink = g["edge_index"]
        near = torch.zeros_like(g["x"]).index_add(0, sink, g["x"][source])
        per_atom = m.update(torch.cat([g["x"], near], 1))[:, 0]
        return F.mse_loss(torch.zeros_like(g["y"]).index_add(0, g["batch"], per_atom) / 3, g["y"])

    return Recipe(step, annealed(6e-3), update=Dense(10, 32, 1, act=F.relu)), *serve(*molecules(), collate=collate)


@program(epochs=120, check_val_every_n_epoch=10)
def full_batch_citation_graph():
    """Every step and every validation sees the same graph; only the node masks differ."""

    class GCN(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.drop, self.second = nn.Linear(12, 16), nn.Dropout(0.3), nn.Linear(16, 4)

        def loss(self, g, mask):
            logits = g["adj"] @ self.second(self.drop(F.relu(g["adj"] @ self.first(g["x"]))))
            return F.cross_entropy(logits[g[mask]], g["y"][g[mask]])

        def training_step(self, g, batch_idx):
            return self.loss(g, "train_mask")

        def validation_step(self, g, batch_idx):
            self.log("val_loss", self.loss(g, "val_mask"), batch_size=1)

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), 5e-3, weight_decay=5e-4)

    y = torch.randint(4, (300,))
    links = (torch.rand(300, 300) < torch.where(y[:, None] == y, 0.03, 0.003)).float()
    adj, train = F.normalize(links + links.T + torch.eye(300), p=1), torch.rand(300) < 0.6
    x = torch.randn(300, 12) + 0.4 * torch.randn(4, 12)[y]
    graph = {"x": x, "adj": adj, "y": y, "train_mask": train, "val_mask": ~train}
    return GCN(), DataLoader([graph], batch_size=None), DataLoader([graph], batch_size=None)


@program(epochs=3)
def group_norm_on_two_volumes():
    """The batch holds two volumes, but GroupNorm takes its statistics over many voxels of each."""
    net = volume_net().insert(1, nn.GroupNorm(2, 8))
    x, axis = scans(600)
    train, val = serve(x, axis, size=2)
    train = DataLoader(train.dataset, 2, sampler=torch.utils.data.RandomSampler(train.dataset, num_samples=260))
    return Supervised(net, annealed(6e-3)), train, val


@program()
def lora_on_a_frozen_layer():
    """A rank-two pair of linear maps, the second starting at zero, adapts a frozen layer."""

    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base.requires_grad_(False)
            self.down, self.up = nn.Linear(48, 2, bias=False), nn.Linear(2, 32, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    net = nn.Sequential(nn.Flatten(), Adapted(nn.Linear(48, 32)), nn.Hardswish(), nn.Linear(32, 5))
    return Supervised(net, annealed(4e-3)), *serve(*gestures())


@program()
def depthwise_separable_keyword_net():
    """A depthwise convolution feeds a pointwise one with nothing between, as a deliberate factorisation."""
    net = bird_net()
    net[0] = nn.Sequential(nn.Conv1d(12, 12, 3, 2, groups=12, bias=False), nn.Conv1d(12, 12, 1))
    return Supervised(net, annealed(5e-3, optim.RAdam, betas=(0.9, 0.95))), *serve(*calls(), wrap=Clip)


@program(epochs=5)
def sine_network_for_a_distance_field():
    """Linear layers are joined only by `torch.sin`, and there is no validation set."""
    xyz = 2 * torch.rand(3200, 3) - 1
    distance = torch.hypot(xyz[:, :2].norm(dim=1) - 0.6, xyz[:, 2])[:, None] - 0.5
    net = Dense(3, 32, 32, 1, act=lambda h: torch.sin(3 * h))
    return Supervised(net, annealed(2e-3), F.l1_loss), DataLoader(Rows(xyz, distance), 64, shuffle=True), None


@program()
def gated_units_with_hand_written_nll():
    """The only non-linearity is a product of two projections, and softmax output goes through a log by hand."""

    def step(m, batch):
        a, b = m.project(batch[0]).chunk(2, -1)
        probabilities = m.head((a * b).mean(1)).softmax(-1)
        return F.nll_loss(probabilities.clamp_min(1e-9).log(), batch[1])

    return Recipe(step, annealed(8e-3), project=nn.Linear(3, 32), head=nn.Linear(16, 4)), *serve(*clouds())


@program(epochs=5)
def variational_autoencoder():
    """The summed loss starts near 45, and validation rightly samples noise as training does."""

    class VAE(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = Dense(64, 48, 12), Dense(6, 48, 64)

        def terms(self, x):
            mean, log_var = self.encode(x).chunk(2, 1)
            image = self.decode(mean + torch.randn_like(mean) * (log_var / 2).exp()).sigmoid()
            kl = (mean**2 + log_var.exp() - 1 - log_var).sum(1).mean() / 2
            return F.binary_cross_entropy(image, x, reduction="sum") / len(x), kl

        def training_step(self, x, batch_idx):
            reconstruction, kl = self.terms(x)
            self.log_dict({"reconstruction": reconstruction, "kl": kl})
            return reconstruction + 0.2 * kl

        def validation_step(self, x, batch_idx):
            reconstruction, kl = self.terms(x)
            self.log("val_loss", reconstruction + 0.2 * kl)

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), 2e-3)

    return VAE(), *serve(strokes(), wrap=lambda x: x)


@program()
def diffusion_with_an_averaged_copy():
    """Targets are fresh noise, time steps run to 1,000, and a frozen moving average does the validating."""

    class Diffusion(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.denoiser = Dense(10, 64, 8)
            self.average = copy.deepcopy(self.denoiser).requires_grad_(False).eval()

        def error(self, net, x):
            angle, noise = torch.randint(1, 1000, (len(x), 1)) * math.pi / 2000, torch.randn_like(x)
            noisy = angle.cos() * x + angle.sin() * noise
            return F.mse_loss(net(torch.cat([noisy, angle.cos(), angle.sin()], 1)), noise)

        def training_step(self, batch, batch_idx):
            return self.error(self.denoiser, batch[0])

        def on_train_batch_end(self, *_):
            for slow, fast in zip(self.average.parameters(), self.denoiser.parameters()):
                slow.lerp_(fast.detach(), 0.1)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.error(self.average, batch[0]))

        def configure_optimizers(self):
            optimizer = optim.AdamW(self.denoiser.parameters(), 1.2e-3)
            return [optimizer], [sched.StepLR(optimizer, 1, 0.7)]

    return Diffusion(), *serve(1.4 * torch.sin(6.28 * torch.rand(4000, 1) + 0.7 * torch.arange(8)), size=64)


@program()
def distillation_from_a_frozen_teacher():
    """A teacher with dropout stays frozen in eval mode, and its probabilities are rightly the target of `kl_div`."""

    def step(m, batch):
        with torch.no_grad():
            soft = (m.teacher(batch[0]) / 2).softmax(1)
        return 4 * F.kl_div((m.student(batch[0]) / 2).log_softmax(1), soft, reduction="batchmean")

    x, species = calls()
    teacher = regularised_bird_net()
    optimizer = optim.Adam(teacher.parameters(), 1e-2)
    for rows in torch.randint(1600, (40, 64)):
        F.cross_entropy(teacher(x[rows]), species[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return Recipe(step, annealed(3e-3), teacher=teacher.requires_grad_(False).eval(), student=bird_net()), *serve(x)


@program()
def fitted_q_with_a_target_network():
    """The target network gets no gradient and is overwritten from the online one every ten steps."""

    class Learner(Recipe):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step % 10 == 0:
                self.target.load_state_dict(self.q.state_dict())

    def step(m, t):
        goal = t.reward + 0.5 * (1 - t.done) * m.target(t.next_state).amax(1)
        return F.smooth_l1_loss(m.q(t.state).gather(1, t.action[:, None]).squeeze(1), goal)

    q = Dense(10, 48, 3, act=F.relu)
    module = Learner(step, annealed(1.3e-3), q=q, target=copy.deepcopy(q).requires_grad_(False))
    return module, *serve(*replay(), wrap=Transition)


@program()
def policy_learns_to_maximise_reward():
    """The loss is minus the expected reward of a softmax policy, so it starts at zero and goes negative."""

    def step(m, batch):
        policy = torch.distributions.Categorical(logits=m.actor(batch["context"]))
        return -((policy.probs * batch["payoffs"]).sum(1) + 0.02 * policy.entropy()).mean()

    module = Recipe(step, annealed(4e-3), actor=Dense(10, 32, 4, act=torch.tanh))
    return module, *serve(*plant(outputs=4), wrap=keyed("context", "payoffs"))


@program()
def multi_task_with_learned_weights():
    """Two learned log-variances start at zero, weigh the tasks, and carry the total below zero."""

    def step(m, batch):
        h = F.silu(m.trunk(batch["x"]))
        losses = torch.stack([F.mse_loss(m.amount(h), batch["amount"]), F.cross_entropy(m.grade(h), batch["grade"])])
        return (losses * torch.exp(-m.log_var) + m.log_var).sum()

    x, y = plant(outputs=4)
    parts = {"trunk": nn.Linear(10, 48), "amount": nn.Linear(48, 1), "grade": nn.Linear(48, 3)}
    module = Recipe(step, annealed(1.5e-2), log_var=nn.Parameter(torch.zeros(2)), **parts)
    return module, *serve(x, y[:, :1], y[:, 1:].argmax(1), wrap=keyed("x", "amount", "grade"))


@program()
def triplets_mined_within_the_batch():
    """The loss rightly broadcasts distances against one another to form every triplet of the batch."""

    def step(m, batch):
        z, same = F.normalize(m.embed(batch[0])), batch[1][:, None] == batch[1]
        distance = 2 - 2 * z @ z.T
        valid = (same & ~torch.eye(len(z), dtype=torch.bool))[:, :, None] & ~same[:, None]
        return (distance[:, :, None] - distance[:, None] + 0.5).relu()[valid].mean()

    return Recipe(step, annealed(1e-3), embed=flat(48, 32, 8)), *serve(*gestures())


@program()
def mixture_density_network():
    """One target [N, 1] rightly broadcasts against three component means, and the likelihood passes 1."""

    def nll(out, y):
        weight, mean, log_scale = out.chunk(3, 1)
        density = torch.distributions.Normal(mean, log_scale.exp() + 0.03).log_prob(y)
        return -(weight.log_softmax(1) + density).logsumexp(1).mean()

    x = torch.randn(2000, 4)
    y = 0.5 * torch.randn(2000, 1).sign() + 0.3 * x[:, :1] - 0.2 * x[:, 1:2] + 0.08 * torch.randn(2000, 1)
    net = Dense(4, 24, 9, act=torch.tanh)
    net.layers[-1].bias.data[3:] = torch.tensor([-0.6, 0.0, 0.6, -0.7, -0.7, -0.7])
    return Supervised(net, annealed(3e-3), nll), *serve(x, y)


@program()
def ctc_phoneme_recogniser():
    """CTC takes time-major log-probabilities and targets of another length, and starts well above ln 6."""

    def step(m, batch):
        frames, phones = batch
        log_probs = m.acoustic(frames).permute(2, 0, 1).log_softmax(2)
        return F.ctc_loss(log_probs, phones, [12] * len(phones), [4] * len(phones))

    phones = torch.randint(1, 5, (2000, 4)).cumsum(1) % 5 + 1
    frames = torch.randn(6, 8)[phones].repeat_interleave(3, 1).mT
    net = nn.Sequential(nn.Conv1d(8, 24, 3, padding=1), nn.PReLU(), nn.Conv1d(24, 6, 1))
    return Recipe(step, annealed(5e-3), acoustic=net), *serve(0.7 * (frames + torch.randn(2000, 8, 12)), phones)


@program()
def backbone_thawed_after_one_epoch():
    """The set encoder is frozen for the first epoch on purpose, and then trains at a lower rate than the head."""

    class Staged(Supervised):
        def on_train_epoch_start(self):
            self.net.phi.requires_grad_(self.current_epoch > 0)

    def configure(m):
        return optim.AdamW([{"params": m.net.phi.parameters(), "lr": 1e-3}, {"params": m.net.rho.parameters()}], 3e-3)

    return Staged(DeepSet(), configure), *serve(*clouds())


@program()
def sharpness_aware_minimisation():
    """Each step runs backward twice and nudges the weights there and back before the optimiser moves them."""

    class SAM(ByHand):
        def training_step(self, batch, batch_idx):
            optimizer, loss = self.optimizers(), self.objective(batch)
            self.manual_backward(loss)
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            nudges = [0.05 * p.grad / norm for p in self.parameters()]
            self.nudge(nudges, 1)
            optimizer.zero_grad()
            self.manual_backward(self.objective(batch))
            self.nudge(nudges, -1)
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()
            self.log("train_loss", loss)

        @torch.no_grad()
        def nudge(self, nudges, sign):
            for p, nudge in zip(self.parameters(), nudges):
                p.add_(nudge, alpha=sign)

    return SAM(flat(48, 24, 5), annealed(1e-2, optim.SGD, momentum=0.9)), *serve(*gestures())


@program(epochs=1, limit_train_batches=200)
def physics_informed_decay():
    """The loss is the residual of u' = -2u, found by differentiating the network on an endless stream of times."""

    class Times(IterableDataset):
        def __iter__(self):
            while True:
                yield 2 * torch.rand(64, 1)

    def step(m, t):
        t = t.clone().requires_grad_()
        u = m.u(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + 2 * u).square().mean() + (m.u(t.new_zeros(1, 1)) - 1).square().mean()

    return Recipe(step, adamw(2e-3), u=Dense(1, 24, 24, 1, act=torch.tanh)), DataLoader(Times(), batch_size=None), None


@program(gradient_clip_val=1.0)
def stochastic_depth_on_channels_last_tiles():
    """Whole residual blocks are skipped at random in training, so they often get no gradient."""

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Linear(3, 16), nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4))
            self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), Dense(16, 24, 16)) for _ in range(3))

        def forward(self, tile):
            h = self.stem((tile - 0.47) / 0.15)
            for block in self.blocks:
                if not self.training or torch.rand(()) < 0.7:
                    h = h + block(h) * (0.3 if self.training else 0.21)
            return self.head(h.mean((1, 2)))

    def configure(m):
        optimizer = optim.AdamW(m.parameters())
        return per_step(optimizer, sched.OneCycleLR(optimizer, 1.6e-3, total_steps=200))

    return Supervised(Mixer(), configure), *serve(*fields())


@program()
def poisson_counts_with_plateau_scheduler():
    """Targets are mostly zero counts, the output is a log-rate, and the rate is cut only if validation stalls."""

    def configure(m):
        optimizer = optim.Adamax(m.parameters(), 2e-3)
        scheduler = sched.ReduceLROnPlateau(optimizer, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}

    x, risk = plant(outputs=8)
    claims = torch.poisson((risk - 0.8).exp())
    return Supervised(Dense(10, 32, 8), configure, nn.PoissonNLLLoss()), *serve(x, claims)
