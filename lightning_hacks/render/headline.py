"""What the top of the page says of a run as a whole."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from lightning_hacks.core import coverage, progress
from lightning_hacks.core.findings import Finding
from lightning_hacks.core.record import Record

_UNFINISHED = {
    "running": ("Not finished", "info"),
    "interrupted": ("The run was interrupted", "warning"),
    "crashed": ("The run ended early", "warning"),
}


def headline(record: Record, open_problems: Sequence[Finding]) -> dict[str, str]:
    """Its `title`, `tone` and `lead`. Only a run that came to its end, and was mostly checked, can be green."""
    if open_problems:
        first = open_problems[0]
        rule = record.rules().get(first.code)
        title = first.code.replace("-", " ").replace("non ", "non-").capitalize()
        return {"title": title, "tone": first.severity, "lead": (rule and rule.detects) or first.message}
    has_ended = any(each.severity != "info" for each in record.findings)
    ran, missed = len(coverage.ran(record)), len(coverage.missed(record))
    status = record.run.get("status") or ("crashed" if record.sections.get("crash") else "")
    lead = ["What was found has since ended."] if has_ended else []
    if status in _UNFINISHED:
        title, tone = _UNFINISHED[status]
        lead = lead or ["Nothing was found up to that point, and some checks need the whole run."]
    elif coverage.is_thin(record):
        title = "No open problems" if has_ended else "Too little was checked" if ran else "Nothing could be checked"
        tone = "info"
    else:
        title, tone = "No open problems" if has_ended else "No problems found", "good"
    if ran and coverage.is_thin(record):
        few = f"{ran} of the {ran + missed} checks that apply" if missed else f"{ran} check{'s' * (ran > 1)}"
        lead.append(f"Only {few} came to a verdict.")
    return {"title": title, "tone": tone, "lead": " ".join(lead)}


def standing(run: Mapping[str, Any]) -> str:
    """How far the run got. A killed run's last page is that of a live one, so the words are true of both."""
    return progress.describe({**run, "status": "last seen running"} if run.get("status") == "running" else run)


def moment(stamp: Any) -> str:
    """An ISO time to the second, in its own zone."""
    try:
        return datetime.fromisoformat(stamp).strftime("%Y-%m-%d %H:%M:%S %Z").strip()
    except (TypeError, ValueError):
        return ""
