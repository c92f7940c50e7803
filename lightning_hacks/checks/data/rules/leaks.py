"""Validation samples that the model has trained on: copies, near copies and overlapping windows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_hacks.checks.data.rules.rows import SEVERAL, Rows, bits, chunks, hashed, odd_numbers
from lightning_hacks.checks.data.rules.tables import COLUMNS, some_columns, spaced, squared_distances
from lightning_hacks.checks.inputs.rules.values import CONTINUOUS, NARROW, is_image
from lightning_hacks.core.findings import Finding, Rule, Verdict

SPLIT_LEAK = Rule(
    code="split-leak",
    severity="error",
    detects="Validation samples that were trained on: exact, flipped or near copies, or overlapping windows.",
    why="Validation then rewards memorising, so its score is too good and picks the wrong model.",
    fix="Split once, before any oversampling or augmentation, and keep related samples on one side.",
    caveat="It compares only a sample of each split, so it can miss a small leak in a large dataset. It ignores "
    "inputs with so few possible values that repeats are natural.",
    quotes_data=False,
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
MIN_COPIES, MIN_MATCHES = 3, 5  # exact copies, and looser matches; a margin over the odd stray duplicate
MIN_TRAIN = 256  # samples, to measure how often they repeat by chance
OVER_CHANCE, OVER_NONE = 10, 0.1  # copies exceed chance repeats by this factor plus this share; both are margins
MIN_NEIGHBOURS = 4 * NEIGHBOUR  # training samples, so that the 2 * NEIGHBOUR nearest are the closer half
APART = 0.01  # standard deviations; where even the NEIGHBOUR-th is closer, ratios of distances say nothing
NEAR = 0.33  # of the distance to the NEIGHBOUR-th; in many dimensions, chance alone would let a similar sample count
PHRASE_SHARE, PHRASE = 0.25, 32  # a run of tokens is this share of a window, up to so many: short phrases recur
KEPT_BELOW = np.uint64(2**64 // 16)  # a wide table keeps a sixteenth of its hashes, the same ones in both splits


def judge_leak(train: Rows, val: Rows) -> Verdict:
    if [(each.name, each.values.ndim) for each in train.parts] != [(each.name, each.values.ndim) for each in val.parts]:
        return SPLIT_LEAK.skipped("training and validation batches have different layouts")
    if len({*train.batch_keys.values(), *val.batch_keys.values()}) == 1:
        return SPLIT_LEAK.not_applicable("one batch serves both splits, as a graph with masks does")
    if len(train.distinct) < SMALL_SPACE[train.main.is_float] * len(train):
        return SPLIT_LEAK.passed()
    copies = _copies(train, val)
    if copies and copies.severity != "info":
        return copies
    return _overlaps(train, val) or _turned(train, val) or _near_copies(train, val) or copies or SPLIT_LEAK.passed()


def _copies(train: Rows, val: Rows) -> Finding | None:
    copied = np.flatnonzero(np.isin(val.keys, train.keys) & ~val.blank)
    if len(np.unique(val.keys[copied])) < MIN_COPIES:
        return None
    # Chance repeats a sample within the training set as readily as across the splits.
    by_chance = OVER_CHANCE * (1 - len(train.distinct) / len(train)) + OVER_NONE
    only_across = len(copied) >= SEVERAL and len(train) >= MIN_TRAIN and len(copied) / len(val) > by_chance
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
    keys, val_keys = (np.concatenate([hashed(np.sort(x, 1)) for x in chunks(rows.main.flat)]) for rows in (train, val))
    rich = np.concatenate([_is_varied(x.T) for x in chunks(val.main.flat)])  # two-tone shapes of one size sort alike
    turned = np.flatnonzero(np.isin(val_keys, keys) & ~np.isin(val.keys, train.keys) & rich)
    share = min(1.0, len(turned) / len(val) / train.coverage)
    if len(turned) < MIN_MATCHES or share < NEAR_SHARE or len(np.unique(keys)) < SMALL_SPACE[True] * len(train):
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
    if train.table.shape[1] != val.table.shape[1] or len(chosen) < SEVERAL or len(train.distinct) < MIN_NEIGHBOURS:
        return None
    if val.sliding:  # a split in time, where a clean periodic signal comes back by nature
        return None
    columns = some_columns(np.flatnonzero(np.concatenate([[x.is_float] * x.flat.shape[1] for x in train.parts])))
    table = np.concatenate([train.table[:, columns][train.distinct], val.table[:, columns][chosen]])
    table = table[:, _is_varied(table[:COMPARED])]
    if table.shape[1] < NARROW:
        return None
    spread = table.std(0, dtype=float)
    table = (table - table.mean(0, dtype=float)) / np.maximum(spread, np.median(spread))  # blank pixels stay small
    distances = squared_distances(table[-len(chosen) :], table[: -len(chosen)])
    if train.classes is not None and val.classes is not None:  # a small, tight class is not a set of copies
        distances[val.classes[chosen, None] != train.classes[train.distinct]] = np.inf
    closest = np.sqrt(np.sort(np.partition(distances, 2 * NEIGHBOUR, 1)[:, : 2 * NEIGHBOUR + 1], 1))
    usable = np.flatnonzero(np.isfinite(closest[:, -1]) & (closest[:, NEIGHBOUR] > APART))
    if len(usable) < SEVERAL:
        return None
    nearest, middle, far = closest[usable][:, [0, NEIGHBOUR, -1]].T
    dimension = np.log(2) / max(np.median(np.log(far / middle)), 1e-3)
    near = usable[nearest / middle < min(NEAR, (NEAR_CHANCE / NEIGHBOUR) ** (1 / dimension))]
    if len(near) < max(MIN_MATCHES, NEAR_SHARE * len(usable)):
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
    if is_image(part.values.shape[1:]) or min(part.flat.shape[1], other.flat.shape[1]) < RUN + 2:
        return None
    length = RUN if part.is_float else int(np.clip(PHRASE_SHARE * part.flat.shape[1], RUN, PHRASE))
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
    if len(matches) < max(MIN_MATCHES, OVERLAPPING * train.coverage * len(chosen), tried / 2):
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
    """The hashes of runs whose values mostly change, and where in the flat table each starts."""
    kept, masks = [], []
    for chunk in chunks(table):
        hashes = _hashes(chunk, length)
        changes = np.pad((chunk[:, 1:] != chunk[:, :-1]).cumsum(1, dtype=np.int16), ((0, 0), (1, 0)))
        keep = changes[:, length - 1 :] - changes[:, : 1 - length] >= length / 2
        masks.append(keep & (hashes < KEPT_BELOW) if table.shape[1] > COLUMNS else keep)
        kept.append(hashes[masks[-1]])
    rows, starts = np.nonzero(np.concatenate(masks))
    return np.concatenate(kept), rows * table.shape[1] + starts


def _is_varied(table: np.ndarray) -> np.ndarray:
    """Which columns have too many distinct values to be codes or flags."""
    return 1 + (np.diff(np.sort(table, 0), axis=0) != 0).sum(0) >= CONTINUOUS // 2


def _agree(one: np.ndarray, one_start: int, other: np.ndarray, other_start: int) -> bool:
    shift = np.subtract(np.unravel_index(one_start, one.shape), np.unravel_index(other_start, other.shape))
    one = one[tuple(slice(max(each, 0), None) for each in shift)]
    other = other[tuple(slice(max(-each, 0), None) for each in shift)]
    both = tuple(slice(size) for size in np.minimum(one.shape, other.shape))
    return bool(shift.any()) and np.array_equal(one[both], other[both])


def _example(val: Rows, index: int, train: Rows, twin: int) -> str:
    return f"One is {val.place(index)}, which matches {train.place(twin)} in training."
