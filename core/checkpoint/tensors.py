"""The shard reader and writer: named tensors, stored whole or in pieces, read by boxes."""

import hashlib
import json
import math
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stillhouse.core.errors import UserError, first_line
from stillhouse.parallel.boxes import Box, Shape, overlap, slices

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}
BLOCK_BYTES = 2**25  # a tensor is streamed in blocks of about this size


@lru_cache(maxsize=64)
def _header(path: Path, *identity: int) -> tuple[int, dict[str, Any]]:
    """The library would parse this again for each read, and a file of experts lists tens of thousands."""
    with path.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        return 8 + size, json.loads(file.read(size))


@dataclass(frozen=True)
class Piece:
    """A block of a tensor, stored under `key` in a file."""

    file: Path
    key: str
    offset: Shape
    size: Shape

    def copy_to(self, target: Tensor, where: tuple[slice, ...]) -> None:
        # Mapped for each read: a file that stayed mapped would count towards resident memory.
        if self.file.suffix == ".bin":
            target.copy_(_load_pickled(self.file)[self.key][where])
            return
        status = self.file.stat()
        start, header = _header(self.file, status.st_ino, status.st_mtime_ns)
        (first, last), dtype = header[self.key]["data_offsets"], DTYPES_BY_CODE[header[self.key]["dtype"]]
        raw = torch.from_numpy(np.memmap(self.file, np.uint8, "c", start + first, last - first))
        target.copy_(raw.view(dtype).view(self.size)[where])


@dataclass(frozen=True)
class MadePiece:
    """A block that is computed when it is read."""

    make: Callable[[], Tensor]
    offset: Shape
    size: Shape

    def copy_to(self, target: Tensor, where: tuple[slice, ...]) -> None:
        target.copy_(self.make()[where])


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: torch.dtype
    pieces: tuple[Piece | MadePiece, ...]

    @staticmethod
    def made(shape: Shape, dtype: torch.dtype, make: Callable[[range], Tensor], rows: int) -> "StoredTensor":
        """`make` gives a range of rows, so that a reader computes only the blocks that it touches."""
        spans = (range(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))
        zeros = (0,) * len(shape[1:])
        pieces = (MadePiece(partial(make, span), (span.start, *zeros), (len(span), *shape[1:])) for span in spans)
        return StoredTensor(shape, dtype, tuple(pieces))

    def read_rows(self, rows: range | None = None) -> Tensor:
        """As fp32."""
        rows = range(self.shape[0]) if rows is None else rows
        return self.read_into(torch.empty(len(rows), *self.shape[1:]), (rows.start, *(0,) * len(self.shape[1:])))

    def read_into(self, target: Tensor, offset: Shape) -> Tensor:
        """Fills `target` with the block at `offset`, casting it and reading nothing else."""
        for piece in self.pieces:
            if shared := overlap(offset, tuple(target.shape), piece.offset, piece.size):
                piece.copy_to(target[slices(*shared, offset)], slices(*shared, piece.offset))
        return target

    def blocks(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """The whole tensor, some rows at a time."""
        if not self.shape:
            yield self.read_into(torch.empty((), dtype=dtype), ())
            return
        rows = max(1, BLOCK_BYTES // max(1, math.prod(self.shape[1:]) * dtype.itemsize))
        for start in range(0, self.shape[0], rows):
            block = torch.empty(min(rows, self.shape[0] - start), *self.shape[1:], dtype=dtype)
            yield self.read_into(block, (start, *(0,) * len(self.shape[1:])))


Tensors = dict[str, StoredTensor]


def load_boxes(tensors: Tensors, views: Iterable[tuple[Box, Tensor]]) -> None:
    for box, view in views:
        tensors[box.name].read_into(view, box.offset)


def _load_pickled(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"  # only that layout can be mapped
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def list_tensors(path: Path) -> Tensors:
    """The whole tensors of a safetensors or `pytorch_model.bin` file, without their values."""
    try:
        if path.suffix == ".bin":
            found = {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in _load_pickled(path).items()}
        else:
            with safe_open(path, "pt") as file:
                headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                found = {key: (tuple(h.get_shape()), DTYPES_BY_CODE[h.get_dtype()]) for key, h in headers.items()}
    except KeyError as error:
        raise UserError(f"{path} holds {error} tensors. That kind of quantization is not supported") from None
    except pickle.UnpicklingError:
        raise UserError(f"{path} is damaged, or holds objects besides tensors, which are never loaded") from None
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Download or copy it again") from None
    return {
        key: StoredTensor(shape, dtype, (Piece(path, key, (0,) * len(shape), shape),))
        for key, (shape, dtype) in found.items()
    }


@dataclass(frozen=True)
class Entry:
    """A tensor to be written, whose values are asked for only when their turn comes."""

    key: str
    shape: Shape
    dtype: torch.dtype
    blocks: Callable[[], Iterable[Tensor]]

    @staticmethod
    def of(key: str, tensor: Tensor) -> "Entry":
        return Entry(key, tuple(tensor.shape), tensor.dtype, lambda: [tensor])

    @staticmethod
    def copying(key: str, stored: StoredTensor, dtype: torch.dtype | None = None) -> "Entry":
        kind = dtype if dtype is not None and stored.dtype.is_floating_point else stored.dtype
        return Entry(key, stored.shape, kind, lambda: stored.blocks(kind))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(path: Path, entries: Sequence[Entry]) -> str:
    """Writes a safetensors file and returns its SHA-256.

    The library's writer wants every tensor in memory at once; this one holds a block at a time.
    """
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    used = 0
    for entry in entries:
        span = [used, used := used + entry.nbytes]
        header[entry.key] = {"dtype": DTYPE_CODES[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = struct.pack("<Q", len(text)) + text
    digest = hashlib.sha256(start)
    with path.open("wb") as file:
        file.write(start)
        for entry in entries:
            for block in entry.blocks():
                raw = block.contiguous().view(-1).view(torch.uint8).numpy().data
                digest.update(raw)
                file.write(raw)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
