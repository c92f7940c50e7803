"""A record in TensorBoard: findings as text, samples as pictures, and a layout that draws related curves together."""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_hacks.findings import Finding
from lightning_hacks.record import Record
from lightning_hacks.render import terminal
from lightning_hacks.rules.gaps import LEVELS

_BY_LAYER = {
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "update_ratio": "Update ratio",
    "drift": "Drift",
}


def verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, in which only an indented block keeps every character."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def write_finding(writer: Any, finding: Finding) -> None:
    writer.add_text(
        f"hacks/findings/{finding.code}", verbatim(terminal.as_text(terminal.remark(finding))), finding.step
    )


def write_summary(writer: Any, record: Record, step: int) -> None:
    writer.add_text("hacks/summary", verbatim(terminal.as_text(terminal.summary(record))), step)
    write_layout(writer, record)


def write_layout(writer: Any, record: Record) -> None:
    """The Custom Scalars tab. Its tags are regular expressions."""
    curves = record.sections.get("curves") or {}
    losses = {name: f"hacks/loss/{re.escape(name)}/" for name, curve in curves.items() if curve.get("kind") == "train"}
    groups = {
        "Error levels": {"Human, train, train-dev, dev and test": f"hacks/gaps/({'|'.join(LEVELS)})$"},
        "Losses": {
            name: f"{tag}(raw|smooth)$" for name, tag in (losses or {"Training loss": "hacks/loss/.*/"}).items()
        },
        "Layers": {title: f"hacks/{name}/" for name, title in _BY_LAYER.items()},
    }
    writer.add_custom_scalars(
        {group: {title: ["Multiline", [tag]] for title, tag in charts.items()} for group, charts in groups.items()}
    )


def write_views(writer: Any, views: Iterable[Mapping[str, Any]], step: int) -> None:
    """Pictures and sounds go in already encoded, since `add_image` spends longer on one than drawing it takes."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    from lightning_hacks.render.samples import media, raster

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
            picture.save(buffer, "png", compress_level=1)
            size = {"height": picture.height, "width": picture.width}
            summary.value.add(
                tag=tag, image=Summary.Image(colorspace=3, encoded_image_string=buffer.getvalue(), **size)
            )
    if summary.value:
        writer._get_file_writer().add_summary(summary, step)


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
