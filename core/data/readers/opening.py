"""Finds a source's files, hub dataset or built-in task, and picks the reader for each."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.arrow_rows import BATCH_ROWS, read_arrow, read_batches, read_parquet
from stillhouse.core.data.readers.finding import SPLIT_NAMES, find_files, format_of, has_saved_splits
from stillhouse.core.data.readers.json_rows import read_json_rows
from stillhouse.core.data.readers.picking import EVERY_ROW, Picker
from stillhouse.core.data.readers.plain_text import read_plain_text
from stillhouse.core.data.readers.sniffing import pointer_fault, rows_in_text
from stillhouse.core.data.readers.streams import Record
from stillhouse.core.data.readers.tables import IsHeader, read_csv
from stillhouse.core.data.readers.tasks import read_task
from stillhouse.core.utils.errors import UserError, first_line, import_extra
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.names import is_hub_id


@dataclass(frozen=True)
class Piece:
    """One file of a source, or the whole of a source that has none."""

    read: Callable[[Picker], Iterator[Record]]
    size: int = 1  # in proportion to the other pieces


@dataclass(frozen=True)
class OpenSource:
    """A source that has been found, but not read yet."""

    identity: Any  # changes whenever the rows may have
    pieces: list[Piece]
    is_plain_text: bool = False

    def records(self) -> Iterator[Record]:
        for piece in self.pieces:
            yield from piece.read(EVERY_ROW)


def open_source(source: SourceConfig, split: str, is_header: IsHeader) -> OpenSource:
    if source.path.startswith("task:"):
        return OpenSource(identity=split, pieces=[Piece(partial(read_task, source, split))])
    if source.format == "hub" or _is_hub_dataset(source):
        return _open_hub(source, split)
    return _open_files(source, split, is_header)


def file_identity(path: str) -> list[Any]:
    """A file's path, size and times. Unlike the modification time, the change time cannot be set back by a copy."""
    status = os.stat(path)
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_hub_dataset(source: SourceConfig) -> bool:
    path = Path(source.path)
    looks_local = path.exists() or format_of(path) is not None or path.parent.is_dir()
    return source.format is None and not looks_local and is_hub_id(source.path)


def _open_hub(source: SourceConfig, split: str) -> OpenSource:
    purpose = f"data.{split}: {source.path} is not a local path, and a hub dataset"
    datasets = import_extra("datasets", "datasets", purpose)
    hub_split = source.split or SPLIT_NAMES[split][0]
    try:
        rows = datasets.load_dataset(source.path, source.subset, split=hub_split, revision=source.revision)
    except Exception as error:  # the library raises many kinds
        raise UserError(
            f"data.{split}: cannot load the hub dataset {source.path}: {first_line(error)}. "
            "Check its name, subset and split"
        ) from error

    def read(picker: Picker) -> Iterator[Record]:
        tables = rows.with_format("arrow").iter(BATCH_ROWS)
        batches = (batch for table in tables for batch in table.to_batches())
        return read_batches(batches, len(rows), source.path, picker)

    return OpenSource(identity=rows._fingerprint, pieces=[Piece(read)])


def _open_files(source: SourceConfig, split: str, is_header: IsHeader) -> OpenSource:
    key = f"data.{split}"
    formats = {path: source.format or format_of(path) for path in find_files(source, split)}
    _check_pointers(formats, key)
    if source.format is None:
        formats |= _formats_of_disguised_rows(source, formats, is_header)
    _check_settings(source, key, formats)

    def read(path: Path, picker: Picker) -> Iterator[Record]:
        if formats[path] == "json":
            records = read_json_rows(path, source.encoding, picker)
        elif formats[path] == "csv":
            records = read_csv(path, source.encoding, is_header, picker)
        elif formats[path] == "parquet":
            records = read_parquet(path, picker)
        elif formats[path] == "arrow":
            records = read_arrow(path, picker)
        else:
            records = read_plain_text(path, source.encoding, picker)
        folder = path.parent
        for record in records:
            yield Record(record.where, record.value, folder, record.notices)

    return OpenSource(
        identity=[file_identity(str(path.resolve())) for path in formats],
        pieces=[Piece(partial(read, path), path.stat().st_size) for path in formats],
        is_plain_text="text" in formats.values(),
    )


def _check_pointers(paths: Iterable[Path], key: str) -> None:
    fault = next(filter(None, map(pointer_fault, paths)), None)
    if fault:
        raise UserError(f"{key}: {fault}")


def _formats_of_disguised_rows(
    source: SourceConfig, formats: dict[Path, str | None], is_header: IsHeader
) -> dict[Path, str | None]:
    """The true formats of the text files that plainly hold rows. Those that only seem to are named."""
    asks_for_text = source.window or source.eos or source.bos is not None
    certain: dict[Path, str | None] = {}
    doubtful = {}
    for path in (path for path, file_format in formats.items() if file_format == "text"):
        file_format, has_columns = rows_in_text(path, source.encoding, is_header)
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


def _check_settings(source: SourceConfig, key: str, formats: dict[Path, str | None]) -> None:
    """Checks that the source's settings fit the files that it has turned out to be."""
    for name in ("subset", "split", "revision"):
        if getattr(source, name) is not None and not (name == "split" and has_saved_splits(source)):
            raise UserError(
                f"{key}: {name} is for hub datasets, and {source.path} is local. Remove it, or set format: hub"
            )
    for path, file_format in formats.items():
        if file_format is None:
            raise UserError(
                f"{key}: cannot tell the format of {path}. Set {key}.format to json, parquet, arrow, csv or text"
            )
    has_plain_text = "text" in formats.values()
    if not has_plain_text and (source.window or source.eos or source.bos is not None):
        log.warning("window, bos and eos have no effect on %s, which is not plain text", source.path)
    if has_plain_text and source.filter is not None:
        raise UserError(
            f"{key}: {source.path} is plain text, which has no columns to filter by. Set its filter to null"
        )
