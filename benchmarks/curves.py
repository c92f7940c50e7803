"""Run `diagnose` over real, model-labelled training-loss curves.

    python benchmarks/curves.py FOLDER [--every K]

FOLDER holds `steps.jsonl.gz`: one curve a line, with `id`, `label`, `step`, `loss` and `lr`.

A faulty curve is named when its label is among the codes reported (`at-chance` also names a plateau) and no more than
three codes are reported. At least 90% must be named, and half of each kind. At most one healthy curve, or 2% of them,
may raise a warning or an error. Curves labelled `unclear` are not scored.
"""

import argparse
import gzip
import json
import sys
from collections import Counter
from pathlib import Path

from lightning_hacks import diagnose

RECALL, ALARMS, MOST_CODES = 0.9, 0.02, 3


def reported(curve, every):
    findings = diagnose(**{key: curve[key] and curve[key][::every] for key in ("loss", "step", "lr")}).findings
    return {finding.code for finding in findings if finding.severity != "info"}


def is_right(label, codes):
    if label == "healthy":
        return not codes
    wanted = {label, "at-chance"} if label == "plateau" else {label}
    return bool(codes & wanted) and len(codes) <= MOST_CODES


def score(curves, every):
    """Print the curves that were misread and the totals, and return whether the targets are met."""
    total, right = Counter(), Counter()
    for curve in curves:
        if (label := curve["label"]) == "unclear":
            continue
        total[label] += 1
        if is_right(label, codes := reported(curve, every)):
            right[label] += 1
        else:
            print(f"{curve['id']} is {label}, reported: {', '.join(sorted(codes)) or 'nothing'}")

    healthy = total.pop("healthy", 0)
    alarms = healthy - right.pop("healthy", 0)
    print(", ".join(f"{label} {right[label]}/{count}" for label, count in sorted(total.items())))
    print(f"named {right.total()}/{total.total()} faulty curves, alarms on {alarms}/{healthy} healthy")
    each_kind = all(right[label] >= count / 2 for label, count in total.items())
    is_named = bool(total) and each_kind and right.total() >= RECALL * total.total()
    return is_named and healthy > 0 and alarms <= max(1, ALARMS * healthy)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that holds steps.jsonl.gz, or that file")
    parser.add_argument("--every", type=int, default=1, metavar="K", help="keep one point in K, as a sparser log would")
    args = parser.parse_args()
    path = args.folder
    with gzip.open(path / "steps.jsonl.gz" if path.is_dir() else path, "rt") as lines:
        return score(map(json.loads, lines), args.every)


if __name__ == "__main__":
    sys.exit(not main())
