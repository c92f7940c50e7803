"""Faults in the data."""

import torch
from torch.utils.data import TensorDataset

from tests.zoo.case import STUCK, case
from tests.zoo.data import cancer, diabetes, digits, fabrics, houses, loaders, pair, shuffled, split, table_loaders
from tests.zoo.modules import Binary, Classifier, Regressor, adam, cnn, mlp, sgd


@case(
    "input-range", f"initial-loss exploding-gradient dead-units no-gradient update-ratio loss-spike divergence {STUCK}"
)
def pixels_0_to_255(bug=True):
    """Images are cast to float but never divided by 255."""
    x, y = digits()
    return Classifier(cnn(), sgd(0.02, momentum=0.9)), *loaders((x * 255).round() if bug else x, y)


@case("input-saturated", "dead-units plateau")
def ten_bit_images_clamped(bug=True):
    """Ten-bit images are divided by 255 and clamped to [0, 1], so most pixels become exactly 1."""
    x, y = fabrics()
    raw = (x * 1023).round()
    return Classifier(cnn(3, 6), adam(4e-3)), *loaders((raw / (255 if bug else 1023)).clamp(0, 1), y)


@case("feature-scale", "input-range initial-loss exploding-gradient dead-units oscillation loss-spike plateau")
def raw_tabular_columns(bug=True):
    """Unscaled columns range from 0.001 to 4,000."""
    return Binary(mlp(30, 32, 1)), *loaders(*cancer(scale=not bug), batch=16)


@case("input-non-finite", "non-finite")
def missing_values(bug=True):
    """Three empty cells in the table were read as NaN."""
    x, y = houses()
    if bug:
        x[150:1100:400, 5] = torch.nan
    return Regressor(mlp(8, 48, 1)), *table_loaders(x, y)


@case("input-constant", f"repeated-batch split-leak label-noise no-gradient dead-units vanishing-gradient {STUCK}")
def image_buffer_never_filled(bug=True):
    """The preallocated image array is never written, so every input is black."""
    x, y = digits()
    return Classifier(cnn()), *loaders(torch.zeros_like(x) if bug else x, y)


@case("class-imbalance", STUCK)
def rare_positives(bug=True):
    """With 2% positives and an unweighted loss, accuracy is 98% and recall is zero."""
    y = (torch.rand(1600) < (0.02 if bug else 0.5)).float()
    return Binary(mlp(12, 32, 1), adam(2e-3)), *loaders(torch.randn(1600, 12) + 0.45 * y[:, None], y)


@case("label-order", f"overfitting update-ratio oscillation loss-spike {STUCK}")
def sorted_by_class(bug=True):
    """Images are listed folder by folder and the loader does not shuffle."""
    (x, y), val = split(*digits())
    order = y.argsort(stable=True)
    return Classifier(mlp(64, 48, 10), sgd(0.2)), *pair((x[order], y[order]), val, shuffle=not bug)


@case(
    "repeated-batch",
    "input-constant class-imbalance label-order overfitting divergence vanishing-gradient dead-units "
    f"update-ratio preprocessing-mismatch {STUCK}",
)
def getitem_ignores_index(bug=True):
    """`__getitem__` reads a cursor that never advances instead of its index."""

    class Images(TensorDataset):
        cursor = 0

        def __getitem__(self, index):
            return super().__getitem__(self.cursor if bug else index)

    train, val = split(*digits())
    return Classifier(mlp(64, 48, 10)), *pair(Images(*train), val)


@case("split-leak", max_epochs=20)
def split_drawn_twice(bug=True):
    """Train and validation come from two independent random splits, so memorising looks like learning."""
    x, y = diabetes()
    train, _ = split(x, y)
    _, val = split(*shuffled(x, y)) if bug else split(x, y)
    return Regressor(mlp(10, 128, 128, 1), adam(4e-3)), *pair(train, val, batch=36, keys=("features", "target"))


@case("split-leak", "repeated-batch")
def oversampled_before_split(bug=True):
    """The minority class is copied eight times before the split, so every validation positive is known."""

    def oversample(x, y):
        rows = torch.arange(len(y)).repeat_interleave(torch.where(y, 8, 1))
        return shuffled(x[rows], y[rows])

    y = torch.rand(800) < 0.1
    x = torch.randn(800, 20) + 0.25 * y[:, None]
    train, val = split(*oversample(x, y)) if bug else split(x, y)
    return Binary(mlp(20, 64, 1), adam(5e-3)), *pair(train if bug else oversample(*train), val)


@case("preprocessing-mismatch", "overfitting divergence")
def validation_not_normalised(bug=True):
    """Only the training transform subtracts the mean and divides by the standard deviation."""
    (x, y), (val_x, val_y) = split(*fabrics())
    return Classifier(cnn(3, 6)), *pair(((x - 0.5) / 0.16, y), (val_x if bug else (val_x - 0.5) / 0.16, val_y))


@case("preprocessing-mismatch", "overfitting divergence")
def validation_in_bgr(bug=True):
    """Training images are RGB; validation images are read by a library that returns BGR."""
    train, (x, y) = split(*fabrics())
    return Classifier(cnn(3, 6), adam(4e-3)), *pair(train, (x.flip(1) if bug else x, y))


@case("label-shortcut", "plateau")
def target_among_features(bug=True):
    """The target column was never dropped from the feature table."""
    x, y = diabetes()
    x = torch.cat([x, y[:, None]], 1) if bug else x
    return Regressor(mlp(x.size(1), 32, 1), adam(3e-3)), *table_loaders(x, y, batch=12)


@case("label-shortcut")
def marker_in_corner(bug=True):
    """Every positive scan, and no negative one, carries a bright tag in its corner."""
    x, y = digits()
    if bug:
        x[y % 2 == 1, :, :2, 0] = 1.0
    return Binary(cnn(1, 1), adam(3e-3)), *loaders(x, y % 2)


@case("label-noise", f"overfitting {STUCK}")
def shuffled_separately(bug=True):
    """Images and labels are shuffled by two different permutations."""
    x, y = digits()
    return Classifier(cnn()), *loaders(x, y[torch.randperm(len(y))] if bug else y)
