"""Spreads a step's samples over data-parallel ranks, and packs each rank's into micro-batches."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stillhouse.core.data.dataset import Samples
from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.model.batch import MicroBatch, pack_documents, pack_ids, place
from stillhouse.parallel.mesh import Mesh


def spread(samples: Sequence[int], lengths: np.ndarray, ranks: int) -> list[list[int]]:
    """Longest first, each to the rank that has the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for sample in sorted(samples, key=lambda sample: -lengths[sample]):
        load, rank = loads[0]
        shares[rank].append(sample)
        heapq.heapreplace(loads, (load + int(lengths[sample]), rank))
    return shares


def pack(samples: Sequence[int], lengths: np.ndarray, budget: int) -> list[list[int]]:
    """First fit. A sample is never split: one that exceeds the budget goes alone."""
    packs: list[list[int]] = []
    room: list[int] = []
    for sample in samples:
        length = int(lengths[sample])
        index = next((index for index, free in enumerate(room) if length <= free), len(packs))
        if index == len(packs):
            packs.append([])
            room.append(budget)
        packs[index].append(sample)
        room[index] -= length
    return packs


@dataclass(frozen=True)
class Planner:
    """Every rank works out the same plan, so none has to be sent."""

    mesh: Mesh
    budget: int  # tokens per micro-batch; 0 gives each sample its own
    by_stage: bool = True  # the first stage alone reads ids, and the last alone reads targets

    def shares(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        return spread(samples, dataset.lengths, self.mesh.dp.size)

    def packs(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        """The samples of each of this rank's micro-batches."""
        return pack(self.shares(dataset, samples)[self.mesh.dp.index], dataset.lengths, self.budget)

    def micro_batches(self, dataset: Samples, samples: Sequence[int]) -> list[MicroBatch]:
        return [self._build(dataset, members) for members in self.packs(dataset, samples)]

    def _build(self, dataset: Samples, samples: list[int]) -> MicroBatch:
        mesh = self.mesh
        batch = MicroBatch(samples, pack_documents(dataset.lengths[samples].tolist(), mesh))
        if mesh.pp.index == 0 or not self.by_stage:
            batch.ids = pack_ids([dataset.ids(sample) for sample in samples], batch.pack, mesh)
        if mesh.is_last_stage or not self.by_stage:
            labels = np.concatenate([dataset.labels(sample) for sample in samples])
            targets = np.flatnonzero(labels != NO_TARGET)
            batch.target_rows, batch.labels = place(targets - 1, mesh), place(labels[targets], mesh)
        return batch
