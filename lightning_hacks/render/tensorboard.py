"""A record as TensorBoard text."""

from typing import Any

from lightning_hacks.findings import Finding
from lightning_hacks.record import Record
from lightning_hacks.render import terminal


def verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, in which only an indented block keeps every character."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def write_finding(writer: Any, finding: Finding) -> None:
    writer.add_text(
        f"hacks/findings/{finding.code}", verbatim(terminal.as_text(terminal.remark(finding))), finding.step
    )


def write_summary(writer: Any, record: Record, step: int) -> None:
    writer.add_text("hacks/summary", verbatim(terminal.as_text(terminal.summary(record))), step)
