"""Logs in text: CSV, JSON lines, and JSON documents such as Hugging Face's `trainer_state.json`."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from lightning_hacks.logs.table import NothingLogged, Table, TableBuilder

# Rows converted at a time: few enough to stay in the processor's cache, and to spare the garbage collector.
CHUNK = 512
# A quote that is still open after this many lines is a stray one.
MAX_QUOTED_LINES = 8 * CHUNK
# How much of a file's start decides its format. A header of 1,000 long names fits.
HEAD_CHARS = 2**17
BINARY_CHARS = 1024  # A zero byte this early means another encoding. Later ones may be left by a crash.
# A last cell with no line end is taken as half-written if it is this much shorter than every cell above it.
CUT_CHARS = 3
_DELIMITERS = ",;\t|"
_NUMBER_CELL = re.compile(rf"""(^|[{_DELIMITERS}])[\s"]*([-+]?\.?\d[-+.\de]*|nan)[\s"]*($|[{_DELIMITERS}])""", re.I)
_NAME = re.compile(rf"[^\W\d][^{_DELIMITERS}]*")
_JSON_LINES = re.compile(r"^\{.*\}\s*\n\{", re.M)
_JSON_LIST = re.compile(r"\s*\[\s*[{\]]")
_UNFINISHED = "The last line is unfinished, and what was cut short is left out."
_FORMATS = "expected CSV with a header, JSON lines, trainer_state.json or TensorBoard events"


def read_text(path: Path) -> Table:
    """Read a log, telling its format from its content, since `.txt` and `.log` may hold any."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(HEAD_CHARS)
        file.seek(0)
        if "\0" in head[:BINARY_CHARS]:
            raise ValueError(f"not UTF-8 text (if it is UTF-16, save it as UTF-8); {_FORMATS}")
        if not head.strip():
            raise NothingLogged("the file is empty")
        try:
            if _JSON_LINES.search(head) and not _JSON_LIST.match(head):
                return _read_json_lines(file)
            if head.lstrip()[0] == "{" or _JSON_LIST.match(head):
                return _read_json(file)
            return _read_csv(file, head.split("\n"))
        except (csv.Error, RecursionError) as error:
            raise ValueError(f"{error}; {_FORMATS}") from None


def _read_csv(file: TextIO, head: list[str]) -> Table:
    start, delimiter = _find_header(head)
    split = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    header = [name.strip().lstrip("# ") for name in next(split(islice(file, start, None)))]
    names = [f"{name}.{place + 1}" if name and name in header[:place] else name for place, name in enumerate(header)]
    builder, number = TableBuilder("CSV"), start + 2
    for lines in _chunks(file):
        columns: Any = _plain_columns(lines, delimiter, len(names))
        if columns is None:
            rows = list(split(["" if line[0] == "#" else line for line in lines]))
            if not lines[-1].endswith("\n") and _trim_unfinished(rows, len(names)):
                builder.table.notes.append(_UNFINISHED)
            columns = _transpose(rows, len(names), number)
        numbers = np.arange(number, number + len(lines))
        for name, cells in zip(names, columns):
            if name:
                builder.add(name, numbers[: len(cells)], cells)
        number += len(lines)
    return builder.finish()


def _chunks(file: TextIO) -> Iterator[list[str]]:
    """Runs of lines that end outside quotes. A short last run joins the one before, so its last row has company."""
    chunk = list(islice(file, CHUNK))
    while chunk:
        following = list(islice(file, CHUNK))
        in_quotes = "".join(chunk).count('"') % 2 and len(chunk) < MAX_QUOTED_LINES
        if following and (len(following) < CHUNK or in_quotes):
            chunk += following
        else:
            yield chunk
            chunk = following


def _plain_columns(lines: list[str], delimiter: str, width: int) -> np.ndarray | None:
    """The columns of whole lines with a number in every cell, which NumPy reads faster. Otherwise None."""
    if not lines[0].strip() or not lines[-1].endswith("\n"):
        return None
    try:
        numbers = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return numbers.T.copy() if numbers.shape == (len(lines), width) else None


def _find_header(head: list[str]) -> tuple[int, str]:
    """The header's index and the delimiter. Of the lines above the numbers, it is the one with the most names."""
    filled = [index for index, line in enumerate(head) if line.strip(f'{_DELIMITERS} "')]
    data = next((index for index in filled if _NUMBER_CELL.search(head[index]) and head[index][0] != "#"), None)
    if data is None:
        if len(filled) == 1 and re.search(f"[{_DELIMITERS}]", head[filled[0]]):
            raise NothingLogged("it has a header and no rows")
        raise ValueError(f"no rows of numbers; {_FORMATS}")
    above = [index for index in filled if index < data]
    if not above:
        raise ValueError(f"line {data + 1} holds numbers, and no header above it names the columns")
    start = max(above, key=lambda index: (head[index][0] != "#", len(_NAME.findall(head[index]))))
    return start, max(_DELIMITERS, key=head[start].count)


def _trim_unfinished(rows: list[list[str]], width: int) -> bool:
    """Take out what may be half-written from a last row that has no line end, and say whether anything was."""
    if 0 < len(rows[-1]) < width:
        rows[-1] = []
        return True
    if len(rows[-1]) != width or not (cell := rows[-1][-1].strip()):
        return False
    shortest = min((len(row[-1].strip()) for row in rows[:-1] if len(row) == width and row[-1]), default=0)
    short = len(cell) <= shortest - CUT_CHARS and cell.lower() not in ("nan", "inf", "-inf")
    if short or re.search(r"(\d[eE][-+]?0?|[-+.])$", cell):
        rows[-1] = []
    return not rows[-1]


def _transpose(rows: list[list[str]], width: int, first: int) -> Iterator[tuple[str, ...]]:
    if max(map(len, rows)) > width:
        for number, row in enumerate(rows, first):
            if "".join(row[width:]).strip():
                raise ValueError(f"line {number} has {len(row)} cells, and the header names {width}")
    return zip_longest(*rows, fillvalue="")


def _read_json_lines(file: TextIO) -> Table:
    builder, number, broken = TableBuilder("JSON lines"), 1, []
    while lines := list(islice(file, CHUNK)):
        records = _parse_lines(lines)
        broken += [number + index for index, record in enumerate(records) if record is None]
        _add_records(builder, np.arange(number, number + len(lines)), records)
        number += len(lines)
    if broken:
        builder.table.notes.append(
            f"Unfinished or invalid JSON lines are left out: {len(broken)}, from line {broken[0]}."
        )
    table = builder.finish()
    if broken and not table.columns:
        raise ValueError(f"line {broken[0]} is not valid JSON")
    return table


def _parse_lines(lines: list[str]) -> list[Any]:
    """One value for each line, None where it is not JSON. One call for the whole chunk is faster."""
    with suppress(ValueError):
        if len(records := json.loads(f"[{','.join(lines)}]")) == len(lines):
            return records
    records = [None] * len(lines)
    for index, line in enumerate(lines):
        with suppress(ValueError):
            records[index] = json.loads(line) if line.strip() else {}
    return records


def _read_json(file: TextIO) -> Table:
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON lines that open with a long or indented record of settings
            file.seek(0)
            return _read_json_lines(file)
        cut = error.pos >= len(error.doc.rstrip()) or not error.doc.rstrip().endswith(("}", "]"))
        problem = "the JSON is cut short" if cut else f"not valid JSON ({error.msg})"
        raise ValueError(f"{problem} at line {error.lineno}") from None
    return _read_document(document)


def _read_document(document: Any) -> Table:
    """Hugging Face's state, a list of records, or lists by name as in Keras's `History.history`."""
    builder = TableBuilder("JSON", unit="entry")
    if isinstance(document, dict) and "log_history" in document:
        builder.table.format, planned = "Hugging Face trainer state", document.get("max_steps")
        builder.table.total_steps = planned if isinstance(planned, int) and planned > 0 else None
        document = document["log_history"]
    elif isinstance(document, dict):
        document = document.get("history", document)
    if isinstance(document, dict) and not any(isinstance(each, list) for each in document.values()):
        document = [document]  # JSON lines, of which one has been written
    if isinstance(document, list):
        for start in range(0, len(document), CHUNK):
            records = document[start : start + CHUNK]
            _add_records(builder, np.arange(len(records)) + start + 1, records)
    elif isinstance(document, dict):
        for name, cells in document.items():
            if isinstance(cells, list) and cells:
                builder.add(name, np.arange(len(cells)) + 1, cells)
    return builder.finish()


def _add_records(builder: TableBuilder, rows: np.ndarray, records: list[Any], prefix: str = "") -> None:
    """Add every key as a column. `{"train": {"loss": 1}}` gives `train/loss`."""
    records = [record if isinstance(record, dict) else {} for record in records]
    for key in dict.fromkeys(chain.from_iterable(records)):
        cells = [record.get(key) for record in records]
        if dict in set(map(type, cells)):
            _add_records(builder, rows, cells, f"{prefix}{key}/")
            cells = [None if isinstance(cell, dict) else cell for cell in cells]
        builder.add(prefix + key.strip(), rows, cells)
