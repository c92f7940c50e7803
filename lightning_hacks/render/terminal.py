"""A record as terminal output. Everything is printed as `Text`, so nothing in it is read as markup."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich import get_console
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text
from tqdm import tqdm

from lightning_hacks.core.findings import Finding
from lightning_hacks.core.record import Record

COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def text(content: str, style: str = "") -> Text:
    """Control characters in users' names and samples are shown, not obeyed."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], content), style)


def show(content: RenderableType, *, soft_wrap: bool = False) -> None:
    """Print above either progress bar: tqdm's steps aside, and Rich's shares this console."""
    with tqdm.external_write_mode():
        get_console().print(content, soft_wrap=soft_wrap)


def say(line: str) -> None:
    show(text(line), soft_wrap=True)


def as_text(content: RenderableType, width: int = 100) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(content)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def remark(finding: Finding, effects: Sequence[Finding] = ()) -> RenderableType:
    lines = [text(f"{finding.message} {finding.fix}")]
    if effects:
        lines.append(text(f"This also explains: {_names(effects)}.", "dim"))
    return Group(_heading(finding), Indented(*lines))


def show_findings(record: Record, news: Sequence[Finding]) -> None:
    """Announce new warnings and errors. One whose cause is known already gets a single line."""
    fresh = {id(finding) for finding in news}
    for cause, effects in record.causes():
        effects = [each for each in effects if each.severity != "info"]
        if id(cause) in fresh and cause.severity != "info":
            show(remark(cause, effects))
        elif late := [each for each in effects if id(each) in fresh]:
            show(Indented(text(f"{cause.code} also explains: {_names(late)}.", "dim")))


def summary(record: Record) -> RenderableType:
    """What fired, how many checks passed, what was skipped and why, and the verdicts of the other callbacks."""
    loud = {finding.code for finding in record.findings if finding.severity != "info"}
    statuses = [each.status for each in record.checks if each.status != "fired" or each.code in loud]
    tally = ", ".join(f"{statuses.count(status)} {status}" for status in ("fired", "passed", "skipped"))
    lines: list[RenderableType] = []
    for cause, effects in record.causes():
        if cause.severity != "info":
            effects = [each for each in effects if each.severity != "info"]
            lines.append(_heading(cause) + text(f"  (explains {_names(effects)})" if effects else "", "dim"))
    if notes := [finding for finding in record.findings if finding.severity == "info"]:
        lines.append(text(f"noted: {', '.join(dict.fromkeys(note.code for note in notes))}", "dim"))
    skipped = defaultdict(list)
    for check in record.checks:
        if check.status == "skipped":
            skipped[check.reason].append(check.code)
    lines += [text(f"skipped: {', '.join(codes)} ({reason})", "dim") for reason, codes in skipped.items()]
    for section in (record.sections.get("stopping"), record.sections.get("transfer"), record.gaps):
        if section and section.get("summary"):
            lines.append(text(section["summary"]))
    return Group(Text.assemble(("lightning_hacks", "bold"), f"  {tally}"), Indented(*lines))


def show_summary(record: Record, report: str | None = None) -> None:
    show(summary(record))
    if report:
        say(f"  Report: {report}")


def show_report(record: Record, report: str | None = None) -> None:
    """Every warning and error in full, then the summary."""
    show_findings(record, record.findings)
    show_summary(record, report)


def _heading(finding: Finding) -> Text:
    place = [
        finding.subject,
        None if finding.step is None else f"step {finding.step}",
        None if finding.rank is None else f"rank {finding.rank}",
        None if finding.resolved_at is None else f"ended at step {finding.resolved_at}",
    ]
    where = text("".join(f"  {part}" for part in place if part))
    return Text.assemble((finding.severity, COLOURS[finding.severity]), "  ", text(finding.code, "bold"), where)


def _names(findings: Iterable[Finding]) -> str:
    return ", ".join(each.code + (f" ({each.subject})" if each.subject else "") for each in findings)


class Indented:
    """Unlike Rich's `Padding`, this leaves no spaces at the ends of lines."""

    def __init__(self, *lines: RenderableType) -> None:
        self.content = Group(*lines)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in console.render_lines(self.content, options.update_width(options.max_width - 2), pad=False):
            yield from (Segment("  "), *line, Segment.line())
