"""One rank's rows of an output embedding, and the chunks of logits that they give."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.head import passes_torch
from stillhouse.kernels.head.memory import borrow_scratch
from stillhouse.kernels.head.row_statistics import RowSums
from stillhouse.kernels.matmul import linear_into

# Rows of logits alive at once. Each chunk reads and writes the whole weight gradient, so small
# chunks make that matmul memory-bound. Ranks must agree on it, so it cannot depend on the shard.
CHUNK_ROWS = {"cpu": 512, "cuda": 4096}
ROW_ALIGNMENT = 64  # elements


class LogitChunk(NamedTuple):
    """Logits before the soft cap and any temperature."""

    logits: Tensor  # [rows, local V]
    padded: Tensor  # a wider view of the same memory. Its first column past the logits is the spare one, at zero


@dataclass(frozen=True)
class VocabShard:
    """Rows `start` to `start + len(weight)` of a vocabulary of `total`. The other ranks of `group` hold the rest.

    A logit is `cap(logit_scale * (hidden @ weight.T + bias))`. `start` and `total` may be device scalars, so that
    finding them needs no host sync.
    """

    weight: Tensor  # [local V, D]
    start: int | Tensor
    total: int | Tensor
    group: dist.ProcessGroup | None = None
    softcap: float | None = None
    bias: Tensor | None = None  # [local V]
    logit_scale: float = 1.0

    @property
    def width(self) -> int:
        return len(self.weight)

    def first_rows(self, count: int) -> "VocabShard":
        """Returns an unsharded vocabulary, cut to `count` rows."""
        bias = None if self.bias is None else self.bias[:count]
        return replace(self, weight=self.weight[:count], total=count, bias=bias)

    def columns(self, ids: Tensor) -> Tensor:
        """Returns the local column of each id. Negative ids and other ranks' ids get the spare column."""
        local_ids = ids - self.start
        is_local = (local_ids >= 0) & (local_ids < self.width)
        return torch.where(is_local, local_ids, self.width)

    def pick(self, chunk: LogitChunk, ids: Tensor, passes: ModuleType) -> Tensor:
        """Returns the capped logits of `ids` `[rows, slots]`, on every rank. A negative id gives 0.

        They are compared with the maxima that `passes` finds, so it caps them too. Another tanh would round otherwise.
        """
        # One rank holds each id. The others read the spare column, and so add nothing.
        local_logits = chunk.padded.gather(1, self.columns(ids))
        return self.all_reduce(passes.apply_cap(local_logits, self.softcap))

    def all_gather(self, values: Tensor) -> Tensor:
        """Returns every rank's `values`, stacked in a new first dimension."""
        if self.group is None:
            return values[None]
        stacked = values.new_empty(self.group.size(), *values.shape)
        dist.all_gather(list(stacked.unbind()), values.contiguous(), group=self.group)
        return stacked

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.group is not None:
            values = values.contiguous()  # gloo reduces a strided tensor wrongly, and silently
            dist.all_reduce(values, group=self.group)
        return values

    def merge_sums(self, local: RowSums, scales: tuple[float, ...]) -> RowSums:
        """Returns the whole vocabulary's sums, from those over each rank's own columns."""
        if self.group is None:
            return local
        gathered = self.all_gather(torch.cat([local.row_max[None], local.exp_sums]))  # [ranks, 1 + scales, rows]
        rank_max = gathered[:, 0]  # [ranks, rows]
        row_max = rank_max.amax(0)
        rescale = torch.stack([((rank_max - row_max) * scale).exp() for scale in scales], 1)  # [ranks, scales, rows]
        return RowSums(row_max, (gathered[:, 1:] * rescale).sum(0))


def chunk_rows(device: torch.device) -> int:
    return CHUNK_ROWS.get(device.type, CHUNK_ROWS["cuda"])


def cut_into_chunks(rows: slice, device: torch.device, size: int | None = None) -> list[slice]:
    size = size or chunk_rows(device)
    return [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]


class LogitBuffer:
    """Room for one chunk of logits, reused by every chunk.

    Rows are padded. That aligns them for any vocabulary size, and leaves a spare column where ids
    that this rank does not hold are read and written with no mask and no host sync.
    """

    def __init__(self, vocab: VocabShard, tokens: int) -> None:
        self.vocab = vocab
        rows = min(tokens, chunk_rows(vocab.weight.device))
        padded_width = (vocab.width // ROW_ALIGNMENT + 1) * ROW_ALIGNMENT
        self.storage = borrow_scratch((rows, padded_width), vocab.weight, borrower=self)

    def project(self, hidden: Tensor) -> LogitChunk:
        """Returns the logits of `hidden` `[rows, D]`. They replace the previous chunk's."""
        vocab = self.vocab
        padded = self.storage[: len(hidden)]
        padded[:, vocab.width] = 0
        logits = padded[:, : vocab.width]
        linear_into(logits, hidden, vocab.weight, vocab.bias, vocab.logit_scale)
        return LogitChunk(logits, padded)


def select_passes(backend: str, weight: Tensor) -> ModuleType:
    """Returns `passes_triton` or `passes_torch`."""
    passes = select_twin("head.passes", backend, weight.device)
    if passes is not passes_torch and weight.dtype == torch.float64:
        raise ValueError("The Triton kernels compute in fp32; pass backend='torch' for float64 inputs")
    return passes
