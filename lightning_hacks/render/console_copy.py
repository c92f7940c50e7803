"""W&B uploads a copy of the terminal by default, and what we print there can quote the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO


@contextmanager
def left_out(stream: IO[str]) -> Iterator[None]:
    """Write to `stream` without W&B's copy, which it makes by putting a `write` of its own on that object."""
    attributes = getattr(stream, "__dict__", {})
    is_copied = str(getattr(attributes.get("write"), "__module__", "")).startswith("wandb.")
    copier = attributes.pop("write") if is_copied else None
    try:
        yield
    finally:
        if copier:
            attributes["write"] = copier
