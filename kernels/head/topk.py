"""A model's most likely tokens, found a chunk of logits at a time: what a teacher gives its student."""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.head.divergence import EMPTY_LOGPROB, LOG_ZERO
from stillhouse.kernels.head.vocabulary import LogitBuffer, LogitChunk, VocabShard, cut_into_chunks
from stillhouse.kernels.matmul import accumulation_dtype

# Replaces a teacher's tail of exactly zero where the student has one. It is zero in fp32 as a
# probability, yet keeps reverse KL and its gradient within fp16's range.
NO_TAIL_LOGPROB = -120.0
TOPK_BLOCK = 32


class TopK(NamedTuple):
    """A teacher's most likely tokens, as log-probabilities over its whole vocabulary."""

    ids: Tensor  # [T, K]; -1 marks an empty slot
    logprobs: Tensor  # [T, K]
    tail_logprob: Tensor  # [T]: everything else


class TopKWithLabels(NamedTuple):
    top: TopK
    label_logprobs: Tensor | None  # [T], at the same temperature; None if no labels were given


class Outcomes(NamedTuple):
    """A `TopK` as a distribution over K + 1 outcomes."""

    ids: Tensor  # [T, K]; -1 in every empty slot
    logprobs: Tensor  # [T, K + 1], the tail last; `EMPTY_LOGPROB` where there is no such outcome


def as_outcomes(top: TopK, vocab_size: int | Tensor) -> Outcomes:
    is_empty = (top.ids < 0) | top.logprobs.isneginf()  # [T, K]
    covers_vocabulary = (~is_empty).sum(1) == vocab_size
    tail = top.tail_logprob.masked_fill(top.tail_logprob <= LOG_ZERO, NO_TAIL_LOGPROB)
    tail = tail.masked_fill(covers_vocabulary, EMPTY_LOGPROB)
    logprobs = torch.cat([top.logprobs.masked_fill(is_empty, EMPTY_LOGPROB), tail[:, None]], 1)
    return Outcomes(top.ids.masked_fill(is_empty, -1), logprobs)


def largest(logits: Tensor, k: int, passes: ModuleType) -> tuple[Tensor, Tensor]:
    """Returns `logits.topk(k)`, unsorted. Only the k blocks with the highest maxima can hold the k largest."""
    width = logits.shape[1]
    if width < 4 * k * TOPK_BLOCK:
        return logits.topk(k, sorted=False)
    blocks = passes.block_maxima(logits, TOPK_BLOCK).topk(k, sorted=False).indices  # [rows, k]
    offsets = torch.arange(TOPK_BLOCK, device=logits.device)
    columns = (blocks[:, :, None] * TOPK_BLOCK + offsets).flatten(1)  # [rows, k * TOPK_BLOCK]
    valid_columns = columns.clamp_max(width - 1)  # the last block may be short
    candidates = logits.gather(1, valid_columns).masked_fill_(columns >= width, -torch.inf)
    values, picks = candidates.topk(k, sorted=False)
    return values, valid_columns.gather(1, picks)


def _chunk_topk(
    chunk: LogitChunk, vocab: VocabShard, k: int, scale: float, passes: ModuleType, labels: Tensor | None
) -> TopKWithLabels:
    label_logits = None if labels is None else vocab.pick(chunk, labels[:, None], passes)[:, 0]

    # Each rank puts forward its own k largest, and sums up its other columns.
    local_k = min(k, vocab.width)
    local_logits, columns = largest(chunk.logits, local_k, passes)
    chunk.logits.scatter_(1, columns, -torch.inf)
    rest = vocab.merge_sums(passes.row_sums(chunk.logits, (scale,), vocab.softcap), (scale,))
    local_logits = F.pad(passes.apply_cap(local_logits, vocab.softcap), (0, k - local_k), value=-torch.inf)
    local_ids = F.pad(columns + vocab.start, (0, k - local_k), value=-1)

    # From here on all ranks hold the same.
    logits = vocab.all_gather(local_logits).transpose(0, 1).flatten(1)  # [rows, ranks * k]
    ids = vocab.all_gather(local_ids).transpose(0, 1).flatten(1)
    logits, order = logits.sort(dim=1, descending=True, stable=True)
    row_max = logits[:, 0]
    rest_lse = (rest.row_max - row_max) * scale + rest.exp_sums[0].log()
    logprobs = torch.cat([(logits - row_max[:, None]) * scale, rest_lse[:, None]], 1).log_softmax(1)
    # The tail is summed from its own logits: 1 - sum(p) is often zero or negative after rounding.
    tail_logprob = logprobs[:, k:].logsumexp(1).clamp_min(LOG_ZERO)
    top = TopK(ids.gather(1, order[:, :k]), logprobs[:, :k], tail_logprob)
    if label_logits is None:
        return TopKWithLabels(top, None)
    return TopKWithLabels(top, (label_logits - row_max) * scale + logprobs[:, 0])


@torch.no_grad()
def find_topk_with_labels(
    hidden: Tensor, vocab: VocabShard, k: int, temperature: float, passes: ModuleType, labels: Tensor | None
) -> TopKWithLabels:
    """Returns for each row of `hidden` `[T, D]` its k most likely tokens, in falling order, and its label's score."""
    tokens = len(hidden)
    dtype = accumulation_dtype(hidden.dtype)
    top = TopK(
        ids=hidden.new_empty(tokens, k, dtype=torch.long),
        logprobs=hidden.new_empty(tokens, k, dtype=dtype),
        tail_logprob=hidden.new_empty(tokens, dtype=dtype),
    )
    label_logprobs = None if labels is None else hidden.new_empty(tokens, dtype=dtype)
    buffer = LogitBuffer(vocab, tokens)
    for rows in cut_into_chunks(slice(0, tokens), hidden.device):
        chunk_labels = None if labels is None else labels[rows]
        found = _chunk_topk(buffer.project(hidden[rows]), vocab, k, 1 / temperature, passes, chunk_labels)
        for whole, part in zip(top, found.top, strict=True):
            whole[rows] = part
        if label_logprobs is not None and found.label_logprobs is not None:
            label_logprobs[rows] = found.label_logprobs
    return TopKWithLabels(top, label_logprobs)


def find_topk(hidden: Tensor, vocab: VocabShard, k: int, temperature: float, passes: ModuleType) -> TopK:
    return find_topk_with_labels(hidden, vocab, k, temperature, passes, labels=None).top
