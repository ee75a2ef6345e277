"""One rank's rows of an output embedding, and the chunks of logits that they give."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.head import passes_torch
from stillhouse.kernels.head.memory import borrow_scratch

# Rows of logits alive at once. Each chunk reads and writes the whole weight gradient, so small
# chunks make that product memory-bound. Ranks must agree on it, so it cannot depend on the shard.
CHUNK_ROWS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class VocabShard:
    """Rows `start` to `start + len(weight)` of a vocabulary of `total`, the rest being elsewhere in `group`.

    `start` and `total` may be device scalars, so that finding them needs no host sync.
    """

    weight: Tensor  # [V, D]
    start: int | Tensor
    total: int | Tensor
    group: dist.ProcessGroup | None = None
    softcap: float | None = None

    @property
    def width(self) -> int:
        return len(self.weight)

    def columns(self, ids: Tensor) -> Tensor:
        """The local column of each id. Negative ids and other ranks' ids get the spare column."""
        local = ids - self.start
        return torch.where((local >= 0) & (local < self.width), local, self.width)

    def pick(self, padded: Tensor, ids: Tensor) -> Tensor:
        """The capped logits of `ids` `[rows, S]`, whichever rank holds them. A negative id gives 0."""
        return self.sum(passes_torch.apply_cap(padded.gather(1, self.columns(ids)), self.softcap))

    def gather(self, figures: Tensor) -> Tensor:
        """Every rank's `figures`, stacked in a new first dimension."""
        if self.group is None:
            return figures[None]
        stacked = figures.new_empty(self.group.size(), *figures.shape)
        dist.all_gather(list(stacked.unbind()), figures.contiguous(), group=self.group)
        return stacked

    def sum(self, figures: Tensor) -> Tensor:
        if self.group is not None:
            figures = figures.contiguous()  # gloo reduces a strided tensor wrongly, and silently
            dist.all_reduce(figures, group=self.group)
        return figures

    def merge_sums(self, sums: Tensor, scales: tuple[float, ...]) -> Tensor:
        """Turns this rank's `row_sums` into the whole vocabulary's."""
        if self.group is None:
            return sums
        ranks = self.gather(sums)  # [ranks, 1 + scales, rows]
        peak = ranks[:, 0].amax(0)
        below = ranks[:, 0] - peak
        return torch.stack([peak, *((ranks[:, i] * (below * s).exp()).sum(0) for i, s in enumerate(scales, 1))])


class LogitBuffer:
    """Room for one chunk of logits, reused by every chunk.

    Rows are padded. That aligns them for any vocabulary size, and leaves a spare column where ids
    that this rank does not hold are read and written with no mask and no host sync.
    """

    def __init__(self, vocab: VocabShard, tokens: int) -> None:
        self.vocab = vocab
        self.tokens = tokens
        self.chunk_rows = CHUNK_ROWS.get(vocab.weight.device.type, CHUNK_ROWS["cuda"])
        shape = min(tokens, self.chunk_rows), (vocab.width // 64 + 1) * 64
        self.storage = borrow_scratch(shape, vocab.weight, self)

    def chunks(self) -> Iterator[slice]:
        return (slice(start, start + self.chunk_rows) for start in range(0, self.tokens, self.chunk_rows))

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The chunk's raw logits `[rows, V]`, and a wider view of them that has the spare column, at zero."""
        padded = self.storage[: len(hidden)]
        padded[:, self.vocab.width] = 0
        return torch.mm(hidden, self.vocab.weight.T, out=padded[:, : self.vocab.width]), padded


def select_passes(backend: str, weight: Tensor) -> ModuleType:
    passes = select_twin("head.passes", backend, weight.device)
    if passes is not passes_torch and weight.dtype == torch.float64:
        raise ValueError("The Triton kernels compute in fp32; pass backend='torch' for float64 inputs")
    return passes
