"""Flat weight and gradient buffers, and their ZeRO-1 exchange (Rajbhandari et al., 2019, arXiv:1910.02054).

This is the communication of Megatron's distributed optimizer. Every data-parallel rank holds all of a bucket's weights
and gradients, but owns only one slice of it: it keeps optimizer state for that slice, and updates no other. In a step:

1. Each rank accumulates its own micro-batches' gradients in the whole bucket, in fp32.
2. A reduce-scatter leaves each rank the sum for its slice. It overlaps with the rest of backward.
3. Each rank updates its slice.
4. An all-gather gives every rank all new weights. It overlaps with the next forward pass, which waits bucket by bucket.

Weights that ZeRO-3 has sharded come with buckets of their own, which `stage3.py` reduces in each backward pass.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight, no_hook
from stillhouse.parallel.zero.buckets import FlatBucket, ReplicatedBucket, group_by_kind
from stillhouse.parallel.zero.stage3 import buckets_of

BUCKET_ELEMENTS = 40_000_000  # large enough to fill a link, small enough that the first is ready early


def _cut_by_size(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    members: list[Weight] = []
    for weight in weights:
        members.append(weight)
        if sum(member.numel for member in members) >= BUCKET_ELEMENTS:
            yield members
            members = []
    if members:
        yield members


def bucket_members(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Returns the trainable weights that are held whole, grouped into buckets."""
    by_kind = group_by_kind(weight for weight in weights if weight.trainable and weight.shard is None)
    # Sorted, so that ranks which share several kinds sum them in one order.
    return [members for kind in sorted(by_kind) for members in _cut_by_size(by_kind[kind])]


class GradientBuffers:
    """Gives this rank's trainable weights their storage, and reduces their gradients while backward still runs.

    Two kinds of bucket are deferred until backward has ended: those with replicas, whose all-reduce blocks, and those
    with a reused weight, whose hook cannot tell which of its gradients is the last. Beside ZeRO-3's buckets all are
    deferred, so that the order of the two kinds of transfer cannot differ between ranks.
    """

    def __init__(self, weights: Sequence[Weight], mesh: Mesh, dtype: torch.dtype) -> None:
        sharded = buckets_of(weight for weight in weights if weight.trainable)
        self._sharded = sorted(sharded, key=lambda bucket: bucket.kind)  # as `bucket_members` does
        is_zero_3 = any(weight.shard is not None for weight in weights)
        self._overlapped: list[ReplicatedBucket] = []
        self._deferred: list[ReplicatedBucket] = []
        for members in bucket_members(weights):
            bucket = ReplicatedBucket(members, mesh, dtype)
            if bucket.replicas.size > 1 or members[0].reused or is_zero_3:
                self._deferred.append(bucket)
            else:
                self._overlapped.append(bucket)
        self._overlapped.sort(key=lambda bucket: weights.index(bucket.weights[0]))
        self._whole = self._deferred + self._overlapped  # in the order that a forward pass needs them
        self.buckets: list[FlatBucket] = [*self._whole, *self._sharded]
        self._bucket_of = {weight: bucket for bucket in self._overlapped for weight in bucket.weights}
        self._unreduced: list[ReplicatedBucket] = []  # of the overlapped ones, in this step

    def begin_pass(self, accumulate: bool = False) -> None:
        """Clears the gradient before some micro-batches or, with `accumulate`, keeps the last reduced one.

        Only the owner's slice on the first replica keeps it, so that the next reduction adds it in once.
        """
        for bucket in self.buckets:
            keeps_slice = accumulate and not (bucket.sums_replicas and bucket.replicas.index > 0)
            if not keeps_slice:
                bucket.local_grad.zero_()
        for bucket in self._whole:
            bucket.grad[: bucket.local_slice.start].zero_()
            bucket.grad[bucket.local_slice.stop :].zero_()
            bucket.unfinished = len(bucket.weights)
        # A hook that never fired, as in a step that was cut short or did not use its weight, must not fire early now.
        for weight in self._bucket_of:
            weight.after_grad = no_hook
        self._unreduced = list(self._overlapped)

    def expect_last_gradients(self, weights: Sequence[Weight]) -> None:
        """Notes that gradient accumulation ends for these weights with the next backward pass."""
        for weight in weights:
            if weight in self._bucket_of:
                weight.after_grad = partial(self._after_last_grad, weight)

    def _after_last_grad(self, weight: Weight) -> None:
        weight.after_grad = no_hook
        self._bucket_of[weight].unfinished -= 1
        # Strictly from the last bucket to the first, since a rank with no samples has no other order to go by.
        while self._unreduced and self._unreduced[-1].unfinished == 0:
            self._unreduced.pop().start_reduce()

    def finish_pass(self) -> None:
        """Reduces the remaining buckets. Afterwards each one's local slice holds the whole gradient."""
        while self._unreduced:
            self._unreduced.pop().start_reduce()
        for sharded in self._sharded:
            if sharded.sums_replicas:
                all_reduce(sharded.local_grad, sharded.replicas)
        for bucket in self._deferred:
            bucket.start_reduce()
        self.wait()

    def wait(self) -> None:
        for bucket in self._whole:
            bucket.wait()
