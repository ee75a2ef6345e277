"""Spreads a step's samples over data-parallel ranks, and packs each rank's into micro-batches."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.dataset import Samples
from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.device import use_device
from stillhouse.core.model.batch import MicroBatch, joined, pack_documents, pack_ids, place
from stillhouse.core.model.pack import Image
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")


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


class Ahead(Generic[T]):
    """Prepares a step's samples on a thread of its own, while the step before runs."""

    def __init__(self, prepare: Callable[[Any, Sequence[int]], T], device: torch.device) -> None:
        self._prepare = prepare
        self._thread = ThreadPoolExecutor(1, initializer=use_device, initargs=(device,))
        self._next: tuple[Samples, list[int], Future[T]] | None = None

    def start(self, dataset: Samples, samples: Sequence[int]) -> None:
        self._next = dataset, list(samples), self._thread.submit(self._prepare, dataset, samples)

    def discard(self) -> None:
        self._next = None

    def take(self, dataset: Samples, samples: Sequence[int]) -> T:
        """What was started for these samples, or else it is prepared now."""
        if self._next is None or self._next[0] is not dataset or self._next[1] != list(samples):
            return self._thread.submit(self._prepare, dataset, samples).result()
        started, self._next = self._next[2], None
        return started.result()


@dataclass
class Planner:
    """Every rank works out the same plan, so none has to be sent."""

    mesh: Mesh
    budget: int  # tokens per micro-batch; 0 gives each sample its own
    by_stage: bool = True  # the first stage alone reads ids, and the last alone reads targets
    read_pixels: Callable[[Image], Tensor] | None = None

    def shares(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        return spread(samples, dataset.lengths, self.mesh.dp.size)

    def packs(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        """The samples of each of this rank's micro-batches. Ranks that share experts all get as many."""
        ep, first = self.mesh.ep, self.mesh.dp.index - self.mesh.ep.index
        peers = [
            pack(share, dataset.lengths, self.budget)
            for share in self.shares(dataset, samples)[first : first + ep.size]
        ]
        return peers[ep.index] + [[]] * (max(map(len, peers)) - len(peers[ep.index]))

    @cached_property
    def _ahead(self) -> Ahead[list[MicroBatch]]:
        return Ahead(
            lambda data, samples: [self._build(data, own) for own in self.packs(data, samples)], self.mesh.device
        )

    def resize(self, budget: int) -> None:
        self.budget = budget
        self._ahead.discard()

    def prefetch(self, dataset: Samples, samples: Sequence[int]) -> None:
        self._ahead.start(dataset, samples)

    def micro_batches(self, dataset: Samples, samples: Sequence[int]) -> list[MicroBatch]:
        return self._ahead.take(dataset, samples)

    def _build(self, dataset: Samples, samples: list[int]) -> MicroBatch:
        mesh, images = self.mesh, list(map(dataset.images, samples))
        packed = pack_documents(dataset.lengths[samples].tolist(), mesh, images, self.read_pixels)
        batch = MicroBatch(samples, packed, target_counts=dataset.target_counts[samples].tolist())
        if mesh.pp.index == 0 or not self.by_stage:
            batch.ids = pack_ids([dataset.ids(sample) for sample in samples], packed, mesh)
        if mesh.is_last_stage or not self.by_stage:
            labels = joined(dataset.labels(sample) for sample in samples)
            targets = np.flatnonzero(labels != NO_TARGET)
            batch.target_rows, batch.labels = place(targets - 1, mesh), place(labels[targets], mesh)
        return batch
