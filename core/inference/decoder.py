"""The sampler's work on the device: prefills into the KV cache, and bursts of decode steps.

One decoder serves a model for as long as that lives, and keeps its cache and its CUDA graphs between calls.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.packing import pack
from stillhouse.core.errors import UserError
from stillhouse.core.inference.decode_batch import DecodeBatch, RowInput
from stillhouse.core.inference.graphs import CudaGraphRunner, can_graph
from stillhouse.core.inference.kv_cache import CacheCosts, CacheShape, KVCache
from stillhouse.core.logs import format_bytes
from stillhouse.core.model.batch import MicroBatch, joined, pack_documents, pack_ids, place
from stillhouse.core.model.cache import Prefill
from stillhouse.core.model.pack import Image
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.collectives import broadcast, gather_rows
from stillhouse.parallel.dropout import Mode
from stillhouse.parallel.mesh import split_evenly
from stillhouse.parallel.pipeline import run_pipeline
from stillhouse.parallel.schedule import Pass, build_schedule

# The host looks after this many steps. A GPU idles while it does; a stopped row wastes half a burst on average.
BURST_STEPS = {"cpu": 2, "cuda": 8}
# Graphed batches are padded to a power of two up to the step, and to a multiple of it beyond.
SMALLEST_GRAPH_ROWS = 8
GRAPH_ROWS_STEP = 64


@dataclass(frozen=True)
class DecoderLimits:
    """The most that any call will ask of one rank, and the memory that it may use."""

    rows: int  # decoded at once
    length: int  # of a prompt with its answer
    new_tokens: int
    cache_bytes: float
    prefill_tokens: int  # in one pack
    keeps_cache: bool = True  # between calls. If not, the graphs go with it


class Prompt(NamedTuple):
    """Tokens to prefill, and where they go."""

    ids: np.ndarray
    images: Sequence[Image]
    pages: np.ndarray
    slot: int


class Drawn(NamedTuple):
    """One row's tokens from a burst, up to and with the one that stopped it."""

    ids: list[int]
    logprobs: list[float]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class _Workspace:
    """All that lives on the device. The graphs hold the addresses of the rest, so it comes and goes together."""

    cache: KVCache
    is_stop: Tensor  # [V]
    batches: list[DecodeBatch]  # as many as there are pipeline stages, so that each stage always has one
    graphs: CudaGraphRunner


class Decoder:
    """Every rank makes one, and makes the same calls to `session`. It takes no memory before the first."""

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
        """Few distinct sizes mean few graphs. Without graphs, padding would only cost."""
        mesh = self.model.mesh
        if graphed:
            power_of_two = max(SMALLEST_GRAPH_ROWS, 2 ** (rows - 1).bit_length())
            rows = min(power_of_two, _round_up(max(rows, 1), GRAPH_ROWS_STEP))
        return _round_up(max(rows, 1), mesh.tp.size if mesh.sequence_parallel else 1)

    def _allocate(self) -> _Workspace:
        model = self.model
        stages = self.model.mesh.pp.size
        cache = KVCache(model, self.shape)
        is_stop = torch.zeros(model.scored_rows, dtype=torch.bool, device=model.mesh.device)
        graphs = CudaGraphRunner(can_graph(model))
        capacity = self._padded_rows(-(-self.shape.rows // stages), graphs.enabled)
        batches = [DecodeBatch(model, cache, is_stop, capacity, self.burst_steps) for _ in range(stages)]
        return _Workspace(cache, is_stop, batches, graphs)

    def release(self) -> None:
        """Also before the ranks part: NCCL waits to destroy a communicator until no graph holds its calls."""
        self._workspace = None

    @contextmanager
    def session(self, longest: int, stop_ids: Collection[int]) -> Iterator[KVCache]:
        """`longest` is the most tokens that go into any one row. The caller gives back every page that it takes."""
        assert longest <= self.limits.length, "the decoder was made for shorter sequences"
        if longest > self.shape.pages:
            needed = format_bytes(self._costs.total(CacheShape(1, longest, self.limits.length)))
            raise UserError(f"Sampling {longest} tokens needs a cache of {needed}. Raise rollout.cache_gib")
        self._workspace = self._workspace or self._allocate()
        is_stop = np.isin(np.arange(self.model.scored_rows), list(stop_ids))
        self._open.is_stop.copy_(place(is_stop, self.model.mesh, torch.bool))
        for weight in self.model.weights:
            weight.before_read()  # a replayed graph would not wait for an update that is still in flight
        try:
            with self.model.prepacked(self.shape.rows, self.limits.cache_bytes - self._costs.total(self.shape)):
                yield self._open.cache
        except BaseException:
            self.release()  # its pages were not given back
            raise
        if not self.keeps_cache:
            self.release()

    def most_among_peers(self, *counts: int) -> list[int]:
        """Ranks that share experts must make the same passes, whether they have rows or not."""
        mesh = self.model.mesh
        if mesh.ep.size == 1:
            return list(counts)
        return gather_rows(place(np.array([counts]), mesh), mesh.ep).amax(0).tolist()

    def prefill(self, prompts: Sequence[Prompt], mode: Mode, read_pixels: Callable[[Image], Tensor] | None) -> None:
        mesh = self.model.mesh
        lengths = np.array([len(prompt.ids) for prompt in prompts], np.int64)
        packs = pack(np.flatnonzero(lengths).tolist(), lengths, self.limits.prefill_tokens)
        (passes,) = self.most_among_peers(len(packs))
        batches = []
        for members in packs + [[]] * (passes - len(packs)):
            own = [prompts[index] for index in members]
            packed = pack_documents(lengths[members].tolist(), mesh, [prompt.images for prompt in own], read_pixels)
            pages = place(joined(prompt.pages for prompt in own), mesh)
            slots = place(np.array([prompt.slot for prompt in own]), mesh)
            packed.mode = mode
            packed.cache = Prefill(self._open.cache.states, pages, slots)
            ids = pack_ids([prompt.ids for prompt in own], packed, mesh)
            batches.append(MicroBatch(members, packed, ids, target_rows=slots[:0]))
        if batches:
            forward_only(self.model, batches, lambda batch, hidden: None)

    def decode(self, rows: Sequence[RowInput], uniforms: np.ndarray, params: SamplingParams, mode: Mode) -> list[Drawn]:
        """A burst: a step for each column of `uniforms` `[rows, steps]`, then one wait for the device."""
        mesh = self.model.mesh
        workspace = self._open
        steps = uniforms.shape[1]
        (most_rows,) = self.most_among_peers(len(rows))
        shares = split_evenly(len(rows), min(mesh.pp.size, most_rows))
        batches = workspace.batches[: len(shares)]
        for batch, share in zip(batches, shares, strict=True):
            own = slice(share.start, share.stop)
            batch.load(rows[own], uniforms[own], self._padded_rows(len(share), workspace.graphs.enabled))
        longest = self.limits.length  # a graph must serve any row
        if not workspace.graphs.enabled:
            longest = min(longest, max((row.position for row in rows), default=0) + steps)
        self._run_burst(batches, steps, params, mode, longest)

        results = torch.cat([batch.results(len(share), steps) for batch, share in zip(batches, shares, strict=True)], 1)
        on_host = broadcast(results, mesh.pp, source=-1).cpu().numpy()
        ids = on_host[:steps].T.astype(np.int64).tolist()
        logprobs = on_host[steps:-1].T.tolist()
        counts = (steps - on_host[-1]).astype(np.int64).tolist()
        return [Drawn(ids[row][:count], logprobs[row][:count]) for row, count in enumerate(counts)]

    def _run_burst(
        self, batches: list[DecodeBatch], steps: int, params: SamplingParams, mode: Mode, longest: int
    ) -> None:
        """To the pipeline, a burst is one forward pass through the model `steps` times over.

        The last stage passes its tokens to the first as any stage passes activations to the next. That is the
        interleaved schedule, so each stage works on another batch and no order of sends can deadlock.
        """
        model = self.model
        pp = self.model.mesh.pp
        chunks = len(model.stages)

        def run(work: Pass, received: Tensor | None) -> Tensor | None:
            batch = batches[work.micro_batch]
            chunk = work.chunk % chunks
            if received is not None:
                batch.input_of(chunk).copy_(received)
            key = work.micro_batch, chunk, batch.size, params, mode
            out = self._open.graphs.run(key, partial(batch.advance, chunk, params, mode, longest))
            # Without a pipeline, the new tokens are already where the next step reads them.
            return None if chunks == 1 or work.chunk == steps * chunks - 1 else out.clone()

        def make_buffer(work: Pass) -> Tensor:
            return torch.empty_like(batches[work.micro_batch].input_of(work.chunk % chunks))

        schedule = build_schedule(pp.size, steps * len(model.chunks), len(batches), lowest_trained=steps * chunks)
        run_pipeline(schedule[pp.index], pp, run, make_buffer)
