"""The rules as `explain` prints them and as the rules page lists them."""

from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from lightning_hacks.core.findings import Rule
from lightning_hacks.render.terminal import COLOURS, Indented, show


def show_rule(rule: Rule) -> None:
    show(Text.assemble((rule.severity, COLOURS[rule.severity]), "  ", (rule.code, "bold")))
    show(Indented(*(Text.assemble((f"{title}: ", "bold"), body) for title, body in _parts(rule).items())))


def show_index(rules: Iterable[Rule]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, style="bold")
    for rule in rules:
        table.add_row(rule.code, Text(rule.severity, COLOURS[rule.severity]), Text(rule.detects))
    show(table)


def markdown(rules: Iterable[Rule]) -> str:
    lines = [
        "# Rules",
        "",
        "Generated from the rules' declarations by `python -m lightning_hacks.render.manual > docs/rules.md`.",
        "`lightning-hacks explain CODE` prints one entry. The severity is the usual one; a rule may lower or raise it.",
    ]
    for rule in rules:
        lines += ["", f"## {rule.code}", "", f"- **Severity:** {rule.severity}"]
        lines += [f"- **{title}:** {body}" for title, body in _parts(rule).items()]
    return "\n".join(lines)


def _parts(rule: Rule) -> dict[str, str]:
    parts = {"Detects": rule.detects, "Why it hurts": rule.why, "Fix": rule.fix, "When it can be wrong": rule.caveat}
    return parts | ({"Can explain": ", ".join(rule.explains)} if rule.explains else {})


if __name__ == "__main__":
    from lightning_hacks.core.catalog import catalog

    print(markdown(catalog().values()))
