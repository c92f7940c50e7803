"""A second zoo of small Lightning programs, written without sight of the detector.

    module, train, val = case.build()
    L.Trainer(**case.trainer).fit(module, train, val)

A faulty case is caught when any code in `expect` is reported; `allow` lists true side effects of the fault.
A healthy case has no `expect` and must stay silent. `build(bug=False)` repairs a faulty case, as a control
for the codes in `expect` only.
"""

import copy
import math
from collections import UserDict, namedtuple
from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.datasets import load_digits, load_wine
from torch import nn, optim
from torch.optim import lr_scheduler as sched
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

SEED = 0


@dataclass
class Case:
    name: str
    expect: tuple[str, ...]
    allow: tuple[str, ...]
    build: Callable
    trainer: dict
    why: str


CASES: list[Case] = []
FLAT = " at-chance plateau"
WILD = " oscillation loss-spike divergence"


def program(expect="", allow="", epochs=5, **options):
    def add(make):
        def build(**kwargs):
            torch.manual_seed(SEED)
            np.random.seed(SEED)
            return make(**kwargs)

        trainer = {"max_epochs": epochs, **options}
        CASES.append(Case(make.__name__, tuple(expect.split()), tuple(allow.split()), build, trainer, make.__doc__))
        return make

    return add


# ---------------------------------------------------------------- batch layouts

Clip = namedtuple("Clip", "uid signal label")


@dataclass
class Record:
    covariates: torch.Tensor
    outcome: torch.Tensor


class Parcel:
    """Neither a mapping nor a dataclass; it only knows how to move itself."""

    def __init__(self, src, gold):
        self.src, self.gold = src, gold

    def to(self, device):
        return Parcel(self.src.to(device), self.gold.to(device))


class Encoding(UserDict):
    pass


# name: (pack(row numbers, x, y), unpack(batch))
LAYOUTS = {
    "pair": (lambda i, x, y: (x, y), lambda b: b),
    "clip": (Clip, lambda b: (b.signal, b.label)),
    "record": (lambda i, x, y: Record(x, y), lambda b: (b.covariates, b.outcome)),
    "parcel": (lambda i, x, y: Parcel(x, y), lambda b: (b.src, b.gold)),
    "flipped": (lambda i, x, y: [y, x], lambda b: (b[1], b[0])),
    "encoding": (lambda i, x, y: Encoding(tokens=x, answer=y), lambda b: (b["tokens"], b["answer"])),
    "nested": (
        lambda i, x, y: {"meta": {"path": [f"{k}.npy" for k in i.tolist()]}, "data": {"obs": x}, "gt": y},
        lambda b: (b["data"]["obs"], b["gt"]),
    ),
}


def feed(x, y, layout, size=32, first=0, **kwargs):
    def collate(rows):
        rows = torch.tensor(rows)
        return LAYOUTS[layout][0](rows + first, x[rows], y[rows])

    return DataLoader(range(len(x)), size, collate_fn=collate, **kwargs)


def holdout(x, y, share=0.2):
    n = len(x) - int(share * len(x))
    return (x[:n], y[:n]), (x[n:], y[n:])


def wire(module, data, val=None, size=32, **kwargs):
    """The module with its loaders; without `val`, the last fifth of `data` is held out."""
    if val is None:
        data, val = holdout(*data)
    kwargs = kwargs or {"shuffle": True, "drop_last": True}
    return module, feed(*data, module.layout, size, **kwargs), feed(*val, module.layout, 100, len(data[0]))


# ---------------------------------------------------------------- data


def zscore(t):
    return (t - t.mean(0)) / t.std(0)


def chirps(n=1600, noise=0.5):
    """Mono clips [n, 1, 40]: a rising or falling sweep, or a low or high hum."""
    y, t = torch.randint(4, (n,)), torch.arange(40.0)
    start, slope = torch.tensor([[0.2, 0.015], [2.4, -0.015], [0.5, 0.0], [1.7, 0.0]])[y].T[:, :, None]
    wave = torch.sin(start * t + slope * t * t + 2 * math.pi * torch.rand(n, 1))
    return (0.7 * wave + noise * torch.randn(n, 40))[:, None], y


def gestures(n=1600, noise=1.2):
    """Three-axis motion traces [n, 10, 3] of five gestures."""
    y = torch.randint(5, (n,))
    return 0.7 * (0.7 * torch.randn(5, 10, 3)[y] + noise * torch.randn(n, 10, 3)), y


def customers(n=1600, classes=3, width=14, gap=0.45, y=None):
    y = torch.randint(classes, (n,)) if y is None else y
    return zscore(gap * torch.randn(classes, width)[y] + torch.randn(len(y), width)), y


def turbines(n=1600, noise=0.15):
    """Six readings and a smooth non-linear power output."""
    x = torch.randn(n, 6)
    power = (1.5 * x[:, 0]).tanh() * x[:, 1] + 0.8 * x[:, 2].cos() * x[:, 3] + 0.6 * x[:, 4] - 0.5 * x[:, 5].abs()
    return x, zscore(power) + noise * torch.randn(n)


def reviews(n=1600, vocab=120, length=12, topics=3, signal=0.3):
    y = torch.randint(topics, (n,))
    cue = 2 + 10 * y[:, None] + torch.randint(10, (n, length))
    return torch.where(torch.rand(n, length) < signal, cue, torch.randint(2, vocab, (n, length))), y


def melodies(n=1200, length=12):
    """Walks over 24 notes, as (notes, next notes)."""
    moves = torch.tensor([-5, -2, 1, 3])[torch.multinomial(torch.tensor([1.0, 2, 4, 2]), n * length, True)]
    notes = torch.cat([torch.randint(24, (n, 1)), moves.view(n, length)], 1).cumsum(1) % 24
    return notes[:, :-1], notes[:, 1:]


def clouds(n=1600):
    """Sixteen points from a ball, a disc or a rod."""
    y = torch.randint(3, (n,))
    axes = torch.tensor([[0.8, 0.8, 0.8], [1.0, 1.0, 0.4], [1.3, 0.5, 0.5]])[y]
    return torch.randn(n, 16, 3) * axes[:, None], y


def tiles(n=1600):
    """Satellite tiles [n, 3, 6, 6] in [0, 1] of four land covers."""
    y = torch.randint(4, (n,))
    base = torch.tensor([0.25, 0.45, 0.65]).view(3, 1, 1) + 0.035 * torch.randn(4, 3, 6, 6)[y]
    return (base + 0.12 * torch.randn(n, 3, 6, 6)).clamp(0, 1), y


def glyphs():
    bunch, order = load_digits(), np.random.permutation(1797)
    return torch.from_numpy(bunch.data[order] / 8 - 0.6).float(), torch.from_numpy(bunch.target[order])


def demand(n=1700):
    """A standardised load curve with two seasons and autocorrelated noise."""
    t, drift = np.arange(n), np.convolve(np.random.randn(n + 30), 0.85 ** np.arange(31), "valid")
    return zscore(torch.from_numpy(np.sin(t / 2.3) + 0.7 * np.sin(t / 7.1) + 0.35 * drift).float())


def windows(series, width=24):
    cut = series.unfold(0, width + 1, 1)
    return cut[:, :-1], cut[:, -1]


# ---------------------------------------------------------------- networks


class Dense(nn.Module):
    def __init__(self, *sizes, act=F.silu):
        super().__init__()
        self.fcs, self.act = nn.ModuleList(map(nn.Linear, sizes[:-1], sizes[1:])), act

    def forward(self, h):
        h = h.flatten(1)
        for fc in self.fcs[:-1]:
            h = self.act(fc(h))
        return self.fcs[-1](h).squeeze(-1)


class Graph(nn.Module):
    """Named parts and a function that says how they connect."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def listener(act=F.relu):
    return Graph(lambda m, x: m.out(act(m.bank(x)).amax(2)), bank=nn.Conv1d(1, 14, 11), out=nn.Linear(14, 4))


def reader(vocab=120, width=12, classes=3):
    return Graph(lambda m, x: m.out(m.emb(x).mean(1)), emb=nn.Embedding(vocab, width), out=Dense(width, 24, classes))


def pointnet(between=lambda h: h):
    def run(m, x):
        return m.out(between(F.relu(m.lift(x)).mean(1)))

    return Graph(run, lift=nn.Linear(3, 32), out=nn.Linear(32, 3))


def surveyor():
    return Graph(lambda m, x: m.out(F.elu(m.conv(x)).flatten(1)), conv=nn.Conv2d(3, 6, 3), out=nn.Linear(96, 4))


def tracker():
    return Graph(
        lambda m, x: m.out(m.lstm(x)[0].flatten(1)), lstm=nn.LSTM(3, 20, batch_first=True), out=nn.Linear(200, 5)
    )


# ---------------------------------------------------------------- losses and modules


def xent(scores, y):
    return (scores.logsumexp(-1) - scores.gather(-1, y[..., None])[..., 0]).mean()


def squared(guess, y):
    return (guess - y).square().mean()


def token_loss(scores, y):
    return F.cross_entropy(scores.transpose(1, 2), y)


def logistic(scores, y):
    return F.binary_cross_entropy_with_logits(scores, y.float())


class System(L.LightningModule):
    """One shared step for both stages; `lr` is a number for AdamW or a function that builds the optimiser."""

    def __init__(self, model, objective=F.cross_entropy, layout="pair", lr=2e-3):
        super().__init__()
        self.model, self.objective, self.layout, self.lr = model, objective, layout, lr

    def unpack(self, batch):
        return LAYOUTS[self.layout][1](batch)

    def cost(self, x, y):
        return self.objective(self.model(x), y)

    def shared(self, batch, stage):
        x, y = self.unpack(batch)
        value = self.cost(x, y)
        self.log(f"loss/{stage}", value, batch_size=len(y))
        return value

    def training_step(self, batch, _):
        return self.shared(batch, "train")

    def validation_step(self, batch, _):
        self.shared(batch, "val")

    def configure_optimizers(self):
        return self.lr(self.parameters()) if callable(self.lr) else optim.AdamW(self.parameters(), self.lr)


class Scored(System):
    """Has a `forward`, logs nothing in training and tracks accuracy in validation."""

    def __init__(self, model, classes, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.top1 = torchmetrics.Accuracy("multiclass", num_classes=classes)

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, _):
        x, y = self.unpack(batch)
        scores = self(x)
        return {"loss": self.objective(scores, y), "guesses": scores.detach().argmax(-1)}

    def validation_step(self, batch, _):
        x, y = self.unpack(batch)
        scores = self(x)
        self.top1.update(scores, y)
        self.log_dict({"val_loss": self.objective(scores, y), "val_top1": self.top1}, batch_size=len(y))


class ByHand(System):
    """Manual optimisation that clears the gradients after the step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, _):
        self.manual_backward(self.shared(batch, "train"))
        self.optimizers().step()
        self.tidy()

    def tidy(self):
        self.optimizers().zero_grad(set_to_none=False)


def descent(lr, momentum=0.0):
    return lambda params: optim.SGD(params, lr, momentum)


def with_schedule(lr, make, interval):
    def configure(params):
        opt = optim.AdamW(params, lr)
        return [opt], [{"scheduler": make(opt), "interval": interval}]

    return configure


# ---------------------------------------------------------------- faults in the data


@program("input-range", "initial-loss exploding-gradient dead-units loss-spike oscillation")
def pcm_never_scaled(bug=True):
    """Sixteen-bit audio samples reach the network in the tens of thousands."""
    x, y = chirps()
    return wire(Scored(listener(), 4, layout="clip", lr=4e-3), ((x * 9000).round() if bug else x, y))


@program("input-saturated", "plateau")
def gain_applied_in_decibels(bug=True):
    """A 20 dB gain is used as a factor of 20 before the limiter, so nearly every reading is -1 or 1."""
    x, y = gestures()
    return wire(System(tracker(), xent, "nested", 5e-3), ((x * (20 if bug else 0.3)).clamp(-1, 1), y))


@program("feature-scale", "input-range initial-loss exploding-gradient dead-units" + WILD + FLAT)
def one_column_left_in_watts(bug=True):
    """A column joined after the scaler ran is in watts and swamps the other five."""
    x, y = turbines()
    if bug:
        x[:, 4] = 5200 + 1500 * x[:, 4]
    return wire(System(Dense(6, 40, 1), F.smooth_l1_loss, "record"), (x, y))


@program("input-non-finite", "non-finite", epochs=1, val_check_interval=40)
def log_of_a_silent_clip(bug=True):
    """One digitally silent clip late in the data has a log spectrum of minus infinity."""
    x, y = chirps(4000)
    x[2700] *= 0 if bug else 1
    spectrum = torch.fft.rfft(x[:, 0])[:, 1:-1].abs().log() - 1
    return wire(Scored(Dense(19, 32, 4), 4, layout="flipped"), (spectrum, y), size=16, shuffle=False)


@program("input-constant", "repeated-batch split-leak label-noise no-gradient" + FLAT)
def every_word_unknown(bug=True):
    """The vocabulary has string keys and is asked for bytes, so every token becomes the unknown id."""
    ids, y = reviews()
    table = {str(k): k for k in range(120)}
    ids = torch.tensor([[table.get(str(k).encode() if bug else str(k), 1) for k in row] for row in ids.tolist()])
    return wire(System(reader(), xent, "encoding", 4e-3), (ids, y))


@program("class-imbalance", FLAT)
def nearly_all_normal_beats(bug=True):
    """95% of the traces are of one class in five, and the model never predicts another."""
    y = torch.multinomial(torch.tensor([76.0 if bug else 1.0, 1, 1, 1, 1]), 2000, True)
    x = torch.randn(2000, 10, 3) + 0.3 * torch.randn(5, 1, 3)[y] * torch.linspace(0, 1, 10)[:, None]
    return wire(Scored(tracker(), 5, layout="clip", lr=3e-3), (x, y), size=40)


@program("label-order", "overfitting oscillation loss-spike update-ratio" + FLAT)
def shards_streamed_by_topic(bug=True):
    """A streaming dataset reads one shard per topic, one after the other, with no shuffle buffer."""
    (ids, y), val = holdout(*reviews())

    class Shards(IterableDataset):
        def __iter__(self):
            for shard in [y == topic for topic in (2, 0, 1)] if bug else [y >= 0]:
                for row, label in zip(ids[shard], y[shard], strict=True):
                    yield {"tokens": row, "answer": label}

    return Scored(reader(), 3, layout="encoding", lr=8e-3), DataLoader(Shards(), 32), feed(*val, "encoding", 100)


@program("repeated-batch", "overfitting divergence plateau")
def sampler_reseeded_every_draw(bug=True):
    """The batch sampler builds its generator inside the loop, so it draws the same rows for ever."""

    class Draws:
        def __len__(self):
            return 40

        def __iter__(self):
            for _ in range(40):
                yield (np.random.default_rng(7) if bug else np.random).choice(1280, 32, replace=False).tolist()

    return wire(System(Dense(6, 40, 1), squared, "record", 3e-3), turbines(), size=1, batch_sampler=Draws())


@program("split-leak")
def windows_split_at_random(bug=True):
    """Windows with a stride of one are shuffled before the split, so validation overlaps training."""
    x, y = windows(demand(), 48)
    order = torch.randperm(len(x)) if bug else torch.arange(len(x))
    return wire(System(Dense(48, 48, 1), squared, "nested", 1e-3), (x[order], y[order]))


@program("split-leak")
def jittered_copies_then_split(bug=True):
    """Each of 178 wines is copied nine times with slight jitter, and only then split."""
    x, y = map(torch.tensor, load_wine(return_X_y=True))
    rows = torch.randperm(178).repeat_interleave(9)
    rows = rows[torch.randperm(len(rows))] if bug else rows
    x = zscore(x).float()[rows] + 0.01 * torch.randn(len(rows), 13)
    return wire(Scored(Dense(13, 24, 3), 3, xent, "parcel", 1e-3), (x, y[rows]))


@program("preprocessing-mismatch", "overfitting divergence")
def validation_in_other_units(bug=True):
    """Training traces are in g; the validation device reports metres per second squared."""
    train, (x, y) = holdout(*gestures())
    return wire(System(Dense(30, 32, 5), xent, "clip"), train, (x * 9.81 if bug else x, y))


@program("preprocessing-mismatch", "overfitting divergence")
def validation_reshaped_not_permuted(bug=True):
    """Validation tiles are stored height-width-channel and are reshaped instead of permuted."""
    train, (x, y) = holdout(*tiles())
    x = x.permute(0, 2, 3, 1).reshape(x.shape) if bug else x
    return wire(Scored(surveyor(), 4, layout="nested", lr=4e-3), train, (x, y))


@program("label-shortcut", "plateau")
def tariff_code_set_after_the_fact(bug=True):
    """Column 9 is a tariff that was assigned from the very segment being predicted."""
    x, y = customers()
    if bug:
        x[:, 9] = torch.tensor([0.0, 1.3, -1.3])[y] + 0.03 * torch.randn(len(y))
    return wire(Scored(Dense(14, 32, 3), 3, layout="record", lr=3e-3), (x, y))


@program("label-shortcut", "plateau")
def rating_tag_left_in_text(bug=True):
    """Every review still opens with the token of its own star rating."""
    ids, y = reviews(signal=0.2)
    if bug:
        ids[:, 0] = 120 + y
    return wire(System(reader(123), layout="encoding", lr=8e-3), (ids, y))


@program("label-noise", "overfitting" + FLAT)
def header_row_shifts_labels(bug=True):
    """The label file is read from its second row, so each cloud gets its neighbour's label."""
    x, y = clouds()
    return wire(System(pointnet(), xent, "parcel", 5e-3), (x[:-1], y[1:] if bug else y[:-1]))


# ---------------------------------------------------------------- faults in the model


@program("batch-mixing", "plateau", epochs=4)
def attention_not_batch_first(bug=True):
    """Self-attention is given [B, T, C] without `batch_first`, so it attends across the batch."""

    def run(m, ids):
        h = m.emb(ids)
        return m.out((h + m.attn(h, h, h, need_weights=False)[0]).mean(1))

    attn = nn.MultiheadAttention(16, 2, batch_first=not bug)
    net = Graph(run, emb=nn.Embedding(120, 16), attn=attn, out=nn.Linear(16, 3))
    return wire(System(net, layout="encoding", lr=5e-3), reviews())


@program("batch-mixing")
def features_normalised_down_the_batch(bug=True):
    """Pooled features are L2-normalised over dim 0 instead of dim 1."""
    net = pointnet(lambda h: 6 * F.normalize(h, dim=0 if bug else 1))
    return wire(Scored(net, 3, layout="flipped", lr=5e-3), clouds())


@program("causal-leak", "label-shortcut plateau")
def centred_convolution_sees_next_note(bug=True):
    """A next-note convolution is padded on both sides instead of on the left."""

    def run(m, notes):
        h = F.pad(m.emb(notes).transpose(1, 2), (1, 1) if bug else (2, 0))
        return m.out(F.gelu(m.conv(h)).transpose(1, 2))

    net = Graph(run, emb=nn.Embedding(24, 16), conv=nn.Conv1d(16, 32, 3), out=nn.Linear(32, 24))
    return wire(System(net, xent, "parcel", 5e-3), melodies())


@program("degenerate-norm", "batch-mixing oscillation loss-spike" + FLAT, epochs=3, limit_train_batches=100)
def batchnorm_on_a_one_pixel_map(bug=True):
    """A convolution shrinks the map to 1x1, so BatchNorm2d sees two values at batch size 2."""
    norm = nn.BatchNorm2d(16) if bug else nn.GroupNorm(1, 16)
    net = nn.Sequential(nn.Conv2d(3, 16, 6), norm, nn.SiLU(), nn.Flatten(), nn.Linear(16, 4))
    x, y = tiles()
    return wire(System(net, layout="nested", lr=3e-3), (zscore(x), y), size=2)


@program("degenerate-norm", "vanishing-gradient no-gradient dead-units" + FLAT)
def layernorm_on_a_two_wide_code(bug=True):
    """LayerNorm on a two-dimensional latent code leaves only two possible codes."""
    net = nn.Sequential(Dense(64, 32, 2), nn.LayerNorm(2) if bug else nn.Identity(), Dense(2, 32, 10))
    return wire(Scored(net, 10, xent, "record", 5e-3), glyphs())


@program("logit-mismatch", "plateau")
def sigmoid_twice_for_tags(bug=True):
    """A multi-label tagger applies a sigmoid and then uses the loss that applies its own."""
    x = torch.randn(1600, 12)
    net = Graph(lambda m, x: torch.sigmoid(m.body(x)) if bug else m.body(x), body=Dense(12, 32, 6))
    return wire(System(net, nn.BCEWithLogitsLoss(), "nested", 4e-3), (x, (x @ torch.randn(12, 6) > 0).float()))


@program("logit-mismatch negative-loss", "plateau")
def probabilities_into_kl_div(bug=True):
    """A student hands `kl_div` probabilities where it wants log-probabilities."""

    def distil(scores, soft):
        return F.kl_div(scores.softmax(1) if bug else scores.log_softmax(1), soft, reduction="batchmean")

    x, _ = gestures()
    return wire(System(Dense(30, 32, 5), distil, "flipped"), (x, (0.4 * x.flatten(1) @ torch.randn(30, 5)).softmax(1)))


@program("loss-broadcast", FLAT)
def targets_keep_their_column(bug=True):
    """A hand-written error subtracts [B, 1] targets from [B] forecasts, and no library warns."""
    x, y = windows(demand())

    def loss(guess, y):
        return torch.mean(torch.abs(guess - y))

    return wire(System(Dense(24, 32, 1), loss, "clip"), (x, y[:, None] if bug else y))


@program("initial-loss", "exploding-gradient")
def tied_embedding_not_rescaled(bug=True):
    """The output layer reuses N(0, 1) embeddings unscaled, so the loss starts far above ln 24."""

    def run(m, notes):
        h = m.emb(notes)
        return F.linear(m.norm(h + F.gelu(m.mix(h))), m.emb.weight) / (1 if bug else 48)

    net = Graph(run, emb=nn.Embedding(24, 48), mix=nn.Linear(48, 48), norm=nn.LayerNorm(48))
    return wire(System(net, token_loss, "encoding", 4e-3), melodies())


@program("eval-mode")
def preview_never_returns_to_train(bug=True):
    """A preview at step 60 calls `eval()` and nothing calls `train()` again."""

    class Previewing(System):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 60:
                self.model.eval()
                with torch.no_grad():
                    self.preview = self.model(batch.signal[:4])
                if not bug:
                    self.model.train()

    front = [nn.Conv1d(1, 12, 11), nn.BatchNorm1d(12), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    return wire(Previewing(nn.Sequential(*front, nn.Dropout(0.2), nn.Linear(12, 4)), xent, "clip", 4e-3), chirps())


@program("eval-mode")
def attention_dropout_always_on(bug=True):
    """`scaled_dot_product_attention` gets a fixed `dropout_p`, which it also applies in validation."""

    def run(m, x):
        q, k, v = m.qkv(x).add(m.where).chunk(3, -1)
        h = F.scaled_dot_product_attention(q, k, v, dropout_p=0.4 if bug or m.training else 0.0)
        return m.out(h.flatten(1))

    net = Graph(run, qkv=nn.Linear(3, 24), where=nn.Parameter(torch.randn(10, 24)), out=nn.Linear(80, 5))
    return wire(Scored(net, 5, layout="record", lr=6e-3), gestures())


@program("no-gradient", "plateau")
def rounding_without_straight_through(bug=True):
    """A quantised code is rounded with no straight-through term, so the encoder's gradient is zero."""

    def run(m, x):
        z = 6 * m.encode(x)
        return m.decode((z.round() if bug else z + (z.round() - z).detach()) / 3)

    return wire(System(Graph(run, encode=Dense(64, 32, 8), decode=Dense(8, 32, 10)), xent, "parcel"), glyphs())


@program("not-optimized", "stale-gradient plateau")
def branches_in_a_plain_list(bug=True):
    """Three convolution branches sit in a Python list, where `parameters()` cannot find them."""

    def run(m, x):
        return m.out(torch.cat([F.relu(branch(x)).mean(2) for branch in m.branches], 1))

    branches = [nn.Conv1d(1, 6, k) for k in (5, 9, 13)]
    net = Graph(run, branches=branches if bug else nn.ModuleList(branches), out=nn.Linear(18, 4))
    return wire(Scored(net, 4, layout="nested", lr=6e-3), chirps())


@program("dead-units", "vanishing-gradient no-gradient update-ratio" + FLAT)
def uniform_init_saturates_tanh(bug=True):
    """Weights come from `rand` rather than `randn`; with positive pixels every tanh is pinned at one."""
    net = Dense(108, 32, 4, act=torch.tanh)
    with torch.no_grad():
        net.fcs[0].weight.copy_(0.2 * (torch.rand if bug else torch.randn)(32, 108))
    return wire(System(net, layout="flipped", lr=descent(0.03, 0.9)), tiles())


@program("vanishing-gradient", "update-ratio no-gradient" + FLAT, epochs=4)
def residual_add_forgotten(bug=True):
    """Eight blocks with a small init were meant to be residual, but the sum was left out."""

    def run(m, x):
        h = m.stem(x)
        for block in m.blocks:
            h = F.gelu(block(h)) + (0 if bug else h)
        return m.out(h)[:, 0]

    blocks = nn.ModuleList(nn.Linear(24, 24) for _ in range(8))
    for block in blocks:
        nn.init.normal_(block.weight, std=0.04)
    net = Graph(run, stem=nn.Linear(6, 24), blocks=blocks, out=nn.Linear(24, 1))
    return wire(System(net, F.mse_loss, "record", descent(0.02, 0.9)), turbines())


@program("exploding-gradient", "initial-loss dead-units" + WILD + FLAT, epochs=3)
def recurrence_with_too_much_gain(bug=True):
    """A hand-written ReLU recurrence multiplies its state by about two at each of 16 steps."""

    def run(m, x):
        h = x.new_zeros(len(x), 16)
        for drive in m.inject(x[..., None]).unbind(1):
            h = F.relu(drive + h @ m.loop)
        return m.out(h)[:, 0]

    loop = nn.Parameter(torch.eye(16) * (2.0 if bug else 0.5) + 0.03 * torch.randn(16, 16))
    net = Graph(run, inject=nn.Linear(1, 16), loop=loop, out=nn.Linear(16, 1))
    return wire(System(net, squared, "parcel"), windows(demand(), 16))


@program("stale-gradient", "exploding-gradient update-ratio dead-units overfitting" + WILD + FLAT)
def only_the_head_is_cleared(bug=True):
    """`zero_grad` is called on the head alone, so the LSTM's gradients pile up."""

    class Partial(ByHand):
        def tidy(self):
            (self.model.out if bug else self.model).zero_grad()

    return wire(Partial(tracker(), xent, "clip", descent(0.3)), gestures())


@program("update-ratio", "vanishing-gradient" + FLAT)
def adadelta_at_adams_rate(bug=True):
    """Adadelta, which wants a rate near 1, keeps the 1e-4 that was chosen for Adam."""
    net = reader()
    return wire(System(net, xent, "encoding", lambda p: optim.Adadelta(p, 1e-4 if bug else 1.0)), reviews())


@program("update-ratio", "dead-units exploding-gradient vanishing-gradient no-gradient" + WILD + FLAT)
def rmsprop_rate_and_alpha_swapped(bug=True):
    """RMSprop's positional arguments are swapped, which makes the rate 0.9."""
    args = (0.9, 2e-3) if bug else (2e-3, 0.9)
    return wire(System(Dense(6, 32, 32, 1), F.l1_loss, "nested", lambda p: optim.RMSprop(p, *args)), turbines())


# ---------------------------------------------------------------- faults that show in the curves


@program("non-finite")
def poisson_rate_goes_negative(bug=True):
    """A Poisson rate is a bare linear output; once it dips below zero its logarithm is NaN."""
    x, y = turbines()
    net = Dense(6, 32, 1)
    nn.init.constant_(net.fcs[-1].bias, 2.0)

    def poisson(out, counts):
        rate = out if bug else F.softplus(out)
        return (rate - counts * rate.log() + torch.lgamma(counts + 1)).mean()

    return wire(System(net, poisson, "record", 3e-3), (x, torch.poisson(2 * F.softplus(2 * y))))


@program("at-chance", "plateau")
def order_task_without_positions(bug=True):
    """The class is which of three markers comes first, but the model averages the tokens' embeddings."""
    ids = torch.randint(3, 30, (2400, 6))
    spots = torch.rand(2400, 6).argsort(1)[:, :3]
    ids.scatter_(1, spots, torch.arange(3).expand(2400, 3))
    net = reader(30) if bug else nn.Sequential(nn.Embedding(30, 8), Dense(48, 32, 3))
    return wire(Scored(net, 3, layout="encoding", lr=3e-3), (ids, spots.argmin(1)), size=40)


@program("at-chance", "plateau")
def slice_drops_the_useful_columns(bug=True):
    """`x[:, 6:]` should have been `x[:, :6]`; the loss stays at the variance of the target."""
    x, y = turbines(3000)
    net = Graph(lambda m, x: m.body(x[:, 6:] if bug else x[:, :6]), body=Dense(6, 16, 1))
    return wire(System(net, squared, "flipped"), (torch.cat([x, torch.randn_like(x)], 1), 2 * y), size=48)


@program("plateau", "dead-units", epochs=14)
def relu_on_signed_forecast(bug=True):
    """A final ReLU forbids negative forecasts, so the loss stalls at half the variance."""
    net = Graph(lambda m, x: F.relu(m.body(x)) if bug else m.body(x), body=Dense(24, 16, 1))
    return wire(System(net, F.mse_loss, "clip", 4e-3), windows(demand(4000)), size=128)


@program("plateau", epochs=17)
def weight_penalty_far_too_strong(bug=True):
    """An L2 penalty of 0.15 pins the weights, and the loss is flat for most of the run."""

    def decayed(params):
        return optim.SGD(params, 0.08, 0.5, weight_decay=0.15 if bug else 1e-4)

    return wire(Scored(Dense(64, 32, 10, act=torch.tanh), 10, xent, "parcel", decayed), glyphs(), size=48)


@program("oscillation", "update-ratio overfitting plateau", epochs=200, check_val_every_n_epoch=20)
def momentum_without_friction(bug=True):
    """Full-batch descent with momentum 0.999 rolls through the minimum in slow waves."""
    x = torch.randn(500, 5)
    y = zscore(x @ torch.randn(5)) + 0.3 * torch.randn(500)
    return wire(System(Dense(5, 1), squared, "record", descent(0.006, 0.999 if bug else 0.5)), (x, y), size=400)


@program("oscillation", "update-ratio" + FLAT, epochs=160, check_val_every_n_epoch=20)
def summed_loss_overshoots(bug=True):
    """A summed logistic loss makes the full-batch step too long, and the loss zigzags on every step."""

    def total(scores, y):
        return F.binary_cross_entropy_with_logits(scores, y, reduction="sum" if bug else "mean")

    x = torch.rand(500, 8)
    y = torch.bernoulli(torch.sigmoid(3 * (x[:, 0] - x[:, 1]) + 1))
    return wire(System(Dense(8, 1), total, "flipped", descent(0.016 if bug else 0.3)), (x, y), size=400)


@program("divergence", "exploding-gradient update-ratio dead-units overfitting loss-spike oscillation")
def hand_made_decay_grows_weights(bug=True):
    """Hand-written weight decay has the wrong sign; the loss falls at first and then climbs for good."""

    class Decaying(ByHand):
        def tidy(self):
            super().tidy()
            with torch.no_grad():
                for weight in self.parameters():
                    weight.add_(weight, alpha=0.015 if bug else -0.001)

    return wire(Decaying(Dense(14, 32, 3), xent, "nested", 3e-3), customers())


@program("divergence", "schedule update-ratio exploding-gradient dead-units overfitting loss-spike oscillation", 8)
def decay_factor_above_one(bug=True):
    """The rate is multiplied by 1.025 rather than 0.995 on every step."""
    plan = with_schedule(4e-3, lambda opt: sched.ExponentialLR(opt, 1.025 if bug else 0.995), "step")
    return wire(System(Dense(24, 24, 1, act=torch.tanh), F.l1_loss, "parcel", plan), windows(demand()), size=40)


@program("loss-spike", "exploding-gradient input-range feature-scale", epochs=1, val_check_interval=50)
def burst_of_sensor_glitches(bug=True):
    """Six consecutive traces in a long recording are 200 times too large and spike one step's loss."""
    x, y = gestures(7500, noise=1.5)
    x[4010:4016] *= 200 if bug else 1
    return wire(Scored(Dense(30, 32, 5), 5, layout="clip", lr=1e-3), (x, y), size=25, shuffle=False)


@program("loss-spike", "exploding-gradient", epochs=1, val_check_interval=50)
def one_file_stored_backwards(bug=True):
    """One batch's worth of melodies was saved in reverse, and its loss is several times the rest."""
    notes, following = melodies(6000)
    if bug:
        rows = slice(3400, 3420)
        notes[rows], following[rows] = following[rows].flip(1), notes[rows].flip(1)
    net = nn.Sequential(nn.Embedding(24, 16), nn.GELU(), nn.Linear(16, 24))
    return wire(System(net, token_loss, "encoding", 6e-3), (notes, following), size=20, shuffle=False)


@program("negative-loss", "divergence exploding-gradient dead-units")
def svm_labels_into_bce(bug=True):
    """Labels of -1 and +1 go into binary cross-entropy, which then has no floor."""
    ids, y = reviews(topics=2)
    return wire(System(reader(classes=1), logistic, "flipped", 4e-3), (ids, 2 * y - 1 if bug else y))


@program("overfitting", epochs=25)
def rare_words_memorised(bug=True):
    """Three hundred reviews and 1,500 word vectors: training loss vanishes while validation climbs."""
    vocab = 1500 if bug else 40
    data = holdout(*reviews(600, vocab, signal=0.15), share=0.5)
    return wire(Scored(reader(vocab, 16), 3, layout="encoding", lr=8e-3), *data, size=30)


@program("overfitting", epochs=30)
def few_noisy_clips_many_weights(bug=True):
    """A wide network learns the noise in 240 traces; validation is best early and then worsens."""
    train, val = holdout(*gestures(640, noise=2.2), share=0.625)
    net = Dense(30, 96, 96, 5) if bug else Dense(30, 5)
    return wire(System(net, xent, "nested", 1.5e-3), train, val, size=30)


@program("schedule", "oscillation", epochs=6)
def cosine_over_epochs_stepped_per_batch(bug=True):
    """Cosine annealing with `T_max=max_epochs` is stepped per batch, so the rate cycles every 12 steps."""
    plan = with_schedule(5e-3, lambda opt: sched.CosineAnnealingLR(opt, 6), "step" if bug else "epoch")
    return wire(System(pointnet(), xent, "record", plan), clouds())


@program("schedule update-ratio", FLAT)
def one_cycle_stepped_per_epoch(bug=True):
    """A 200-step OneCycle schedule advances five times, and never leaves its starting rate."""
    plan = with_schedule(5e-3, lambda opt: sched.OneCycleLR(opt, 5e-3, 200), "epoch" if bug else "step")
    return wire(Scored(surveyor(), 4, layout="parcel", lr=plan), tiles())


# ---------------------------------------------------------------- healthy


@program()
def plain_audio_tagger():
    """A filter bank with max pooling, on named tuples that carry a row id."""
    return wire(Scored(listener(), 4, layout="clip"), chirps())


@program()
def plain_point_clouds():
    """A set network with a hand-written cross-entropy and a custom batch class."""
    return wire(System(pointnet(), xent, "parcel", 3e-3), clouds())


@program()
def plain_manual_lstm():
    """Manual optimisation that zeroes its gradients in place after the step."""
    return wire(ByHand(tracker(), layout="nested", lr=1e-3), gestures())


@program()
def plain_next_note_gru():
    """A recurrent next-token model, causal without any mask."""
    parts = {"emb": nn.Embedding(24, 12), "gru": nn.GRU(12, 16, batch_first=True), "out": nn.Linear(16, 24)}
    net = Graph(lambda m, x: m.out(m.gru(m.emb(x))[0]), **parts)
    return wire(System(net, token_loss, "encoding", 4e-3), melodies(), size=40)


@program()
def forecast_split_in_time():
    """Windows overlap inside each split, but a gap in time separates training from validation."""
    series = demand(2200)
    return wire(System(Dense(24, 24, 1), squared, "record", 4e-4), windows(series[:1500]), windows(series[1600:]))


@program()
def raw_units_with_scaler_buffers():
    """Columns span seven orders of magnitude, and the model standardises them with stored statistics."""
    x, y = turbines()
    x = (x + 4) * torch.tensor([1e-3, 1, 40, 900, 2e4, 0.1])
    net = Graph(lambda m, x: m.body((x - m.centre) / m.spread), body=Dense(6, 40, 1))
    net.register_buffer("centre", x[:1280].mean(0))
    net.register_buffer("spread", x[:1280].std(0))
    return wire(System(net, squared, "record", 3e-3), (x, y))


@program()
def missing_values_handled_in_forward():
    """NaN marks a missing reading on purpose; the model fills it and adds an indicator."""
    x, y = customers()
    x[torch.rand_like(x) < 0.1] = math.nan
    net = Graph(lambda m, x: m.body(torch.cat([x.nan_to_num(), x.isnan().float()], 1)), body=Dense(28, 24, 3))
    return wire(Scored(net, 3, layout="nested", lr=7e-4), (x, y))


@program()
def unmeasured_targets_masked():
    """A third of the assay targets are NaN, and the loss selects the measured ones."""
    x, y = turbines()
    y = torch.stack([y, x[:, 0].sin() + 0.5 * x[:, 3], x[:, 1].abs() - x[:, 2] / 2], 1)
    y[torch.rand_like(y) < 0.33] = math.nan
    return wire(System(Dense(6, 40, 3), lambda p, y: squared(p[~y.isnan()], y[~y.isnan()]), "parcel", 8e-4), (x, y))


@program()
def rare_class_learnt_well():
    """Only 7% of the cases are positive, but a weighted loss finds most of them."""
    x, y = customers(classes=2, gap=0.75, y=(torch.rand(2400) < 0.07).long())
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))
    return wire(Scored(Dense(14, 24, 2), 2, loss, "flipped", 1.5e-3), (x, y), size=64)


@program()
def balanced_sampler_with_replacement():
    """A weighted sampler repeats minority rows, so training is balanced and validation is not."""
    train, val = holdout(*customers(gap=0.6, y=torch.multinomial(torch.tensor([6.0, 2, 1]), 2000, True)))
    sampler = WeightedRandomSampler(1 / train[1].bincount()[train[1]], 1280)
    return wire(Scored(Dense(14, 24, 3), 3, layout="record", lr=8e-4), train, val, sampler=sampler)


@program()
def validation_sorted_by_class():
    """Validation is listed class by class, and training was shuffled once on disk; neither matters."""
    train, (x, y) = holdout(*glyphs())
    return wire(Scored(Dense(64, 32, 10), 10, xent, "clip", 1e-3), train, (x[y.argsort()], y.sort()[0]), shuffle=False)


@program()
def spin_configurations():
    """Every input is exactly -1 or +1 by nature, not by clipping."""
    x = torch.randn(2000, 40).sign()
    return wire(System(Dense(40, 24, 1), squared, "parcel", 5e-4), (x, zscore(x @ torch.randn(40) + torch.randn(2000))))


@program()
def constant_mask_and_intercept():
    """One input column is always 1 and two are always 0, as reserved slots in a fixed schema."""
    x, y = turbines()
    x = torch.cat([torch.ones(1600, 1), x, torch.zeros(1600, 2)], 1)
    return wire(System(Dense(9, 40, 1, act=F.mish), F.huber_loss, "nested", 3e-3), (x, y))


@program()
def low_rank_adapter():
    """A frozen layer gains a rank-2 pair with no activation between, whose second half starts at zero."""

    def run(m, x):
        return m.out(F.relu(m.base(x) + m.up(m.down(x))))

    base, down, up = nn.Linear(64, 40).requires_grad_(False), nn.Linear(64, 2, False), nn.Linear(2, 40, False)
    nn.init.zeros_(up.weight)
    return wire(Scored(Graph(run, base=base, down=down, up=up, out=nn.Linear(40, 10)), 10, lr=3e-3), glyphs())


@program()
def sine_activated_field():
    """Linear layers follow each other with only `torch.sin` between them."""
    xy = 2 * torch.rand(1600, 2) - 1
    shade = (4 * xy[:, 0]).sin() * (3 * xy[:, 1]).cos() + 0.5 * xy[:, 0]
    net = Dense(2, 32, 32, 1, act=lambda h: torch.sin(3 * h))
    return wire(System(net, squared, "flipped", 6e-4), (xy, shade))


@program()
def gated_by_multiplication():
    """The only non-linearity is the product of two linear maps."""
    net = Graph(lambda m, x: m.out(m.a(x) * m.b(x)), a=nn.Linear(6, 16), b=nn.Linear(6, 16), out=Dense(16, 1))
    return wire(System(net, squared, "record", 1e-3), turbines())


@program()
def softmax_then_log_by_hand():
    """The network ends in Softmax, and the loss rightly takes the logarithm of those probabilities."""
    net = nn.Sequential(Dense(30, 32, 5), nn.Softmax(1))
    return wire(Scored(net, 5, lambda p, y: F.nll_loss(p.clamp_min(1e-8).log(), y), "clip", 7e-4), gestures())


@program()
def log_softmax_into_cross_entropy():
    """Log-probabilities go into `cross_entropy`, which is redundant and exactly harmless."""
    return wire(System(nn.Sequential(reader(), nn.LogSoftmax(1)), layout="encoding", lr=3e-3), reviews(2400), size=48)


@program()
def quantiles_broadcast_on_purpose():
    """The pinball loss broadcasts [B, 1] targets against three predicted quantiles."""

    def pinball(guess, y):
        miss, level = y[:, None] - guess, guess.new_tensor([0.1, 0.5, 0.9])
        return torch.maximum(level * miss, (level - 1) * miss).mean()

    return wire(System(Dense(6, 40, 3), pinball, "nested", 8e-4), turbines())


@program()
def pairwise_ranking():
    """A ranking loss forms all [B, B] differences between scores on purpose."""

    def ranknet(score, y):
        return F.softplus(score[None] - score[:, None])[y[:, None] > y[None]].mean()

    return wire(System(Dense(6, 40, 1), ranknet, "parcel"), turbines())


@program()
def negative_cosine_objective():
    """The loss is minus a cosine similarity, and rightly heads for -1."""
    x = torch.randn(1600, 10)
    y = (x @ torch.randn(10, 8) / 2).tanh()
    return wire(System(Dense(10, 32, 8), lambda p, y: -F.cosine_similarity(p, y).mean(), "flipped", 5e-4), (x, y))


@program()
def mixture_density_below_zero():
    """A hand-written mixture likelihood of narrow targets goes negative."""

    def mixture(out, y):
        weight, centre, log_width = out.chunk(3, 1)
        each = -0.5 * ((y[:, None] - centre) / log_width.exp()) ** 2 - log_width - 0.919
        return -(weight.log_softmax(1) + each).logsumexp(1).mean()

    x, y = turbines()
    return wire(System(Dense(6, 32, 6), mixture, "record"), (x, 0.2 * y))


@program()
def variational_autoencoder():
    """The latent code is sampled in validation too, and the summed loss starts in the dozens."""

    class VAE(System):
        def cost(self, x, _):
            mean, log_var = self.model["encode"](x).chunk(2, 1)
            rebuilt = self.model["decode"](mean + torch.randn_like(mean) * (log_var / 2).exp())
            kl = 0.5 * (mean**2 + log_var.exp() - 1 - log_var).sum(1)
            return (2 * (rebuilt - x).square().sum(1) + kl).mean()

    return wire(VAE(nn.ModuleDict({"encode": Dense(64, 32, 12), "decode": Dense(6, 32, 64)})), glyphs())


@program()
def denoising_diffusion():
    """The target is fresh noise drawn in the step, and the labels in the batch are ignored."""

    class Diffusion(System):
        def cost(self, x, _):
            noise, angle = torch.randn_like(x), 0.2 + 1.3 * torch.rand(len(x), 1, device=x.device)
            return F.mse_loss(self.model(torch.cat([angle.cos() * x + angle.sin() * noise, angle], 1)), noise)

    x = zscore(torch.randn(2400, 3) @ torch.randn(3, 12))
    return wire(Diffusion(Dense(13, 48, 12), layout="nested", lr=1.2e-3), (x, torch.zeros(2400)), size=48)


@program()
def mean_teacher():
    """An averaged copy stays in eval mode and outside the optimiser, and moves without gradients."""

    class MeanTeacher(System):
        def cost(self, x, y):
            scores = self.model(x)
            return xent(scores, y) + squared(scores.softmax(1), self.teacher(x).softmax(1))

        def on_train_batch_end(self, *_):
            for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)

    module = MeanTeacher(nn.Sequential(nn.Dropout(0.1), Dense(64, 32, 10)), layout="parcel", lr=1.2e-3)
    module.teacher = copy.deepcopy(module.model).requires_grad_(False).eval()
    return wire(module, glyphs())


@program()
def stochastic_depth():
    """Whole residual blocks are skipped at random in training, and then have no gradient."""

    def run(m, x):
        h = m.stem(x)
        for block in m.blocks:
            if not m.training:
                h = h + 0.6 * block(h)
            elif torch.rand(()) < 0.6:
                h = h + block(h)
        return m.out(h)

    blocks = nn.ModuleList(Dense(24, 24, 24) for _ in range(3))
    net = Graph(run, stem=Dense(64, 24), blocks=blocks, out=nn.Linear(24, 10))
    return wire(Scored(net, 10, layout="flipped", lr=7e-4), glyphs())


@program()
def rezero_gates():
    """Residual branches are multiplied by gates that start at zero, so their gradients start at nothing."""

    def run(m, x):
        h = m.stem(x)
        for gate, block in zip(m.gates, m.blocks, strict=True):
            h = h + gate * block(h)
        return m.out(h)

    parts = {"blocks": nn.ModuleList(Dense(16, 24, 16) for _ in range(3)), "gates": nn.Parameter(torch.zeros(3))}
    return wire(
        System(Graph(run, stem=Dense(30, 16), out=Dense(16, 5), **parts), xent, "clip", 7e-4), gestures(), size=40
    )


@program()
def tasks_take_turns():
    """Two heads are trained on alternate steps, so each has no gradient half of the time."""

    class Alternating(System):
        def training_step(self, batch, index):
            x, y = self.unpack(batch)
            return xent(self.model["heads"][index % 2](F.silu(self.model["trunk"](x))), y[:, index % 2])

        def cost(self, x, y):
            h = F.silu(self.model["trunk"](x))
            return sum(xent(head(h), y[:, k]) for k, head in enumerate(self.model["heads"])) / 2

    x = torch.randn(1600, 10)
    y = (x @ torch.linalg.qr(torch.randn(10, 6))[0]).view(-1, 2, 3).argmax(2)
    heads = nn.ModuleList(nn.Linear(32, 3) for _ in range(2))
    return wire(Alternating(nn.ModuleDict({"trunk": nn.Linear(10, 32), "heads": heads}), layout="record"), (x, y))


@program(epochs=3)
def accumulation_by_hand():
    """Manual optimisation steps and clears on every third batch."""

    class Accumulating(ByHand):
        def training_step(self, batch, index):
            self.manual_backward(self.shared(batch, "train") / 3)
            if index % 3 == 2:
                self.optimizers().step()
                self.tidy()

    return wire(Accumulating(Dense(64, 32, 10), xent, "nested"), glyphs(), size=12, shuffle=True)


@program()
def time_major_batches():
    """The collate function puts time first, so dim 0 of the input is not the batch."""
    net = Graph(lambda m, x: m.out(torch.cat(m.rnn(x)[0].unbind(0), 1)), rnn=nn.GRU(3, 16), out=nn.Linear(160, 5))

    def collate(rows):
        return torch.stack([x for x, _ in rows], 1), torch.stack([y for _, y in rows])

    train, val = (list(zip(*part, strict=True)) for part in holdout(*gestures()))
    loaders = DataLoader(train, 40, True, collate_fn=collate), DataLoader(val, 80, collate_fn=collate)
    return System(net, lr=1.2e-3), *loaders


@program()
def graphs_packed_into_one():
    """The nodes of all graphs share dim 0 and are pooled by an index, so rows rightly affect each other."""

    def collate(rows):
        owner = torch.cat([torch.full((len(x),), k) for k, (x, _) in enumerate(rows)])
        return Record({"nodes": torch.cat([x for x, _ in rows]), "owner": owner}, torch.stack([y for _, y in rows]))

    def run(m, g):
        h, sizes = F.relu(m.lift(g["nodes"])), g["owner"].bincount()
        return m.out(h.new_zeros(len(sizes), 32).index_add(0, g["owner"], h) / sizes[:, None])

    rows = [(x[: np.random.randint(9, 17)], y) for x, y in zip(*clouds(), strict=True)]
    module = System(Graph(run, lift=nn.Linear(3, 32), out=nn.Linear(32, 3)), layout="record", lr=3e-3)
    return (
        module,
        DataLoader(rows[:1280], 32, True, collate_fn=collate),
        DataLoader(rows[1280:], 80, collate_fn=collate),
    )


@program()
def bidirectional_tagger():
    """A tagger rightly reads later tokens: each tag says how the two neighbours compare."""
    ids = torch.randint(20, (1600, 12))
    around = F.pad(ids, (1, 1), value=10)
    tags = (around[:, 2:] > 9).long() + 2 * (around[:, :-2] > 9)

    def run(m, x):
        return m.out(F.relu(m.conv(m.emb(x).transpose(1, 2))))

    net = Graph(run, emb=nn.Embedding(20, 8), conv=nn.Conv1d(8, 16, 3, padding=1), out=nn.Conv1d(16, 4, 1))
    return wire(System(net, layout="encoding", lr=1e-3), (ids, tags))


@program()
def winner_takes_all_code():
    """Only the top 6 of 48 hidden units fire for a sample, so 88% of the activations are zero."""

    def top_k(h):
        return h * (h >= h.topk(6).values[:, -1:])

    return wire(Scored(Dense(64, 48, 10, act=top_k), 10, xent, "clip", 1e-3), glyphs())


@program(gradient_clip_val=1.0)
def loss_in_large_units():
    """The target is in kilowatts and the model rescales its output, so the loss is in the hundred thousands."""
    x, y = turbines()
    net = Graph(lambda m, x: 2000 + 500 * m.body(x), body=Dense(6, 40, 1))
    return wire(System(net, F.mse_loss, "parcel", 2.5e-3), (x, 2000 + 500 * y))


@program(epochs=6)
def backbone_thawed_later():
    """The convolution is frozen for the first epoch and then released, on purpose."""

    class Staged(Scored):
        def on_train_epoch_start(self):
            self.model.conv.requires_grad_(self.current_epoch > 0)

    x, y = tiles()
    return wire(Staged(surveyor(), 4, layout="nested", lr=6e-4), (zscore(x), y))


@program()
def triangular_cycles():
    """The rate rises and falls every forty steps, by design."""

    def cyclic(opt):
        return sched.CyclicLR(opt, 2e-4, 2e-3, 20, cycle_momentum=False)

    return wire(System(Dense(64, 24, 10), xent, "flipped", with_schedule(2e-3, cyclic, "step")), glyphs())


@program(epochs=6)
def milestones_by_epoch():
    """The rate halves after the third and fifth epochs, at the right interval."""
    plan = with_schedule(3e-3, lambda opt: sched.MultiStepLR(opt, [3, 5], 0.5), "epoch")
    return wire(Scored(listener(F.gelu), 4, xent, "record", plan), chirps())
