"""Reads tables: CSV and TSV files, Parquet, Arrow and Feather files, and what the `datasets` library has loaded."""

import csv
import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from stillhouse.core.data.readers import records
from stillhouse.core.data.readers.records import (
    EVERY_ROW,
    Record,
    RowPicker,
    bounded_lines,
    check_decoded,
    open_text,
    within_limits,
)
from stillhouse.core.data.rows.types import ArrowRow, CsvRow, Notice, RowError, VerbatimObject, column_name
from stillhouse.core.utils.errors import UserError, first_line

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

BATCH_ROWS = 256  # that are Python objects at one time
ARROW_FILE_MAGIC = b"ARROW1"  # Feather starts so. `datasets` writes a stream of batches, which does not

Decoder = Callable[[Any], Any]


@dataclass(frozen=True)
class _CsvHeader:
    line: int
    names: list[str]  # empty for a column without one
    delimiter: str
    space_follows_delimiter: bool
    has_quotes: bool


def read_csv(path: Path, encoding: str | None, is_header: IsHeader, picker: RowPicker) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_CHARACTERS))
    with open_text(path, encoding) as file:
        lines = bounded_lines(file)
        header = _find_header(lines, path, is_header)
        is_unquoted = _is_unquoted_tsv(islice(lines, QUOTING_SEARCH_LINES), header)
    with open_text(path, encoding, picker) as file:
        lines = islice(bounded_lines(file), header.line, None)
        for line, cells in _split_rows(lines, path, header, is_unquoted):
            check_decoded("".join(cells), path, line)
            if any(map(str.strip, cells)) and not _repeats_header(cells, header) and picker.takes_next():
                notices = _quoting_notices(cells, header, is_unquoted)
                yield Record(f"{path}:{line}", _name_cells(header.names, cells), notices=notices)


def _repeats_header(cells: list[str], header: _CsvHeader) -> bool:
    """Returns whether a row is the header again, as at each seam of files that were joined."""
    names = (column_name(cell.lstrip("\ufeff")) for cell in cells)
    return len(cells) == len(header.names) and all(map(operator.eq, names, header.names))


def _is_unquoted_tsv(lines: Iterable[str | None], header: _CsvHeader) -> bool:
    """Returns whether quotes are text in this file, as they are when a script has joined its cells with tabs.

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


def _quoting_notices(cells: list[str], header: _CsvHeader, is_unquoted: bool) -> tuple[Notice, ...]:
    if header.delimiter != "\t":
        return ()
    for cell in cells:
        if is_unquoted and cell.startswith('"'):
            return (QUOTES_AS_TEXT._replace(example=cell),)
        if "\n" in cell and "\t" in cell:
            text = "\t".join(cells)
            lines = sum(bool(line.strip()) for line in text.split("\n"))
            if text.count("\t") == lines * (len(header.names) - 1):
                return (SWALLOWED_ROWS._replace(example=cell),)
    return ()


def _find_header(lines: Iterator[str | None], path: Path, is_header: IsHeader) -> _CsvHeader:
    """Returns the first line that names the columns in use, under some delimiter. Titles above it are passed over.

    The columns are known, so nothing is guessed. `csv.Sniffer` guesses, and fails on a title or on a single column.
    """
    delimiters = "\t,;|" if ".tsv" in path.suffixes else ",;\t|"
    beginning = ""
    for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        text = line or ""
        check_decoded(text, path, number)
        beginning = beginning or text.strip()[:200]
        for delimiter in delimiters:
            cells = next(csv.reader([text], delimiter=delimiter), [])
            names = [column_name(cell).strip('"') for cell in cells]
            if is_header(names):
                if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
                    raise UserError(f"{path}:{number}: two columns are called {repeated[0]!r}. Rename one")
                # Where the header has no such spaces, one that opens a cell is part of its text.
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                return _CsvHeader(number, names, delimiter, space_follows_delimiter=is_spaced, has_quotes='"' in text)
    raise UserError(
        f"{path}:1: no header with the columns to train on; the file begins {beginning!r}. "
        "Name the columns in a header, and set data.prompt_key and data.response_key to them"
    )


def _split_rows(
    lines: Iterator[str | None], path: Path, header: _CsvHeader, is_unquoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line on which each row after the header starts, and its cells."""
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
        fault = records.TOO_LARGE if is_too_large else f"not valid CSV ({error})"
        raise UserError(f"{path}:{line}: {fault}. Check its quotes") from None


def _name_cells(names: list[str], cells: list[str]) -> CsvRow | RowError:
    """Returns the row by column, with None for an empty cell, or the `RowError` that refuses it."""
    # A cell too many or too few means that a delimiter or a quote is misplaced, and the text with it.
    width = max(number for number, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        fault = f"the row has {len(cells)} cells and the header has {width}"
        return RowError(f"{fault}; it begins {cells[0][:40]!r}. Check its quotes")
    return within_limits(CsvRow({name: cell or None for name, cell in zip(names, cells, strict=False) if name}))


def read_parquet(path: Path, picker: RowPicker) -> Iterator[Record]:
    try:
        # Buffered, and without reading ahead, so that memory does not grow with the size of a row group.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(BATCH_ROWS, use_threads=False)
            yield from read_batches(batches, file.metadata.num_rows, str(path), picker)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def read_arrow(path: Path, picker: RowPicker) -> Iterator[Record]:
    try:
        with pyarrow.memory_map(str(path)) as file:
            is_stream = file.read(len(ARROW_FILE_MAGIC)) != ARROW_FILE_MAGIC
            file.seek(0)
            if is_stream:  # its batches are views of the mapped file
                table = pyarrow.ipc.open_stream(file).read_all()
                yield from read_batches(table.to_batches(), table.num_rows, str(path), picker)
            else:  # its batches may be compressed, so one is held at a time
                reader = pyarrow.ipc.open_file(file)
                count = reader.num_record_batches
                rows = sum(reader.get_batch(index).num_rows for index in range(count))
                yield from read_batches(map(reader.get_batch, range(count)), rows, str(path), picker)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Arrow: {first_line(error)}. Check that the file is whole") from error


def read_batches(batches: Iterable[Any], total_rows: int, name: str, picker: RowPicker) -> Iterator[Record]:
    """Yields the rows of Arrow record batches. `name` is their file's or dataset's."""
    number = 0
    picker.watch(lambda: number / total_rows)
    for batch in batches:
        decode = _decoder(pyarrow.struct(batch.schema))
        for start in range(0, batch.num_rows, BATCH_ROWS):
            piece = batch.slice(start, BATCH_ROWS)
            rows = piece.to_pylist() if picker is EVERY_ROW else None
            for index in range(piece.num_rows):
                number += 1
                if picker.takes_next():
                    row = rows[index] if rows else piece.slice(index, 1).to_pylist()[0]
                    yield Record(f"{name}, row {number}", _decoded(row, decode))


def _decoded(row: dict[str, Any], decode: Decoder | None) -> Any:
    """Returns the row, or the `RowError` that refuses it."""
    try:
        return within_limits(ArrowRow(decode(row) if decode else row))
    except (ValueError, RecursionError) as error:
        return RowError(f"a value of Arrow's JSON type is not valid JSON ({error})")


def _decoder(kind: Any) -> Decoder | None:
    """Returns a function that turns values of an Arrow type into those of JSON, or None if they need none."""
    if getattr(kind, "extension_name", None) == "arrow.json":  # `datasets` uses it where objects have different keys
        return _unless_null(lambda text: json.loads(text, object_hook=VerbatimObject))
    if pyarrow.types.is_map(kind):
        decode_item = _decoder(kind.item_type) or (lambda item: item)
        return _unless_null(lambda pairs: VerbatimObject({key: decode_item(item) for key, item in pairs}))
    if pyarrow.types.is_struct(kind):
        decoders = {field.name: decode for field in kind if (decode := _decoder(field.type))}
        if decoders:
            return _unless_null(lambda value: value | {key: decode(value[key]) for key, decode in decoders.items()})
    elif pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):  # any kind of list
        decode_element = _decoder(kind.value_type)
        if decode_element:
            return _unless_null(lambda elements: list(map(decode_element, elements)))
    return None


def _unless_null(decode: Decoder) -> Decoder:
    return lambda value: None if value is None else decode(value)
