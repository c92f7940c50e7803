"""A record in TensorBoard: findings as text, samples as pictures, and a layout that draws related curves together."""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_hacks.core.findings import Finding
from lightning_hacks.core.intervals import LEVELS
from lightning_hacks.core.record import Record
from lightning_hacks.render import terminal

_BY_LAYER = (
    ("layers", "grad_norm", "Gradient norm"),
    ("layers", "weight_norm", "Weight norm"),
    ("layers", "update_ratio", "Update ratio"),
    ("transfer", "drift", "Drift from the starting weights"),
)


def verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, in which only an indented block keeps every character."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def write_finding(writer: Any, finding: Finding) -> None:
    """Each subject has a tag of its own, since TensorBoard keeps one text for a tag and step."""
    tag = "/".join(filter(None, ["hacks/findings", finding.code, finding.subject]))
    cause = f"\n  This is probably a symptom of {finding.caused_by}." if finding.caused_by else ""
    writer.add_text(tag, verbatim(terminal.as_text(terminal.remark(finding)) + cause), finding.step)


def write_summary(writer: Any, record: Record, step: int) -> None:
    """The tag sorts before the findings, so that the Text tab opens on it."""
    writer.add_text("hacks/diagnosis", verbatim(terminal.as_text(terminal.summary(record))), step)
    if charts := layout(record):
        writer.add_custom_scalars(charts)


def layout(record: Record) -> dict[str, dict[str, list[Any]]]:
    """The Custom Scalars tab, with a chart for what the record has so far. Its tags are regular expressions."""
    curves = record.sections.get("curves") or {}
    losses = [name for name, curve in curves.items() if curve.get("kind") == "train"]
    groups = {
        "Gaps": {"Human, train, train-dev, dev, test": f"hacks/gaps/({'|'.join(LEVELS)})$"} if record.gaps else {},
        "Losses": {name: f"hacks/loss/{re.escape(name)}/(raw|smooth)$" for name in losses},
        "Layers": {title: f"hacks/{tag}/" for section, tag, title in _BY_LAYER if record.sections.get(section)},
    }
    return {
        group: {title: ["Multiline", [tag]] for title, tag in charts.items()}
        for group, charts in groups.items()
        if charts
    }


def write_views(writer: Any, views: Iterable[Mapping[str, Any]], step: int) -> None:
    """Pictures and sounds go in already encoded, since `add_image` takes longer over a PNG than the drawing does."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    from lightning_hacks.render import media, raster

    summary = Summary()
    for view in views:
        tag = f"hacks/samples/{view['name']}"
        if view["kind"] == "table":
            writer.add_text(tag, verbatim(_table(view)), step)
        elif view["kind"] == "audio":
            for clip in view["clips"]:
                sound = {"encoded_audio_string": media.content(clip["sound"]), "content_type": "audio/wav"}
                audio = Summary.Audio(sample_rate=view["rate"], num_channels=1, **sound)
                summary.value.add(tag=f"{tag}/{clip['label'].replace(' ', '_')}", audio=audio)
        else:
            picture, buffer = raster.draw(view), io.BytesIO()
            picture.save(buffer, "jpeg", quality=88, subsampling=0)
            shape = {"height": picture.height, "width": picture.width, "colorspace": 3}
            summary.value.add(tag=tag, image=Summary.Image(encoded_image_string=buffer.getvalue(), **shape))
    if summary.value:
        writer.add_scalars("hacks", {})  # writes nothing, and opens `file_writer` again if an earlier stage closed it
        writer.file_writer.add_summary(summary, step)


def _table(view: Mapping[str, Any]) -> str:
    """A block for each sample, so that an input, its target and its predictions line up to be compared."""
    width = max(map(len, view["columns"]))
    lines = [view["note"]]
    for cells in view["rows"]:
        lines.append("")
        for column, cell in zip(view["columns"], cells):
            remarks = [each for each in (cell.get("detail"), "wrong" if cell.get("right") is False else "") if each]
            words = terminal.text(cell["text"]).plain.replace("\n", "\\n")
            lines.append(f"{column:>{width}}  {words}" + (f"  ({', '.join(remarks)})" if remarks else ""))
    return "\n".join(lines)
