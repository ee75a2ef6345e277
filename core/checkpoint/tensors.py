"""Lazy tensors, and the files that hold them: safetensors, and `pytorch_model.bin`, which is only read.

A lazy tensor is a shape, a dtype and pieces whose values are fetched only when a reader asks for them. A reader asks
for any block, whatever the pieces are. That is how one checkpoint loads on every layout, and how no rank ever has to
hold a whole model.

A safetensors file is the length of its header, a JSON header that gives each tensor's bytes, and then those bytes.
"""

import hashlib
import json
import math
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import flush_to_disk
from stillhouse.parallel.boxes import Block, Box, Shape, overlap, slices

BLOCK_BYTES = 2**25  # a tensor is streamed in blocks of about this size
DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}
HEADER_LENGTH = struct.Struct("<Q")
DATA_ALIGNMENT = 8  # bytes


@lru_cache(maxsize=64)
def _read_header(path: Path, inode: int, modified_ns: int) -> tuple[dict[str, Any], int]:
    """Returns a safetensors file's entries by key, and the place from which their `data_offsets` count.

    The library would parse the header again for each read, and a file of experts lists tens of thousands of tensors.
    `inode` and `modified_ns` keep the cache from serving a replaced file.
    """
    with path.open("rb") as file:
        (length,) = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
        return json.loads(file.read(length)), HEADER_LENGTH.size + length


def _load_pickled(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # PyTorch's older layout is not a zip archive, and cannot be mapped
    return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


@dataclass(frozen=True)
class FilePiece:
    """A piece of a lazy tensor that is stored under `key` in a file."""

    file: Path
    key: str
    offset: Shape
    size: Shape

    def copy_to(self, target: Tensor, region: tuple[slice, ...]) -> None:
        # The file is mapped anew for each read: one that stayed mapped would count towards resident memory.
        target.copy_(self._map()[region])

    def _map(self) -> Tensor:
        if self.file.suffix == ".bin":
            return _load_pickled(self.file)[self.key]
        status = self.file.stat()
        entries, data_start = _read_header(self.file, status.st_ino, status.st_mtime_ns)
        entry = entries[self.key]
        start, stop = entry["data_offsets"]
        # Copy-on-write, because PyTorch has no read-only tensors. numpy would resolve a `Path`, which is slow.
        raw = np.memmap(str(self.file), np.uint8, mode="c", offset=data_start + start, shape=stop - start)
        return torch.from_numpy(raw).view(DTYPES_BY_CODE[entry["dtype"]]).view(self.size)


@dataclass(frozen=True)
class ComputedPiece:
    """A piece that is computed each time that it is read."""

    compute: Callable[[], Tensor]
    offset: Shape
    size: Shape

    def copy_to(self, target: Tensor, region: tuple[slice, ...]) -> None:
        target.copy_(self.compute()[region])


Fill = Callable[[Tensor, Shape], object]  # fills a tensor with the block that starts at an offset of the whole


@dataclass(frozen=True)
class DerivedPiece:
    """A piece of which only the block that a reader asks for is made, and on that reader's device."""

    fill: Fill
    offset: Shape
    size: Shape

    def copy_to(self, target: Tensor, region: tuple[slice, ...]) -> None:
        starts = (span.start for span in region)
        self.fill(target, tuple(origin + start for origin, start in zip_longest(self.offset, starts, fillvalue=0)))


# A block of a lazy tensor, which starts at `offset` in the whole. Its `copy_to` counts `region` from its own start.
TensorPiece = FilePiece | ComputedPiece | DerivedPiece


def _row_ranges(total_rows: int, rows_per_range: int) -> Iterator[range]:
    for start in range(0, total_rows, rows_per_range):
        yield range(start, min(start + rows_per_range, total_rows))


def _row_block(shape: Shape, rows: range) -> Block:
    """Returns the offset and the size of some whole rows of a tensor."""
    return Block((rows.start,) + (0,) * (len(shape) - 1), (len(rows), *shape[1:]))


@dataclass(frozen=True)
class StoredTensor:
    """A whole, unsharded tensor whose values are read on demand. Its rows are the indices of its first dimension."""

    shape: Shape
    dtype: torch.dtype
    pieces: tuple[TensorPiece, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def computed(shape: Shape, dtype: torch.dtype, make: Callable[[range], Tensor], rows: int) -> "StoredTensor":
        """Returns a tensor that is computed `rows` rows at a time, so that a reader pays only for what it touches.

        `make` is given a range of rows, and returns their values.
        """
        pieces = (ComputedPiece(partial(make, span), *_row_block(shape, span)) for span in _row_ranges(shape[0], rows))
        return StoredTensor(shape, dtype, tuple(pieces))

    @staticmethod
    def in_memory(values: Tensor) -> "StoredTensor":
        """Wraps a tensor that has been read or gathered already."""
        shape = tuple(values.shape)
        return StoredTensor(shape, values.dtype, (ComputedPiece(lambda: values, (0,) * len(shape), shape),))

    @staticmethod
    def derived(shape: Shape, dtype: torch.dtype, fill: Fill, rows: int) -> "StoredTensor":
        """Returns a tensor of which `fill` can make any block. It is asked for at most `rows` rows at a time."""
        pieces = (DerivedPiece(fill, *_row_block(shape, span)) for span in _row_ranges(shape[0], rows))
        return StoredTensor(shape, dtype, tuple(pieces))

    def to(self, dtype: torch.dtype | None) -> "StoredTensor":
        """Returns this tensor, to be cast as it is read. Only floating-point values are cast, and None casts none."""
        return replace(self, dtype=dtype) if dtype is not None and self.dtype.is_floating_point else self

    def read_block(self, offset: Shape, size: Shape, device: torch.device) -> Tensor:
        """Returns the block at `offset`, on `device` and in the stored dtype."""
        return self.read_into(torch.empty(size, dtype=self.dtype, device=device), offset)

    def read(self, device: torch.device) -> Tensor:
        """Returns the whole tensor, on `device` and in the stored dtype."""
        return self.read_block((0,) * len(self.shape), self.shape, device)

    def read_into(self, target: Tensor, offset: Shape) -> Tensor:
        """Fills `target` with the block at `offset`, casting it and reading nothing else. Returns `target`."""
        for piece in self.pieces:
            shared = overlap(offset, tuple(target.shape), piece.offset, piece.size)
            if shared is None:
                continue
            shared_offset, shared_size = shared
            in_target = slices(shared_offset, shared_size, origin=offset)
            in_piece = slices(shared_offset, shared_size, origin=piece.offset)
            piece.copy_to(target[in_target], in_piece)
        return target

    def read_rows(self, rows: range | None = None) -> Tensor:
        """Returns the values of `rows`, or of all rows, in fp32."""
        offset, size = _row_block(self.shape, range(self.shape[0]) if rows is None else rows)
        return self.read_into(torch.empty(size), offset)

    def blocks(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yields the whole tensor as `dtype`, in consecutive blocks of rows."""
        if not self.shape:  # a scalar
            yield self.read_into(torch.empty((), dtype=dtype), ())
            return
        row_bytes = max(1, math.prod(self.shape[1:]) * dtype.itemsize)
        rows_per_block = max(1, BLOCK_BYTES // row_bytes)
        for rows in _row_ranges(self.shape[0], rows_per_block):
            offset, size = _row_block(self.shape, rows)
            yield self.read_into(torch.empty(size, dtype=dtype), offset)


Tensors = dict[str, StoredTensor]  # by name
Snapshot = list[tuple[Box, Tensor]]  # one rank's boxes, each with a contiguous copy of its values on the host


def load_boxes(tensors: Tensors, views: Iterable[tuple[Box, Tensor]]) -> None:
    """Fills each view of a rank's local memory with the box of the whole tensor that it stands for."""
    for box, view in views:
        tensors[box.name].read_into(view, box.offset)


def _shapes_and_dtypes(path: Path) -> dict[str, tuple[Shape, torch.dtype]]:
    if path.suffix == ".bin":
        tensors = {key: value for key, value in _load_pickled(path).items() if isinstance(value, Tensor)}
        return {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
    with safe_open(path, "pt") as file:
        entries = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {key: (tuple(entry.get_shape()), DTYPES_BY_CODE[entry.get_dtype()]) for key, entry in entries.items()}


def list_tensors(path: Path) -> Tensors:
    """Returns the tensors of a safetensors or `pytorch_model.bin` file, without their values."""
    try:
        return {
            key: StoredTensor(shape, dtype, (FilePiece(path, key, offset=(0,) * len(shape), size=shape),))
            for key, (shape, dtype) in _shapes_and_dtypes(path).items()
        }
    except KeyError as dtype_code:
        raise UserError(f"{path} holds {dtype_code} tensors. That kind of quantization is not supported") from None
    except pickle.UnpicklingError:
        raise UserError(f"{path} is damaged, or holds objects besides tensors, which are never loaded") from None
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Download or copy it again") from None


def _encode_header(tensors: Mapping[str, Tensor | StoredTensor]) -> bytes:
    """Returns all that comes before the data, for tensors that will be written in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, tensor in tensors.items():
        stop = start + tensor.nbytes
        entries[key] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % DATA_ALIGNMENT)
    return HEADER_LENGTH.pack(len(text)) + text


def write_tensors(path: Path, tensors: Mapping[str, Tensor | StoredTensor]) -> str:
    """Writes a safetensors file through to the disk, and returns its SHA-256. A tensor may be lazy, or on a GPU.

    The library's writer wants every tensor in memory at once; this one holds a block at a time.
    """
    # With the widest dtypes first, every tensor starts on a multiple of its element size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _encode_header(tensors)
    digest = hashlib.sha256(header)
    with path.open("wb") as file:
        file.write(header)
        for tensor in tensors.values():
            for block in [tensor.cpu()] if isinstance(tensor, Tensor) else tensor.blocks(tensor.dtype):
                raw = block.contiguous().view(-1).view(torch.uint8).numpy().data
                digest.update(raw)
                file.write(raw)
    flush_to_disk(path)  # the rank that publishes the folder cannot flush what another node wrote
    return digest.hexdigest()
