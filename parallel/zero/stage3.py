"""ZeRO-3 (Rajbhandari et al., 2019, arXiv:1910.02054): weights and gradients are sharded over the data-parallel ranks.

A pass goes through units, such as layers, and each unit's weights lie in a few buckets. As a pass enters a unit:

1. The buckets of the unit that it has left are freed.
2. The all-gather of the next unit's starts, and runs beside this unit's matmuls.
3. In backward, the reduce-scatter of the gradient of the unit that it has left starts, and runs beside them too.

So a rank holds the whole weights of two units, and the whole gradients of two.

Collectives must come in one order on all ranks, whatever their data. So the order is taken from the pipeline schedule,
before anything runs, as a list of visits to units. A rank that skips a unit, as one without images skips the vision
encoder, makes that unit's collectives when it enters the next. Ranks with fewer micro-batches run empty ones.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.pipeline import Pass
from stillhouse.parallel.weight import Unit, Weight, no_hook
from stillhouse.parallel.zero.buckets import ShardedBucket, group_by_kind


@dataclass(frozen=True)
class WeightShard:
    """Implements `Shard`, as one weight's part of a sharded bucket."""

    weight: Weight
    bucket: ShardedBucket
    owner: "ShardedWeights"

    def gathered(self) -> Tensor:
        return self.bucket.part_of(self.owner.gathered(self.bucket), self.weight)

    def grad(self) -> Tensor:
        return self.bucket.part_of(self.owner.gradient(self.bucket), self.weight)

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        return self.bucket.weight_views(self.bucket.local_data, self.weight)

    @property
    def is_empty(self) -> bool:
        return not self.bucket.local_range(self.weight)

    def keep_part(self, stored: Tensor) -> None:
        if elements := self.bucket.local_range(self.weight):
            local = self.bucket.local_part(self.bucket.local_data, self.weight)
            local.copy_(stored.flatten()[elements.start : elements.stop])


class _Visit(NamedTuple):
    """A visit lasts from when a pass enters a unit until it leaves it."""

    number: int  # of the pass, among those that this rank runs
    unit: Unit
    reads: list[ShardedBucket]
    reduces: list[ShardedBucket]  # their gradients are reduced when the visit ends


def buckets_of(weights: Iterable[Weight]) -> list[ShardedBucket]:
    """Returns the buckets of the sharded ones among `weights`, each once."""
    return list(dict.fromkeys(weight.shard.bucket for weight in weights if isinstance(weight.shard, WeightShard)))


class ShardedWeights:
    """Shards the weights of `units`, which lists those of each of this rank's chunks, in order of use.

    `lowest_trained_chunk` is where backward stops. Every data-parallel rank must make the same calls.
    """

    def __init__(
        self, units: Mapping[int, Sequence[Unit]], lowest_trained_chunk: int, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        self.after_free: Callable[[], None] = no_hook  # called between two units, once the first one's memory is free
        self._units = units
        self._lowest_trained_chunk = lowest_trained_chunk
        self._ahead: deque[_Visit] = deque()
        self._current: _Visit | None = None
        self._pass_number = -1
        # Dicts serve as sets with an order, which is the same on every rank.
        self._gathered: dict[ShardedBucket, None] = {}
        self._unreduced: dict[ShardedBucket, None] = {}  # those with a whole gradient whose reduction has not started
        self._reducing: list[ShardedBucket] = []
        self._depth = {unit: depth for depth, unit in enumerate(chain.from_iterable(units.values()))}
        for unit in self._depth:
            unit.on_enter = self._enter
            sharded = [weight for weight in unit.weights if weight.dp_group(mesh).size > 1 and not weight.is_buffer]
            for members in group_by_kind(sharded).values():
                bucket = ShardedBucket(members, mesh, dtype)
                for weight in members:
                    weight.shard = WeightShard(weight, bucket, self)

    def _forward_visits(self, number: int, units: Sequence[Unit]) -> list[_Visit]:
        return [_Visit(number, unit, buckets_of([*unit.weights, *unit.borrowed]), reduces=[]) for unit in units]

    def _backward_visits(self, number: int, units: Sequence[Unit], is_lowest: bool) -> list[_Visit]:
        visits: list[_Visit] = []
        for forward in self._forward_visits(number, units):
            trained = [weight for weight in forward.unit.weights if weight.trainable]
            if trained or visits or not is_lowest:
                reads = forward.reads if forward.unit.is_read_in_backward else []
                visits.append(forward._replace(reads=reads, reduces=buckets_of(trained)))
        return visits[::-1]

    @contextmanager
    def schedule(self, passes: Sequence[Pass], unused: Collection[Unit] = ()) -> Iterator[None]:
        """Plans the transfers of `passes`, which the block runs in order under `one_pass`. No rank enters `unused`."""
        for number, work in enumerate(passes):
            units = [unit for unit in self._units[work.chunk] if unit not in unused]
            if work.backward:
                self._ahead += self._backward_visits(number, units, work.chunk == self._lowest_trained_chunk)
            else:
                self._ahead += self._forward_visits(number, units)
        self._pass_number = -1
        yield
        assert not self._ahead, "a pass of the schedule was not run"
        self._finish_reductions()

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        self._pass_number += 1
        self._advance()
        yield
        while self._current is not None:
            self._advance()

    def _enter(self, unit: Unit, inputs: Sequence[Tensor | None]) -> None:
        assert self._current is not None, "sharded weights are used only under `schedule` and `one_pass`"
        while self._current.unit is not unit:
            self._advance()
            assert self._current is not None, "a pass entered its units in another order than they were built in"
        # Autograd runs the newest node first, so it comes to an input's node once it is done with the unit.
        for tensor in inputs:
            if tensor is not None and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._leave_in_backward, unit))

    def _leave_in_backward(self, unit: Unit, grads: object) -> None:
        while self._current is not None and self._depth[self._current.unit] >= self._depth[unit]:
            self._advance()

    def _advance(self) -> None:
        """Moves on to the pass's next visit, or out of the pass. Prefetching goes on across passes."""
        left = self._current
        self._current = None
        if self._ahead and self._ahead[0].number == self._pass_number:
            self._current = self._ahead.popleft()
        wanted = list(self._current.reads) if self._current is not None else []
        if self._ahead:
            wanted += self._ahead[0].reads

        for bucket in self._gathered:
            if bucket not in wanted:
                bucket.free()
        if left is not None:
            self._finish_reductions()  # before anything else takes memory
            self.after_free()
        self._gathered = dict.fromkeys(wanted)
        for bucket in self._gathered:
            bucket.start_gather()

        # A gather is needed sooner than a reduction, so it starts first.
        if left is not None:
            self._start_reductions(left.reduces)
        if self._current is None:
            self._start_reductions(list(self._unreduced))

    def _start_reductions(self, buckets: list[ShardedBucket]) -> None:
        for bucket in buckets:
            bucket.start_reduce()
            self._unreduced.pop(bucket, None)
        self._reducing += buckets

    def _finish_reductions(self) -> None:
        for bucket in self._reducing:
            bucket.finish_reduce()
        self._reducing = []

    def gathered(self, bucket: ShardedBucket) -> Tensor:
        """Returns the bucket's whole weights. If the visit did not prefetch them, every rank gathers them now."""
        whole = bucket.whole()
        if self._current is None:  # between passes, the optimizer may change them
            bucket.free()
        else:
            self._gathered[bucket] = None
        return whole

    def gradient(self, bucket: ShardedBucket) -> Tensor:
        """Returns the bucket's whole gradient. It is reduced when its unit is left, or else at the end of the pass."""
        self._unreduced[bucket] = None
        return bucket.whole_grad()
