"""Attention over a pack in linear memory, in PyTorch. `flash_triton` is its twin.

- q is `[tokens, heads, head_dim]`, k is `[tokens, KV heads, head_dim]`, and v is `[tokens, KV heads, value_dim]`.
- `log_sums` is `[heads, tokens]` in fp32: the logarithm to base 2 of each softmax's denominator, with its sink.
- `deltas` is `[heads, tokens]` in fp32: `grad · out`, which is the softmax's mean of its weights' gradients.

As in FlashAttention (Dao et al., 2022, arXiv:2205.14135), backward makes the weights again from `log_sums`. Here a
block of one document's queries meets all the keys that it sees at once, and no others.

On the CPU, `exp2` is several times as fast as `exp`, and `sigmoid` as `tanh`. So scores are kept as powers of 2, and
the soft cap is taken as `cap * tanh(s / cap) = cap * (2 * sigmoid(2 * s / cap) - 1)`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.attention.inputs import Documents, ScoreSettings
from stillhouse.kernels.matmul import PREFERS_ONEDNN, accumulation_dtype, onednn_linear

LOG2_E = math.log2(math.e)
BLOCK = 64  # tokens
LONG_BLOCK = 128
LONG = 512
ONEDNN_MIN_PRODUCTS = 2**21  # multiplications in a matmul, for each thread. Fewer do not repay a call of their own


class _Tile(NamedTuple):
    """The pairs of a block of queries with the keys that any of them sees."""

    kv_heads: slice
    queries: slice
    keys: slice
    onednn: bool


def _tiles(q: Tensor, documents: Documents, window: int | None) -> Iterator[_Tile]:
    """`q` is grouped, as by `_group`."""
    kv_heads, _, group, head_dim = q.shape
    has_onednn = PREFERS_ONEDNN and q.is_cpu and q.dtype == torch.float32
    stop = 0
    for length in documents.lengths:
        start, stop = stop, stop + length
        block = LONG_BLOCK if min(length, window or length) >= LONG else BLOCK
        for first in range(start, stop, block):
            queries = slice(first, min(first + block, stop))
            first_key = start if window is None else max(start, first - window)
            keys = slice(first_key, queries.stop if documents.causal else stop)
            products = block * group * (keys.stop - keys.start) * head_dim
            # oneDNN generates code for each new shape, so it gets only those that recur in other documents.
            recurs = documents.causal and first + block <= stop
            if has_onednn and recurs and products >= ONEDNN_MIN_PRODUCTS * torch.get_num_threads():
                yield from (_Tile(slice(head, head + 1), queries, keys, True) for head in range(kv_heads))
            else:
                yield _Tile(slice(None), queries, keys, False)


def _group(heads: Tensor, kv_heads: int) -> Tensor:
    """Returns a view of `[tokens, heads, features]` as `[KV heads, tokens, heads of each, features]`."""
    return heads.unflatten(1, (kv_heads, -1)).transpose(0, 1)


def _grouped_copy(heads: Tensor, kv_heads: int) -> Tensor:
    grouped = _group(heads, kv_heads)
    return grouped.to(accumulation_dtype(heads.dtype), memory_format=torch.contiguous_format, copy=True)


def _query_rows(grouped: Tensor, tile: _Tile) -> Tensor:
    """Returns `[KV heads, rows, features]`. The heads that read one KV head are rows of one matmul."""
    return grouped[tile.kv_heads, tile.queries].flatten(1, 2)


def _matmul(left: Tensor, right: Tensor, tile: _Tile) -> Tensor:
    return onednn_linear(left[0], right[0].T)[None] if tile.onednn else torch.bmm(left, right)


class _Operands:
    """Copies of q, k and v in fp32, from which it makes any tile's logits.

    q is grouped, and k and v are `[KV heads, tokens, features]`.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> None:
        self.kv_heads = k.shape[1]
        self.causal = documents.causal
        self.window = scores.window
        self.softcap = scores.softcap
        # It makes q · k a power of 2, or else the argument of the soft cap's sigmoid.
        self.query_factor = scores.scale * (LOG2_E if scores.softcap is None else 2 / scores.softcap)
        self.q = _grouped_copy(q, self.kv_heads).mul_(self.query_factor)
        self.k = _grouped_copy(k, self.kv_heads).squeeze(2)
        self.v = _grouped_copy(v, self.kv_heads).squeeze(2)
        side = min(max(documents.lengths), LONG_BLOCK)
        hidden = self.q.new_full((side, side), -torch.inf)
        self.too_new = hidden.triu(1)[:, None]  # [queries, 1, keys], to add to the logits
        self.too_old = hidden.tril_()[:, None]

    def _mask(self, logits: Tensor, tile: _Tile) -> None:
        """Sets the logits of hidden keys to -inf. Those lie in a triangle at each end of the tile."""
        count = tile.queries.stop - tile.queries.start
        by_query = logits.unflatten(1, (count, -1))  # [KV heads, queries, heads of each, keys]
        if self.causal:
            by_query[..., -count:].add_(self.too_new[:count, :, :count])
        if self.window is not None:
            # The triangle would begin a whole window before the first query, but the document may begin later.
            missing = tile.keys.start - (tile.queries.start - self.window)
            if missing < count:
                by_query[..., : count - missing].add_(self.too_old[:count, :, missing:count])

    def logits(self, tile: _Tile) -> tuple[Tensor, Tensor | None]:
        """Returns the masked logits as powers of 2, `[KV heads, rows, keys]`, and the soft cap's sigmoids."""
        logits = _matmul(_query_rows(self.q, tile), self.k[tile.kv_heads, tile.keys].mT, tile)
        sigmoids = None
        if self.softcap is not None:
            sigmoids = logits.sigmoid_()
            logits = (sigmoids - 0.5).mul_(2 * self.softcap * LOG2_E)
        self._mask(logits, tile)
        return logits, sigmoids


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> tuple[Tensor, Tensor]:
    """Returns the result, `[tokens, heads, value_dim]`, and `log_sums`."""
    out = q.new_empty(*q.shape[:2], v.shape[2])
    operands = _Operands(q, k, v, documents, scores)
    q, k, v = operands.q, operands.k, operands.v
    weighted_values = q.new_empty(*q.shape[:3], v.shape[2])
    row_max = q.new_empty(*q.shape[:3], 1)
    row_sum = torch.empty_like(row_max)
    for tile in _tiles(q, documents, scores.window):
        logits, _ = operands.logits(tile)
        tile_max = logits.amax(2, keepdim=True)
        weights = logits.sub_(tile_max).exp2_()
        _query_rows(row_max, tile).copy_(tile_max)
        _query_rows(row_sum, tile).copy_(weights.sum(2, keepdim=True))
        _query_rows(weighted_values, tile).copy_(_matmul(weights, v[tile.kv_heads, tile.keys], tile))

    log_sums = row_sum.log2().add_(row_max)
    shares = row_sum.reciprocal_()
    if scores.sinks is not None:
        sinks = _group(scores.sinks[None, :, None], len(k)).to(q.dtype) * LOG2_E
        log_sums = torch.logaddexp2(log_sums, sinks)
        shares = (row_max - log_sums).exp2_()
    torch.mul(weighted_values, shares, out=_group(out, len(k)))
    return out, log_sums.transpose(1, 2).reshape(-1, len(out))


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    documents: Documents,
    scores: ScoreSettings,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, and `deltas`."""
    grad_q, grad_k, grad_v = (heads.new_empty(heads.shape) for heads in (q, k, v))
    operands = _Operands(q, k, v, documents, scores)
    q, k, v = operands.q, operands.k, operands.v
    kv_heads = len(k)
    grad = _grouped_copy(grad, kv_heads)
    log_sums = _grouped_copy(log_sums.T[..., None], kv_heads)
    deltas = (grad * _group(out, kv_heads)).sum(3, keepdim=True)
    query_sums = torch.empty_like(q)
    key_sums = k.new_zeros(k.mT.shape)  # [KV heads, features, tokens], so that no matmul transposes its left operand
    value_sums = v.new_zeros(v.mT.shape)
    for tile in _tiles(q, documents, scores.window):
        logits, sigmoids = operands.logits(tile)
        weights = logits.sub_(_query_rows(log_sums, tile)).exp2_()
        grad_rows = _query_rows(grad, tile)
        grad_weights = _matmul(grad_rows, v[tile.kv_heads, tile.keys].mT, tile)
        grad_scores = grad_weights.sub_(_query_rows(deltas, tile)).mul_(weights)
        if sigmoids is not None:
            grad_scores = torch.ops.aten.sigmoid_backward(grad_scores, sigmoids, grad_input=grad_scores)
        _query_rows(query_sums, tile).copy_(_matmul(grad_scores, k[tile.kv_heads, tile.keys], tile))
        key_sums[tile.kv_heads, :, tile.keys].add_(_matmul(_query_rows(q, tile).mT, grad_scores, tile))
        value_sums[tile.kv_heads, :, tile.keys].add_(_matmul(grad_rows.mT, weights, tile))

    factor = scores.scale * (1 if scores.softcap is None else 4)  # tanh's slope is 4 times the sigmoid's
    torch.mul(query_sums, factor, out=_group(grad_q, kv_heads))
    torch.mul(key_sums.permute(2, 0, 1), factor / operands.query_factor, out=grad_k)
    grad_v.copy_(value_sums.permute(2, 0, 1))
    return grad_q, grad_k, grad_v, deltas.transpose(1, 2).reshape(-1, len(out))
