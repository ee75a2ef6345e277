"""Boxes: the one description of sharding, used to load, save, reshard and export."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """A block of a named global tensor, and where it lies in a local one."""

    name: str
    global_shape: Shape
    offset: Shape  # in the global tensor
    size: Shape
    local_offset: Shape

    @staticmethod
    def whole(name: str, shape: Shape) -> "Box":
        return Box(name, shape, (0,) * len(shape), shape, (0,) * len(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def of(self, local: Tensor) -> Tensor:
        """This box's view of the local tensor."""
        return local[slices(self.local_offset, self.size)]


def slices(offset: Shape, size: Shape, origin: Shape | None = None) -> tuple[slice, ...]:
    starts = offset if origin is None else tuple(a - b for a, b in zip(offset, origin, strict=True))
    return tuple(slice(start, start + extent) for start, extent in zip(starts, size, strict=True))


def overlap(offset: Shape, size: Shape, other_offset: Shape, other_size: Shape) -> tuple[Shape, Shape] | None:
    """The offset and size of what two blocks share."""
    starts = tuple(map(max, offset, other_offset))
    stops = (min(a + m, b + n) for a, m, b, n in zip(offset, size, other_offset, other_size, strict=True))
    shared = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    return (starts, shared) if all(extent > 0 for extent in shared) else None


def _flat_blocks(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """A flat range of a row-major tensor as blocks, in order. A matrix gives at most three."""
    if len(shape) == 1:
        yield (start,), (stop - start,)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and stop - start >= width:
            rows = (stop - start) // width
            yield (row, *(0,) * len(shape[1:])), (rows, *shape[1:])
            start += rows * width
        else:
            count = min(stop - start, width - column)
            for offset, size in _flat_blocks(shape[1:], column, column + count):
                yield (row, *offset), (1, *size)
            start += count


def flat_views(boxes: tuple[Box, ...], shape: Shape, start: int, flat: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """The boxes within `flat`, which holds a local tensor of `shape` from its element `start` on, with their views."""
    used = 0
    for offset, size in _flat_blocks(shape, start, start + len(flat)):
        block = flat[used : used + math.prod(size)].view(size)
        used += block.numel()
        for box in boxes:
            if shared := overlap(box.local_offset, box.size, offset, size):
                moved = tuple(g + s - own for g, s, own in zip(box.offset, shared[0], box.local_offset, strict=True))
                yield replace(box, offset=moved, size=shared[1], local_offset=shared[0]), block[slices(*shared, offset)]
