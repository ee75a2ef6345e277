"""Named tensors whose boxes lie in the host memory of several ranks, brought to the ranks that will write them."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.core.checkpoint.tensors import MadePiece, StoredTensor, Tensors
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Group

Snapshot = list[tuple[Box, Tensor]]  # one rank's boxes, each with a contiguous copy on the host


class ScatteredTensors:
    """Every rank makes one and calls `collect`. A rank can then read those of `tensors` that were sent to it."""

    def __init__(self, snapshot: Snapshot, dtype: torch.dtype, ranks: Group) -> None:
        self._dtype = dtype
        self._ranks = ranks
        # Both by the holder's rank and the box's number there.
        self._values = {(ranks.index, number): values for number, (_, values) in enumerate(snapshot)}
        listed = gather_objects([box for box, _ in snapshot], ranks)
        self._boxes = {(rank, number): box for rank, boxes in enumerate(listed) for number, box in enumerate(boxes)}
        pieces: dict[str, list[MadePiece]] = {}
        for key, box in self._boxes.items():
            pieces.setdefault(box.name, []).append(
                MadePiece(partial(self._values.__getitem__, key), box.offset, box.size)
            )
        shapes = {box.name: box.global_shape for box in self._boxes.values()}
        self.tensors: Tensors = {name: StoredTensor(shapes[name], dtype, tuple(own)) for name, own in pieces.items()}

    def collect(self, writers: Mapping[str, int]) -> None:
        """Sends each box to the rank that `writers` gives for its name. All ranks go through the boxes in one order."""
        ranks = self._ranks
        transfers = []
        for (holder, number), box in self._boxes.items():
            writer = writers[box.name]
            if holder == ranks.index != writer:
                transfers.append(dist.isend(self._values[holder, number], ranks.ranks[writer], ranks.handle))
            elif writer == ranks.index != holder:
                self._values[holder, number] = torch.empty(box.size, dtype=self._dtype)
                transfers.append(dist.irecv(self._values[holder, number], ranks.ranks[holder], ranks.handle))
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
