"""How much of a run was checked."""

from lightning_hacks.core.findings import Check
from lightning_hacks.core.record import Record

FEWEST = 3  # checks; a callback with one or two, such as `EarlyStopping` alone, has not looked the run over
MOST_MISSED = 0.3  # of the checks that apply; a classifier misses 6% in 45 steps, 23% in 12, 31% in 5 and 43% in one


def ran(record: Record) -> list[Check]:
    """The checks that came to a verdict."""
    return [each for each in record.checks if each.status != "skipped"]


def missed(record: Record) -> list[Check]:
    """The skipped checks that could have applied."""
    return [each for each in record.checks if each.status == "skipped" and each.applies]


def raised(record: Record) -> list[Check]:
    """The missed checks that ended in an exception."""
    return [each for each in missed(record) if each.voided and each.reason != "ignored"]


def is_thin(record: Record) -> bool:
    """Whether so few checks ran that finding nothing says little."""
    done, left = len(ran(record)), len(missed(record))
    return done < FEWEST or left > MOST_MISSED * (done + left)
