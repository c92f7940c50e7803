"""Replay real validation curves through `StopRule` and compare it with fixed patience.

    python benchmarks/stopping.py CURVES

CURVES is `validation.jsonl.gz` or its folder: one run a line, with `val`, `mode`, `train`, `lr`, `source`.
Saved: the mean share of a run's checks that stopping spares.
Premature: the run would later have beaten its best value at the stop by more than 1% of its
whole improvement (first value to best value) and by more than 0.2% of its best value.
The baseline is the fixed patience that, with hindsight, saves most at 5% premature stops or fewer.
Exits 0 when the rule saves twice as much as the baseline, at 5% premature stops or fewer.
"""

import argparse
import gzip
import json
import sys
from pathlib import Path

import numpy as np

from lightning_hacks import StopRule

RISK, TARGET = 0.05, 2.0


def read_curves(path):
    with gzip.open(path / "validation.jsonl.gz" if path.is_dir() else path, "rt") as lines:
        return [json.loads(line) for line in lines]


def as_loss(curve):
    values = np.array(curve["val"]) * (1 if curve["mode"] == "min" else -1)
    return np.where(np.isfinite(values), values, np.inf)


def premature_at(loss):
    """For each check, whether stopping there is premature."""
    best = np.minimum.accumulate(loss)
    regret = best - best[-1]
    return (regret > 0.01 * (loss[0] - best[-1])) & (regret > 0.002 * abs(best[-1]))


def first(flags):
    return int(flags.argmax()) if flags.any() else len(flags) - 1


def patience_stop(loss, patience):
    """Lightning's rule: stop on a non-finite value, or after `patience` checks with no new best."""
    index = np.arange(len(loss))
    improved = loss < np.concatenate([[np.inf], np.minimum.accumulate(loss)[:-1]])
    waited = index - np.maximum.accumulate(index * improved)
    return first((waited >= patience) | np.isinf(loss))


def decisions(rule, curve):
    for index, value in enumerate(curve["val"]):
        extra = {key: curve[key][index] for key in ("train", "lr") if curve[key] and np.isfinite(curve[key][index])}
        yield rule.update(value, **extra)


def rule_stop(curve, budget):
    stops = (index for index, stop in enumerate(decisions(StopRule(curve["mode"], budget), curve)) if stop)
    return next(stops, len(curve["val"]) - 1)


def score(losses, stops):
    pairs = list(zip(losses, stops, strict=True))
    saved = np.mean([1 - (stop + 1) / len(loss) for loss, stop in pairs])
    return saved, np.mean([premature_at(loss)[stop] for loss, stop in pairs])


def main(path):
    curves = read_curves(path)
    losses = [as_loss(curve) for curve in curves]
    fixed = {patience: score(losses, [patience_stop(loss, patience) for loss in losses]) for patience in range(1, 201)}
    tuned = min(patience for patience, (_, premature) in fixed.items() if premature <= RISK)
    rows = {f"patience {patience}": fixed[patience] for patience in (3, 10, tuned)}
    rows["hindsight"] = score(losses, [first(~premature_at(loss)) for loss in losses])
    rows["StopRule, not told the budget"] = score(losses, [rule_stop(curve, None) for curve in curves])
    for name, (saved, premature) in rows.items():
        print(f"{name}: saved {saved:.1%}, premature {premature:.1%}", flush=True)

    saved, premature = score(losses, [rule_stop(curve, len(curve["val"])) for curve in curves])
    ratio = saved / fixed[tuned][0]
    print(
        f"StopRule on {len(curves)} curves: saved {saved:.1%} ({ratio:.2f}x patience {tuned}), "
        f"premature {premature:.1%}"
    )
    return premature <= RISK and ratio >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("curves", type=Path)
    sys.exit(not main(parser.parse_args().curves))
