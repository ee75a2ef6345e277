"""Attention over packed documents, through the best kernel that the machine has."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.errors import import_extra
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.spec import ModelSpec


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


def _flash(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    bounds = pack.cumulative, pack.cumulative, max(pack.lengths), max(pack.lengths)
    options = {"causal": pack.causal, "window_size": _flash_window(pack, scores.window), "softcap": scores.cap or 0.0}
    return flash_attn_varlen_func(q, k, v, *bounds, softmax_scale=scores.scale, dropout_p=scores.dropout, **options)


def _varlen(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])  # torch 2.11 has no enable_gqa here
    bounds = pack.cumulative, pack.cumulative, max(pack.lengths), max(pack.lengths)
    out = varlen_attn(q, k, v, *bounds, scale=scores.scale, window_size=_flash_window(pack, scores.window))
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
        # How far back each token sees. As data, so that one compiled kernel serves every window.
        reach = F.pad(pack.positions if window is None else pack.positions.clamp_max(window - 1), (0, padded - tokens))
        pack.block_masks[window] = make_mask(
            lambda b, h, row, column: (column <= row) & (row - column <= reach[row]), 1, 1, padded, padded, q.device
        )
    q, k, v = (F.pad(x.transpose(0, 1), (0, 0, 0, padded - tokens))[None] for x in (q, k, v))
    score_mod = None if cap is None else lambda score, b, h, row, column: cap * torch.tanh(score / cap)
    out = attend(q, k, v, score_mod=score_mod, block_mask=pack.block_masks[window], scale=scale, enable_gqa=True)
    return out[0, :, :tokens].transpose(0, 1)


def _per_document(q: Tensor, k: Tensor, v: Tensor, pack: Pack, attend: Callable[..., Tensor]) -> Tensor:
    documents = zip(*(x.split(pack.lengths) for x in (q, k, v)), strict=True)
    outs = [attend(*(x.transpose(0, 1)[None] for x in document))[0].transpose(0, 1) for document in documents]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Tensor:
    if q.is_cuda:  # the memory-efficient kernel, the only fused one for fp32, needs equal head counts
        k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        windowed = scores.window is not None and scores.window < q.shape[2]
        mask, causal = _visible(q.shape[2], scores.window, q.device) if windowed else None, pack.causal and not windowed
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
        logits = logits.masked_fill(~_visible(q.shape[2], scores.window, q.device), -torch.inf)
        return F.dropout(logits.softmax(-1), scores.dropout).to(v.dtype) @ v

    return _per_document(q, _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1]), pack, attend)


PATHS: dict[str, Attend] = {"flash-attn": _flash, "varlen": _varlen, "flex": _flex, "sdpa": _sdpa, "maths": _maths}


def choose_path(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> str:
    """A key of `PATHS`. Varlen and SDPA have no soft cap, varlen and flex no dropout, and flex no CPU backward."""
    on_gpu = device.type == "cuda"
    flash_fits = on_gpu and dtype != torch.float32 and spec.head_dim % 8 == 0 and spec.head_dim <= 256
    flash_fits = flash_fits and torch.cuda.get_device_capability(device) >= (8, 0)
    if flash_fits and importlib.util.find_spec("flash_attn"):
        import_extra("flash_attn", "flash-attn", "The installed flash-attn does not import, so attention")
        return "flash-attn"
    if spec.attention_softcap is not None:
        return "flex" if on_gpu and spec.head_dim >= 16 and not spec.dropout.attention else "maths"
    return "varlen" if flash_fits and not spec.dropout.attention else "sdpa"
