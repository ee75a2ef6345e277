"""Brings the boxes of sharded tensors from the ranks that hold them to the ranks that will write them."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.core.checkpoint.tensors import ComputedPiece, StoredTensor, Tensors
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

Snapshot = list[tuple[Box, Tensor]]  # one rank's boxes, each with a contiguous copy of its values on the host


class _BoxId(NamedTuple):
    holder: int  # the index of the rank whose snapshot has the box
    number: int  # its place in that snapshot


class ScatteredTensors:
    """Whole tensors whose boxes lie in the host memory of several ranks.

    Every rank makes one, and knows the names and shapes of all `tensors` from then on. After all have called
    `send_to_writers`, a rank can read the values of the tensors that it is the writer of.
    """

    def __init__(self, snapshot: Snapshot, ranks: Group) -> None:
        self._ranks = ranks

        # The values differ by rank: at first those of its snapshot, and later also those that it has received.
        self._local_values: dict[_BoxId, Tensor] = {}
        for number, (_, values) in enumerate(snapshot):
            self._local_values[_BoxId(ranks.index, number)] = values

        # The boxes of all ranks, the same and in the same order everywhere.
        self._boxes: dict[_BoxId, Box] = {}
        self._dtypes: dict[str, torch.dtype] = {}  # by the tensor's name
        local_boxes = [(box, values.dtype) for box, values in snapshot]
        for holder, boxes in enumerate(gather_objects(local_boxes, ranks)):
            for number, (box, dtype) in enumerate(boxes):
                self._boxes[_BoxId(holder, number)] = box
                self._dtypes[box.name] = dtype

        self.tensors = self._lazy_tensors()

    def _lazy_tensors(self) -> Tensors:
        shapes = {}
        pieces = defaultdict(list)
        for box_id, box in self._boxes.items():
            # The values are looked up when the piece is read, because they may not have arrived yet. The lookup
            # does not refer to `self`: with no reference cycle, the snapshot is freed as soon as it is written.
            look_up = partial(self._local_values.__getitem__, box_id)
            pieces[box.name].append(ComputedPiece(look_up, box.offset, box.size))
            shapes[box.name] = box.global_shape
        return {name: StoredTensor(shape, self._dtypes[name], tuple(pieces[name])) for name, shape in shapes.items()}

    def send_to_writers(self, writers: Mapping[str, int]) -> None:
        """Sends each box to the rank whose index `writers` gives for its tensor's name."""
        group = self._ranks
        transfers = []
        # All ranks go through the boxes in one order, so each send meets the receive that is meant for it.
        for box_id, box in self._boxes.items():
            holder = box_id.holder
            writer = writers[box.name]
            if holder == writer:
                continue
            if group.index == holder:
                transfers.append(dist.isend(self._local_values[box_id], group.ranks[writer], group.handle))
            elif group.index == writer:
                self._local_values[box_id] = torch.empty(box.size, dtype=self._dtypes[box.name])
                transfers.append(dist.irecv(self._local_values[box_id], group.ranks[holder], group.handle))
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
