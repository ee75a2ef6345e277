"""Buckets: weights that lie end to end in one flat buffer, of which each data-parallel rank owns a slice.

Under ZeRO-1 a rank holds the whole bucket, and `buffers.py` says when its transfers start. Under ZeRO-3 it keeps only
its slice, and `stage3.py` says when the rest is gathered.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.boxes import Box, flat_views
from stillhouse.parallel.collectives import all_gather_into, all_reduce, reduce_scatter_into
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight

ALIGNMENT = 64  # elements; cuBLAS picks slower kernels for unaligned operands


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class BucketKind(NamedTuple):
    """Lists the properties that the weights of one bucket have in common.

    Replicas must sit at equal offsets of equal buckets: with three or more ranks, a reduction's rounding depends on
    the offset, and the copies would drift apart.
    """

    replica_ranks: tuple[int, ...]
    partial_grad: bool
    reused: bool
    is_expert: bool
    trainable: bool
    is_packed: bool
    is_rounded: bool

    @staticmethod
    def of(weight: Weight) -> "BucketKind":
        is_replicated = weight.trainable and weight.replicas.size > 1  # frozen copies cannot drift
        return BucketKind(
            replica_ranks=weight.replicas.ranks if is_replicated else (),
            partial_grad=is_replicated and weight.partial_grad,
            reused=weight.reused,
            is_expert=weight.is_expert,
            trainable=weight.trainable,
            is_packed=weight.packed_bytes > 0,
            is_rounded=weight.trainable and weight.is_rounded,
        )


def group_by_kind(weights: Iterable[Weight]) -> dict[BucketKind, list[Weight]]:
    by_kind: dict[BucketKind, list[Weight]] = {}
    for weight in weights:
        by_kind.setdefault(BucketKind.of(weight), []).append(weight)
    return by_kind


class FlatBucket:
    """Holds weights of one kind. Its slices are equal, and are cut with no regard for where a weight begins."""

    local_data: Tensor  # this rank's slice of the weights, as the model computes with them
    local_grad: Tensor  # its slice of the gradient, in fp32. At the end of a step it is the sum over all ranks

    def __init__(self, weights: list[Weight], mesh: Mesh) -> None:
        self.weights = weights
        self.kind = BucketKind.of(weights[0])
        self.dp = weights[0].dp_group(mesh)
        self.replicas = weights[0].replicas
        self.sums_replicas = self.kind.partial_grad  # each of `replicas` has only a part of the gradient
        aligned_sizes = [_round_up(weight.stored_numel, ALIGNMENT) for weight in weights]
        self._starts = dict(zip(weights, accumulate(aligned_sizes, initial=0), strict=False))
        self.numel = _round_up(sum(aligned_sizes), ALIGNMENT * self.dp.size)
        self.slice_numel = self.numel // self.dp.size
        self.local_slice = slice(self.dp.index * self.slice_numel, (self.dp.index + 1) * self.slice_numel)

    def after_update(self) -> None:
        """Tells the bucket that the optimizer has written `local_data`. Under ZeRO-3, the next pass gathers it."""

    def part_of(self, whole: Tensor, weight: Weight) -> Tensor:
        """Returns `weight`'s view of a tensor that is laid out like the whole bucket. A packed weight stays flat."""
        start = self._starts[weight]
        flat = whole[start : start + weight.stored_numel]
        return flat if self.kind.is_packed else flat.view(weight.shape)

    def local_range(self, weight: Weight) -> range:
        """Returns the elements of the flattened `weight` that lie in this rank's slice."""
        start = self._starts[weight]
        return range(max(0, self.local_slice.start - start), min(weight.stored_numel, self.local_slice.stop - start))

    def local_part(self, local: Tensor, weight: Weight) -> Tensor:
        """Returns the elements of `local_range` in a tensor that is laid out like this rank's slice."""
        elements = self.local_range(weight)
        start = self._starts[weight] + elements.start - self.local_slice.start
        return local[start : start + len(elements)]

    def weight_views(self, local: Tensor, weight: Weight) -> Iterator[tuple[Box, Tensor]]:
        """Yields `weight`'s boxes in a tensor that is laid out like this rank's slice, with their views."""
        if elements := self.local_range(weight):
            yield from flat_views(weight.boxes, weight.shape, elements.start, self.local_part(local, weight))

    def local_views(self, local: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """Yields all boxes in a tensor that is laid out like this rank's slice, such as the master weights."""
        for weight in self.weights:
            yield from self.weight_views(local, weight)


class ReplicatedBucket(FlatBucket):
    """Holds all of its weights and gradients on every data-parallel rank, for ZeRO-1."""

    def __init__(self, weights: list[Weight], mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__(weights, mesh)
        self.data = torch.zeros(self.numel, dtype=dtype, device=mesh.device)
        self.grad = torch.zeros_like(self.data, dtype=torch.float32)
        self.local_data = self.data[self.local_slice]
        self.local_grad = self.grad[self.local_slice]
        self.unfinished = 0  # weights whose last gradient of the step is still to come
        self._transfer: dist.Work | None = None
        for weight in weights:
            weight.data = self.part_of(self.data, weight)
            weight.grad = self.part_of(self.grad, weight)
            weight.before_read = self.wait

    def start_reduce(self) -> None:
        """Starts the reduce-scatter. After `wait`, `local_grad` is the ranks' sum, and the rest of `grad` is stale."""
        self.wait()
        if self.sums_replicas:
            all_reduce(self.grad, self.replicas)
        if self.dp.size > 1:
            self._transfer = reduce_scatter_into(self.local_grad, self.grad, group=self.dp.handle, async_op=True)

    def after_update(self) -> None:
        """Starts the all-gather. After `wait`, each slice of `data` holds what its owner has written there."""
        if self.dp.size > 1:
            self._transfer = all_gather_into(self.data, self.local_data, group=self.dp.handle, async_op=True)

    def wait(self) -> None:
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None


class ShardedBucket(FlatBucket):
    """Keeps only this rank's slice of the weights and of their gradient, for ZeRO-3.

    Every rank of `dp` must make the same calls. The bucket takes no memory until its weights are loaded.
    """

    def __init__(self, weights: list[Weight], mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__(weights, mesh)
        self._device = mesh.device
        self._dtype = torch.uint8 if self.kind.is_packed else dtype
        self._whole: Tensor | None = None  # [numel], from `start_gather` until `free`
        self._whole_grad: Tensor | None = None  # [numel], from the first gradient until `finish_reduce`
        self._gather: dist.Work | None = None
        self._reduce: dist.Work | None = None

    @cached_property
    def local_data(self) -> Tensor:  # type: ignore[override]
        return torch.zeros(self.slice_numel, dtype=self._dtype, device=self._device)

    @cached_property
    def local_grad(self) -> Tensor:  # type: ignore[override]
        return torch.zeros(self.slice_numel, dtype=torch.float32, device=self._device)

    def start_gather(self) -> None:
        """Starts the all-gather, unless the weights are here already or on their way."""
        if self._whole is None:
            self._whole = self.local_data.new_empty(self.numel)
            self._gather = all_gather_into(self._whole, self.local_data, group=self.dp.handle, async_op=True)

    def _finish_gather(self) -> None:
        if self._gather is not None:
            self._gather.wait()
            self._gather = None

    def whole(self) -> Tensor:
        """Returns all ranks' slices of the weights, `[numel]`."""
        self.start_gather()
        self._finish_gather()
        assert self._whole is not None
        return self._whole

    def free(self) -> None:
        self._finish_gather()
        self._whole = None

    def whole_grad(self) -> Tensor:
        """Returns the buffer in which one backward pass adds up this rank's gradient, `[numel]`."""
        self.finish_reduce()
        if self._whole_grad is None:
            self._whole_grad = torch.zeros(self.numel, dtype=torch.float32, device=self._device)
        return self._whole_grad

    def start_reduce(self) -> None:
        """Starts the reduce-scatter. A rank with no gradient, as for a vision encoder without images, gives zeros."""
        grad = self.whole_grad()
        self._reduce = reduce_scatter_into(grad[self.local_slice], grad, group=self.dp.handle, async_op=True)

    def finish_reduce(self) -> None:
        """Adds the ranks' sum to `local_grad`, and frees the whole gradient."""
        if self._reduce is None:
            return
        assert self._whole_grad is not None
        self._reduce.wait()
        self._reduce = None
        self.local_grad.add_(self._whole_grad[self.local_slice])
        self._whole_grad = None
