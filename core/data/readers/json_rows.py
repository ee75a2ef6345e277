"""Reads JSON Lines, a JSON array of rows, or a JSON object of rows keyed by id. No file is ever held whole."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from stillhouse.core.data.readers import records
from stillhouse.core.data.readers.records import (
    Record,
    RowPicker,
    bounded_lines,
    check_decoded,
    has_undecoded_bytes,
    open_text,
    within_limits,
)
from stillhouse.core.data.rows.types import RowError
from stillhouse.core.utils.errors import UserError

READ_CHARACTERS = 2**20
LONGEST_LITERAL = 16  # a cut literal or escape, such as `-Infini`, is reported at most this far before the cut
NOT_SPACE = re.compile(r"[^ \t\r\n]")
SHOWN_CHARACTERS = 12  # on each side of a syntax error


def read_json_rows(path: Path, encoding: str | None, picker: RowPicker) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        read = _read_lines if _is_json_lines(file, path) else _read_document
    with open_text(path, encoding, picker) as file:
        yield from read(file, path, picker)


def _is_json_lines(file: TextIO, path: Path) -> bool:
    """Returns whether the file has a row on each line. Its first lines tell, since many .json files hold JSON Lines."""
    is_named_so = any(suffix.lower() in (".jsonl", ".ndjson") for suffix in path.suffixes)
    lines = (line for line in bounded_lines(file) if line is None or line.strip())
    first = next(lines, "")
    if first is None:  # one huge row, or a whole document on one line
        return is_named_so
    if not first:
        return True
    value = _parse_line(first)
    if not isinstance(value, dict | list):  # a broken row, or the start of an indented document
        return is_named_so and first.strip() != "["
    if next(lines, "") != "":
        return True
    # The only line is one row, unless it is an array of rows or an object of rows.
    return isinstance(value, dict) and not all(isinstance(member, dict) for member in value.values())


def _read_lines(file: TextIO, path: Path, picker: RowPicker) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file), 1):
        text = line and line.lstrip("\ufeff").strip()  # joined files have a byte-order mark at each seam
        if text != "" and picker.takes_next():
            yield Record(f"{path}:{number}", RowError(records.TOO_LARGE) if text is None else _parse_line(text))


def _parse_line(line: str) -> Any:
    """Returns the line's value, or the `RowError` that refuses it."""
    if has_undecoded_bytes(line):
        return RowError(records.WRONG_ENCODING)
    try:
        return _checked(json.loads(line), line)
    except RecursionError:
        return RowError(records.TOO_DEEP)
    except json.JSONDecodeError as error:
        return RowError(f"not valid JSON ({_describe(error)}, column {error.colno}). Each line must be one object")
    except ValueError as error:  # an integer with too many digits
        return RowError(f"not valid JSON ({error})")


def _describe(error: json.JSONDecodeError) -> str:
    """Adds the text around the fault to the parser's message, which does not show a stray comma or a comment."""
    around = error.doc[max(0, error.pos - SHOWN_CHARACTERS) : error.pos + SHOWN_CHARACTERS]
    return f"{error.msg}, near {around!r}"


def _checked(value: Any, text: str) -> Any:
    """Returns the value that `text` was parsed into, or a `RowError` if it is nested too deeply."""
    could_be_too_deep = text.count("[") + text.count("{") > records.MAX_NESTING
    return within_limits(value) if could_be_too_deep else value


def _read_document(file: TextIO, path: Path, picker: RowPicker) -> Iterator[Record]:
    cursor = _Cursor(file, path)
    is_keyed = cursor.take("[{") == "{"
    closing = "}" if is_keyed else "]"
    separator = cursor.take(closing) if cursor.peek() == closing else ","
    while separator == ",":
        record = _read_keyed_row(cursor) if is_keyed else cursor.take_record()
        if picker.takes_next():
            yield record
        separator = cursor.take("," + closing)
    if cursor.peek():
        raise cursor.error("not valid JSON (more follows the end of the document)")


def _read_keyed_row(cursor: "_Cursor") -> Record:
    """Returns an object's next member as a row, with its key in the column `_id`."""
    key = cursor.take_record().value
    cursor.take(":")
    record = cursor.take_record()
    if isinstance(record.value, RowError):
        return record
    if not isinstance(record.value, dict):
        raise UserError(
            f"{record.where}: {key!r} is not a row. Give an array of rows, rows keyed by id, or one row a line"
        )
    return Record(record.where, {"_id": key, **record.value})


class _Cursor:
    """Walks one JSON document value by value, and lets `json` parse each value.

    A streaming parser such as ijson knows no line numbers, and refuses the NaN and the large integers that Python
    writes. Broken syntax ends the run, since there is no telling where the next row starts.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # of that position in the file

    def error(self, message: str, lines_ahead: int = 0) -> UserError:
        return UserError(f"{self._path}:{self._line + lines_ahead}: {message}")

    def peek(self) -> str:
        """Moves up to the next character that is not white space, and returns it, or "" at the end of the file."""
        while not (found := NOT_SPACE.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, expected: str) -> str:
        """Moves past the next character, which must be one of `expected`."""
        found = self.peek()
        if not found or found not in expected:
            check_decoded(found, self._path, self._line)
            found = found or "the end of the file"
            raise self.error(f"not valid JSON (expected {' or '.join(expected)}, found {found})")
        self._position += 1
        return found

    def take_record(self) -> Record:
        """Moves past the next value."""
        self.peek()
        where = f"{self._path}:{self._line}"
        value, end = self._decode()
        text = self._buffer[self._position : end]
        self._move_to(end)
        if len(text) > records.MAX_ROW_CHARACTERS:
            return Record(where, RowError(records.TOO_LARGE))
        return Record(where, RowError(records.WRONG_ENCODING) if has_undecoded_bytes(text) else _checked(value, text))

    def _decode(self) -> tuple[Any, int]:
        """Returns the value at the position and its end in the buffer, which is extended until it holds it whole."""
        while True:
            try:
                return json.JSONDecoder().raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self.error(records.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._buffer) - LONGEST_LITERAL or error.msg.startswith("Unterminated")
                if is_cut and len(self._buffer) - self._position > records.MAX_ROW_CHARACTERS:
                    raise self.error(records.TOO_LARGE) from None
                if is_cut and self._read_more():
                    continue
                lines_ahead = self._buffer.count("\n", self._position, error.pos)
                raise self.error(f"not valid JSON ({_describe(error)})", lines_ahead) from None
            except ValueError as error:  # an integer with too many digits
                raise self.error(f"not valid JSON ({error})") from None

    def _read_more(self) -> bool:
        """Extends the buffer, and drops what lies before the position. Returns False at the end of the file."""
        more = self._file.read(READ_CHARACTERS)
        if not more:
            return False
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position
