"""Validation samples that the model has trained on: copies, near copies and overlapping windows."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_hacks.checks.data.rules.rows import (
    CONTINUOUS,
    Rows,
    bits,
    levels,
    odd_numbers,
    some_columns,
    spaced,
    squared_distances,
)
from lightning_hacks.core.findings import Finding, Rule, Verdict

SPLIT_LEAK = Rule(
    code="split-leak",
    severity="error",
    detects="Validation samples that were trained on: exact, flipped or near copies, or overlapping windows.",
    why="Validation then rewards memorising, so its score is too good and picks the wrong model.",
    fix="Split once, before any oversampling or augmentation, and keep related samples on one side.",
    caveat="It compares samples of the two splits, so a small leak in a large dataset can slip through. Repeats in a "
    "small discrete space are natural, and pass.",
)

COPIED = 0.02  # share of validation; public datasets hold up to about this many duplicates, which are only noted
SMALL_SPACE = (0.25, 0.1)  # distinct samples over all, for tokens and floats; below it, each split has every one
NEAR_SHARE = 0.1  # share of validation, twenty times what NEAR_CHANCE lets through
NEAR_CHANCE = 0.005  # that a sample's nearest neighbour is so much closer than its NEIGHBOUR-th
NEIGHBOUR = 16  # more than the copies that augmentation usually makes of one sample
OVERLAPPING = 0.2  # share of validation
RUN = 8  # values in a row that make two windows worth comparing
VARIETY = 300  # distinct runs; a periodic signal or a counting task has fewer, and overlaps by nature
COMPARED = 256  # validation samples that are searched for near copies and overlaps


def judge_leak(train: Rows, val: Rows) -> Verdict:
    if [(each.name, each.values.ndim) for each in train.parts] != [(each.name, each.values.ndim) for each in val.parts]:
        return SPLIT_LEAK.skipped("training and validation batches have different layouts")
    if _is_one_instance(train, val):
        return SPLIT_LEAK.skipped("one batch serves both splits, as a graph with masks does")
    if len(train.distinct) < SMALL_SPACE[train.main.is_float] * len(train):
        return SPLIT_LEAK.passed()
    copies = _copies(train, val)
    if copies and copies.severity != "info":
        return copies
    near = _overlaps(train, val) or _turned(train, val) or _near_copies(train, val)
    return near or copies or SPLIT_LEAK.passed()


def _is_one_instance(train: Rows, val: Rows) -> bool:
    """Whether every batch of both splits has the same inputs."""
    batches = {rows.keys[rows.batch == index].tobytes() for rows in (train, val) for index in np.unique(rows.batch)}
    return len(batches) == 1


def _copies(train: Rows, val: Rows) -> Finding | None:
    copied = np.flatnonzero(np.isin(val.keys, train.keys) & ~val.blank)
    if len(np.unique(val.keys[copied])) < 3:
        return None
    # Chance repeats a sample within the training set as readily as across the splits.
    repeated = 1 - len(train.distinct) / len(train)
    only_across = len(copied) >= 20 and len(train) >= 256 and len(copied) / len(val) > 10 * repeated + 0.1
    originals = np.flatnonzero(np.isin(train.keys, val.keys[copied]))
    if not (only_across or train.isolated(np.intersect1d(originals, train.distinct))):
        return None
    share = min(1.0, len(copied) / len(val) / train.coverage)
    twin = int(np.argmax(train.keys == val.keys[copied[0]]))
    return SPLIT_LEAK.finding(
        f"{len(copied):,} of {len(val):,} validation samples are exact copies of one of the {len(train):,} training "
        f"samples compared, where none should be. {_example(val, copied[0], train, twin)}",
        severity=None if share >= COPIED else "info",
        kind="exact",
        share=share,
    )


def _turned(train: Rows, val: Rows) -> Finding | None:
    """Flips, quarter turns and rolls leave an image's sorted values as they were."""
    if not train.main.is_image:
        return None
    known, own = (np.sort(rows.main.flat, 1) for rows in (train, val))
    keys, val_keys = (Rows([replace(x.main, values=v)], x.batch).keys for x, v in ((train, known), (val, own)))
    rich = levels(own.T) >= CONTINUOUS // 2  # two-tone shapes of one size all look alike this way
    turned = np.flatnonzero(np.isin(val_keys, keys) & ~np.isin(val.keys, train.keys) & rich)
    share = min(1.0, len(turned) / len(val) / train.coverage)
    if len(turned) < 5 or share < NEAR_SHARE or len(np.unique(keys)) < SMALL_SPACE[True] * len(train):
        return None
    twin = int(np.argmax(keys == val_keys[turned[0]]))
    return SPLIT_LEAK.finding(
        f"{len(turned):,} of {len(val):,} validation images hold the very pixels of a training image, flipped or "
        f"turned, where none should. {_example(val, turned[0], train, twin)}",
        kind="turned",
        share=share,
    )


def _near_copies(train: Rows, val: Rows) -> Finding | None:
    """In d dimensions, the nearest of k neighbours is within r of the k-th's distance with chance k * r**d."""
    chosen = spaced(np.flatnonzero(~np.isin(val.keys, train.keys)), COMPARED)
    if train.table.shape[1] != val.table.shape[1] or len(chosen) < 20 or len(train.distinct) < 4 * NEIGHBOUR:
        return None
    if val.sliding:  # a split in time, where a clean periodic signal comes back by nature
        return None
    floats = [
        np.concatenate([a.flat[train.distinct], b.flat[chosen]]) for a, b in zip(train.parts, val.parts) if a.is_float
    ]
    if not floats:
        return None
    table = some_columns(np.concatenate(floats, 1), 256)
    table = table[:, levels(table[:256]) >= CONTINUOUS // 2]
    if table.shape[1] < 4:
        return None
    spread = table.std(0, dtype=float)
    table = (table - table.mean(0, dtype=float)) / np.maximum(spread, np.median(spread))  # blank pixels stay small
    distances = squared_distances(table[-len(chosen) :], table[: -len(chosen)])
    if train.classes is not None and val.classes is not None:  # a small, tight class is not a set of copies
        distances[val.classes[chosen, None] != train.classes[train.distinct]] = np.inf
    closest = np.sqrt(np.sort(np.partition(distances, 2 * NEIGHBOUR, 1)[:, : 2 * NEIGHBOUR + 1], 1))
    usable = np.flatnonzero(np.isfinite(closest[:, -1]) & (closest[:, NEIGHBOUR] > 0.01))
    if len(usable) < 20:
        return None
    nearest, middle, far = closest[usable][:, [0, NEIGHBOUR, -1]].T
    dimension = np.log(2) / max(np.median(np.log(far / middle)), 1e-3)
    near = usable[nearest / middle < min(0.33, (NEAR_CHANCE / NEIGHBOUR) ** (1 / dimension))]
    if len(near) < max(5, NEAR_SHARE * len(usable)):
        return None
    ratio = np.median(closest[near, 0] / closest[near, NEIGHBOUR])
    twin = train.distinct[distances[near[0]].argmin()]
    return SPLIT_LEAK.finding(
        f"{len(near)} of {len(usable)} validation samples have a near copy in the training set, at {ratio:.0%} of the "
        f"distance to their other neighbours, where about {NEIGHBOUR ** (-1 / dimension):.0%} is expected. "
        f"{_example(val, chosen[near[0]], train, twin)}",
        kind="near",
        share=len(near) / len(usable),
    )


def _overlaps(train: Rows, val: Rows) -> Finding | None:
    """Find a training window that shares a rare run of values, line the two up, and see whether all the rest agrees."""
    part = train.main
    other = next(each for each in val.parts if each.name == part.name)
    if part.values.ndim > 3 or min(part.flat.shape[1], other.flat.shape[1]) < RUN + 2:
        return None
    length = RUN if part.is_float else int(np.clip(part.flat.shape[1] // 4, RUN, 32))  # short phrases recur by nature
    known, places = _runs(part.flat, length)
    runs, first, counts = np.unique(known, return_index=True, return_counts=True)
    if len(runs) < VARIETY or (not part.is_float and len(runs) < 2 * len(np.unique(_hashes(part.flat, 2)))):
        return None
    # A split in time leaves a few windows across its boundary, so only the later half is judged.
    chosen = spaced(np.arange(len(val) // 2, len(val)), COMPARED)
    matches, tried = [], 0
    for index in chosen:
        own, starts = _runs(other.flat[index : index + 1], length)
        found = np.minimum(np.searchsorted(runs, own), len(runs) - 1)
        if not len(shared := np.flatnonzero(runs[found] == own)):
            continue
        rarest = shared[counts[found[shared]].argmin()]
        twin, start = divmod(int(places[first[found[rarest]]]), part.flat.shape[1])
        tried += 1
        if _agree(other.values[index], int(starts[rarest]), part.values[twin], start):
            matches.append((index, twin))
    if len(matches) < max(5, OVERLAPPING * train.coverage * len(chosen), tried / 2):
        return None
    return SPLIT_LEAK.finding(
        f"{len(matches)} of {len(chosen)} validation samples in {part.name} are shifted copies of a training sample, "
        f"where none should overlap. {_example(val, matches[0][0], train, matches[0][1])}",
        fix="Split the series by time or by recording first, and cut each side into windows afterwards.",
        kind="overlap",
        share=len(matches) / len(chosen),
    )


def _hashes(table: np.ndarray, length: int) -> np.ndarray:
    return np.einsum("ijk,k->ij", sliding_window_view(bits(table), length, 1), odd_numbers(length))


def _runs(table: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of runs whose values mostly change, and where in the flat table each starts.

    A wide table keeps a fixed share of all hashes, so that equal runs are kept or dropped together.
    """
    hashes = _hashes(table, length)
    changes = np.pad((table[:, 1:] != table[:, :-1]).cumsum(1, dtype=np.int16), ((0, 0), (1, 0)))
    keep = changes[:, length - 1 :] - changes[:, : 1 - length] >= length / 2
    if table.shape[1] > 256:
        keep &= hashes >> np.uint64(60) == 0
    rows, starts = np.nonzero(keep)
    return hashes[keep], rows * table.shape[1] + starts


def _agree(one: np.ndarray, one_start: int, other: np.ndarray, other_start: int) -> bool:
    shift = np.subtract(np.unravel_index(one_start, one.shape), np.unravel_index(other_start, other.shape))
    one = one[tuple(slice(max(each, 0), None) for each in shift)]
    other = other[tuple(slice(max(-each, 0), None) for each in shift)]
    both = tuple(slice(size) for size in np.minimum(one.shape, other.shape))
    return bool(shift.any()) and np.array_equal(one[both], other[both])


def _example(val: Rows, index: int, train: Rows, twin: int) -> str:
    return f"One is {val.place(index)}, which matches {train.place(twin)} in training."
