"""The two files of one run's report, in a folder that other runs and the user may write to as well."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from lightning_hacks.core import files
from lightning_hacks.core.record import Record, load_report

MOST_SEARCHED = 32  # reports of one folder that are opened to find a run; more folds than this are rare
_PAGE_MARK = b"Training report</title>"


class ReportFiles:
    """`report.json` and `report.html` belong to the run that came last. An earlier one has `report-1`, and so on."""

    def __init__(self, folder: str) -> None:
        self.folder, self._number = folder, 0
        self._checksum: int | None = None
        """Of the JSON that this run wrote last, by which it knows its file again after another run has moved it."""

    def path(self, suffix: str, number: int | None = None) -> str:
        number = self._number if number is None else number
        return files.join(self.folder, f"report-{number}.{suffix}" if number else f"report.{suffix}")

    def claim(self) -> None:
        """Move aside whatever has the first name."""
        free = self._first_free()
        for suffix in ("json", "html"):
            if files.exists(self.path(suffix)):
                files.move(self.path(suffix), self.path(suffix, free))

    def adopt(self, is_wanted: Callable[[Record], bool]) -> Record | None:
        """Go on with the latest report in the folder that `is_wanted`, if there is one."""
        for number in self._latest_first()[:MOST_SEARCHED]:
            with suppress(ValueError, FileNotFoundError):
                if is_wanted(record := load_report(self.path("json", number))):
                    self._number, self._checksum = number, zlib.crc32(files.read(self.path("json", number)))
                    return record
        return None

    def write_json(self, content: str) -> None:
        """To this run's file, wherever that is now. With none, to the first name if it is free, or else a new one."""
        if self._checksum is None or not self._is_mine(self._number):
            mine = filter(self._is_mine, self._latest_first() if self._checksum is not None else ())
            self._number = next(mine, self._first_free() if files.exists(self.path("json", 0)) else 0)
        files.write(self.path("json"), content)
        self._checksum = zlib.crc32(content.encode())

    def _latest_first(self) -> list[int]:
        return [0, *range(self._first_free() - 1, 0, -1)]

    def _is_mine(self, number: int) -> bool:
        return files.is_file(path := self.path("json", number)) and zlib.crc32(files.read(path)) == self._checksum

    def _first_free(self) -> int:
        return next(n for n in count(1) if not any(files.exists(self.path(each, n)) for each in ("json", "html")))


def write_page(path: str, page: str) -> None:
    """An earlier page is replaced, since its JSON can make it again. Any other file of that name is moved aside."""
    if files.exists(path) and _PAGE_MARK not in files.read(path):
        files.move(path, files.unused(path.removesuffix(".html") + "-kept.html"))
    files.write(path, page)
