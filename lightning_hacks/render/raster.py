"""Views as pictures, since TensorBoard shows no SVG. Pillow draws one in milliseconds; Matplotlib is far slower."""

import io
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from lightning_hacks.render.chart import COLOURS, TONES, lay_out, shade
from lightning_hacks.render.media import content

INK, MUTED, GRID, RIGHT, WRONG = (COLOURS[name] for name in ("ink", "muted", "rule", "good", "error"))
FONT = Path(__file__).parent / "fonts/DejaVuSans-subset.ttf"  # Pillow's own font has only ASCII
# Pixels. TensorBoard fits a picture to a card 350 wide, so everything is drawn at twice the size that it has there.
WIDTH, TYPE, LINE, PAD, GAP, CELL, LABEL = 700, 20, 28, 14, 6, 104, 140
ACROSS = 5  # cells
Box = tuple[float, float, float, float]


@lru_cache(1)
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT, TYPE, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(1024)
def _lettering(words: str, room: int) -> Image.Image:
    """One line, cut to fit. Setting type is the slowest part of a picture, and most words recur in later ones."""
    words = " ".join(words[:room].encode(errors="replace").decode().split())
    while (width := _font().getlength(words)) > room and len(words) > 1:
        words = words[: min(len(words) - 2, int(len(words) * room / width))] + "…"
    mask = Image.new("L", (int(width) + 1, LINE))
    ImageDraw.Draw(mask).text((0, 2), words, 255, _font())
    return mask


class _Canvas:
    """Room for a view, with its note underneath."""

    def __init__(self, height: int, note: str, width: int = WIDTH) -> None:
        lines = textwrap.wrap(note, int((width - 2 * PAD) / (0.54 * TYPE)))
        self.image = Image.new("RGB", (width, height + LINE * len(lines) + PAD), "white")
        self.draw = ImageDraw.Draw(self.image, "RGBA")
        for index, line in enumerate(lines):
            self.write(line, PAD, height + index * LINE, MUTED, room=width - PAD)

    def write(self, words: str, x: float, y: float, colour: str = INK, *, align: float = 0, room: int = WIDTH) -> None:
        """`align` is 0 for text that starts at `x`, 0.5 for centred and 1 for text that ends there."""
        mask = _lettering(words, room)
        self.image.paste(colour, (int(x - align * mask.width), int(y)), mask)

    def plot(self, chart: Mapping[str, Any], box: Box, *, axes: bool = False) -> None:
        left, top, width, height = box
        layout = lay_out(chart)
        self.draw.rectangle((left, top, left + width, top + height), outline=GRID, width=2)
        for place, label in layout.y.ticks() if axes else ():
            y = top + height * (1 - place / 100)
            self.draw.line((left, y, left + width, y), GRID, 2)
            self.write(label, left - GAP, y - LINE / 2, MUTED, align=1)
        for place, label in layout.x.ticks(3) if axes else ():
            self.write(label, left + width * place / 100, top + height + 2, MUTED, align=0.5)
        for stroke in layout.strokes:
            for piece in stroke.pieces:
                points = piece.clip(0, 100) / 100 * (width, height) + (left, top)
                if stroke.style != "dots":
                    self.draw.line(points.ravel().tolist(), TONES[stroke.tone], 2)
                    continue
                for x, y in points.tolist():
                    self.draw.ellipse((x - 3, y - 3, x + 3, y + 3), TONES[stroke.tone] + "a0")


def draw(view: Mapping[str, Any]) -> Image.Image:
    return {"sheet": _sheet, "confusion": _confusion, "charts": _charts}[view["kind"]](view).image


def _sheet(view: Mapping[str, Any]) -> _Canvas:
    """The samples go in bands of five, one under the other."""
    rows, legend = view["rows"], view.get("legend") or []
    heights = [_height(row["cells"][0]) + GAP for row in rows]
    starts = range(0, max(len(row["cells"]) for row in rows), ACROSS)
    canvas = _Canvas(PAD + (sum(heights) + 2 * PAD) * len(starts) - PAD + LINE * -(-len(legend) // 3), view["note"])
    top = PAD
    for start in starts:
        if start:
            canvas.draw.line((PAD, top - PAD, WIDTH - PAD, top - PAD), TONES["faint"], 2)
        for row, height in zip(rows, heights):
            if cells := row["cells"][start : start + ACROSS]:
                middle = top + (height - GAP - LINE) / 2
                canvas.write(row["label"], LABEL - GAP, middle, MUTED, align=1, room=LABEL - GAP)
            for index, cell in enumerate(cells):
                _cell(canvas, cell, LABEL + GAP + index * (CELL + GAP), top, height - GAP)
            top += height
        top += 2 * PAD
    for index, entry in enumerate(legend):
        x, y = PAD + index % 3 * 226, top - PAD + index // 3 * LINE
        canvas.draw.rectangle((x, y + 6, x + 16, y + 22), entry["colour"])
        canvas.write(entry["name"], x + 24, y, room=196)
    return canvas


def _height(cell: Mapping[str, Any]) -> int:
    if "image" in cell:
        width, height = Image.open(io.BytesIO(content(cell["image"]))).size
        return max(LINE, min(CELL, CELL * height // width))
    return CELL * 2 // 3 if "chart" in cell else LINE * (1 + ("detail" in cell))


def _cell(canvas: _Canvas, cell: Mapping[str, Any], left: int, top: int, height: int) -> None:
    if "image" in cell:
        picture = Image.open(io.BytesIO(content(cell["image"])))
        zoom = min(CELL / picture.width, height / picture.height)
        size = max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))
        scaled = picture.resize(size, Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.BILINEAR)
        canvas.image.paste(scaled, (left + (CELL - size[0]) // 2, top))
    elif "chart" in cell:
        canvas.plot(cell["chart"], (left, top, CELL, height))
    else:
        mark, colour = {True: ("", RIGHT), False: ("✗ ", WRONG), None: ("", INK)}[cell.get("right")]
        canvas.write(mark + cell["text"], left + CELL / 2, top, colour, align=0.5, room=CELL)
        canvas.write(cell.get("detail", ""), left + CELL / 2, top + LINE - 4, MUTED, align=0.5, room=CELL)


def _confusion(view: Mapping[str, Any]) -> _Canvas:
    names, counts = view["names"], view["counts"]
    headings = [_lettering(name, LABEL) for name in names]
    margin = PAD + GAP + max(heading.width for heading in headings)
    widest = _lettering(str(max(map(max, counts))), WIDTH).width
    side = max(min(CELL, (WIDTH - margin - PAD) // len(names)), widest + GAP)
    if margin - PAD - GAP > side:
        headings = [heading.transpose(Image.Transpose.ROTATE_90) for heading in headings]
    top = PAD + GAP + max(heading.height for heading in headings)
    canvas = _Canvas(top + side * len(names) + PAD, view["note"], max(WIDTH, margin + side * len(names) + PAD))
    for row, (name, heading) in enumerate(zip(names, headings)):
        canvas.write(name, margin - GAP, top + (row + 0.5) * side - LINE / 2, align=1, room=LABEL)
        corner = margin + row * side + (side - heading.width) // 2, top - GAP - heading.height
        canvas.image.paste(INK, corner, heading)
        for column, count in enumerate(counts[row]):
            x, y = margin + column * side, top + row * side
            opacity = f"{int(255 * shade(count, sum(counts[row]))):02x}"
            colour = (TONES["tone0"] if row == column else WRONG) + opacity if count else "#f5f6f8"
            canvas.draw.rectangle((x, y, x + side - 3, y + side - 3), colour)
            canvas.write(str(count or ""), x + side / 2, y + (side - LINE) / 2, align=0.5)
    return canvas


def _charts(view: Mapping[str, Any]) -> _Canvas:
    charts = view["charts"]
    across, height = (1, 400) if len(charts) <= 2 else (2, 320)
    width = (WIDTH - PAD) // across
    canvas = _Canvas(-(-len(charts) // across) * height + PAD, view["note"])
    for index, chart in enumerate(charts):
        left, top = index % across * width + 76, index // across * height + PAD
        canvas.write(chart["title"], left, top)
        canvas.plot(chart, (left, top + LINE + GAP, width - 84, height - 3.6 * LINE), axes=True)
        canvas.write(chart.get("x", ""), left + (width - 84) / 2, top + height - 1.5 * LINE, MUTED, align=0.5)
    return canvas
