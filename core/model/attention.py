"""Attention over packed documents, through each kernel that it can take. `attention_choice` picks among them."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.pack import Pack

FLASH_MODULES = {
    "flash-attn-4": "flash_attn.cute",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-2": "flash_attn",
}


@dataclass(frozen=True)
class Scores:
    scale: float
    window: int | None = None
    cap: float | None = None
    dropout: float = 0.0


# q is [tokens, heads, head_dim]; k and v may have fewer heads.
Attend = Callable[[Tensor, Tensor, Tensor, Pack, Scores], Tensor]


def _flash_window(pack: Pack, window: int | None) -> tuple[int, int]:
    return -1 if window is None else window - 1, 0 if pack.causal else -1  # counted before and after the current token


def _repeat_heads(kv: Tensor, heads: int) -> Tensor:
    return kv if kv.shape[1] == heads else kv.repeat_interleave(heads // kv.shape[1], 1)


def _visible(length: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return mask if window is None else mask.triu(1 - window)


def _call_flash(path: str, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores, **options: Any) -> Tensor:
    longest = max(pack.lengths)
    # By keyword, because the three versions order their arguments differently.
    result = importlib.import_module(FLASH_MODULES[path]).flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=pack.cumulative,
        cu_seqlens_k=pack.cumulative,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=scores.scale,
        causal=pack.causal,
        softcap=scores.cap or 0.0,
        **options,
    )
    return result[0] if isinstance(result, tuple) else result  # version 4 and early 3 also give the log-sum-exp


def _flash_4(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    window = (None, None) if scores.window is None else _flash_window(pack, scores.window)
    return _call_flash("flash-attn-4", q, k, v, pack, scores, window_size=window)


def _flash_3(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    return _call_flash("flash-attn-3", q, k, v, pack, scores, window_size=_flash_window(pack, scores.window))


def _flash_2(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    window = _flash_window(pack, scores.window)
    return _call_flash("flash-attn-2", q, k, v, pack, scores, window_size=window, dropout_p=scores.dropout)


@cache
def _takes_grouped_heads(varlen_attn: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11's does not


def _varlen(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scores.scale, "window_size": _flash_window(pack, scores.window)}
    if _takes_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    else:
        k = _repeat_heads(k, q.shape[1])
        v = _repeat_heads(v, q.shape[1])
    longest = max(pack.lengths)
    out = varlen_attn(q, k, v, pack.cumulative, pack.cumulative, longest, longest, **options)
    assert isinstance(out, Tensor)
    return out


@cache
def _compiled_flex() -> tuple[Callable, Callable]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    # Uncompiled, both would build the whole [tokens, tokens] matrix.
    return torch.compile(flex_attention, fullgraph=True), torch.compile(create_block_mask, fullgraph=True)


def _flex(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    attend, make_mask = _compiled_flex()
    tokens, scale, window, cap = len(q), scores.scale, scores.window, scores.cap
    padded = -(-tokens // 128) * 128  # whole blocks, so that the mask's lookups stay in bounds
    if window not in pack.block_masks:
        # How far back and ahead each token sees. As data, so that one compiled kernel serves every layer.
        back = pack.positions if window is None else pack.positions.clamp_max(window - 1)
        ahead = torch.zeros_like(back)
        if not pack.causal:
            lengths = pack.cumulative.diff().long()
            ahead = lengths.repeat_interleave(lengths, output_size=tokens) - 1 - pack.positions
        back, ahead = (F.pad(reach, (0, padded - tokens)) for reach in (back, ahead))

        def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            return (column - row <= ahead[row]) & (row - column <= back[row])

        pack.block_masks[window] = make_mask(is_visible, 1, 1, padded, padded, q.device)
    q, k, v = (F.pad(x.transpose(0, 1), (0, 0, 0, padded - tokens))[None] for x in (q, k, v))
    score_mod = None if cap is None else lambda score, b, h, row, column: cap * torch.tanh(score / cap)
    out = attend(q, k, v, score_mod=score_mod, block_mask=pack.block_masks[window], scale=scale, enable_gqa=True)
    return out[0, :, :tokens].transpose(0, 1)


def _per_document(q: Tensor, k: Tensor, v: Tensor, pack: Pack, attend: Callable[..., Tensor]) -> Tensor:
    documents = zip(*(x.split(pack.lengths) for x in (q, k, v)), strict=True)
    outs = [attend(*(x.transpose(0, 1)[None] for x in document))[0].transpose(0, 1) for document in documents]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        windowed = scores.window is not None and scores.window < q.shape[2]
        mask, causal = _visible(q.shape[2], scores.window, q.device) if windowed else None, pack.causal and not windowed
        if q.is_cuda:
            # Of the fused kernels only flash attention takes grouped heads. Otherwise torch drops to plain maths.
            call = torch.backends.cuda.SDPAParams(q, k, v, mask, scores.dropout, causal, True)
            if not torch.backends.cuda.can_use_flash_attention(call):
                k = _repeat_heads(k, q.shape[1])
                v = _repeat_heads(v, q.shape[1])
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, scores.dropout, causal, scale=scores.scale, enable_gqa=grouped
        )

    return _per_document(q, k, v, pack, attend)


def _maths(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        logits = q.float() @ k.float().mT * scores.scale
        if scores.cap is not None:
            logits = scores.cap * torch.tanh(logits / scores.cap)
        if pack.causal:
            logits = logits.masked_fill(~_visible(q.shape[2], scores.window, q.device), -torch.inf)
        return F.dropout(logits.softmax(-1), scores.dropout).to(v.dtype) @ v

    return _per_document(q, _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1]), pack, attend)


# The fastest first. SDPA launches kernels for each document, but unlike flex attention it needs no compiling.
PATHS: dict[str, Attend] = {
    "flash-attn-4": _flash_4,
    "flash-attn-3": _flash_3,
    "flash-attn-2": _flash_2,
    "varlen": _varlen,
    "sdpa": _sdpa,
    "flex": _flex,
    "maths": _maths,
}
