"""How sequences with common prefixes lie in one pack, so that each shared token is computed once.

Each sequence adds only the tokens after those that it shares with the sequence before it. They are stored in one piece,
a *chain*. A chain's *branch* is the chain after all the tokens that lead up to it. A token's position is its depth.

    sequences          the pack               the branches
    a b c d            a b c d  e f  g        a b c d
    a b e f            -------  ---  -        a b e f
    a b e g            three chains           a b e g

Norms, projections and MLPs run on the pack. Only a token mixer needs the branches: see `attention/branches.py`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.utils.device import to_device
from stillhouse.kernels.documents import Documents, Queries
from stillhouse.kernels.gather import Gather


@dataclass
class _Chain:
    prefix: np.ndarray  # the rows of the tokens that lead up to it
    start: int  # its first row
    length: int

    def branch(self, reach: int | None) -> np.ndarray:
        """Returns the rows of its branch, as far back as a mixer that sees `reach` earlier tokens looks."""
        first = 0 if reach is None else max(0, len(self.prefix) - reach)
        return np.concatenate([self.prefix[first:], np.arange(self.start, self.start + self.length)])


class BranchGroup(NamedTuple):
    """Holds the branches of consecutive chains, which a mixer's kernel takes in one call."""

    chains: slice
    gather: Gather | None  # takes the branches from the pack. None if they are the pack
    documents: Documents  # the gathered branches
    query_rows: Tensor  # [queries]: among the gathered tokens, those whose results are wanted


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)), device)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the ranges of these starts and lengths, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


class Padded(NamedTuple):
    """Holds the pack's chains with some rows in front of each, which bring a recurrence to the state that it had."""

    documents: Documents
    order: Tensor  # [their tokens]: each one's row among all rows in front, followed by the pack's
    own_rows: Tensor  # [tokens]: where the pack's tokens are

    def join(self, in_front: Tensor, by_token: Tensor) -> Tensor:
        """Returns the documents' rows, from `[chains, rows, ...]` and the pack's `[tokens, ...]`."""
        return torch.cat([in_front.flatten(0, 1).to(by_token.dtype), by_token])[self.order]


class Tree:
    """Lays sequences out in a pack.

    Args:
        spans: For each sequence, the positions that it adds. It shares all earlier ones with the sequence before it.
        most_gathered: How many tokens a mixer may gather at once, if that is more than the pack has.
        device: That of the pack.
        cached: The sequences whose earlier positions are in the sampler's KV cache instead. Those are the *past*.
    """

    def __init__(
        self, spans: Sequence[range], most_gathered: int, device: torch.device, cached: Collection[int] = ()
    ) -> None:
        self.spans = spans
        self.past = sum(spans[index].start for index in cached)
        self.rows: list[np.ndarray] = []  # by sequence: the row of each of its tokens. Those of the past are negative
        self.chains: list[_Chain] = []
        self.tokens = 0
        previous = np.arange(0)
        past_row = -self.past
        for index, span in enumerate(spans):
            if index in cached:
                previous = np.arange(past_row, past_row + span.start)
                past_row += span.start
            prefix = previous[: span.start]
            continues_chain = span.start > 0 and bool(self.chains) and prefix[-1] == self.tokens - 1
            if continues_chain:
                self.chains[-1].length += len(span)
            elif span:
                self.chains.append(_Chain(prefix, self.tokens, len(span)))
            previous = np.concatenate([prefix, np.arange(self.tokens, self.tokens + len(span))])
            self.rows.append(previous)
            self.tokens += len(span)

        self.lengths = [chain.length for chain in self.chains]
        self.has_prefixes = any(len(chain.prefix) for chain in self.chains)
        self._most_gathered = max(most_gathered, self.past + self.tokens)
        self._device = device
        self._groups: dict[tuple[int | None, tuple[int, ...] | None], list[BranchGroup]] = {}
        self._padded: dict[int, Padded] = {}

    def query_counts(self, rows: np.ndarray) -> tuple[int, ...]:
        """Returns how many of each chain's last tokens it takes to cover `rows`, which rise. It is at least one."""
        stops = np.cumsum(self.lengths)
        first_rows = np.append(rows, self.tokens)[np.searchsorted(rows, stops - self.lengths)]
        return tuple(np.maximum(stops - first_rows, 1).tolist())

    def last_rows(self, counts: Sequence[int]) -> np.ndarray:
        """Returns the rows of so many of each chain's last tokens."""
        return _ranges(np.cumsum(self.lengths) - counts, np.array(counts))

    def padded(self, rows: int) -> Padded:
        """Returns the chains with so many rows in front of each. All layers share the result."""
        if rows not in self._padded:
            lengths = np.array(self.lengths) + rows
            positions = _ranges(np.zeros_like(lengths), lengths)
            is_own = positions >= rows
            order = is_own.argsort(kind="stable").argsort()
            offsets = _offsets(lengths.tolist(), self._device)
            documents = Documents(lengths.tolist(), self._on_device(positions), offsets)
            self._padded[rows] = Padded(documents, self._on_device(order), self._on_device(np.flatnonzero(is_own)))
        return self._padded[rows]

    def branch_groups(self, reach: int | None, query_counts: tuple[int, ...] | None = None) -> list[BranchGroup]:
        """Returns all branches, in groups that keep the gathered tokens within bounds. All layers share the result.

        `reach` is how many earlier tokens the mixer sees, or None for all. By default a chain's tokens are all queries.
        """
        if (reach, query_counts) not in self._groups:
            branches = [chain.branch(reach) for chain in self.chains]
            counts = query_counts or self.lengths
            stops = np.cumsum([len(branch) for branch in branches])
            groups = []
            first = 0
            while first < len(branches):
                start = stops[first] - len(branches[first])
                chains = slice(first, int(np.searchsorted(stops, start + self._most_gathered, side="right")))
                groups.append(self._group(chains, branches[chains], list(counts[chains])))
                first = chains.stop
            self._groups[reach, query_counts] = groups
        return self._groups[reach, query_counts]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)

    def _group(self, chains: slice, branches: list[np.ndarray], query_counts: list[int]) -> BranchGroup:
        device = self._device
        lengths = np.array([len(branch) for branch in branches])
        documents = Documents(
            lengths.tolist(),
            positions=self._on_device(_ranges(np.zeros_like(lengths), lengths)),
            cu_seqlens=_offsets(lengths.tolist(), device),
            last_queries=Queries(query_counts, _offsets(query_counts, device)),
        )
        gather = None
        if self.has_prefixes:  # the past lies before the pack's own tokens, in whatever is gathered from
            gather = Gather(self._on_device(np.concatenate(branches) + self.past), self.past + self.tokens)
        query_rows = self._on_device(_ranges(lengths.cumsum() - query_counts, np.array(query_counts)))
        return BranchGroup(chains, gather, documents, query_rows)
