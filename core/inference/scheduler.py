"""Continuous batching (Orca; Yu et al., 2022): decides which samples are decoded, and gives them room in the KV cache.

A sample that is being decoded is a row. A finished row gives its slot to a waiting sample. This file is the host's
part of the sampler, and `decoder.py` the device's.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stillhouse.core.data.tokens.images import outside_images
from stillhouse.core.data.trie import Trie
from stillhouse.core.inference.decode_batch import RowInput
from stillhouse.core.inference.decoder import Decoder, PrefillInput
from stillhouse.core.inference.kv_cache import SPARE_SLOT, KVCache
from stillhouse.core.inference.rollout_engine import Completion, Request, Sampling

# A prefill takes as long as several decode steps, so new prompts wait until this share of the rows has finished.
REFILL_SHARE = 1 / 8


class SampleId(NamedTuple):
    request: int  # its index
    number: int  # among that request's samples


def _prefill_order(requests: Sequence[Request], indices: list[int], shares_prefixes: bool) -> dict[int, int]:
    """Returns these requests in the order to start them, each with how many tokens it shares with the next one."""
    if not shares_prefixes or not indices:
        return dict.fromkeys(indices, 0)
    own = [requests[index] for index in indices]
    trie = Trie.of([np.array(request.prompt[:-1]) for request in own], [request.images for request in own])
    shared_with_next = {}
    for number, shared in zip(trie.order.tolist(), [*trie.shared[1:].tolist(), 0], strict=True):
        # Each prompt keeps its last token to itself, so that it ends a chain, where a recurrence leaves its state.
        shared = max(0, min(shared, own[number].prefilled - 1))
        shared_with_next[indices[number]] = outside_images(shared, own[number].images)
    return shared_with_next


@dataclass(frozen=True)
class Row:
    """Holds a sample that is being decoded."""

    sample: SampleId
    request: Request
    completion: Completion
    generator: np.random.RandomState
    slot: int
    pages: np.ndarray  # its own, which follow the prompt's

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.completion.ids)

    def next_input(self) -> RowInput:
        request = self.request
        ids = self.completion.ids
        return RowInput(
            token=(ids or request.prompt)[-1],
            position=request.prefilled + len(ids),
            last_position=request.prefilled + request.max_new_tokens - 1,
            rope_lag=request.rope_lag,
            slot=self.slot,
        )


class CachedPrefix(NamedTuple):
    """Holds what the cache has for a prompt that has not started yet."""

    pages: np.ndarray = np.empty(0, np.int32)  # of its first tokens
    slot: int | None = None  # has the recurrent state after them


class Scheduler:
    """Takes one data-parallel rank's samples through the decoder. Prompts that share a prefix follow each other."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        requests: Sequence[Request],
        samples: Sequence[SampleId],
        settings: Sampling,
    ) -> None:
        self.decoder = decoder
        self.cache = cache
        self.requests = list(requests)
        self.settings = settings
        self.burst_steps = decoder.burst_steps
        indices = list(dict.fromkeys(sample.request for sample in samples))
        shared_with_next = _prefill_order(requests, indices, decoder.limits.shares_prefixes)
        # By request: the one that starts after it, and how many tokens the two share.
        self._followers = {index: (later, shared_with_next[index]) for index, later in pairwise(shared_with_next)}
        places = {index: place for place, index in enumerate(shared_with_next)}
        self.waiting = deque(sorted(samples, key=lambda sample: places[sample.request]))
        self.running: list[Row] = []
        self.completions: dict[SampleId, Completion] = {}
        self.steps = 0
        self.has_diverged = False
        self._unfinished = Counter(sample.request for sample in self.waiting)
        self._prompt_pages: dict[int, np.ndarray] = {}  # by request, from its first sample's start to its last's end
        self._prefixes: dict[int, CachedPrefix] = {}  # by request, until its first sample starts
        self._finished_since_prefill = 0

    def run(self) -> None:
        while any(self.decoder.most_among_peers(len(self.waiting), len(self.running))):
            self._admit()
            self._decode()

    def _can_start(self, sample: SampleId) -> bool:
        """Returns whether a slot and pages for the longest answer are free. So no running row ever lacks a page."""
        request = self.requests[sample.request]
        prefix = self._prefixes.get(sample.request, CachedPrefix())
        pages = request.max_new_tokens
        if sample.request not in self._prompt_pages:
            pages += request.prefilled - len(prefix.pages)
        has_slot = prefix.slot is not None or bool(self.cache.free_slots)
        return has_slot and pages <= self.cache.free_pages

    def _start(self, sample: SampleId) -> Row:
        request = self.requests[sample.request]
        generator = np.random.RandomState(request.seeds[sample.number])
        pages = self.cache.take_pages(request.max_new_tokens)
        slot = self._prefixes.get(sample.request, CachedPrefix()).slot or self.cache.free_slots.pop()
        row = Row(sample, request, Completion(), generator, slot, pages)
        self.completions[sample] = row.completion
        self.running.append(row)
        return row

    def _start_prompt(self, row: Row) -> PrefillInput:
        """Gives the row's prompt its pages, and holds those that the next prompt will share."""
        index = row.sample.request
        prefix = self._prefixes.pop(index, CachedPrefix())
        shared = len(prefix.pages)
        pages = np.concatenate([prefix.pages, self.cache.take_pages(row.request.prefilled - shared)])
        self._prompt_pages[index] = pages
        if index in self._followers:
            follower, shared_with_it = self._followers.pop(index)
            self._prefixes[follower] = CachedPrefix(self.cache.hold_pages(pages[:shared_with_it]))
        ids = np.array(row.request.prompt[:-1], np.int64)
        return PrefillInput(ids, row.request.images, pages, row.slot, shared, has_state=prefix.slot is not None)

    def _admit(self) -> None:
        """Starts as many waiting samples as fit, and prefills those of their prompts that are new."""
        may_prefill = self._finished_since_prefill >= REFILL_SHARE * len(self.running)
        prompts: list[PrefillInput] = []
        pages_by_slot: dict[int, np.ndarray] = {}
        prefill_slots: dict[int, int] = {}  # by request
        state_sources: dict[int, int] = {}  # by slot: the one whose recurrent state it starts from
        while self.waiting and self._can_start(self.waiting[0]):
            index = self.waiting[0].request
            if index not in self._prompt_pages and not may_prefill:
                break
            row = self._start(self.waiting.popleft())
            if index in self._prompt_pages:
                state_sources[row.slot] = prefill_slots.get(index, SPARE_SLOT)
            else:
                prefill_slots[index] = row.slot
                prompts.append(self._start_prompt(row))
                self._finished_since_prefill = 0
            pages_by_slot[row.slot] = np.concatenate([self._prompt_pages[index], row.pages])
        # If the last prompt still has samples waiting, its state is set aside before decoding changes it.
        if self.waiting and self.waiting[0].request in prefill_slots:
            state_sources[SPARE_SLOT] = prefill_slots[self.waiting[0].request]
        self.cache.assign(pages_by_slot)
        self.decoder.prefill(prompts, self.settings)
        self.cache.copy_recurrent_states(sources=list(state_sources.values()), targets=list(state_sources))

    def _decode(self) -> None:
        """Takes the running rows through one burst of decode steps, and retires those that end."""
        rows = self.running
        (most_left,) = self.decoder.most_among_peers(max((row.tokens_left for row in rows), default=0))
        if not most_left:  # every episode waits for a tool
            return
        steps = min(self.burst_steps, most_left)
        uniforms = np.array([row.generator.random_sample(steps) for row in rows]).reshape(len(rows), steps)
        results = self.decoder.decode([row.next_input() for row in rows], uniforms, self.settings)
        self.steps += max((len(drawn.ids) for drawn in results), default=0)
        self.running = []
        for row, drawn in zip(rows, results, strict=True):
            completion = row.completion
            completion.ids += drawn.ids
            completion.logprobs += drawn.logprobs
            stopped = drawn.ids[-1] in self.settings.stop_ids
            completion.truncated = not stopped and row.tokens_left == 0
            has_diverged = math.isnan(drawn.logprobs[-1])
            self.has_diverged |= has_diverged
            if not has_diverged:
                self.settings.on_tokens(drawn.ids)
            if stopped or completion.truncated or has_diverged:
                self._finish(row)
            else:
                self.running.append(row)

    def _finish(self, row: Row) -> None:
        index = row.sample.request
        self.cache.free_slots.append(row.slot)
        self.cache.return_pages(row.pages)
        self._finished_since_prefill += 1
        self._unfinished[index] -= 1
        if not self._unfinished[index]:
            self.cache.return_pages(self._prompt_pages.pop(index))
