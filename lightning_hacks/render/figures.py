"""The page's two main figures, worked out from a record: the curves with their findings, and the gaps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_hacks.core.findings import Finding
from lightning_hacks.core.intervals import LEVELS, Scale, label
from lightning_hacks.core.metric_names import is_loss
from lightning_hacks.core.record import Record
from lightning_hacks.render.chart import Axis, lay_out, number

WIDE = 10  # a curve whose values differ by more than this factor gets a log axis
CROWDED = 4  # percent of the width; flags nearer than this share one
DOTTED = 40  # validations; the dots of more would run together on a narrow page


def percent(share: Any) -> str:
    return Scale().show(share) if isinstance(share, int | float) else number(None)


def curves(record: Record, numbered: Sequence[tuple[int, Finding]]) -> list[dict[str, Any]]:
    """A chart for each curve, on one range of steps. A lone loss shares its chart with its validation loss."""
    known = {name: each for name, each in (record.sections.get("curves") or {}).items() if each.get("step")}
    trained = [name for name, each in known.items() if each.get("kind") == "train"]
    groups = defaultdict(list)
    for name, curve in known.items():
        joins = curve.get("kind") == "val" and len(trained) == 1 and is_loss(name)
        groups[trained[0] if joins else name].append(name)
    flags = defaultdict(list)
    for place, finding in numbered:
        home = next((key for key, names in groups.items() if finding.subject in names), None)
        if groups and finding.step is not None and finding.severity != "info" and (home or not finding.caused_by):
            flags[home or next(iter(groups))].append((place, finding))
    steps = [step for each in known.values() for step in each["step"]]
    steps += [finding.step for found in flags.values() for _, finding in found]
    best = record.best or {}
    return [_chart({name: known[name] for name in names}, steps, flags[key], best) for key, names in groups.items()]


def _chart(
    members: Mapping[str, Any], steps: list[Any], flags: list[tuple[int, Finding]], best: Mapping[str, Any]
) -> dict[str, Any]:
    lines: list[dict[str, Any]] = []
    for name, curve in members.items():
        tone = {"train": "tone0", "val": "tone1"}.get(curve.get("kind"), "tone2")
        line = {"style": "line", "tone": tone, "name": name, "x": curve["step"], "y": curve["value"]}
        if any(value is not None for value in curve.get("smooth") or ()):
            lines.append(line | {"tone": "raw"})
            line = line | {"name": "smoothed", "y": curve["smooth"]}
        lines.append(line)
        if curve.get("kind") == "val" and len(curve["step"]) <= DOTTED:
            lines.append(line | {"style": "dots", "name": ""})
        if curve.get("chance") is not None:
            ends = [curve["step"][0], curve["step"][-1]]
            lines.append({"style": "dashes", "tone": "faint", "name": "chance", "x": ends, "y": [curve["chance"]] * 2})
    values = [value for line in lines for value in line["y"] if value is not None]
    is_rate = all(curve.get("kind") == "lr" for curve in members.values())
    log = bool(values) and min(values) > 0 and max(values) > WIDE * min(values) and not is_rate
    chart = {"series": lines, "x_range": steps, "log": log, "title": " and ".join(members), "small": is_rate}
    if is_rate:
        chart |= {"title": "Learning rate", "y_range": [0, *values]}
    layout = lay_out(chart | {"margin": 0.01})
    if best.get("step") is not None and not is_rate:
        chart |= {"best": float(layout.x.place(best["step"])), "monitor": best.get("monitor")}
    return chart | {"layout": layout, "flags": _flags(flags, layout.x), "empty": not values}


def _flags(found: list[tuple[int, Finding]], axis: Axis) -> list[dict[str, Any]]:
    flags: list[dict[str, Any]] = []
    for place, finding in sorted(found, key=lambda pair: pair[1].step or 0):
        at = float(axis.place(finding.step))
        if not flags or at - flags[-1]["at"] > CROWDED:
            flags.append({"at": at, "until": at, "severity": finding.severity, "findings": []})
        flag = flags[-1]
        flag["findings"].append((place, finding))
        flag["severity"] = "error" if finding.severity == "error" else flag["severity"]
        if finding.resolved_at is not None:
            flag["until"] = max(flag["until"], min(float(axis.place(finding.resolved_at)), 100))
    return flags


def waterfall(gaps: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A bar from zero for each level, and between two levels a bar that spans their gap. Places are in percent."""
    levels = {name: value for name in LEVELS if (value := (gaps.get("levels") or {}).get(name)) is not None}
    scale = Scale(percent=bool(gaps.get("percent")), higher_is_better=bool(gaps.get("higher_is_better")))
    rows = []
    for name, value in levels.items():
        for code, gap in (gaps.get("gaps") or {}).items():
            if gap.get("to") == name and gap.get("from") in levels:
                kind = "called" if code in (gaps.get("verdict") or ()) else "gap"
                rows.append({"kind": kind, "name": code, **_gap(gap, levels[gap["from"]], value, scale)})
        bounds = _bounds((gaps.get("intervals") or {}).get(name) or ())
        size = (gaps.get("sizes") or {}).get(name)
        detail = "assumed" if name == "human" and gaps.get("human_assumed") else size and f"{number(size)} examples"
        words = {"value": scale.show(value), "interval": " to ".join(map(scale.show, bounds)), "detail": detail}
        rows.append({"kind": "level", "name": label(name), "bar": [0, value], "whisker": bounds, **words})
    axis = Axis.around([end for row in rows for end in row["bar"] + row["whisker"]], margin=0)
    return [row | {part: sorted(axis.place(row[part]).tolist()) for part in ("bar", "whisker")} for row in rows]


def _bounds(ends: Sequence[float | None]) -> list[float]:
    """Both ends of an interval, or nothing if it has no width or lacks one."""
    known = [end for end in ends if end is not None]
    return known if len(set(known)) == 2 else []


def _gap(gap: Mapping[str, Any], start: float, end: float, scale: Scale) -> dict[str, Any]:
    bounds = _bounds([gap.get("low"), gap.get("high")])
    return {
        "bar": [start, end],
        "whisker": [start + scale.sign * bound for bound in bounds],
        "value": scale.show_gap(scale.sign * (end - start)),
        "interval": " to ".join(scale.show_gap(bound).removesuffix(" points") for bound in bounds),
        "note": gap.get("note"),
    }
