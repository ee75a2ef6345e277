"""Detects files that are not what their names say: pointers to data that was never fetched, and rows saved as .txt."""

import json
from pathlib import Path

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.records import open_text
from stillhouse.core.data.readers.tables import IsHeader
from stillhouse.core.data.rows.types import column_name
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

POINTER_BYTES = 1024  # no pointer is longer
# How each kind of pointer starts, with the command that fetches its data.
POINTERS = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
HEADER_CHARACTERS = 2**12
FIRST_ROW_CHARACTERS = 2**20


def _rows_in_text(path: Path, encoding: str | None, is_header: IsHeader) -> tuple[str | None, bool]:
    """Returns the format of rows that a text file's first line looks like, and whether they have the columns in use."""
    with open_text(path, encoding) as file:
        start = file.read(HEADER_CHARACTERS).lstrip()
        if start.startswith(("{", "[")):
            start += file.read(FIRST_ROW_CHARACTERS)
    if start.startswith(("{", "[")):
        try:
            row, _ = json.JSONDecoder().raw_decode(start.removeprefix("[").lstrip())
        except (ValueError, RecursionError):
            return ("json" if start.startswith('{"') else None), False
        if isinstance(row, dict) and row:
            return "json", is_header([column_name(key) for key in row])
    line = start.partition("\n")[0]
    for delimiter in "\t,;":
        names = [column_name(cell).strip('"') for cell in line.split(delimiter)]
        if len(names) > 1 and all(name.isidentifier() for name in names) and is_header(names):
            return "csv", False  # a line of prose could look so too
    return None, False


def check_pointer(path: Path, key: str) -> None:
    """Refuses a file that only points to its data. `key` is the config key that names it."""
    try:
        start = path.read_bytes() if path.stat().st_size <= POINTER_BYTES else b""
    except OSError:  # its reader will say so
        return
    for opening, (tool, command) in POINTERS.items():
        if start.startswith(opening):
            raise UserError(f"{key}: {path} is a {tool} pointer, not the data. Fetch that with `{command}`")


def sniff_formats(source: SourceConfig, formats: dict[Path, str | None], is_header: IsHeader) -> dict[Path, str | None]:
    """Returns the true formats of the text files that plainly hold rows, and warns of those that only seem to."""
    asks_for_text = source.window or source.eos or source.bos is not None
    certain: dict[Path, str | None] = {}
    doubtful = {}
    for path in (path for path, file_format in formats.items() if file_format == "text"):
        file_format, has_columns = _rows_in_text(path, source.encoding, is_header)
        if has_columns and not asks_for_text:
            certain[path] = file_format
        elif file_format:
            doubtful[path] = file_format
    for files, outcome in ((certain, "are read as rows"), (doubtful, "are trained on as prose")):
        if files:
            path, file_format = next(iter(files.items()))
            log.warning(
                "%s: %d files are named as plain text, look like %s, and %s (the first: %s). "
                "Set the source's format to %s or text, whichever is meant",
                *(source.path, len(files), str(file_format).upper(), outcome, path, file_format),
            )
    return certain
