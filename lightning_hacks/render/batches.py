"""The summary of a batch as a table."""

from collections.abc import Sequence
from html import escape
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from lightning_hacks.render.terminal import text

_WORDS, _STATISTICS = ("name", "type", "shape"), ("min", "max", "mean", "std")
_HEADINGS = (*_WORDS, *_STATISTICS, "non-finite")
_IN_FULL = (100, 1e6)  # numbers in this range are no longer written out than with an exponent


def table(rows: Sequence[dict[str, Any]], title: str | None = None) -> RenderableType:
    """Class counts go under the table, where they have room on a narrow terminal."""
    grid = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for key in _HEADINGS:
        grid.add_column(key, justify="left" if key in _WORDS else "right", overflow="fold", no_wrap=key not in _WORDS)
    for row in rows:
        grid.add_row(*map(text, _cells(row)), style="red" if row["non_finite"] else None)
    counts = [text(f"classes in {row['name']}  {_counts(row)}") for row in rows if row["classes"]]
    return Group(*([text(title, "bold")] if title else []), grid, *counts)


def html_table(rows: Sequence[dict[str, Any]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", [*_cells(row), _counts(row)]) for row in rows)
    head = line("th", [*_HEADINGS, "classes"])
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _cells(row: dict[str, Any]) -> list[str]:
    name = f"{row['name']} -> {row['enters']}" if row["enters"] else row["name"]
    kind = " ".join(filter(None, [row["dtype"], row["device"], row["requires_grad"] and "requires_grad"]))
    sizes = ", ".join("ragged" if size is None else str(size) for size in row["shape"])
    statistics = ["" if row[key] is None else _number(row[key]) for key in _STATISTICS]
    non_finite = "" if row["non_finite"] is None else f"{row['non_finite']:,}"
    return [name, kind, f"[{sizes}]" if sizes or row["device"] else "", *statistics, non_finite]


def _number(value: float) -> str:
    return f"{value:.0f}" if _IN_FULL[0] <= abs(value) < _IN_FULL[1] else f"{value:.3g}"


def _counts(row: dict[str, Any]) -> str:
    return ", ".join(f"{label}: {count:,}" for label, count in (row["classes"] or {}).items())
