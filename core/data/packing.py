"""Spreads a step's samples over data-parallel ranks, and packs each rank's into micro-batches."""

import heapq
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import (
    Image,
    MicroBatch,
    TargetShare,
    concatenate_ints,
    pack_documents,
    pack_ids,
    to_mesh_device,
)
from stillhouse.core.utils.device import use_device
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")


def spread(items: Sequence[int], lengths: np.ndarray, ranks: int) -> list[list[int]]:
    """Returns each rank's items. They are dealt longest first, each to the rank with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]  # a heap
    for item in sorted(items, key=lambda item: -lengths[item]):
        load, rank = loads[0]
        shares[rank].append(item)
        heapq.heapreplace(loads, (load + int(lengths[item]), rank))
    return shares


class _SegmentTree:
    """Holds the free tokens of each pack, and finds the first pack with enough of them in log time.

    Node 1 is the root, node n has the children 2n and 2n + 1, and each holds the most room of any pack below it.
    """

    def __init__(self, packs: int, budget: int) -> None:
        self._first_leaf = 2 ** packs.bit_length()
        self._most = [budget] * (2 * self._first_leaf)

    def first_with(self, length: int) -> int:
        """Returns the first pack that takes `length` tokens. There must be one."""
        node = 1
        while node < self._first_leaf:
            node *= 2
            if self._most[node] < length:
                node += 1
        return node - self._first_leaf

    def take(self, index: int, length: int) -> None:
        node = self._first_leaf + index
        self._most[node] -= length
        while node > 1:
            node //= 2
            most = max(self._most[2 * node], self._most[2 * node + 1])
            if most == self._most[node]:
                break
            self._most[node] = most


def pack(items: Sequence[int], lengths: np.ndarray, budget: int) -> list[list[int]]:
    """Packs the items first-fit. An item is never split, so one that exceeds the budget goes alone."""
    packs: list[list[int]] = []
    room = _SegmentTree(len(items), budget)  # with the packs that are still to be opened, which are empty
    for item in items:
        length = int(lengths[item])
        index = room.first_with(length) if length <= budget else len(packs)
        if index == len(packs):
            packs.append([])
        packs[index].append(item)
        room.take(index, length)
    return packs


class Prefetcher(Generic[T]):
    """Runs `prepare(dataset, samples)` ahead of time, on one thread of its own, so that it needs no lock."""

    def __init__(self, prepare: Callable[[Any, Sequence[int]], T], device: torch.device) -> None:
        self._prepare = prepare
        self._thread = ThreadPoolExecutor(1, initializer=use_device, initargs=(device,))
        # A step with several teachers comes in as many parts. Each holds its dataset, whose id is thus not reused.
        self._started: dict[tuple[int, ...], tuple[Samples, Future[T]]] = {}

    def start(self, dataset: Samples, samples: Sequence[int]) -> None:
        """Starts preparing these samples, unless that has been started already."""
        key = (id(dataset), *samples)
        if key not in self._started:
            self._started[key] = (dataset, self._thread.submit(self._prepare, dataset, samples))

    def discard(self) -> None:
        self._started.clear()

    def take(self, dataset: Samples, samples: Sequence[int]) -> T:
        """Waits for the result for these samples, and starts it first if no one has."""
        self.start(dataset, samples)
        _, future = self._started.pop((id(dataset), *samples))
        return future.result()


@dataclass
class MicroBatcher:
    """Plans and builds a step's micro-batches. Every rank works out the same plan, so none has to be sent.

    A plan names each sample by its *step index*, its place in the step's list, since a step may hold a sample twice.
    """

    mesh: Mesh
    budget: int  # tokens per micro-batch, over all context-parallel ranks; 0 gives each sample its own
    by_stage: bool = True  # the first pipeline stage alone reads ids, and the last alone reads targets
    read_pixels: Callable[[Image], Tensor] | None = None
    # 2 for preference pairs. A row's samples go to one rank and, if they fit in one, side by side in one micro-batch.
    samples_per_row: int = 1
    # The ranks of dp × cp that share a collective in every layer. Empty micro-batches make their counts equal.
    lockstep: Group = field(default_factory=Group)

    def _row_lengths(self, dataset: Samples, samples: Sequence[int]) -> np.ndarray:
        return dataset.lengths[list(samples)].reshape(-1, self.samples_per_row).sum(1)

    def shares(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        """Returns the step indices of each data-parallel rank. They do not depend on the budget."""
        row_lengths = self._row_lengths(dataset, samples)
        step_indices = np.arange(len(samples)).reshape(-1, self.samples_per_row)  # [rows, samples in a row]
        row_shares = spread(range(len(row_lengths)), row_lengths, self.mesh.dp.size)
        return [step_indices[rows].ravel().tolist() for rows in row_shares]

    def splits_a_row(self, dataset: Samples, samples: Sequence[int]) -> bool:
        """Returns whether any rank has a row whose samples may be in different micro-batches."""
        return self.samples_per_row > 1 and bool((self._row_lengths(dataset, samples) > self.budget).any())

    def _pack_share(self, share: list[int], lengths: np.ndarray) -> list[list[int]]:
        """Returns the step indices in each micro-batch of one rank's share. `lengths` is by step index."""
        units: list[list[int]] = []  # step indices that stay together
        for first in range(0, len(share), self.samples_per_row):
            indices = share[first : first + self.samples_per_row]
            if lengths[indices].sum() <= self.budget:
                units.append(indices)
            else:
                units.extend([index] for index in indices)
        unit_lengths = np.array([lengths[unit].sum() for unit in units])
        packs = pack(range(len(units)), unit_lengths, self.budget)
        return [[index for unit in members for index in units[unit]] for members in packs]

    def plan(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        """Returns the step indices of each of this rank's micro-batches."""
        cp = self.mesh.cp.size
        peers = math.lcm(self.lockstep.size, cp) // cp  # the data-parallel ranks that must keep in step
        lengths = dataset.lengths[list(samples)]
        peer_index = self.mesh.dp.index % peers
        first_peer = self.mesh.dp.index - peer_index
        peer_shares = self.shares(dataset, samples)[first_peer : first_peer + peers]
        peer_plans = [self._pack_share(share, lengths) for share in peer_shares]
        local_plan = peer_plans[peer_index]
        return local_plan + [[] for _ in range(max(map(len, peer_plans)) - len(local_plan))]

    @cached_property
    def _prefetcher(self) -> Prefetcher[list[MicroBatch]]:
        return Prefetcher(self._build_all, self.mesh.device)

    def resize(self, budget: int) -> None:
        self.budget = budget
        self._prefetcher.discard()

    def prefetch(self, dataset: Samples, samples: Sequence[int]) -> None:
        self._prefetcher.start(dataset, samples)

    def micro_batches(self, dataset: Samples, samples: Sequence[int]) -> list[MicroBatch]:
        """Returns this rank's micro-batches of a step."""
        return self._prefetcher.take(dataset, samples)

    def _build_all(self, dataset: Samples, samples: Sequence[int]) -> list[MicroBatch]:
        plan = self.plan(dataset, samples)
        return [self._build(dataset, [samples[index] for index in indices], indices) for indices in plan]

    def _build(self, dataset: Samples, samples: list[int], step_indices: list[int]) -> MicroBatch:
        mesh = self.mesh
        images = [dataset.images(sample) for sample in samples]
        packed = pack_documents(dataset.lengths[samples].tolist(), mesh, images, self.read_pixels, is_split=True)
        ids = None
        if mesh.pp.index == 0 or not self.by_stage:
            ids = pack_ids([dataset.ids(sample) for sample in samples], packed, mesh)
        target_rows = None
        target_labels = None
        share = TargetShare()
        if mesh.is_last_stage or not self.by_stage:
            labels = concatenate_ints(dataset.labels(sample) for sample in samples)
            targets = np.flatnonzero(labels != NO_TARGET)
            rows = targets - 1  # a token is predicted from the position before it
            share = TargetShare.of(rows, sum(packed.lengths), mesh.cp)
            held = share.held[mesh.cp.index]
            target_rows = to_mesh_device(rows[held.start : held.stop] - packed.local_rows.start, mesh)
            target_labels = to_mesh_device(labels[targets], mesh)
        target_counts = dataset.target_counts[samples].tolist()
        return MicroBatch(samples, packed, ids, target_rows, target_labels, target_counts, step_indices, share)
