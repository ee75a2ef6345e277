"""Reads CSV and TSV."""

import csv
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stillhouse.core.data.readers import streams
from stillhouse.core.data.readers.picking import EVERY_ROW, Picker
from stillhouse.core.data.readers.streams import Record, Windows1252Fallback, bounded_lines, open_text, within_limits
from stillhouse.core.data.rows.kinds import CsvRow, RowError, column_name
from stillhouse.core.data.rows.notices import Notice
from stillhouse.core.utils.errors import UserError

HEADER_SEARCH_LINES = 30
QUOTING_SEARCH_LINES = 100_000
QUOTED_BY_WRITERS = re.compile(r'[",;]|^\s|\s$|^$')  # what makes one writer or another put a cell into quotes
QUOTES_AS_TEXT = Notice(
    "have a cell that opens with a quote, which is kept as text, since the file does not follow CSV's quoting",
    "If that is wrong, save the file with a CSV writer, or as JSON Lines.",
)
SWALLOWED_ROWS = Notice(
    "have a quoted cell over several lines that look like rows of their own",
    "If those quotes are text, save the file with a CSV writer, or as JSON Lines.",
)

IsHeader = Callable[[Collection[str]], bool]  # whether a line with these cells names the columns in use


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]  # empty for a column without one
    delimiter: str
    space_follows_delimiter: bool
    has_quotes: bool


def read_csv(path: Path, encoding: str | None, is_header: IsHeader, picker: Picker = EVERY_ROW) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_ROW_CHARACTERS))
    fallback = Windows1252Fallback()
    with open_text(path, encoding) as file:
        lines = bounded_lines(file)
        header = _find_header(lines, path, is_header, Windows1252Fallback())
        is_unquoted = _is_unquoted_tsv(islice(lines, QUOTING_SEARCH_LINES), header)
    with open_text(path, encoding, picker) as file:
        lines = islice(bounded_lines(file), header.line, None)
        for line, cells in _split_rows(lines, path, header, is_unquoted):
            if not any(map(str.strip, cells)) or _repeats_header(cells, header) or not picker.takes_next():
                continue
            try:
                row = within_limits(_name_cells(header.names, cells, fallback))
            except RowError as error:
                row = error
            notices = fallback.take_notices() + _quoting_notices(cells, header, is_unquoted)
            yield Record(f"{path}:{line}", row, notices=notices)


def _repeats_header(cells: list[str], header: _Header) -> bool:
    """Files that were joined have the header again at each seam."""
    names = (column_name(cell.lstrip("\ufeff")) for cell in cells)
    return len(cells) == len(header.names) and all(map(operator.eq, names, header.names))


def _is_unquoted_tsv(lines: Iterable[str | None], header: _Header) -> bool:
    """Whether quotes are text in this file, as they are when a script has joined its cells with tabs.

    Then each line has all its cells, and some cell has quotes that no CSV writer would have put so.
    """
    if header.delimiter != "\t" or len(header.names) < 2 or header.has_quotes:
        return False
    has_stray_quote = False
    for line in lines:
        if line is None or not line.strip():
            continue
        if line.count("\t") != len(header.names) - 1:
            return False
        if '"' in line and not has_stray_quote:
            cells = (cell.lstrip(" ") if header.space_follows_delimiter else cell for cell in line.split("\t"))
            has_stray_quote = any('"' in cell and not _is_quoted_by_need(cell.rstrip("\n")) for cell in cells)
    return has_stray_quote


def _is_quoted_by_need(cell: str) -> bool:
    is_enclosed = len(cell) > 1 and cell[0] == cell[-1] == '"'
    text = cell[1:-1]
    return is_enclosed and '"' not in text.replace('""', "") and QUOTED_BY_WRITERS.search(text) is not None


def _quoting_notices(cells: list[str], header: _Header, is_unquoted: bool) -> tuple[Notice, ...]:
    if header.delimiter != "\t":
        return ()
    for cell in cells:
        if is_unquoted and cell.startswith('"'):
            return (QUOTES_AS_TEXT._replace(example=cell),)
        if "\n" in cell and "\t" in cell and "\t".join(cells).count("\t") == _tabs_if_lines_were_rows(cells, header):
            return (SWALLOWED_ROWS._replace(example=cell),)
    return ()


def _tabs_if_lines_were_rows(cells: list[str], header: _Header) -> int:
    lines = "\t".join(cells).split("\n")
    return (len(header.names) - 1) * sum(bool(line.strip()) for line in lines)


def _find_header(
    lines: Iterator[str | None], path: Path, is_header: IsHeader, fallback: Windows1252Fallback
) -> _Header:
    """The first line that names the columns in use, under some delimiter. Titles above it are passed over.

    The columns are known, so nothing is guessed. `csv.Sniffer` guesses, and fails on a title or on a single column.
    """
    delimiters = "\t,;|" if ".tsv" in path.suffixes else ",;\t|"
    beginning = ""
    for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        try:
            text = fallback.repair(line or "")
        except RowError as error:
            raise UserError(f"{path}:{number}: {error}") from None
        beginning = beginning or text.strip()[:200]
        for delimiter in delimiters:
            cells = next(csv.reader([text], delimiter=delimiter), [])
            names = [column_name(cell).strip('"') for cell in cells]
            if is_header(names):
                _check_unique(names, where=f"{path}:{number}")
                # Where the header has no such spaces, one that opens a cell is part of its text.
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                return _Header(number, names, delimiter, space_follows_delimiter=is_spaced, has_quotes='"' in text)
    raise UserError(
        f"{path}:1: no header with the columns to train on; the file begins {beginning!r}. "
        "Name the columns in a header, and set data.prompt_key and data.response_key to them"
    )


def _check_unique(names: list[str], where: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{where}: two columns are called {name!r}. Rename one")


def _split_rows(
    lines: Iterator[str | None], path: Path, header: _Header, is_unquoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """The line on which each row after the header starts, and its cells."""
    reader = csv.reader(
        lines,  # type: ignore[arg-type]  # it refuses the None that stands for a line past the limit
        delimiter=header.delimiter,
        skipinitialspace=header.space_follows_delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:  # the rows after a stray quote cannot be trusted, so this is never skipped
        is_too_large = "NoneType" in str(error) or "field limit" in str(error)
        fault = streams.TOO_LARGE if is_too_large else f"not valid CSV ({error})"
        raise UserError(f"{path}:{line}: {fault}. Check its quotes") from None


def _name_cells(names: list[str], cells: list[str], fallback: Windows1252Fallback) -> CsvRow:
    """The row by column, with None for an empty cell."""
    # A cell too many or too few means that a delimiter or a quote is misplaced, and the text with it.
    width = max(number for number, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise RowError(f"the row has {len(cells)} cells and the header has {width}. Check its quotes")
    return CsvRow({name: fallback.repair(cell) or None for name, cell in zip(names, cells, strict=False) if name})
