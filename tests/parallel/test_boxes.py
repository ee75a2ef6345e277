import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.parallel.boxes import Box, flat_views, slices


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_a_flat_range_maps_back_onto_the_global_tensors(size, data):
    """A local tensor that fuses a block of each of two global ones, along any axis."""
    size, axis = tuple(size), data.draw(st.integers(0, len(size) - 1))
    shape = tuple(extent + 2 for extent in size)
    wholes = {"a": torch.arange(math.prod(shape)).view(shape), "b": -1 - torch.arange(math.prod(shape)).view(shape)}
    second = tuple(size[axis] * (index == axis) for index in range(len(size)))
    boxes = Box("a", shape, (1,) * len(size), size, (0,) * len(size)), Box("b", shape, (2,) * len(size), size, second)
    local = torch.cat([wholes[box.name][slices(box.offset, box.size)] for box in boxes], axis)
    start = data.draw(st.integers(0, local.numel() - 1))
    flat = local.flatten()[start : data.draw(st.integers(start + 1, local.numel()))]

    views = list(flat_views(boxes, tuple(local.shape), start, flat))
    assert sorted(value for _, view in views for value in view.flatten().tolist()) == sorted(flat.tolist())
    assert all(torch.equal(view, wholes[box.name][slices(box.offset, box.size)]) for box, view in views)
