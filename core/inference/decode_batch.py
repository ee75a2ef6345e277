"""A batch of rows that decode together, with all that the device needs to take several steps without the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.inference.kv_cache import PADDING_SLOT, KVCache
from stillhouse.core.inference.rollout_engine import Sampling
from stillhouse.core.model.attention.kv_views import Decode
from stillhouse.core.model.batch import Pack, to_mesh_device
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode.attention_torch import DecodeRows
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.collectives import all_gather, gather_sequence
from stillhouse.parallel.groups import split_evenly


class RowInput(NamedTuple):
    """Holds a row's state at the start of a burst."""

    token: int  # the next to go in
    position: int  # that token's
    last_position: int  # of the last token that may go in
    rope_lag: int  # how far rope's position is behind, after images
    slot: int


PADDING_ROW = RowInput(token=0, position=0, last_position=0, rope_lag=0, slot=PADDING_SLOT)


def _gather_logits(model: Transformer, hidden: Tensor) -> Tensor:
    """Returns the logits `[rows, V]` on every tensor-parallel rank. With so few rows, gathering them is cheap."""
    tp = model.mesh.tp
    logits = model.local_logits(gather_sequence(hidden, model.mesh))
    if tp.size == 1:
        return logits
    # An all-gather needs equal shapes, so each rank pads its share of the vocabulary to the first and largest.
    shards = split_evenly(model.scored_rows, tp.size)
    padded = F.pad(logits, (0, len(shards[0]) - logits.shape[1]))
    by_rank = all_gather(padded, tp).chunk(tp.size)
    return torch.cat([part[:, : len(shard)] for part, shard in zip(by_rank, shards, strict=True)], dim=1)


class DecodeBatch:
    """Holds the device's state for up to `capacity` rows during a burst of decode steps.

    Its tensors never move, because a CUDA graph reads them from where they were when it was captured.

    A row that has stopped keeps decoding in its own pages until the burst ends, and those tokens are dropped. So
    positions follow from the count of steps, and only the last pipeline stage has to know which rows have stopped.
    """

    def __init__(self, model: Transformer, cache: KVCache, is_stop: Tensor, capacity: int, max_steps: int) -> None:
        device = model.mesh.device
        self._model = model
        self._cache = cache
        self._is_stop = is_stop  # [V]
        self._inputs = torch.zeros(len(RowInput._fields), capacity, dtype=torch.long, device=device)
        self._tokens, self._positions, self._last_positions, self._rope_lags, self._slots = self._inputs
        # Each chunk after the first receives the residual stream here.
        self._streams = {chunk: model.stream_buffer(capacity, chunk) for chunk in model.chunks if chunk > 0}
        self._cu_seqlens = torch.arange(capacity + 1, dtype=torch.int32, device=device)
        self._step = torch.zeros(1, dtype=torch.long, device=device)  # within the burst
        # Only the last stage uses the rest.
        self._uniforms = torch.zeros(max_steps, capacity, dtype=torch.float64, device=device)
        self._drawn = torch.zeros(max_steps, capacity, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(max_steps, capacity, dtype=torch.float32, device=device)
        self._stopped = torch.zeros(capacity, dtype=torch.bool, device=device)
        self._steps_after_stop = torch.zeros(capacity, dtype=torch.long, device=device)
        self.size = 0  # rows, with padding

    def load(self, rows: Sequence[RowInput], uniforms: np.ndarray, size: int) -> None:
        """Starts a burst with `rows`, padded to `size`. `uniforms` is `[rows, steps]`."""
        mesh = self._model.mesh
        self.size = size
        padding = [PADDING_ROW] * (size - len(rows))
        self._inputs[:, :size] = to_mesh_device(np.array([*rows, *padding]), mesh).T
        self._step.zero_()
        if mesh.is_last_stage:
            self._uniforms[: uniforms.shape[1], : len(rows)] = to_mesh_device(uniforms, mesh, torch.float64).T
            self._stopped.zero_()
            self._steps_after_stop.zero_()

    def input_of(self, chunk: int) -> Tensor:
        """Returns what `advance` reads: the tokens or, after the first chunk, this rank's residual stream."""
        mesh = self._model.mesh
        if chunk == 0:
            return self._tokens[: self.size]
        local_rows = self.size // mesh.tp.size if mesh.sequence_parallel else self.size
        return self._streams[chunk][:local_rows]

    def advance(self, chunk: int, settings: Sampling, longest: int) -> Tensor:
        """Runs one step through one chunk, with no host sync. Returns the residual stream or, at the end, tokens."""
        model = self._model
        size = self.size
        positions = torch.minimum(self._positions[:size] + self._step, self._last_positions[:size])
        rows = DecodeRows(self._cache.page_table, self._slots[:size], positions, longest)
        pack = Pack([1] * size, positions, self._cu_seqlens[: size + 1], mode=settings.mode)
        pack.coordinates = positions - self._rope_lags[:size]
        pack.cache = Decode(self._cache.states, rows)
        out = model.forward(chunk, self.input_of(chunk), pack)
        if chunk == model.last_chunk:
            out = self._draw(out, positions, settings.params)
        if chunk == max(model.chunks):  # this stage's last
            self._step += 1
        return out

    def _draw(self, hidden: Tensor, positions: Tensor, params: SamplingParams) -> Tensor:
        """Samples each row's next token. The draw is deterministic, so tensor-parallel ranks need not compare."""
        model = self._model
        size = self.size
        uniforms = self._uniforms[:, :size].index_select(0, self._step)[0]
        kernel = select_twin("decode.draw", "auto", hidden.device)
        logits = _gather_logits(model, hidden)
        tokens, logprobs = kernel.draw(logits, uniforms, params, model.spec.logit_softcap)
        self._drawn[:, :size].index_copy_(0, self._step, tokens[None])
        self._logprobs[:, :size].index_copy_(0, self._step, logprobs[None])
        self._steps_after_stop[:size].add_(self._stopped[:size])
        is_last = self._is_stop[tokens] | (positions == self._last_positions[:size]) | logprobs.isnan()
        self._stopped[:size].logical_or_(is_last)
        if self._cache.has_recurrent_states:  # the episode's next turn starts from the state that the row has now
            self._slots[:size].masked_fill_(is_last, PADDING_SLOT)
        return self._tokens[:size].copy_(tokens)

    def results(self, rows: int, steps: int) -> Tensor:
        """Returns the tokens, their log-probabilities, and how many came after the stop: `[2 * steps + 1, rows]`.

        They are one float64 tensor so that the host syncs once. Only the last stage's values are meaningful.
        """
        parts = [self._drawn[:steps], self._logprobs[:steps], self._steps_after_stop[None]]
        return torch.cat([part[:, :rows].double() for part in parts])
