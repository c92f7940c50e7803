"""Views as pictures, since TensorBoard shows no SVG. Pillow draws one in milliseconds; Matplotlib is far slower."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from lightning_hacks.render.chart import COLOURS, TONES, lay_out, shade
from lightning_hacks.render.media import content
from lightning_hacks.render.names import ClassNames

INK, MUTED, GRID, RIGHT, WRONG = (COLOURS[name] for name in ("ink", "muted", "rule", "good", "error"))
FONT = Path(__file__).parent / "fonts/DejaVuSans-subset.ttf"  # Pillow's own font has only ASCII
# Pixels. TensorBoard fits a picture to a card 350 wide, so everything is drawn at twice the size that it has there.
WIDTH, TYPE, LINE, PAD, GAP, CELL, LABEL = 700, 20, 28, 14, 6, 104, 140
ACROSS = 5  # cells
SHRINK = 1.4  # text that is up to this much too wide is set smaller, and only then cut
AXIS = 90  # beside a plot, for the labels of its ticks
LEGEND = 196  # of one name in a legend
NAME = int(SHRINK * CELL) - LINE  # of a class in a cell, where a wrong one has a cross before it
NO_GLYPH = "\uffff"  # no font has this, so it is drawn as the box that stands for a missing letter
Box = tuple[float, float, float, float]


@lru_cache(1)
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT, TYPE, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(4096)
def _has_glyph(letter: str) -> bool:
    return letter.isascii() or (
        letter.isprintable() and bytes(_font().getmask(letter)) != bytes(_font().getmask(NO_GLYPH))
    )


def can_draw(words: str) -> bool:
    return all(map(_has_glyph, words))


def undrawn(views: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each view with class names that the font lacks, a table that spells them out."""
    tables = []
    for view in views:
        classes = [(f"#{index}", name) for index, name in view.get("classes") or ()]
        if not all(can_draw(name) for _, name in classes):
            about = {"kind": "table", "name": f"{view['name']}_classes", "note": f"The classes in {view['title']!r}."}
            rows = [[{"text": name} for _, name in classes]]
            tables.append(about | {"columns": [number for number, _ in classes], "rows": rows})
    return tables


def _names(view: Mapping[str, Any], room: int, *, numbered: bool = False) -> ClassNames:
    return ClassNames.of(view, lambda label: can_draw(label) and _font().getlength(label) <= room, numbered=numbered)


def _key(view: Mapping[str, Any], names: ClassNames) -> list[str]:
    """Paragraphs for under a picture: its note, and the names that did not fit in it."""
    key = [f"{number} {name}" for number, name in names.key() if can_draw(name)]
    rest = ["The names of the numbered classes are in the Text tab."] if len(key) < len(names.key()) else []
    return [view["note"], *key, *rest]


@lru_cache(1024)
def _lettering(words: str, room: int) -> Image.Image:
    """One line, cut to fit. Setting type is the slowest part of a picture, and most words recur in later ones."""
    words = "".join(each if _has_glyph(each) else ascii(each)[1:-1] for each in " ".join(words[:room].split()))
    while (width := _font().getlength(words)) > room and len(words) > 1:
        words = words[: min(len(words) - 2, int(len(words) * room / width))] + "…"
    mask = Image.new("L", (int(width) + 1, LINE))
    ImageDraw.Draw(mask).text((0, 2), words, 255, _font())
    return mask


def _wrapped(note: str, room: int) -> list[str]:
    """Lines of as many letters as usually fit, or fewer if those of this note are wide."""
    letters = int(room / (0.54 * TYPE))
    while any(_font().getlength(line) > room for line in textwrap.wrap(note, letters)):
        letters -= 4
    return textwrap.wrap(note, letters)


class _Canvas:
    """Room for a view, with its notes underneath."""

    def __init__(self, height: int, notes: Sequence[str], width: int = WIDTH) -> None:
        lines = [line for note in notes for line in _wrapped(note, width - 2 * PAD)]
        self.image = Image.new("RGB", (width, height + LINE * len(lines) + PAD), "white")
        self.draw = ImageDraw.Draw(self.image, "RGBA")
        for index, line in enumerate(lines):
            self.write(line, PAD, height + index * LINE, MUTED, room=width - PAD)

    def write(self, words: str, x: float, y: float, colour: str = INK, *, align: float = 0, room: int = WIDTH) -> None:
        """`align` is 0 for text that starts at `x`, 0.5 for centred and 1 for text that ends there."""
        mask = _lettering(words, int(SHRINK * room))
        if (zoom := room / mask.width) < 1:
            mask, y = mask.resize((room, round(LINE * zoom)), Image.Resampling.LANCZOS), y + LINE * (1 - zoom) / 2
        self.image.paste(colour, (int(x - align * mask.width), int(y)), mask)

    def plot(self, chart: Mapping[str, Any], box: Box, *, axes: bool = False) -> None:
        left, top, width, height = box
        layout = lay_out(chart)
        self.draw.rectangle((left, top, left + width, top + height), outline=GRID, width=2)
        up, along = layout.y.ticks(), layout.x.ticks(int(width // (1.2 * AXIS)))
        for place, label in up.marks if axes else ():
            y = top + height * (1 - place / 100)
            self.draw.line((left, y, left + width, y), GRID, 2)
            self.write(label, left - GAP, y - LINE / 2, MUTED, align=1)
        for place, label in along.marks if axes else ():
            self.write(label, left + width * place / 100, top + height + 2, MUTED, align=0.5)
        if axes:
            self.write(up.note and f"axis {up.note}", left, top - LINE, MUTED)
            words = chart.get("x", "") + (along.note and f" (axis {along.note})")
            self.write(words, left + width / 2, top + height + LINE, MUTED, align=0.5, room=int(width + AXIS))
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
    names = _names(view, LEGEND if legend else NAME)
    if any(_text(cell, names) != names.text(cell) for row in rows for cell in row["cells"]):
        names = replace(names, labels={index: f"#{index}" for index in names.full})
    canvas = _Canvas((sum(heights) + 2 * PAD) * len(starts) + LINE * -(-len(legend) // 3), _key(view, names))
    top = PAD
    for start in starts:
        if start:
            canvas.draw.line((PAD, top - PAD, WIDTH - PAD, top - PAD), TONES["faint"], 2)
        for row, height in zip(rows, heights):
            if cells := row["cells"][start : start + ACROSS]:
                middle = top + (height - GAP - LINE) / 2
                canvas.write(row["label"], LABEL - GAP, middle, MUTED, align=1, room=LABEL - GAP)
            for index, cell in enumerate(cells):
                _cell(
                    canvas, cell | {"text": _text(cell, names)}, LABEL + GAP + index * (CELL + GAP), top, height - GAP
                )
            top += height
        top += 2 * PAD
    for index, entry in enumerate(legend):
        x, y = PAD + index % 3 * 226, top - PAD + index // 3 * LINE
        canvas.draw.rectangle((x, y + 6, x + 16, y + 22), entry["colour"])
        canvas.write(names.text(entry) or entry["name"], x + 24, y, room=LEGEND)
    return canvas


def _text(cell: Mapping[str, Any], names: ClassNames) -> str:
    """Several classes in one cell go by their numbers, if their names would be cut off."""
    words = names.text(cell)
    is_crowded = len(cell.get("classes") or ()) > 1 and _font().getlength(words) > NAME
    return "#" + ",".join(map(str, cell["classes"])) if is_crowded else words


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
    """Columns are headed by their classes' numbers, unless the names fit above them upright."""
    counts, room = view["counts"], 2 * LEGEND - LABEL
    names, other = _names(view, room), view["names"][len(view.get("classes") or counts) :]
    headings = [*names.labels.values(), *other]
    if max(map(_width, headings)) + GAP > min(CELL, (WIDTH - LABEL) // len(counts)):
        names = _names(view, room, numbered=True)
        headings = [*names.numbers(), *other]
    labels = [*names.labels.values(), *other]
    margin, top = PAD + GAP + max(map(_width, labels)), PAD + GAP + LINE
    widest = max(map(_width, [str(max(map(max, counts))), *headings]))
    side = max(min(CELL, (WIDTH - margin - PAD) // len(counts)), widest + GAP)
    canvas = _Canvas(top + side * len(counts) + PAD, _key(view, names), max(WIDTH, margin + side * len(counts) + PAD))
    for row, (label, heading) in enumerate(zip(labels, headings)):
        canvas.write(label, margin - GAP, top + (row + 0.5) * side - LINE / 2, align=1)
        canvas.write(heading, margin + (row + 0.5) * side, PAD, align=0.5)
        for column, count in enumerate(counts[row]):
            x, y = margin + column * side, top + row * side
            opacity = f"{int(255 * shade(count, sum(counts[row]))):02x}"
            colour = (TONES["tone0"] if row == column else WRONG) + opacity if count else "#f5f6f8"
            canvas.draw.rectangle((x, y, x + side - 3, y + side - 3), colour)
            canvas.write(str(count or ""), x + side / 2, y + (side - LINE) / 2, align=0.5)
    return canvas


def _width(words: str) -> int:
    return _lettering(words, WIDTH).width


def _charts(view: Mapping[str, Any]) -> _Canvas:
    charts = view["charts"]
    across, height = (1, 420) if len(charts) <= 2 else (2, 340)
    width = (WIDTH - PAD) // across
    canvas = _Canvas(-(-len(charts) // across) * height + PAD, [view["note"]])
    for index, chart in enumerate(charts):
        left, top = index % across * width + AXIS, index // across * height + PAD
        canvas.write(chart["title"], left, top)
        canvas.plot(chart, (left, top + 2 * LINE, width - AXIS - 2 * PAD, height - 4.5 * LINE), axes=True)
    return canvas
