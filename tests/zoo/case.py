"""What a case is, and how one is registered."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch
from torch.utils.data import DataLoader

SEED = 0


@dataclass
class Case:
    name: str
    expect: tuple[str, ...]
    allow: tuple[str, ...]
    build: Callable[[], tuple[L.LightningModule, DataLoader, DataLoader | None]]
    trainer: dict
    why: str


CASES: list[Case] = []


def case(expect="", allow="", max_epochs=6, **trainer):
    """Register a builder; its name and docstring become the case's name and `why`."""

    def register(builder):
        def build(**kwargs):
            torch.manual_seed(SEED)
            return builder(**kwargs)

        options = {"max_epochs": max_epochs, **trainer}
        CASES.append(
            Case(builder.__name__, tuple(expect.split()), tuple(allow.split()), build, options, builder.__doc__)
        )
        return builder

    return register


STUCK = "at-chance plateau"
UNSTABLE = "oscillation loss-spike divergence"
