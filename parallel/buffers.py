"""Flat weight and gradient buffers, and their ZeRO-1 exchange between data-parallel ranks."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box, flat_views
from stillhouse.parallel.collectives import all_gather_into, all_reduce, reduce_scatter_into
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight

BUCKET_ELEMENTS = 40_000_000  # large enough to fill a link, small enough that the first is ready early
ALIGNMENT = 64  # elements; cuBLAS picks slower kernels for unaligned operands


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Bucket:
    """Weights with the same replicas, end to end. Each data-parallel rank owns an equal slice."""

    def __init__(self, weights: list[Weight], mesh: Mesh, dtype: torch.dtype) -> None:
        self.weights, self.dp, self.replicas = weights, weights[0].data_ranks(mesh), weights[0].replicas
        *self.starts, used = accumulate((_round_up(weight.numel, ALIGNMENT) for weight in weights), initial=0)
        share = _round_up(used, ALIGNMENT * self.dp.size) // self.dp.size
        self.owned = slice(self.dp.index * share, (self.dp.index + 1) * share)
        self.data = torch.zeros(share * self.dp.size, dtype=dtype, device=mesh.device)
        self.grad = torch.zeros_like(self.data, dtype=torch.float32)
        self.unfinished = 0  # weights whose last gradient of the step is still to come
        self._transfer: Any = None
        for weight, start in zip(weights, self.starts, strict=True):
            weight.data = self.data[start : start + weight.numel].view(weight.shape)
            weight.grad = self.grad[start : start + weight.numel].view(weight.shape)
            weight.before_read = self.wait

    @property
    def sums_replicas(self) -> bool:
        return self.weights[0].partial_grad and self.replicas.size > 1

    def start_reduce(self) -> None:
        self.wait()
        if self.sums_replicas:
            all_reduce(self.grad, self.replicas)
        if self.dp.size > 1:
            self._transfer = reduce_scatter_into(self.grad[self.owned], self.grad, group=self.dp.handle, async_op=True)

    def start_gather(self) -> None:
        if self.dp.size > 1:
            self._transfer = all_gather_into(self.data, self.data[self.owned], group=self.dp.handle, async_op=True)

    def wait(self) -> None:
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None

    def owned_views(self, owned: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """The boxes in a tensor that is laid out like this rank's slice, with their views."""
        for weight, start in zip(self.weights, self.starts, strict=True):
            first, last = max(start, self.owned.start), min(start + weight.numel, self.owned.stop)
            if first < last:
                flat = owned[first - self.owned.start : last - self.owned.start]
                yield from flat_views(weight.boxes, weight.shape, first - start, flat)


def _fill_buckets(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    bucket: list[Weight] = []
    for weight in weights:
        bucket.append(weight)
        if sum(member.numel for member in bucket) >= BUCKET_ELEMENTS:
            yield bucket
            bucket = []
    if bucket:
        yield bucket


def bucket_members(weights: Sequence[Weight]) -> list[list[Weight]]:
    # Replicas must sit at equal offsets of equal buckets: with three or more ranks, a reduction's
    # rounding depends on the offset, and the copies would drift apart.
    kinds: dict[Any, list[Weight]] = {}
    for weight in weights:
        shared = (weight.replicas.ranks, weight.partial_grad) if weight.replicas.size > 1 else ((), False)
        if weight.trainable:
            kinds.setdefault((*shared, weight.reused, weight.is_expert), []).append(weight)
    # Sorted, so that ranks which share several kinds sum them in one order.
    return [members for kind in sorted(kinds) for members in _fill_buckets(kinds[kind])]


class GradientBuffers:
    """Gives trainable weights their storage, and reduces their gradients while backward still runs."""

    def __init__(self, weights: Sequence[Weight], mesh: Mesh, dtype: torch.dtype) -> None:
        self._early: list[Bucket] = []
        self._late: list[Bucket] = []
        for members in bucket_members(weights):
            waits = members[0].replicas.size > 1 or members[0].reused
            (self._late if waits else self._early).append(Bucket(members, mesh, dtype))
        self._early.sort(key=lambda bucket: list(weights).index(bucket.weights[0]))
        self.buckets = self._late + self._early  # in the order that a forward pass needs them
        self._bucket_of = {weight: bucket for bucket in self._early for weight in bucket.weights}
        self._queue: list[Bucket] = []

    def begin_step(self) -> None:
        for bucket in self.buckets:
            bucket.grad.zero_()
            bucket.unfinished = len(bucket.weights)
        # A hook that never fired, as in a step that was cut short or did not use its weight, must not fire early now.
        for weight in self._bucket_of:
            weight.after_grad = lambda: None
        self._queue = list(self._early)

    def expect_last_gradients(self, weights: Sequence[Weight]) -> None:
        """Says that the next backward pass is these weights' last of the step."""
        for weight in weights:
            if weight in self._bucket_of:
                weight.after_grad = lambda weight=weight: self._finished(weight)  # type: ignore[misc]

    def _finished(self, weight: Weight) -> None:
        weight.after_grad = lambda: None
        self._bucket_of[weight].unfinished -= 1
        # Strictly from the last bucket to the first, since a rank with no samples has no other order to go by.
        while self._queue and self._queue[-1].unfinished == 0:
            self._queue.pop().start_reduce()

    def finish_step(self) -> None:
        """Afterwards each bucket's owned slice holds the step's whole gradient."""
        for bucket in (*reversed(self._queue), *self._late):
            bucket.start_reduce()
        self._queue = []
        self.wait()

    def wait(self) -> None:
        for bucket in self.buckets:
            bucket.wait()
