"""Lazy tensors: a shape, a dtype and pieces whose values are fetched only when a reader asks for them.

A reader asks for any block, whatever the pieces are. That is how one checkpoint loads on every layout, and how no rank
ever has to hold a whole model.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Protocol

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box, Shape, overlap, slices

BLOCK_BYTES = 2**25  # a tensor is streamed in blocks of about this size


class TensorPiece(Protocol):
    """A block of a lazy tensor. It lies in a file (`FilePiece`), or is a `ComputedPiece` or a `DerivedPiece`."""

    @property
    def offset(self) -> Shape:
        """Where the piece starts in the whole tensor."""

    @property
    def size(self) -> Shape: ...

    def copy_to(self, target: Tensor, region: tuple[slice, ...]) -> None:
        """Copies `region`, which is counted from the piece's own start, into `target`."""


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


def _row_ranges(total_rows: int, rows_per_range: int) -> Iterator[range]:
    for start in range(0, total_rows, rows_per_range):
        yield range(start, min(start + rows_per_range, total_rows))


def _row_offset(shape: Shape, row: int) -> Shape:
    """Returns the offset of the first element of `row`."""
    return (row,) + (0,) * (len(shape) - 1)


@dataclass(frozen=True)
class StoredTensor:
    """A whole, unsharded tensor whose values are not in memory. Its rows are the indices of its first dimension."""

    shape: Shape
    dtype: torch.dtype
    pieces: tuple[TensorPiece, ...]

    @staticmethod
    def computed(shape: Shape, dtype: torch.dtype, make: Callable[[range], Tensor], rows: int) -> "StoredTensor":
        """Returns a tensor that is computed `rows` rows at a time, so that a reader pays only for what it touches.

        `make` is given a range of rows, and returns their values.
        """
        pieces = tuple(
            ComputedPiece(partial(make, span), offset=_row_offset(shape, span.start), size=(len(span), *shape[1:]))
            for span in _row_ranges(shape[0], rows)
        )
        return StoredTensor(shape, dtype, pieces)

    @staticmethod
    def in_memory(values: Tensor) -> "StoredTensor":
        shape = tuple(values.shape)
        return StoredTensor(shape, values.dtype, (ComputedPiece(lambda: values, (0,) * len(shape), shape),))

    @staticmethod
    def derived(shape: Shape, dtype: torch.dtype, fill: Fill, rows: int) -> "StoredTensor":
        """Returns a tensor of which `fill` can make any block. It is asked for at most `rows` rows at a time."""
        pieces = tuple(
            DerivedPiece(fill, offset=_row_offset(shape, span.start), size=(len(span), *shape[1:]))
            for span in _row_ranges(shape[0], rows)
        )
        return StoredTensor(shape, dtype, pieces)

    def read_block(self, offset: Shape, size: Shape, device: torch.device) -> Tensor:
        """Returns the block at `offset`, on `device` and in the stored dtype."""
        return self.read_into(torch.empty(size, dtype=self.dtype, device=device), offset)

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
        if rows is None:
            rows = range(self.shape[0])
        values = torch.empty(len(rows), *self.shape[1:])
        return self.read_into(values, _row_offset(self.shape, rows.start))

    def blocks(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yields the whole tensor as `dtype`, in consecutive blocks of rows."""
        if not self.shape:  # a scalar
            yield self.read_into(torch.empty((), dtype=dtype), ())
            return
        row_bytes = max(1, math.prod(self.shape[1:]) * dtype.itemsize)
        rows_per_block = max(1, BLOCK_BYTES // row_bytes)
        for rows in _row_ranges(self.shape[0], rows_per_block):
            block = torch.empty(len(rows), *self.shape[1:], dtype=dtype)
            yield self.read_into(block, _row_offset(self.shape, rows.start))


Tensors = dict[str, StoredTensor]  # by name


def load_boxes(tensors: Tensors, views: Iterable[tuple[Box, Tensor]]) -> None:
    """Fills each view of a rank's local memory with the box of the whole tensor that it stands for."""
    for box, view in views:
        tensors[box.name].read_into(view, box.offset)
