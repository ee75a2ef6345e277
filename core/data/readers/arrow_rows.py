"""Reads typed tables: Parquet, Arrow and Feather files, and what the `datasets` library has loaded."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from stillhouse.core.data.readers.picking import EVERY_ROW, Picker
from stillhouse.core.data.readers.streams import Record, within_limits
from stillhouse.core.data.rows.kinds import ArrowRow, RowError, VerbatimObject
from stillhouse.core.utils.errors import UserError, first_line

BATCH_ROWS = 256  # that are Python objects at one time
ARROW_FILE_MAGIC = b"ARROW1"  # Feather starts so. `datasets` writes a stream of batches, which does not

Decoder = Callable[[Any], Any]


def read_parquet(path: Path, picker: Picker = EVERY_ROW) -> Iterator[Record]:
    try:
        # Buffered, and without reading ahead, so that memory does not grow with the size of a row group.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(BATCH_ROWS, use_threads=False)
            yield from read_batches(batches, file.metadata.num_rows, str(path), picker)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def read_arrow(path: Path, picker: Picker = EVERY_ROW) -> Iterator[Record]:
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


def read_batches(batches: Iterable[Any], total_rows: int, name: str, picker: Picker) -> Iterator[Record]:
    """The rows of Arrow record batches. `name` is their file's or dataset's."""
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
    """The row, or the `RowError` that refuses it."""
    try:
        return within_limits(ArrowRow(decode(row) if decode else row))
    except (ValueError, RecursionError) as error:
        return RowError(f"a value of Arrow's JSON type is not valid JSON ({error})")


def _decoder(kind: Any) -> Decoder | None:
    """What turns the values of an Arrow type into those that JSON would give. None if they are so already."""
    if getattr(kind, "extension_name", None) == "arrow.json":  # `datasets` uses it where objects have different keys
        return _unless_null(lambda text: json.loads(text, object_hook=VerbatimObject))
    if pyarrow.types.is_map(kind):
        decode_item = _decoder(kind.item_type) or _unchanged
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


def _unchanged(value: Any) -> Any:
    return value
