"""How much of a run was checked."""

from lightning_hacks.core.findings import Check
from lightning_hacks.core.record import Record


def missed(record: Record) -> list[Check]:
    """The skipped checks that could have applied."""
    return [each for each in record.checks if each.status == "skipped" and each.applies]


def is_thin(record: Record) -> bool:
    """Whether no more checks ran than were missed, so that finding nothing says little."""
    return sum(each.status != "skipped" for each in record.checks) <= len(missed(record))
