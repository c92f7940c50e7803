"""The names of a classifier's classes."""

from collections.abc import Sequence
from typing import Any


def class_names(trainer: Any, count: int) -> Sequence[str] | None:
    """Those that `SampleLogger` was given, or else the training set's `classes`, if there is one for each class."""
    for callback in trainer.callbacks:
        if (given := getattr(getattr(callback, "hints", None), "class_names", None)) and len(given) >= count:
            return given
    dataset = getattr(trainer.train_dataloader, "dataset", None)
    names = getattr(getattr(dataset, "dataset", dataset), "classes", None)  # through a Subset
    return [str(name) for name in names] if isinstance(names, list | tuple) and len(names) == count else None
