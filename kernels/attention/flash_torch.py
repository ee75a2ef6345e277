"""Attention over a pack in linear memory, in PyTorch. `flash_triton` is its twin.

- q is `[tokens, heads, head_dim]`, k is `[tokens, KV heads, head_dim]`, and v is `[tokens, KV heads, value_dim]`.
- If only each document's last tokens have queries, q and all that goes by query have only their rows.
- `log_sums` is `[heads, tokens]` in fp32: the logarithm to base 2 of each softmax's denominator, with its sink.
- `deltas` is `[heads, tokens]` in fp32: `grad · out`, which is the softmax's mean of its weights' gradients.

As in FlashAttention (Dao et al., 2022, arXiv:2205.14135), backward makes the weights again from `log_sums`. Here a
block of one document's queries meets all the keys that it sees at once, and no others.

On some CPUs, `exp2` is several times as fast as `exp`, and `sigmoid` as `tanh`. So logits are kept as powers of 2, and
the soft cap is taken as `cap * tanh(s / cap) = 2 * cap * (sigmoid(2 * s / cap) - 0.5)`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.matmul import can_use_onednn, onednn_linear, upcast

LOG2_E = math.log2(math.e)
# The queries of a tile. More make its matmuls faster, but half of the square on its diagonal is computed for nothing.
BLOCK = 64
LONG_BLOCK = 128
LONG_KEYS = 512  # a document in which a query sees so many keys takes the long blocks
ONEDNN_MIN_PRODUCTS = 2**22  # the multiplications of one head's matmul, for each thread. Fewer do not repay the call


class _Tile(NamedTuple):
    """Covers the pairs of a block of queries with the keys that any of them sees."""

    kv_heads: slice
    queries: slice
    keys: slice
    own_key: int  # that of the first query's token
    uses_onednn: bool  # which has no batched matmul, so the tile has one KV head

    def of_queries(self, grouped: Tensor) -> Tensor:
        """Returns `[KV heads, queries, heads of each, features]`, as a view."""
        return grouped[self.kv_heads, self.queries]

    def of_keys(self, by_key: Tensor) -> Tensor:
        """Returns `[KV heads, keys, features]`, as a view."""
        return by_key[self.kv_heads, self.keys]

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if not self.uses_onednn:
            return torch.bmm(left, right)
        matrix = right[0]
        # oneDNN has only a slow reference kernel for a matrix with gaps.
        matrix = matrix.T.contiguous() if matrix.stride(0) == 1 else matrix.contiguous().T
        return onednn_linear(left[0], matrix)[None]

    def query_matmul(self, grouped: Tensor, right: Tensor) -> Tensor:
        """Returns `grouped @ right`, still grouped. The heads that read one KV head are rows of one matmul."""
        return self.matmul(grouped.flatten(1, 2), right).view(*grouped.shape[:3], -1)

    def add_key_matmul(self, sums: Tensor, pairs: Tensor, grouped: Tensor, alpha: float = 1.0) -> None:
        """Adds `grouped.T @ pairs` to this tile's part of `sums`, `[KV heads, features, tokens]`."""
        product = self.matmul(grouped.flatten(1, 2).mT, pairs.flatten(1, 2))
        sums[self.kv_heads, :, self.keys].add_(product, alpha=alpha)


def _tiles(q: Tensor, documents: Documents, window: int | None) -> Iterator[_Tile]:
    """Yields the tiles of a pack. `q` is grouped by KV head."""
    kv_heads, _, group, head_dim = q.shape
    min_products = ONEDNN_MIN_PRODUCTS * torch.get_num_threads() if can_use_onednn(q) else math.inf
    key_stop = 0
    stop = 0
    for length, query_count in zip(documents.lengths, documents.queries.lengths, strict=True):
        key_start, key_stop = key_stop, key_stop + length
        start, stop = stop, stop + query_count
        shift = key_stop - stop  # from a query's row to that of its own key
        block = LONG_BLOCK if min(length, window or length) >= LONG_KEYS else BLOCK
        for first in range(start, stop, block):
            queries = slice(first, min(first + block, stop))
            first_key = key_start if window is None else max(key_start, first + shift - window)
            keys = slice(first_key, queries.stop + shift if documents.causal else key_stop)
            # oneDNN generates code for each new shape, so it gets only those that other documents have too. After a
            # prefix a short block is not the rare one, and much of the work would be left to the slower routine.
            suits_onednn = documents.causal and (first + block <= stop or query_count < length)
            products = (queries.stop - first) * group * (keys.stop - keys.start) * head_dim
            if suits_onednn and products >= min_products:
                for head in range(kv_heads):
                    yield _Tile(slice(head, head + 1), queries, keys, first + shift, uses_onednn=True)
            else:
                yield _Tile(slice(None), queries, keys, first + shift, uses_onednn=False)


def _group(heads: Tensor, kv_heads: int) -> Tensor:
    """Returns a view of `[tokens, heads, features]` as `[KV heads, tokens, heads of each, features]`."""
    return heads.unflatten(1, (kv_heads, -1)).transpose(0, 1)


class _Operands:
    """Makes any tile's logits. It holds q grouped, and k and v as `[KV heads, tokens, features]`, all in fp32."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> None:
        self.causal = documents.causal
        self.window = scores.window
        self.softcap = scores.softcap
        # This factor makes q · k a power of 2, or else the argument of the soft cap's sigmoid.
        self.query_factor = scores.scale * (LOG2_E if scores.softcap is None else 2 / scores.softcap)
        grouped = _group(upcast(q), k.shape[1])
        self.q = torch.mul(grouped, self.query_factor, out=grouped.new_empty(grouped.shape))
        self.k = upcast(k).transpose(0, 1)
        self.v = upcast(v).transpose(0, 1)
        side = min(max(documents.lengths), LONG_BLOCK)
        hidden = self.q.new_full((side, side), -torch.inf)
        self.too_new = hidden.triu(1)[:, None]  # [queries, 1, keys], to add to the logits
        self.too_old = hidden.tril_()[:, None]

    def _mask(self, logits: Tensor, tile: _Tile) -> None:
        """Sets the logits of hidden keys to -inf. Those lie in a triangle at each end of the tile."""
        count = logits.shape[1]
        if self.causal:
            logits[..., -count:].add_(self.too_new[:count, :, :count])
        if self.window is not None:
            # The triangle would begin a whole window before the first query, but the document may begin later.
            missing = tile.keys.start - (tile.own_key - self.window)
            if missing < count:
                logits[..., : count - missing].add_(self.too_old[:count, :, missing:count])

    def logits(self, tile: _Tile) -> tuple[Tensor, Tensor | None]:
        """Returns the masked logits, `[KV heads, queries, heads of each, keys]`, and the soft cap's sigmoids."""
        logits = tile.query_matmul(tile.of_queries(self.q), tile.of_keys(self.k).mT)
        sigmoids = None
        if self.softcap is not None:
            sigmoids = logits.sigmoid_()
            logits = (sigmoids - 0.5).mul_(2 * self.softcap * LOG2_E)
        self._mask(logits, tile)
        return logits, sigmoids


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> tuple[Tensor, Tensor]:
    """Returns the result, `[tokens, heads, value_dim]`, and `log_sums`."""
    tokens, heads, _ = q.shape
    kv_heads = k.shape[1]
    operands = _Operands(q, k, v, documents, scores)
    out = operands.q.new_empty(tokens, heads, v.shape[2])
    log_sums = operands.q.new_empty(heads, tokens)
    grouped_out = _group(out, kv_heads)
    grouped_log_sums = _group(log_sums.T[..., None], kv_heads)
    for tile in _tiles(operands.q, documents, scores.window):
        logits, _ = operands.logits(tile)
        row_max = logits.amax(3, keepdim=True)
        weights = logits.sub_(row_max).exp2_()
        row_sum = weights.sum(3, keepdim=True)
        torch.div(tile.query_matmul(weights, tile.of_keys(operands.v)), row_sum, out=tile.of_queries(grouped_out))
        torch.add(row_max, row_sum.log2_(), out=tile.of_queries(grouped_log_sums))

    if scores.sinks is not None:
        with_sinks = torch.logaddexp2(log_sums, upcast(scores.sinks)[:, None] * LOG2_E)
        out.mul_(log_sums.sub_(with_sinks).exp2_().T[..., None])  # the share of the softmax that the keys keep
        log_sums = with_sinks
    return out.to(q.dtype), log_sums


def _by_token(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `[KV heads, features, tokens]` as `[tokens, KV heads, features]`."""
    return sums.flatten(0, 1).T.contiguous().unflatten(1, sums.shape[:2]).to(dtype)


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
    kv_heads = k.shape[1]
    operands = _Operands(q, k, v, documents, scores)
    grad = upcast(grad)
    deltas = (grad * out).sum(2).T
    grad_q = q.new_empty(q.shape)
    grouped_grad = _group(grad, kv_heads).contiguous()
    grouped_grad_q = _group(grad_q, kv_heads)
    grouped_log_sums = _group(log_sums.T[..., None], kv_heads)
    grouped_deltas = _group(deltas.T[..., None], kv_heads)
    # These two are summed with their tokens last, so that no matmul transposes a tile's pairs.
    grad_k = grad.new_zeros(operands.k.mT.shape)
    grad_v = grad.new_zeros(operands.v.mT.shape)
    scale = scores.scale * (1 if scores.softcap is None else 4)  # tanh's slope is 4 times the sigmoid's
    for tile in _tiles(operands.q, documents, scores.window):
        logits, sigmoids = operands.logits(tile)
        weights = logits.sub_(tile.of_queries(grouped_log_sums)).exp2_()
        grads = tile.of_queries(grouped_grad)
        tile.add_key_matmul(grad_v, weights, grads)
        grad_weights = tile.query_matmul(grads, tile.of_keys(operands.v).mT)
        grad_scores = grad_weights.sub_(tile.of_queries(grouped_deltas)).mul_(weights)
        if sigmoids is not None:
            torch.ops.aten.sigmoid_backward(grad_scores, sigmoids, grad_input=grad_scores)
        torch.mul(tile.query_matmul(grad_scores, tile.of_keys(operands.k)), scale, out=tile.of_queries(grouped_grad_q))
        tile.add_key_matmul(grad_k, grad_scores, tile.of_queries(operands.q), scale / operands.query_factor)
    return grad_q, _by_token(grad_k, k.dtype), _by_token(grad_v, v.dtype), deltas
