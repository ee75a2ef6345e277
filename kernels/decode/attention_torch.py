"""One decode step's attention over a paged KV cache, in PyTorch. `attention_triton` is its twin.

A page holds one token's keys and values. So the samples of a prompt share all of its pages, and none is ever copied.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class DecodeRows:
    """Where the rows of one decode step stand. All layers share it."""

    page_table: Tensor  # [slots, longest sequence], int32: the page of each position
    slots: Tensor  # [rows]
    positions: Tensor  # [rows]: of the token that goes in now
    longest: int  # no row is longer; the host knows this much without asking the device
    _by_window: dict[int | None, "_Visible"] = field(default_factory=dict)


@dataclass(frozen=True)
class _Visible:
    new_pages: Tensor  # [rows]
    pages: Tensor  # [rows * span], from the newest token backwards
    mask: Tensor  # [rows, 1, 1, span]: 0, or -inf before the row's start


def _visible(rows: DecodeRows, window: int | None, dtype: torch.dtype) -> _Visible:
    if window not in rows._by_window:
        span = min(rows.longest, window or rows.longest)
        positions = rows.positions[:, None] - torch.arange(span, device=rows.positions.device)
        # Masked entries read the row's first page: an unused one may hold NaN, which no mask would hide.
        pages = rows.page_table[rows.slots[:, None], positions.clamp_min(0)].long()
        mask = torch.where(positions < 0, -torch.inf, 0.0).to(dtype)
        rows._by_window[window] = _Visible(pages[:, 0], pages.flatten(), mask[:, None, None])
    return rows._by_window[window]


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
) -> Tensor:
    """Stores `k` and `v`, and attends over each row's own tokens. `window` counts the new one.

    `q` and the result are `[rows, heads, head_dim]`, `k` and `v` `[rows, KV heads, head_dim]`, and the
    caches `[pages, KV heads, head_dim]`.
    """
    visible = _visible(rows, window, q.dtype)
    count, kv_heads, head_dim = k.shape

    def stored_and_gathered(cached: Tensor, new: Tensor) -> Tensor:  # [rows, KV heads, span, head_dim]
        cached.index_copy_(0, visible.new_pages, new)
        return cached.index_select(0, visible.pages).view(count, -1, kv_heads, head_dim).transpose(1, 2)

    keys = stored_and_gathered(cached_keys, k)
    values = stored_and_gathered(cached_values, v)
    # The query heads of one KV head stand where a sequence would, so that nothing is repeated.
    grouped = q.unflatten(1, (kv_heads, -1))
    if softcap is None:
        return F.scaled_dot_product_attention(grouped, keys, values, visible.mask, scale=scale).flatten(1, 2)
    scores = softcap * torch.tanh((grouped @ keys.mT).float() * (scale / softcap))
    return ((scores + visible.mask).softmax(-1).to(v.dtype) @ values).flatten(1, 2)
