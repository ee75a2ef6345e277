"""Spreads a micro-batch's targets evenly over the context-parallel ranks, which each run the head on their share.

Targets come in runs: after a long prompt, the last rank's tokens may hold them all.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from torch import Tensor

from stillhouse.parallel.collectives import all_to_all
from stillhouse.parallel.groups import Group, split_evenly


def _common(first: range, second: range) -> int:
    return max(0, min(first.stop, second.stop) - max(first.start, second.start))


@dataclass(frozen=True)
class TargetShare:
    """Targets are numbered in the order of the pack. The default is for a pack that is not split."""

    cp: Group = field(default_factory=Group)
    held: tuple[range, ...] = ()  # by rank: the targets whose hidden states its tokens give
    scored: tuple[range, ...] = ()  # by rank: those for which it runs the head

    @staticmethod
    def of(target_rows: np.ndarray, tokens: int, cp: Group) -> "TargetShare":
        """`target_rows` are rows of a pack of `tokens` tokens, in rising order."""
        bounds = np.searchsorted(target_rows, np.arange(cp.size + 1) * (tokens // cp.size)).tolist()
        held = tuple(range(start, stop) for start, stop in pairwise(bounds))
        return TargetShare(cp, held, scored=tuple(split_evenly(len(target_rows), cp.size)))

    @property
    def is_split(self) -> bool:
        return self.cp.size > 1

    @property
    def rows(self) -> slice:
        """This rank's share of any `[targets, ...]`."""
        if not self.is_split:
            return slice(None)
        local = self.scored[self.cp.index]
        return slice(local.start, local.stop)

    def _move(self, values: Tensor, before: tuple[range, ...], after: tuple[range, ...]) -> Tensor:
        if not self.is_split or not self.scored[0]:  # the first share is empty only if all are
            return values
        send_counts = [_common(before[self.cp.index], share) for share in after]
        receive_counts = [_common(share, after[self.cp.index]) for share in before]
        return all_to_all(values, send_counts, receive_counts, self.cp)

    def to_head(self, values: Tensor) -> Tensor:
        """From the rows of the targets among this rank's tokens to those of its share."""
        return self._move(values, self.held, self.scored)

    def from_head(self, values: Tensor) -> Tensor:
        return self._move(values, self.scored, self.held)

    def gather(self, values: Tensor) -> Tensor:
        """From the rows of this rank's share to `[targets, ...]`, on every rank."""
        if not self.is_split or not self.scored[0]:
            return values
        copies = values.repeat(self.cp.size, *[1] * (values.ndim - 1))
        return all_to_all(copies, [len(values)] * self.cp.size, [len(share) for share in self.scored], self.cp)
