"""Notices files that are not what their names say: pointers to data that was never fetched, and rows saved as .txt."""

import json
from pathlib import Path

from stillhouse.core.data.readers.streams import open_text
from stillhouse.core.data.readers.tables import IsHeader
from stillhouse.core.data.rows.kinds import column_name

POINTER_BYTES = 1024  # no pointer is longer
# How each kind of pointer starts, with the command that fetches its data.
POINTERS = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
HEADER_CHARACTERS = 2**12
FIRST_ROW_CHARACTERS = 2**20


def pointer_fault(path: Path) -> str | None:
    """What is wrong and how to mend it, if the file only points to its data."""
    try:
        start = path.read_bytes() if path.stat().st_size <= POINTER_BYTES else b""
    except OSError:  # its reader will say so
        return None
    for opening, (tool, command) in POINTERS.items():
        if start.startswith(opening):
            return f"{path} is a {tool} pointer, not the data. Fetch that with `{command}`"
    return None


def rows_in_text(path: Path, encoding: str | None, is_header: IsHeader) -> tuple[str | None, bool]:
    """The format of rows that a text file's first line looks like, and whether they have the columns in use."""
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
