"""What the file readers share: decompression, decoding, and the limits on a row."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from stillhouse.core.data.rows import RowError
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.files import has_wide_mark
from stillhouse.core.logs import log

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
NOT_UTF8 = "the text is not UTF-8. Save the file as UTF-8, or set data.encoding"

COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
UNDECODED = re.compile("[\udc80-\udcff]")  # bytes that did not decode are read as these


@dataclass(frozen=True)
class Record:
    where: str  # file and line, for messages
    value: Any  # a RowError if the row could not be read
    folder: Path = Path()  # where its file is


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Any line ending reads as a newline. The content, not the name, says whether the file is compressed."""
    try:
        with path.open("rb") as file:
            compression = COMPRESSIONS.get(file.read(2))
        with io.BufferedReader(pyarrow.input_stream(path, compression=compression)) as raw:
            if encoding is None or encoding.lower() in ("utf-8", "utf8"):
                encoding = "utf-16" if has_wide_mark(raw.peek(2)) else "utf-8-sig"
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check that the file is whole") from error


def bounded_lines(file: TextIO) -> Iterator[str | None]:
    """None stands for a line past the limit, which is never held whole."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)


class WesternFallback:
    """Excel and Notepad still save accents as Windows-1252. Reads those, and says that it did."""

    def __init__(self, path: Path) -> None:
        self.path, self.used = path, False

    def repair(self, text: str) -> str:
        if text.isascii() or not UNDECODED.search(text):
            return text
        # Valid UTF-8 beside the stray bytes means damage; long runs of them mean another script.
        if not UNDECODED.sub("", text).isascii() or re.search("[\udc80-\udcff]{4}", text):
            raise RowError(NOT_UTF8)
        try:
            text = text.encode(errors="surrogateescape").decode("cp1252")
        except UnicodeDecodeError:
            raise RowError(NOT_UTF8) from None
        if not self.used:
            log.warning("%s is not UTF-8 and is read as Windows-1252. If that is wrong, set data.encoding", self.path)
        self.used = True
        return text


def within_limits(row: Any) -> Any:
    """The row, or the `RowError` that refuses it."""
    level, size = [row], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            return RowError(TOO_LARGE)
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [member for container in containers for member in container]
        if not level:
            return row
    return RowError(TOO_DEEP)
