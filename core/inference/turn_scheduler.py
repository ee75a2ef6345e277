"""Schedules episodes: an episode keeps its KV cache while its tools run, and the other rows go on decoding."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, wait

import numpy as np

from stillhouse.core.data.tokens.images import outside_images
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.kv_cache import KVCache
from stillhouse.core.inference.rollout_engine import NextTurn, Request, Sampling
from stillhouse.core.inference.scheduler import CachedPrefix, Row, SampleId, Scheduler
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

# With nothing to decode, the sampler waits this long for all tools, so that quick ones share a prefill. It then looks
# again, so no rank sits in a collective for as long as a tool runs.
IDLE_SECONDS = 0.02


class TurnScheduler(Scheduler):
    """Takes episodes through the decoder. Each is one request, which its next turn replaces.

    `replica` is the ranks that decode these rows. The first of them calls `next_turn`, and tells the others.
    """

    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        first_turns: Sequence[Request],
        next_turn: NextTurn,
        replica: Group,
        settings: Sampling,
    ) -> None:
        samples = [SampleId(index, 0) for index in range(len(first_turns))]
        super().__init__(decoder, cache, first_turns, samples, settings)
        self._next_turn = next_turn
        self._replica = replica
        self._paused: set[int] = set()  # the episodes that are between two turns
        self._futures: dict[int, Future[Request | None]] = {}  # theirs, on the first rank
        if cache.has_recurrent_states and decoder.model.mesh.pp.size > 1:
            self.burst_steps = 1  # only the last stage sees a row stop, and the others would go on changing its state

    def run(self) -> None:
        while True:
            is_ready = bool(self.running) or (bool(self.waiting) and self._can_start(self.waiting[0]))
            has_work, *remaining = self.decoder.most_among_peers(is_ready, len(self.waiting), len(self._paused))
            if not has_work and not any(remaining):
                return
            if self._paused:
                for index, request in self._answered(0 if has_work else IDLE_SECONDS).items():
                    self._resume(index, request)
            self._make_room()
            self._admit()
            self._decode()

    def _finish(self, row: Row) -> None:
        """Pauses the row's episode, which holds on to its pages and to any recurrent state."""
        index = row.sample.request
        sampled = len(row.completion.ids)
        # The last sampled token has not gone in. A burst that outlasts a row's limit overwrites the one before it too,
        # unless the row was moved to another slot, as one with a recurrent state is.
        filled = sampled if self.cache.has_recurrent_states else sampled - 1
        pages = self.cache.hold_pages(np.concatenate([self._prompt_pages[index], row.pages[:filled]]))
        super()._finish(row)
        slot = self.cache.free_slots.pop() if self.cache.has_recurrent_states else None
        self._prefixes[index] = CachedPrefix(pages, slot)
        if math.isnan(row.completion.logprobs[-1]):
            self._evict(index)
            return
        self._paused.add(index)
        if self._replica.index == 0:
            self._futures[index] = self._next_turn(index, row.completion)

    def _answered(self, seconds: float) -> dict[int, Request | None]:
        """Returns the next turns that have come, by episode. All of the replica's ranks get the same."""
        if seconds:
            wait(self._futures.values(), timeout=seconds)
        done = [index for index, future in self._futures.items() if future.done()]
        return gather_objects({index: self._futures.pop(index).result() for index in done}, self._replica)[0]

    def _resume(self, index: int, request: Request | None) -> None:
        """Queues an episode's next turn before all new episodes, since it holds pages."""
        self._paused.remove(index)
        if request is None:
            self._evict(index)
            return
        pages, slot = self._prefixes.get(index, CachedPrefix())
        kept = outside_images(min(len(pages), request.kept, request.prefilled), request.images)
        if kept < len(pages) and slot is not None:  # a recurrent state cannot be taken back
            self._evict(index)
        elif kept < len(pages):
            self.cache.return_pages(pages[kept:])
            self._prefixes[index] = CachedPrefix(pages[:kept])
        self.requests[index] = request
        self._unfinished[index] += 1
        self.waiting.appendleft(SampleId(index, 0))

    def _make_room(self) -> None:
        """Evicts other episodes if those would otherwise wait for each other's pages. They are prefilled again."""
        if self.running or not self.waiting:
            return
        first = self.waiting[0]
        if first not in self.completions:  # it is a new episode, and can wait for the others to end
            return
        others = [index for index in self._prefixes if index != first.request]
        while not self._can_start(first):
            self._evict(others.pop())

    def _evict(self, index: int) -> None:
        pages, slot = self._prefixes.pop(index, CachedPrefix())
        self.cache.return_pages(pages)
        if slot is not None:
            self.cache.free_slots.append(slot)
