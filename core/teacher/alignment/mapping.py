"""Maps a teacher's top-k onto another vocabulary, by byte-prefix marginalization (arXiv 2607.22334).

Both models read the same bytes, cut into other tokens. For each of the student's tokens:

1. Where a teacher's token starts at the same byte, each of the teacher's entries goes to the longest student token that
   it starts with. What finds no place is the tail.
2. Where it starts inside a teacher's token, only the entries that start with the bytes already written are kept, always
   with the real token. They are renormalized, and what is left of each is mapped as in 1.
3. Where it spans several of the teacher's tokens, it gets the product of their probabilities, which is taken off the
   entry that the first of them went to. If it ends inside the last, that one counts with all entries that start alike.

Shapes: T of the teacher's tokens are scored, with K entries each, for S of the student's.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from stillhouse.core.teacher.alignment.spelling import NO_TOKEN, STOP, Spelling, is_special

# Rule 2 drops the teacher's tail. Reverse KL needs one, since the student gives every token some probability.
MIN_TAIL = 1e-7
MIN_LOGPROB = -80.0  # of a real token, so that its probability is not zero in fp32
SPACE_BEFORE = -1  # as `TokenOverlap.written`
NOT_LOOKED_UP = -2
NO_CELL = -1  # the table's last
LAST_SYMBOL = chr(0x10FFFF)
HALF_BITS = 32
LOW_HALF = 2**HALF_BITS - 1


class Extents(NamedTuple):
    """Where tokens lie in the symbols that both models read. They are in order, and may have gaps between them."""

    starts: np.ndarray
    stops: np.ndarray


class TokenOverlap(NamedTuple):
    """Which of the teacher's tokens each of the student's lies in. Every field is `[S]`."""

    first: np.ndarray  # the index of the teacher's token in which it starts
    # How many symbols of that token come before it. `SPACE_BEFORE`: none, and it opens with a space that only the
    # student writes.
    written: np.ndarray
    last: np.ndarray  # the index of the one in which it ends
    reach: np.ndarray  # how many symbols of that one come before its end; 0 for all
    takes_product: np.ndarray  # whether rule 3 holds

    def rows(self, chosen: np.ndarray) -> "TokenOverlap":
        return TokenOverlap(*(field[chosen] for field in self))


def find_overlap(student: Extents, teacher: Extents) -> tuple[TokenOverlap, np.ndarray]:
    """Returns the overlap, and `[S]` whether the teacher's tokens cover the student's. It is void where not."""
    # A token that lies before everything gives an index to those that lie beyond the teacher's last.
    starts = np.concatenate([teacher.starts, [-2]])
    stops = np.concatenate([teacher.stops, [-1]])
    first = np.searchsorted(teacher.stops, student.starts, side="right")
    last = np.maximum(first, np.searchsorted(teacher.stops, student.stops, side="left"))
    gaps_before = np.concatenate([[0], (starts[1:] != stops[:-1]).cumsum()])
    is_covered = (starts[first] <= student.starts) & (student.stops <= stops[last])
    is_covered &= gaps_before[first] == gaps_before[last]
    reach = np.where(student.stops == stops[last], 0, student.stops - starts[last])
    return TokenOverlap(first, student.starts - starts[first], last, reach, takes_product=last > first), is_covered


class TeacherRows(NamedTuple):
    """The scores of a sequence, in the teacher's vocabulary."""

    real_ids: np.ndarray  # [T] the tokens that were scored
    real_logprobs: np.ndarray  # [T]
    ids: np.ndarray  # [T, K]; -1 in an empty slot
    logprobs: np.ndarray  # [T, K]; -inf there
    tail_logprob: np.ndarray  # [T]


class StudentRows(NamedTuple):
    """The same scores in the student's vocabulary, as probabilities."""

    ids: np.ndarray  # [S, K], most likely first; -1 in an empty slot
    probs: np.ndarray  # [S, K]
    tail: np.ndarray  # [S]
    label_probs: np.ndarray  # [S]; 0 if nothing was mapped to the label
    placed_share: np.ndarray  # [S] of the mass in the teacher's entries, what found a token


class _Entries(NamedTuple):
    """The teacher's top-k with one more slot, which holds the real token if the top-k lacks it."""

    ids: np.ndarray  # [T, K + 1]
    probs: np.ndarray  # [T, K + 1]
    tail: np.ndarray  # [T]
    real_slot: np.ndarray  # [T]
    real_logprobs: np.ndarray  # [T] in float64, since they are summed along the sequence


def _with_real_tokens(teacher: TeacherRows) -> _Entries:
    ids = np.concatenate([teacher.ids, teacher.real_ids[:, None]], 1)
    real_slot = (ids == teacher.real_ids[:, None]).argmax(1)  # the first that holds it
    logprobs = np.concatenate([teacher.logprobs, teacher.real_logprobs[:, None]], 1)
    real = np.arange(len(ids)), real_slot
    real_logprobs = np.maximum(logprobs[real], MIN_LOGPROB)
    logprobs[:, -1] = -np.inf
    logprobs[real] = real_logprobs
    probs = np.exp(logprobs)
    tail = np.maximum(np.exp(teacher.tail_logprob) - probs[:, -1], 0)
    return _Entries(ids, probs, tail, real_slot, real_logprobs.astype(np.float64))


def _merged(ids: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row by falling probability, with the sum for each id in one of its slots, and 0 in its others.

    Sorting integers is several times faster than `argsort`, so what must move along is packed into the key's low half.
    """
    by_id = (ids << HALF_BITS) | np.arange(ids.size).reshape(ids.shape)
    by_id.sort(1)
    ids = by_id >> HALF_BITS
    is_first = np.ones(ids.shape, bool)
    is_first[:, 1:] = ids[:, 1:] != ids[:, :-1]
    firsts = np.flatnonzero(is_first)
    sums = np.zeros(ids.shape, np.float32)
    sums.ravel()[firsts] = np.add.reduceat(probs.take(by_id & LOW_HALF).ravel(), firsts)

    # Floats that are not negative are in the order of their bits.
    by_sum = (sums.view(np.int32).astype(np.int64) << HALF_BITS) | (ids & LOW_HALF)
    by_sum.sort(1)
    by_sum = by_sum[:, ::-1]
    return by_sum & LOW_HALF, (by_sum >> HALF_BITS).astype(np.int32).view(np.float32)


class TopKMapper:
    """Maps top-k rows from the vocabulary `teacher` onto `student`."""

    def __init__(self, student: Spelling, teacher: Spelling) -> None:
        self._student = student
        self._teacher = teacher
        # In sorted order, the tokens that start with the same symbols are neighbours.
        order = sorted(range(len(teacher.tokens)), key=teacher.tokens.__getitem__)
        self._sorted_tokens = [teacher.tokens[index] for index in order]
        self._ranks = np.argsort(order).astype(np.int32)  # by id
        # For each teacher token and each `written`, from `SPACE_BEFORE` to all of it: the student's token. A run meets
        # few of those pairs, so each is looked up when it first comes.
        cells = teacher.lengths + 2
        self._first_cells = (cells.cumsum() - cells).astype(np.int32)
        self._table = np.full(cells.sum() + 1, NOT_LOOKED_UP, np.int32)
        self._table[NO_CELL] = NO_TOKEN

    def _rank_range(self, start: str) -> tuple[int, int]:
        return bisect_left(self._sorted_tokens, start), bisect_left(self._sorted_tokens, start + LAST_SYMBOL)

    def _start_alike(self, ids: np.ndarray, real_ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Returns whether each of `ids` `[rows, slots]` starts with `lengths` symbols of its row's real token."""
        pairs = zip(real_ids.tolist(), lengths.tolist(), strict=True)
        bounds = np.array([self._rank_range(self._teacher.tokens[index][:length]) for index, length in pairs])
        ranks = self._ranks.take(ids)
        return (bounds[:, :1] <= ranks) & (ranks < bounds[:, 1:])

    def _look_up(self, cells: np.ndarray) -> None:
        ids = np.searchsorted(self._first_cells, cells, side="right") - 1
        all_written = cells - self._first_cells[ids] + SPACE_BEFORE
        found = []
        for index, written in zip(ids.tolist(), all_written.tolist(), strict=True):
            spelling = self._teacher.tokens[index]
            if written != SPACE_BEFORE:
                spelling = spelling[written:]
            elif not is_special(spelling):
                spelling = " " + spelling
            found.append(self._student.longest_prefix(spelling))
        self._table[cells] = found

    def _student_ids(self, ids: np.ndarray, written: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
        """Returns `[S, slots]`: the longest student token that what is left of each kept entry starts with."""
        cells = np.where(is_kept, self._first_cells.take(ids) + (written[:, None] - SPACE_BEFORE), NO_CELL)
        student_ids = self._table.take(cells)
        is_new = student_ids == NOT_LOOKED_UP
        if is_new.any():
            self._look_up(np.unique(cells[is_new]))
            student_ids = self._table.take(cells)
        return student_ids

    def _continuations(self, entries: _Entries, real_ids: np.ndarray, overlap: TokenOverlap) -> np.ndarray:
        """Returns `[S]`: the probability of each student token's rest, after the teacher's in which it starts."""
        is_partial = (overlap.last > overlap.first) & (overlap.reach > 0)
        sums = entries.real_logprobs.cumsum()
        probs = np.exp(sums[overlap.last - is_partial] - sums[overlap.first])  # of the whole tokens
        if is_partial.any():
            rows = overlap.last[is_partial]
            start_alike = self._start_alike(entries.ids[rows], real_ids[rows], overlap.reach[is_partial])
            probs[is_partial] *= (entries.probs[rows] * start_alike).sum(1)
        return np.minimum(probs, 1).astype(np.float32)

    def map(self, teacher: TeacherRows, overlap: TokenOverlap, labels: np.ndarray, stop_ids: np.ndarray) -> StudentRows:
        """Returns the rows of the student's tokens `labels` `[S]`. A teacher's stop token becomes `stop_ids`."""
        top_k = teacher.ids.shape[1]
        entries = _with_real_tokens(teacher)
        first = overlap.first
        probs = entries.probs[first]  # [S, K + 1]
        tail = entries.tail[first]

        is_inside = overlap.written > 0  # rule 2
        if is_inside.any():
            inside = first[is_inside]
            start_alike = self._start_alike(entries.ids[inside], teacher.real_ids[inside], overlap.written[is_inside])
            kept = probs[is_inside] * start_alike
            probs[is_inside] = kept / kept.sum(1, keepdims=True)
            tail[is_inside] = 0

        ids = self._student_ids(entries.ids[first], overlap.written, is_kept=probs > 0)  # rule 1
        if STOP in self._student.ids:
            ids = np.where(ids == self._student.ids[STOP], stop_ids[:, None], ids)

        real = np.arange(len(first)), entries.real_slot[first]  # rule 3
        products = probs[real] * self._continuations(entries, teacher.real_ids, overlap) * overlap.takes_product
        probs[real] -= products
        ids = np.concatenate([labels[:, None], ids], 1, dtype=np.int64)  # [S, K + 2]
        probs = np.concatenate([products[:, None], probs], 1)

        # Only rule 2 lists a real token that the teacher did not. Elsewhere it is a known part of the tail.
        unlisted = np.where(is_inside, 0, probs[:, -1])
        probs[:, -1] -= unlisted
        tail += unlisted
        is_label = ids == labels[:, None]
        label_probs = (probs * is_label).sum(1)
        label_probs = np.where(label_probs > 0, label_probs, unlisted * is_label[:, -1])

        placed = probs * (ids != NO_TOKEN)
        unplaced = (probs - placed).sum(1)
        placed_share = 1 - unplaced / probs.sum(1)

        ids, probs = _merged(ids, placed)
        tail = np.maximum(tail + unplaced + probs[:, top_k:].sum(1), MIN_TAIL)
        probs = probs[:, :top_k]
        return StudentRows(np.where(probs > 0, ids[:, :top_k], NO_TOKEN), probs, tail, label_probs, placed_share)
