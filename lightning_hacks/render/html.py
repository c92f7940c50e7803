"""A record as one self-contained page. It has no scripts, and its policy forbids the browser to fetch anything."""

from functools import cache
from html import escape
from typing import Any

import jinja2
from markupsafe import Markup

from lightning_hacks.core.findings import Finding
from lightning_hacks.core.record import Record
from lightning_hacks.render import figures, terminal
from lightning_hacks.render.chart import COLOURS, Axis, Stroke, lay_out, number, shade


def page(record: Record) -> str:
    """The page depends on the stored form alone, so a live record and its `report.json` give the same one."""
    record = Record.from_dict(record.to_dict())
    try:
        return _environment().get_template("page.html").render(_content(record))
    except (AttributeError, LookupError, TypeError, jinja2.UndefinedError) as error:
        raise ValueError(f"The report has a malformed section: {error!r}") from error


def inline(record: Record) -> str:
    """For a notebook cell. A frame keeps the notebook's styles, and its reading of `$` as maths, out of the page."""
    style = "width:100%;height:720px;border:1px solid #8884;border-radius:8px;resize:vertical"
    # In srcdoc a link to "#findings" would load the notebook itself, unless the base says otherwise.
    content = page(record).replace("<title>", '<base href="about:srcdoc"><title>', 1)
    return f'<div><iframe title="Training report" sandbox style="{style}" srcdoc="{escape(content)}"></iframe></div>'


def _content(record: Record) -> dict[str, Any]:
    verdict = (record.gaps or {}).get("verdict") or []
    causes = sorted(record.causes(), key=lambda pair: _urgency(pair[0], verdict))
    problems = [(cause, effects) for cause, effects in causes if cause.severity != "info"]
    numbered = [(place, each) for place, (cause, effects) in enumerate(problems, 1) for each in (cause, *effects)]
    return {
        "record": record,
        "sections": record.sections,
        "rules": record.rules(),
        "problems": problems,
        "open": [cause for cause, _ in problems if cause.resolved_at is None],
        "notes": [each for cause, effects in causes if cause.severity == "info" for each in (cause, *effects)],
        "numbered": [(place, each) for place, each in numbered if each.severity != "info"],
        "curves": figures.curves(record, numbered),
        "waterfall": figures.waterfall(record.gaps or {}),
    }


def _urgency(finding: Finding, verdict: list[str]) -> tuple[bool, bool, int]:
    """Faults come before gaps, since they distort them, and a larger gap before a smaller."""
    gap = verdict.index(finding.code) if finding.code in verdict else -1
    return finding.resolved_at is not None, finding.severity != "error", gap


def _about(layer: str, numbered: list[tuple[int, Finding]]) -> list[tuple[int, Finding]]:
    """The findings on this layer or one inside it, one for each number."""
    return list({place: each for place, each in numbered if f"{each.subject}.".startswith(f"{layer}.")}.items())


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_hacks.render"),
        autoescape=True,
        undefined=jinja2.ChainableUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "percent": figures.percent, "path": _path}
    environment.globals |= {"lay_out": lay_out, "Axis": Axis, "about": _about, "shade": shade, "COLOURS": COLOURS}
    return environment


def _printable(value: Any) -> Any:
    """A direction mark or an escape in a user's text is shown, as in the terminal, and not obeyed."""
    if value is None:
        return ""
    return terminal.text(value).plain if isinstance(value, str) and not isinstance(value, Markup) else value


def _path(stroke: Stroke) -> str:
    """A dot is a line of no length with round ends, which stays round however the plot is stretched."""
    pieces = [[f"{x:g},{y:g}" for x, y in piece.tolist()] for piece in stroke.pieces]
    if stroke.style == "dots":
        return "".join(f"M{point}h0" for piece in pieces for point in piece)
    return "".join(f"M{' '.join(piece)}h0" for piece in pieces)
