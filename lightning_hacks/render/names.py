"""Class names where room is short. One that is cut, or cannot be drawn, is numbered and spelt out in a key."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_hacks.core.wording import listed

LETTERS = 40  # no label is longer, so the cutting of a long name starts from here
FEWEST = 3  # letters of a name that are worth showing beside its number
LISTED = 8  # classes in one cell


@dataclass
class ClassNames:
    """Those of one view, each by its class's number."""

    full: dict[int, str]
    labels: dict[int, str]
    numbered: bool

    @classmethod
    def of(cls, view: Mapping[str, Any], fits: Callable[[str], bool], *, numbered: bool = False) -> "ClassNames":
        """`numbered` puts its number before every name, for a view that also uses the numbers alone."""
        full = {index: str(name) for index, name in view.get("classes") or () if index is not None}
        full = full or dict(enumerate(map(str, view.get("names") or ())))
        uses, labels = Counter(full.values()), {}
        for index, name in full.items():
            label = f"#{index} {name}" if (numbered or uses[name] > 1) and name != str(index) else name
            others = [each for each in full.values() if each != name]
            labels[index] = label if fits(label) else _cut(index, name, others, fits)
        return cls(full, labels, numbered)

    def key(self) -> list[tuple[str, str]]:
        """The number and the name of each class whose label does not hold all of its name."""
        return [(f"#{index}", name) for index, name in self.full.items() if not self.labels[index].endswith(name)]

    def text(self, cell: Mapping[str, Any]) -> str:
        """What a cell of the view says."""
        if not (indices := cell.get("classes")) or not all(index in self.labels for index in indices):
            return cell.get("text") or ""
        return listed([self.labels[index] for index in indices], LISTED)

    def numbers(self) -> list[str]:
        """A short heading for each class of a confusion matrix."""
        return [name if name == str(index) else f"#{index}" for index, name in self.full.items()]


def _in_common(first: str, second: str) -> int:
    """The length of the start that two names share."""
    return next((at for at, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))


def _cut(index: int, name: str, others: list[str], fits: Callable[[str], bool]) -> str:
    """The number, and as much as fits from the word at which the name first differs from its nearest neighbour."""
    shared = name[: min(max((_in_common(name, each) for each in others), default=0), len(name) - 1)]
    word = max((match.end() for match in re.finditer(r"[\W_]", shared)), default=0)
    start = word if fits(f"#{index} …{name[word : len(shared) + 1]}…") else len(shared)
    for end in range(min(len(name), start + LETTERS), min(len(name), start + FEWEST) - 1, -1):
        if fits(label := f"#{index} {'…' * bool(start)}{name[start:end]}{'…' * (end < len(name))}"):
            return label
    return f"#{index}"
