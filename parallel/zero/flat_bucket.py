"""The layout of a bucket: weights end to end in one flat buffer, of which each data-parallel rank owns a slice."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from stillhouse.parallel.boxes import Box, flat_views
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight

ALIGNMENT = 64  # elements; cuBLAS picks slower kernels for unaligned operands


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class BucketKind(NamedTuple):
    """What the weights of one bucket have in common.

    Replicas must sit at equal offsets of equal buckets: with three or more ranks, a reduction's rounding depends on
    the offset, and the copies would drift apart.
    """

    replica_ranks: tuple[int, ...]
    partial_grad: bool
    reused: bool
    is_expert: bool
    trainable: bool
    is_packed: bool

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
        )


class Overlap(NamedTuple):
    """The elements of one weight that lie in this rank's slice."""

    in_weight: slice  # of the flattened weight
    in_slice: slice


class FlatBucket(ABC):
    """Weights of one kind. The slices are equal, and are cut with no regard for where a weight begins."""

    def __init__(self, weights: list[Weight], mesh: Mesh) -> None:
        self.weights = weights
        self.kind = BucketKind.of(weights[0])
        self.dp = weights[0].dp_group(mesh)
        self.replicas = weights[0].replicas
        aligned_sizes = [_round_up(weight.stored_numel, ALIGNMENT) for weight in weights]
        self._starts = dict(zip(weights, accumulate(aligned_sizes, initial=0), strict=False))
        self.numel = _round_up(sum(aligned_sizes), ALIGNMENT * self.dp.size)
        self.slice_numel = self.numel // self.dp.size
        self.local_slice = slice(self.dp.index * self.slice_numel, (self.dp.index + 1) * self.slice_numel)

    @property
    @abstractmethod
    def local_data(self) -> Tensor:
        """This rank's slice of the weights, as the model computes with them."""

    @property
    @abstractmethod
    def local_grad(self) -> Tensor:
        """This rank's slice of the gradient, in fp32. At the end of a step it is the sum over all ranks."""

    @abstractmethod
    def after_update(self) -> None:
        """The optimizer has written `local_data`."""

    @property
    def sums_replicas(self) -> bool:
        """Whether other tensor-parallel ranks or stages hold these weights too, each with a part of the gradient."""
        return self.kind.partial_grad

    def part_of(self, whole: Tensor, weight: Weight) -> Tensor:
        """`weight`'s view of a tensor that is laid out like the whole bucket. A packed weight stays flat."""
        start = self._starts[weight]
        flat = whole[start : start + weight.stored_numel]
        return flat if self.kind.is_packed else flat.view(weight.shape)

    def overlap(self, weight: Weight) -> Overlap | None:
        weight_start = self._starts[weight]
        slice_start = self.local_slice.start
        start = max(weight_start, slice_start)
        stop = min(weight_start + weight.stored_numel, self.local_slice.stop)
        if start >= stop:
            return None
        return Overlap(slice(start - weight_start, stop - weight_start), slice(start - slice_start, stop - slice_start))

    def weight_views(self, local: Tensor, weight: Weight) -> Iterator[tuple[Box, Tensor]]:
        """`weight`'s boxes in a tensor that is laid out like this rank's slice, with their views."""
        overlap = self.overlap(weight)
        if overlap is not None:
            yield from flat_views(weight.boxes, weight.shape, overlap.in_weight.start, local[overlap.in_slice])

    def local_views(self, local: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """The boxes in a tensor that is laid out like this rank's slice, such as an Adam moment, with their views."""
        for weight in self.weights:
            yield from self.weight_views(local, weight)
