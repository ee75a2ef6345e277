"""CSV, TSV and Parquet."""

import csv
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from stillhouse.core.data.readers import streams
from stillhouse.core.data.readers.streams import Record, WesternFallback, bounded_lines, open_text, within_limits
from stillhouse.core.data.rows import RowError, column_name
from stillhouse.core.errors import UserError, first_line

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 30

IsHeader = Callable[[Collection[str]], bool]


def _find_header(lines: Iterator[str | None], path: Path, is_header: IsHeader) -> tuple[int, dict[str, Any], list[str]]:
    """The first line that names the columns in use, under some delimiter. Titles above it are passed over."""
    fallback, seen = WesternFallback(path), ""
    for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        try:
            text = fallback.repair(line or "")
        except RowError as error:
            raise UserError(f"{path}:{number}: {error}") from None
        seen = seen or text.strip()[:200]
        for delimiter in sorted(DELIMITERS, key=lambda candidate: candidate != "\t" or ".tsv" not in path.suffixes):
            cells = next(csv.reader([text], delimiter=delimiter), [])
            names = [column_name(cell).strip('"') for cell in cells]
            if is_header(names):
                if repeated := next((name for name in names if name and names.count(name) > 1), None):
                    raise UserError(f"{path}:{number}: two columns are called {repeated!r}. Rename one")
                # Where the header has no such spaces, one that opens a cell is part of its text.
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                return number, {"delimiter": delimiter, "skipinitialspace": spaced}, names
    raise UserError(
        f"{path}:1: no header with the columns to train on; the file begins {seen!r}. "
        "Name the columns in a header, and set data.prompt_key and data.response_key to them"
    )


def _row(names: list[str], cells: list[str], fallback: WesternFallback) -> dict[str, str | None]:
    # A cell too many or too few means that a delimiter or a quote is misplaced, and the text with it.
    last_named = max(index for index, name in enumerate(names) if name)
    if any(cell.strip() for cell in cells[last_named + 1 :]) or len(cells) <= last_named:
        raise RowError(f"the row has {len(cells)} cells and the header has {last_named + 1}. Check its quotes")
    return {name: fallback.repair(cell) or None for name, cell in zip(names, cells, strict=False) if name}


def read_csv(path: Path, encoding: str | None, is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_ROW_CHARACTERS))
    with open_text(path, encoding) as file:
        lines, fallback = bounded_lines(file), WesternFallback(path)
        header_line, dialect, names = _find_header(lines, path, is_header)
        reader = csv.reader(lines, strict=True, **dialect)  # type: ignore[arg-type]
        while True:
            where = f"{path}:{header_line + reader.line_num + 1}"
            try:
                cells = next(reader)
                # Empty rows, and the header again where files were joined, are not data.
                if any(map(str.strip, cells)) and [column_name(cell.lstrip("\ufeff")) for cell in cells] != names:
                    yield Record(where, within_limits(_row(names, cells, fallback)))
            except StopIteration:
                return
            except RowError as error:
                yield Record(where, error)
            except csv.Error as error:  # the rows after a stray quote cannot be trusted, so this is never skipped
                too_large = "NoneType" in str(error) or "field limit" in str(error)
                fault = streams.TOO_LARGE if too_large else f"not valid CSV ({error})"
                raise UserError(f"{where}: {fault}. Check its quotes") from None


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", within_limits(row))
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
