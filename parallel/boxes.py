"""Boxes: the one description of sharding, used to load, save, reshard and export.

A global tensor is a whole one, under the name that a checkpoint gives it. A local tensor is what one rank holds. It
consists of boxes, each a rectangular block of some global tensor. A rank's fused QKV weight, for example, has three:
its own heads' rows of `q_proj`, of `k_proj` and of `v_proj`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """Says where a block of a named global tensor lies in a local one."""

    name: str
    global_shape: Shape
    offset: Shape  # in the global tensor
    size: Shape
    local_offset: Shape  # in the local tensor

    @staticmethod
    def whole(name: str, shape: Shape) -> "Box":
        """Returns the box of a tensor that is not sharded."""
        origin = (0,) * len(shape)
        return Box(name, global_shape=shape, offset=origin, size=shape, local_offset=origin)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def of(self, local: Tensor) -> Tensor:
        """Returns this box's view of the local tensor."""
        return local[slices(self.local_offset, self.size)]


class Block(NamedTuple):
    """Bounds a rectangular part of a tensor."""

    offset: Shape
    size: Shape


def _add(left: Shape, right: Shape) -> Shape:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _subtract(left: Shape, right: Shape) -> Shape:
    return tuple(a - b for a, b in zip(left, right, strict=True))


def slices(offset: Shape, size: Shape, origin: Shape | None = None) -> tuple[slice, ...]:
    """Returns the index of a block, into a tensor whose first element lies at `origin`."""
    starts = offset if origin is None else _subtract(offset, origin)
    return tuple(slice(start, start + extent) for start, extent in zip(starts, size, strict=True))


def overlap(offset: Shape, size: Shape, other_offset: Shape, other_size: Shape) -> Block | None:
    """Returns the block that two blocks share, if there is one."""
    starts = tuple(map(max, offset, other_offset))
    stops = tuple(map(min, _add(offset, size), _add(other_offset, other_size)))
    shared_size = _subtract(stops, starts)
    if any(extent <= 0 for extent in shared_size):
        return None
    return Block(starts, shared_size)


def _flat_blocks(shape: Shape, start: int, stop: int) -> Iterator[Block]:
    """Yields a flat range of a row-major tensor as blocks, in order.

    A matrix gives at most three: the end of a row, some whole rows, and the start of a row.
    """
    if len(shape) == 1:
        yield Block(offset=(start,), size=(stop - start,))
        return
    row_shape = shape[1:]
    row_origin = (0,) * len(row_shape)
    row_numel = math.prod(row_shape)
    while start < stop:
        row, column = divmod(start, row_numel)
        whole_rows = (stop - start) // row_numel
        if column == 0 and whole_rows > 0:
            yield Block(offset=(row, *row_origin), size=(whole_rows, *row_shape))
            start += whole_rows * row_numel
        else:
            count = min(stop - start, row_numel - column)
            for in_row in _flat_blocks(row_shape, column, column + count):
                yield Block(offset=(row, *in_row.offset), size=(1, *in_row.size))
            start += count


def _cropped(box: Box, local_block: Block) -> Box:
    """Returns the part of `box` that lies at `local_block` of the local tensor."""
    offset_in_box = _subtract(local_block.offset, box.local_offset)
    return replace(box, offset=_add(box.offset, offset_in_box), size=local_block.size, local_offset=local_block.offset)


def flat_views(boxes: tuple[Box, ...], shape: Shape, start: int, flat: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Yields the parts of `boxes` that lie within `flat`, each with its view of `flat`.

    `flat` holds a local tensor of `shape` from its element `start` on. ZeRO-1 cuts weights like this, even in mid-row.
    """
    used = 0
    for block in _flat_blocks(shape, start, start + len(flat)):
        values = flat[used : used + math.prod(block.size)].view(block.size)
        used += values.numel()
        for box in boxes:
            shared = overlap(box.local_offset, box.size, block.offset, block.size)
            if shared is not None:
                yield _cropped(box, shared), values[slices(shared.offset, shared.size, origin=block.offset)]
