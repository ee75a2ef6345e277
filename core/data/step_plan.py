"""Decides which data-parallel rank and which micro-batch computes each sample of a step.

All sizes count distinct tokens: a prefix counts once in a micro-batch, however many of its samples begin with it.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from stillhouse.core.data.trie import Trie

# Samples may have targets on the tokens that they share, and the head keeps a row for each target. With this many
# for each token of the budget, it still needs no more than a layer's backward pass does.
TARGETS_PER_TOKEN = 4
PREFIXES_PER_TREE = 16  # where a tree may grow beyond the budget, it grows to so many times its prefix


def spread(items: Sequence[int], lengths: np.ndarray, ranks: int) -> list[list[int]]:
    """Returns each rank's items. They are dealt longest first, each to the rank with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]  # a heap
    for item in sorted(items, key=lambda item: -lengths[item]):
        load, rank = loads[0]
        shares[rank].append(item)
        heapq.heapreplace(loads, (load + int(lengths[item]), rank))
    return shares


def _dealt_subtrees(trie: Trie, sizes: np.ndarray, ranks: int, depth: int) -> list[np.ndarray]:
    """Deals out whole subtrees: runs of neighbours that share at least `depth` tokens."""
    starts = np.flatnonzero(trie.shared < depth)
    subtrees = np.split(trie.order, starts[1:])
    own_tokens = np.add.reduceat(sizes[trie.order] - np.where(trie.shared < depth, 0, trie.shared), starts)
    own_tokens -= trie.shared[1:].min()  # every rank computes what all have in common
    shares = spread(range(len(subtrees)), own_tokens, ranks)
    return [np.concatenate([trie.order[:0], *(subtrees[index] for index in share)]) for share in shares]


def _consecutive_runs(trie: Trie, sizes: np.ndarray, ranks: int) -> list[np.ndarray]:
    """Cuts the trie's order into one run for each rank, so that the largest is as small as it can be."""
    added = np.cumsum([0, *(sizes[trie.order] - trie.shared)])  # by the sequences before each place
    shared = np.append(trie.shared, 0)

    def stops(capacity: int) -> list[int]:
        found = [0]
        for _ in range(ranks):
            start = found[-1]  # a run's first sequence computes its whole prefix
            stop = int(np.searchsorted(added, added[start] + capacity - shared[start], side="right")) - 1
            found.append(max(start, stop))
        return found[1:]

    capacity = bisect_left(range(added[-1] + 1), len(trie.order), key=lambda capacity: stops(capacity)[-1])
    return np.split(trie.order, stops(capacity)[:-1])


def _ways_to_spread(trie: Trie, sizes: np.ndarray, ranks: int) -> Iterator[list[np.ndarray]]:
    """Runs repeat the fewest prefixes, and dealing balances best. Subtrees of several depths lie between the two."""
    yield _consecutive_runs(trie, sizes, ranks)
    common = trie.shared[1:].min()  # the tokens that all sequences begin with
    fork_depths = np.unique(trie.shared[trie.shared > common])
    depths = np.append(fork_depths, trie.shared.max() + 1)  # at the last, each sequence is a subtree of its own
    # A step may fork at thousands of depths, so only one is tried for each power of four.
    scales = np.log2(depths - common) // 2
    _, first_of_each_scale = np.unique(scales, return_index=True)
    for depth in dict.fromkeys([*depths[first_of_each_scale], depths[-1]]):
        yield _dealt_subtrees(trie, sizes, ranks, depth)


def spread_trees(trie: Trie, sizes: np.ndarray, ranks: int) -> list[list[int]]:
    """Returns each rank's sequences, so that the rank with the most distinct tokens has few. `sizes` go by number."""
    if ranks == 1 or not trie.shared.any():
        return spread(trie.order.tolist(), sizes, ranks)

    def cost(shares: list[np.ndarray]) -> tuple[int, int]:
        loads = [int(sizes[share].sum() - trie.subset(share).shared.sum()) for share in shares]
        return max(loads), sum(loads)

    return [share.tolist() for share in min(_ways_to_spread(trie, sizes, ranks), key=cost)]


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


def first_fit(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Returns the indices in each pack, longest first. A length is never split, so one beyond the budget goes alone."""
    items = sorted(range(len(lengths)), key=lambda item: -lengths[item])
    packs: list[list[int]] = []
    room = _SegmentTree(len(items), budget)  # with the packs that are still to be opened, which are empty
    for item in items:
        length = lengths[item]
        index = room.first_with(length) if length <= budget else len(packs)
        if index == len(packs):
            packs.append([])
        packs[index].append(item)
        room.take(index, length)
    return packs


class Budget(NamedTuple):
    """The most distinct tokens in a micro-batch, over all context-parallel ranks."""

    tokens: int  # 0 gives each sample its own micro-batch
    tree_tokens: int = 0  # if memory has room for more, samples with a long prefix may fill so many

    def for_tree(self, prefix: int, longest: int) -> int:
        """Returns the room of samples that share `prefix` tokens. The `longest` needs its memory in any case."""
        if not prefix:
            return self.tokens
        return max(self.tokens, longest, min(self.tree_tokens, PREFIXES_PER_TREE * prefix))


class Bundle(NamedTuple):
    """Samples that go into one micro-batch."""

    members: list[int]
    tokens: int  # distinct ones, or a few more
    targets: int


def merge_bundles(bundles: list[Bundle], prefix: int, budget: Budget) -> list[Bundle]:
    """Returns few bundles in place of these, which all begin with the same `prefix` tokens."""
    room = budget.for_tree(prefix, max((bundle.tokens for bundle in bundles), default=0))
    target_room = TARGETS_PER_TOKEN * room

    def joined(parts: list[Bundle]) -> Bundle:
        members = list(chain.from_iterable(part.members for part in parts))
        tokens = prefix + sum(part.tokens - prefix for part in parts)
        return Bundle(members, tokens, targets=sum(part.targets for part in parts))

    if not room or not bundles:
        return bundles
    whole = joined(bundles)
    if whole.tokens <= room and whole.targets <= target_room:
        return [whole]
    # A bundle takes the larger of its shares of the two limits, counted in a unit that makes both whole numbers.
    own_room = max(room - prefix, 1)
    sizes = [max((bundle.tokens - prefix) * target_room, bundle.targets * own_room) for bundle in bundles]
    return [joined([bundles[index] for index in indices]) for indices in first_fit(sizes, own_room * target_room)]


def pack_trees(bundles: Sequence[Bundle], trie: Trie, budget: Budget) -> list[list[int]]:
    """Returns the members of each micro-batch. `trie` has each bundle's first member.

    It goes from the leaves to the root, so that the samples that share the most are the first to be joined.
    """
    by_first_member = {bundle.members[0]: bundle for bundle in bundles}
    forks: list[tuple[int, list[Bundle]]] = [(0, [])]  # on the way to the present leaf: the depth, and what lies below
    for member, shared_with_next in zip(trie.order.tolist(), [*trie.shared[1:].tolist(), 0], strict=False):
        below = [by_first_member[member]]
        while forks[-1][0] > shared_with_next:
            depth, earlier = forks.pop()
            below = merge_bundles(earlier + below, depth, budget)
        if forks[-1][0] < shared_with_next:
            forks.append((shared_with_next, []))
        forks[-1][1].extend(below)
    ((_, at_root),) = forks
    return [bundle.members for bundle in merge_bundles(at_root, 0, budget)]


@dataclass(frozen=True)
class StepPlan:
    """Says where each sample of a step is computed. Every rank works out the same plan, so none has to be sent.

    It names each sample by its *step index*, its place in the step's list, since a step may hold a sample twice.
    """

    shares: list[list[int]]  # by data-parallel rank. They do not depend on the budget
    micro_batches: list[list[list[int]]]  # by data-parallel rank
    splits_a_row: bool  # whether any row's samples may be in different micro-batches
    trie: Trie
    lengths: np.ndarray  # [samples]: the tokens that each needs
    shared: np.ndarray  # [samples]: how many of those another sample of its micro-batch computes
    target_counts: np.ndarray  # [samples]

    @property
    def computed_tokens(self) -> np.ndarray:
        """[samples] The tokens that each adds to its micro-batch."""
        return self.lengths - self.shared


def plan_step(
    trie: Trie, lengths: np.ndarray, target_counts: np.ndarray, samples_per_row: int, ranks: int, budget: Budget
) -> StepPlan:
    """Returns the plan. A row's samples go to one rank and, if they fit in one, side by side in one micro-batch."""
    alone = [
        Bundle([index], *sizes)
        for index, sizes in enumerate(zip(lengths.tolist(), target_counts.tolist(), strict=True))
    ]
    row_sizes = lengths.copy()  # a row goes by its first sample
    row_bundles = {index: [bundle] for index, bundle in enumerate(alone)}
    firsts = range(0, len(lengths), samples_per_row)
    if samples_per_row > 1:
        for first in firsts:
            members = list(range(first, first + samples_per_row))
            prefix = int(trie.subset(members).shared[1:].min())
            row_sizes[first] = prefix + (lengths[members] - prefix).sum()
            bundles = merge_bundles([alone[index] for index in members], prefix, budget)
            row_bundles[first] = [bundle._replace(members=sorted(bundle.members)) for bundle in bundles]

    shares = []
    micro_batches = []
    shared = np.zeros_like(lengths)
    for rows in spread_trees(trie.subset(list(firsts)), row_sizes, ranks):
        shares.append([first + offset for first in rows for offset in range(samples_per_row)])
        bundles = [bundle for first in rows for bundle in row_bundles[first]]
        micro_batches.append(pack_trees(bundles, trie.subset([bundle.members[0] for bundle in bundles]), budget))
        for tree in map(trie.subset, micro_batches[-1]):
            shared[tree.order] = tree.shared
    splits_a_row = any(len(bundles) > 1 for bundles in row_bundles.values())
    return StepPlan(shares, micro_batches, splits_a_row, trie, lengths, shared, target_counts)
