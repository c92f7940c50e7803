"""Phrases that the messages of several rules share."""

from collections.abc import Sequence

NAMED = 4  # items in a message


def listed(items: Sequence[object], most: int = NAMED) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")
