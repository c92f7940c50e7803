"""The two files of one run's report, in a folder that other runs and the user may write to as well."""

import zlib
from itertools import count

from lightning_hacks.core import files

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

    def adopt(self) -> None:
        """Go on with the report that is there."""
        self._checksum = zlib.crc32(files.read(self.path("json")))

    def write_json(self, content: str) -> None:
        if files.exists(self.path("json")) and not self._is_mine(self._number):
            free = self._first_free()
            self._number = next((number for number in range(free - 1, 0, -1) if self._is_mine(number)), free)
        files.write(self.path("json"), content)
        self._checksum = zlib.crc32(content.encode())

    def _is_mine(self, number: int) -> bool:
        return files.is_file(path := self.path("json", number)) and zlib.crc32(files.read(path)) == self._checksum

    def _first_free(self) -> int:
        return next(n for n in count(1) if not any(files.exists(self.path(each, n)) for each in ("json", "html")))


def write_page(path: str, page: str) -> None:
    """An earlier page is replaced, since its JSON can make it again. Any other file of that name is moved aside."""
    if files.exists(path) and _PAGE_MARK not in files.read(path):
        files.move(path, files.unused(path.removesuffix(".html") + "-kept.html"))
    files.write(path, page)
