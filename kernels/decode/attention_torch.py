"""One decode step's attention over a paged KV cache, in PyTorch. `attention_triton` is its twin.

This is PagedAttention (Kwon et al., 2023, arXiv:2309.06180) with pages of one token's keys and values. So the samples
of a prompt share all of its pages, and none is ever copied.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

# The CPU gathers the keys of a few rows at a time, so that attention finds them in the processor's cache.
GATHERED_BYTES = 2**20


@dataclass(frozen=True)
class DecodeRows:
    """Says where the rows of one decode step stand. All layers share it."""

    page_table: Tensor  # [slots, longest sequence], int32: the page of each position
    slots: Tensor  # [rows]
    positions: Tensor  # [rows]: of the token that goes in now
    longest: int  # no row is longer; the host knows this much without asking the device
    _by_window: dict[int | None, "_Visible"] = field(default_factory=dict)  # worked out once for all layers


@dataclass(frozen=True)
class _Visible:
    """Lists the pages that each row attends to. The span is the most tokens that any row can see."""

    new_pages: Tensor  # [rows]
    pages: Tensor  # [rows, span], from the newest token backwards
    mask: Tensor  # [rows, 1, 1, span]: 0, or -inf before the row's start


def _visible(rows: DecodeRows, window: int | None, dtype: torch.dtype) -> _Visible:
    if window not in rows._by_window:
        span = min(rows.longest, window or rows.longest)
        positions = rows.positions[:, None] - torch.arange(span, device=rows.positions.device)
        # Masked entries read the row's first page: an unused one may hold NaN, which no mask would hide.
        pages = rows.page_table[rows.slots[:, None], positions.clamp_min(0)].long()
        mask = torch.where(positions < 0, -torch.inf, 0.0).to(dtype)
        rows._by_window[window] = _Visible(new_pages=pages[:, 0], pages=pages, mask=mask[:, None, None])
    return rows._by_window[window]


def _row_blocks(visible: _Visible, cached: Tensor) -> list[slice]:
    rows, span = visible.pages.shape
    block_rows = max(1, GATHERED_BYTES // (span * cached[0].nbytes)) if cached.is_cpu else rows
    return [slice(start, start + block_rows) for start in range(0, rows, block_rows)]


def _gather(cached: Tensor, pages: Tensor) -> Tensor:
    """Returns `[rows, span, ...]`, for `pages` `[rows, span]`."""
    return cached.index_select(0, pages.flatten()).unflatten(0, pages.shape)


def _attend_gathered(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(q, keys, values, mask, scale=scale)
    scores = (q @ keys.mT).float() * scale  # [rows, KV heads, group, span]
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(q.shape[1], -1, 1).expand(len(q), -1, -1, 1)], -1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cached_keys: Tensor,
    cached_values: Tensor,
    rows: DecodeRows,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores `k` and `v`, and attends over each row's own tokens. `window` counts the new one.

    `q` and the result are `[rows, heads, head_dim]`, `k` and `v` `[rows, KV heads, head_dim]`, and the
    caches `[pages, KV heads, head_dim]`. `sinks` `[heads]` is one more logit in each softmax, with no value.
    """
    visible = _visible(rows, window, q.dtype)
    cached_keys.index_copy_(0, visible.new_pages, k)
    cached_values.index_copy_(0, visible.new_pages, v)
    # The query heads of one KV head stand where a sequence would, so that nothing is repeated.
    grouped = q.unflatten(1, (k.shape[1], -1))  # [rows, KV heads, group, head_dim]
    outputs = []
    for block in _row_blocks(visible, cached_keys):
        keys = _gather(cached_keys, visible.pages[block]).transpose(1, 2)  # [block, KV heads, span, head_dim]
        values = _gather(cached_values, visible.pages[block]).transpose(1, 2)
        outputs.append(_attend_gathered(grouped[block], keys, values, visible.mask[block], scale, softcap, sinks))
    return torch.cat(outputs).flatten(1, 2)


def attend_latent(q: Tensor, latent: Tensor, cached: Tensor, rows: DecodeRows, value_dim: int, scale: float) -> Tensor:
    """Stores `latent`, and attends with one vector per token as every head's key. Its start is the value.

    `q` is `[rows, heads, width]`, `latent` `[rows, width]`, `cached` `[pages, width]`, and the result
    `[rows, heads, value_dim]`.
    """
    visible = _visible(rows, None, q.dtype)
    cached.index_copy_(0, visible.new_pages, latent)
    outputs = []
    for block in _row_blocks(visible, cached):
        keys = _gather(cached, visible.pages[block])[:, None]  # [block, 1, span, width]
        # The fused kernel needs values as wide as the keys.
        outputs.append(F.scaled_dot_product_attention(q[block, None], keys, keys, visible.mask[block], scale=scale))
    return torch.cat(outputs)[:, 0, :, :value_dim]
