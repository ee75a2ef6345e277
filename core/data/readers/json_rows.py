"""JSON Lines, a JSON array, or a JSON object keyed by id. None is ever held whole."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from stillhouse.core.data.readers import streams
from stillhouse.core.data.readers.streams import Record, bounded_lines, open_text, within_limits
from stillhouse.core.data.rows import RowError
from stillhouse.core.errors import UserError

READ_CHARACTERS = 2**20
NOT_SPACE = re.compile(r"[^ \t\r\n]")


def _checked(value: Any, text: str) -> Any:
    if not text.isascii() and streams.UNDECODED.search(text):
        return RowError(streams.NOT_UTF8)
    return within_limits(value) if text.count("[") + text.count("{") > streams.MAX_NESTING else value


def _parse_line(line: str) -> Any:
    try:
        return _checked(json.loads(line), line)
    except RecursionError:
        return RowError(streams.TOO_DEEP)
    except json.JSONDecodeError as error:
        return RowError(f"not valid JSON ({error.msg}, column {error.colno}). Each line must be one object")
    except ValueError as error:
        return RowError(f"not valid JSON ({error})")


def _lines(file: TextIO, path: Path) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file), 1):
        if line is None:
            yield Record(f"{path}:{number}", RowError(streams.TOO_LARGE))
        elif line := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark at each seam
            yield Record(f"{path}:{number}", _parse_line(line))


class _Cursor:
    """Walks one JSON document value by value. After a fault there is no telling where the next row starts."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path, self.text, self.at, self.line = file, path, "", 0, 1

    def fail(self, message: str, lines_on: int = 0) -> UserError:
        return UserError(f"{self.path}:{self.line + lines_on}: {message}")

    def _read_more(self) -> bool:
        more = self.file.read(READ_CHARACTERS)
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def peek(self) -> str:
        while not (found := NOT_SPACE.search(self.text, self.at)):
            self._move_to(len(self.text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            raise self.fail(
                f"not valid JSON (expected {' or '.join(expected)}, found {found or 'the end of the file'})"
            )
        self.at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise self.fail(streams.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_short and len(self.text) - self.at > streams.MAX_ROW_CHARACTERS:
                    raise self.fail(streams.TOO_LARGE) from None
                if not cut_short or not self._read_more():
                    raise self.fail(
                        f"not valid JSON ({error.msg})", self.text.count("\n", self.at, error.pos)
                    ) from None
            except ValueError as error:
                raise self.fail(f"not valid JSON ({error})") from None
        text = self.text[self.at : end]
        self._move_to(end)
        return RowError(streams.TOO_LARGE) if len(text) > streams.MAX_ROW_CHARACTERS else _checked(value, text)


def _members(file: TextIO, path: Path) -> Iterator[Record]:
    cursor = _Cursor(file, path)
    closing = "]" if cursor.take("[{") == "[" else "}"
    more = cursor.peek() != closing or not cursor.take(closing)
    while more:
        key = None
        if closing == "}":
            key = cursor.value()
            cursor.take(":")
        cursor.peek()
        where, value = f"{path}:{cursor.line}", cursor.value()
        if key is not None and not isinstance(value, dict | RowError):
            raise UserError(
                f"{where}: {key!r} is not a row. Give an array of rows, rows keyed by id, or one row a line"
            )
        yield Record(where, {"_id": key, **value} if key is not None and isinstance(value, dict) else value)
        more = cursor.take("," + closing) == ","
    if cursor.peek():
        raise cursor.fail("not valid JSON (more follows the end of the document)")


def _has_a_row_per_line(file: TextIO, path: Path) -> bool:
    """Names mislead: many .json files hold JSON Lines."""
    lines = (line for line in bounded_lines(file) if line is None or line.strip())
    first, named_so = next(lines, ""), bool({".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes})
    row = None if first is None else _parse_line(first)
    if not isinstance(row, dict | list):
        return not first.strip() or (named_so and first.strip() != "[") if first is not None else named_so
    if next(lines, "") != "":
        return True
    return isinstance(row, dict) and not all(isinstance(value, dict) for value in row.values())


def read_json_rows(path: Path, encoding: str | None) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        reader = _lines if _has_a_row_per_line(file, path) else _members
    with open_text(path, encoding) as file:
        yield from reader(file, path)
