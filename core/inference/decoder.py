"""The sampler's work on the device: prefills into the KV cache, and bursts of decode steps.

One decoder serves a model for as long as that lives, and keeps its cache and its CUDA graphs between calls.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.inference.decode_batch import DecodeBatch, RowInput
from stillhouse.core.inference.graphs import CudaGraphRunner, can_graph
from stillhouse.core.inference.kv_cache import CacheCosts, CacheShape, KVCache
from stillhouse.core.inference.rollout_engine import Completion, Sampling
from stillhouse.core.model.attention.kv_views import Prefill
from stillhouse.core.model.batch import (
    Image,
    MicroBatch,
    added_tokens,
    concatenate_ints,
    narrow_last_layer,
    pack_documents,
    pack_ids,
    to_mesh_device,
)
from stillhouse.core.model.passes import forward_only, run_actions
from stillhouse.core.model.transformer import Transformer, lockstep_group
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import format_bytes
from stillhouse.parallel.collectives import all_gather, broadcast
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.pipeline import Pass, build_schedule

# The sampler syncs with the host after this many steps, to find the finished rows. That idles an H100 for about 2 ms,
# and a row that has stopped wastes half a burst on average.
BURST_STEPS = {"cpu": 2, "cuda": 16}
# Graphed batches are padded to a power of two up to the step, and to a multiple of it beyond.
SMALLEST_GRAPH_ROWS = 8
GRAPH_ROWS_STEP = 64
# A prefill copies one layer's cached prefixes at a time. So many for each token are less than its activations.
PAST_PER_TOKEN = 8


@dataclass(frozen=True)
class DecoderLimits:
    """Holds the most that any call will ask of one rank, and the memory that it may use."""

    rows: int  # decoded at once
    length: int  # of a prompt with its answer
    new_tokens: int
    cache_bytes: float
    prefill_tokens: int  # in one pack
    keeps_cache: bool = True  # between calls. If not, the graphs go with it
    shares_prefixes: bool = True


class PrefillInput(NamedTuple):
    """Holds a prompt's tokens, and their place in the KV cache."""

    ids: np.ndarray
    images: Sequence[Image]
    pages: np.ndarray
    slot: int
    shared: int  # its first tokens, whose pages an earlier prompt or an earlier turn fills
    has_state: bool = False  # whether its slot has the recurrent state after those

    def follows(self, earlier: "PrefillInput") -> bool:
        """Returns whether its shared tokens are on the pages of that prompt."""
        return np.array_equal(self.pages[: self.shared], earlier.pages[: self.shared])


def _unpack_results(results: np.ndarray, steps: int) -> list[Completion]:
    """Returns each row's tokens, up to and including its stop token, from what `DecodeBatch.results` gives."""
    ids = results[:steps].T.astype(np.int64).tolist()  # [rows, steps]
    logprobs = results[steps:-1].T.tolist()
    steps_after_stop = results[-1]
    counts = (steps - steps_after_stop).astype(np.int64).tolist()
    return [Completion(ids[row][:count], logprobs[row][:count]) for row, count in enumerate(counts)]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class _Workspace:
    """Holds all that lives on the device. The graphs hold the addresses of the rest, so all is freed together."""

    cache: KVCache
    is_stop: Tensor  # [V]
    batches: list[DecodeBatch]  # as many as there are pipeline stages, so that each stage always has one
    graphs: CudaGraphRunner


class Decoder:
    """Runs a model's prefills and decode steps.

    Every rank makes one, and makes the same calls to `session`. It allocates nothing before the first of those.
    """

    def __init__(self, model: Transformer, limits: DecoderLimits) -> None:
        self.model = model
        self.limits = limits
        self.keeps_cache = limits.keeps_cache
        self.burst_steps = BURST_STEPS.get(model.mesh.device.type, BURST_STEPS["cuda"])
        self._workspace: _Workspace | None = None

    @cached_property
    def _costs(self) -> CacheCosts:
        return CacheCosts.of(self.model)

    @cached_property
    def shape(self) -> CacheShape:
        limits = self.limits
        return self._costs.fit(limits.rows, limits.length, limits.new_tokens, limits.cache_bytes)

    @property
    def _open(self) -> _Workspace:
        assert self._workspace is not None, "outside a session"
        return self._workspace

    def _padded_rows(self, rows: int, graphed: bool) -> int:
        """Returns the size that a batch is padded to. Padding keeps the graphs few, so it is left out without them."""
        mesh = self.model.mesh
        rows = max(rows, 1)  # a rank with none still joins the passes of its peers
        if graphed:
            power_of_two = max(SMALLEST_GRAPH_ROWS, 2 ** (rows - 1).bit_length())
            rows = min(power_of_two, _round_up(rows, GRAPH_ROWS_STEP))
        if mesh.sequence_parallel:  # tensor-parallel ranks hold equal shares of the rows
            rows = _round_up(rows, mesh.tp.size)
        return rows

    def _allocate(self) -> _Workspace:
        model = self.model
        stages = self.model.mesh.pp.size
        cache = KVCache(model, self.shape)
        is_stop = torch.zeros(model.scored_rows, dtype=torch.bool, device=model.mesh.device)
        graphs = CudaGraphRunner(can_graph(model))
        capacity = self._padded_rows(math.ceil(self.shape.rows / stages), graphs.enabled)
        batches = [DecodeBatch(model, cache, is_stop, capacity, self.burst_steps) for _ in range(stages)]
        return _Workspace(cache, is_stop, batches, graphs)

    def release(self) -> None:
        """Frees the KV cache and the graphs.

        Call it before the ranks part, too: NCCL waits to destroy a communicator until no graph holds its calls.
        """
        self._workspace = None

    @contextmanager
    def session(self, longest: int, stop_ids: Collection[int]) -> Iterator[KVCache]:
        """Readies the model for sampling, and lends its KV cache. The caller gives back every page that it takes.

        `longest` is the most tokens that go into any one row.
        """
        assert longest <= self.limits.length, "the decoder was made for shorter sequences"
        if longest > self.shape.pages:
            needed = format_bytes(self._costs.total(CacheShape(rows=1, pages=longest, length=self.limits.length)))
            raise UserError(f"Sampling {longest} tokens needs a cache of {needed}. Raise rollout.cache_gib")
        self._workspace = self._workspace or self._allocate()
        is_stop = np.isin(np.arange(self.model.scored_rows), list(stop_ids))
        self._open.is_stop.copy_(to_mesh_device(is_stop, self.model.mesh, torch.bool))
        for weight in self.model.weights:
            weight.before_read()  # a replayed graph would not wait for an update that is still in flight
        spare_bytes = self.limits.cache_bytes - self._costs.total(self.shape)
        try:
            # Prepacked copies of sharded weights would be the whole model.
            with nullcontext() if self.model.sharded else self.model.prepacked(self.shape.rows, spare_bytes):
                yield self._open.cache
        except BaseException:
            self.release()  # its pages were not given back
            raise
        if not self.keeps_cache:
            self.release()

    def most_among_peers(self, *counts: int) -> list[int]:
        """Returns the largest of each count among the ranks that share experts or, under ZeRO-3, weights.

        Those ranks must make the same passes, whether they have rows or not.
        """
        peers = lockstep_group(self.model)
        if peers.size == 1:
            return list(counts)
        return all_gather(to_mesh_device(np.array([counts]), self.model.mesh), peers).amax(0).tolist()

    def prefill(self, prompts: Sequence[PrefillInput], settings: Sampling) -> None:
        """Runs the prompts through the model in packs, which writes their keys, values and states to the cache."""
        packs = self._packs([prompt for prompt in prompts if prompt.has_state])
        packs += self._packs([prompt for prompt in prompts if not prompt.has_state])
        (passes,) = self.most_among_peers(len(packs))
        packs += [[] for _ in range(passes - len(packs))]
        if packs:
            forward_only(
                self.model, [self._prefill_batch(pack, settings) for pack in packs], lambda index, hidden: None
            )

    def _packs(self, prompts: Sequence[PrefillInput]) -> list[list[PrefillInput]]:
        packs: list[list[PrefillInput]] = []
        room = 0.0
        for prompt in prompts:  # in their order, in which those that share a prefix follow each other
            added = len(prompt.ids) - prompt.shared
            if not added:  # a prompt of one token, which the first decode step takes
                continue
            past = 0 if packs and prompt.follows(packs[-1][-1]) else prompt.shared
            cost = max(added, past / PAST_PER_TOKEN)
            if cost > room:
                packs.append([])
                room = self.limits.prefill_tokens
            packs[-1].append(prompt)
            room -= cost
        return packs

    def _prefill_batch(self, prompts: Sequence[PrefillInput], settings: Sampling) -> MicroBatch:
        model = self.model
        mesh = model.mesh
        cache = self._open.cache
        resumes_states = any(prompt.has_state for prompt in prompts)
        spans = [range(prompt.shared, len(prompt.ids)) for prompt in prompts]
        past_pages = {}  # by prompt
        for index, prompt in enumerate(prompts):
            if index and prompt.follows(prompts[index - 1]) and not resumes_states:
                continue
            if cache.has_recurrent_states and not resumes_states:
                spans[index] = range(len(prompt.ids))  # the cache has no state from the middle of another prompt
            past_pages[index] = prompt.pages[: spans[index].start]
        packed = pack_documents(
            [len(prompt.ids) for prompt in prompts],
            mesh,
            [prompt.images for prompt in prompts],
            settings.read_pixels,
            spans=spans,
            most_gathered=self.limits.prefill_tokens,
            cached=past_pages,
        )
        packed.mode = settings.mode
        packed.cache = Prefill(
            cache.states,
            pages=to_mesh_device(added_tokens([prompt.pages for prompt in prompts], packed), mesh),
            slots=to_mesh_device(np.array([prompt.slot for prompt in prompts]), mesh),
            past_pages=to_mesh_device(concatenate_ints(past_pages.values()), mesh),
            resumes_states=resumes_states,
        )
        # A prefill gives no logits, so the last layer is left with nothing but to store its keys and values.
        no_rows = np.empty(0, np.int64)
        if model.chunk_layers[-1]:
            narrow_last_layer(packed, no_rows, mesh)
        ids = pack_ids([prompt.ids for prompt in prompts], packed, mesh)
        return MicroBatch([], packed, ids, target_rows=to_mesh_device(no_rows, mesh))

    def decode(self, rows: Sequence[RowInput], uniforms: np.ndarray, settings: Sampling) -> list[Completion]:
        """Runs a burst: a step for each column of `uniforms` `[rows, steps]`, and then one sync with the host."""
        mesh = self.model.mesh
        workspace = self._open
        steps = uniforms.shape[1]
        (most_rows,) = self.most_among_peers(len(rows))
        shares = split_evenly(len(rows), min(mesh.pp.size, most_rows))
        batches = workspace.batches[: len(shares)]
        for batch, share in zip(batches, shares, strict=True):
            members = slice(share.start, share.stop)
            batch.load(rows[members], uniforms[members], self._padded_rows(len(share), workspace.graphs.enabled))
        longest = self.limits.length  # a graph must serve any row
        if not workspace.graphs.enabled:
            furthest_position = max((row.position for row in rows), default=0)
            longest = min(longest, furthest_position + steps)
        self._run_burst(batches, steps, settings, longest)

        # Only the last stage has drawn tokens, and every stage's scheduler needs them.
        by_batch = [batch.results(len(share), steps) for batch, share in zip(batches, shares, strict=True)]
        results = broadcast(torch.cat(by_batch, dim=1), mesh.pp, source=-1)
        return _unpack_results(results.cpu().numpy(), steps)

    def _run_burst(self, batches: list[DecodeBatch], steps: int, settings: Sampling, longest: int) -> None:
        """Takes each batch through `steps` decode steps.

        To the pipeline, that is one forward pass through the model `steps` times over. The last stage passes its tokens
        to the first as any stage passes activations to the next. That is the interleaved schedule, so each stage works
        on another batch and no order of sends can deadlock.
        """
        model = self.model
        pp = self.model.mesh.pp
        chunks = len(model.chunk_layers)  # of all stages
        burst_chunks = steps * chunks

        def run(work: Pass, received: Tensor | None) -> Tensor | None:
            batch = batches[work.micro_batch]
            chunk = work.chunk % chunks
            if received is not None:
                batch.input_of(chunk).copy_(received)
            graph_key = (work.micro_batch, chunk, batch.size, settings.params, settings.mode)
            out = self._open.graphs.run(graph_key, partial(batch.advance, chunk, settings, longest))
            # Without a pipeline, the new tokens are already where the next step reads them.
            if chunks == 1 or work.chunk == burst_chunks - 1:
                return None
            return out.clone()  # the next graph may overwrite it

        def make_buffer(work: Pass) -> Tensor:
            return torch.empty_like(batches[work.micro_batch].input_of(work.chunk % chunks))

        virtual_stages = steps * len(model.chunks)
        schedule = build_schedule(pp.size, virtual_stages, micro_batches=len(batches), lowest_trained=burst_chunks)
        vision = model.vision if 0 in model.chunks else None
        run_actions(model, schedule[pp.index], run, make_buffer, unused=vision.units if vision else ())
