"""Attention over packed documents, through each kernel that can compute it. `attention_choice` picks among them.

Every path takes q as `[tokens, heads, head_dim]`, k as `[tokens, KV heads, head_dim]` and v as
`[tokens, KV heads, value_dim]`. Its result is `[tokens, heads, value_dim]`.
"""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.attention.sinks import flash_with_sinks, prepend_sink_token
from stillhouse.core.model.pack import Pack
from stillhouse.kernels.attention import ops
from stillhouse.kernels.attention.inputs import Documents, ScoreSettings

FLASH_MODULES = {
    "flash-attn-4": "flash_attn.cute",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-2": "flash_attn",
}
FLASH_UNBOUNDED = -1  # as one side of a window

Attend = Callable[[Tensor, Tensor, Tensor, Pack, ScoreSettings], Tensor]


def attend_with_dropout(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings, site: str
) -> Tensor:
    """Calls a path, with the dropout mask that `site` seeds, so that a recompute draws the same one."""
    if not scores.dropout:
        return attend(q, k, v, pack, scores)
    if pack.mode.seed is None:  # a pass without dropout, such as an evaluation
        return attend(q, k, v, pack, replace(scores, dropout=0.0))
    with pack.mode.seeding(q.device, site):
        return attend(q, k, v, pack, scores)


def _repeat_heads(kv: Tensor, heads: int) -> Tensor:
    """k or v with a head for each query head, for kernels that do not take grouped heads."""
    return kv if kv.shape[1] == heads else kv.repeat_interleave(heads // kv.shape[1], 1)


def _with_equal_widths(attend: Attend) -> Attend:
    """Wraps a path whose kernel needs q, k and v of one width. Zeros change no score, and are cut from the result."""

    def padded(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
        head_dim = q.shape[2]
        value_dim = v.shape[2]
        if value_dim < head_dim:
            return attend(q, k, F.pad(v, (0, head_dim - value_dim)), pack, scores)[..., :value_dim]
        if value_dim > head_dim:
            q = F.pad(q, (0, value_dim - head_dim))
            k = F.pad(k, (0, value_dim - head_dim))
        return attend(q, k, v, pack, scores)

    return padded


# FlashAttention (Dao et al., 2022, arXiv:2205.14135), which takes a whole pack in one call.


def _flash_window(pack: Pack, window: int | None) -> tuple[int, int]:
    """How many tokens each token sees before itself, and after itself."""
    before = FLASH_UNBOUNDED if window is None else window - 1
    after = 0 if pack.causal else FLASH_UNBOUNDED
    return before, after


def _flash_kernel(path: str, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Callable[..., Any]:
    """The path's kernel, with the arguments that all three versions take."""
    longest = max(pack.lengths)
    # By keyword, because the three versions order their arguments differently.
    return partial(
        importlib.import_module(FLASH_MODULES[path]).flash_attn_varlen_func,
        q,
        k,
        v,
        cu_seqlens_q=pack.cu_seqlens,
        cu_seqlens_k=pack.cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=scores.scale,
        causal=pack.causal,
        softcap=scores.softcap or 0.0,
    )


def _run_flash(kernel: Callable[..., Any], sinks: Tensor | None, **options: Any) -> Tensor:
    """For versions 2 and 3, which have no sinks."""
    if sinks is not None:
        return flash_with_sinks(partial(kernel, return_attn_probs=True, **options), sinks)
    result = kernel(**options)
    return result[0] if isinstance(result, tuple) else result  # early version 3 also gives the log-sum-exp


def _flash_4(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    window = (None, None) if scores.window is None else _flash_window(pack, scores.window)
    out, _ = _flash_kernel("flash-attn-4", q, k, v, pack, scores)(window_size=window, learnable_sink=scores.sinks)
    return out


def _flash_3(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    kernel = _flash_kernel("flash-attn-3", q, k, v, pack, scores)
    return _run_flash(kernel, scores.sinks, window_size=_flash_window(pack, scores.window))


def _flash_2(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    kernel = _flash_kernel("flash-attn-2", q, k, v, pack, scores)
    return _run_flash(kernel, scores.sinks, window_size=_flash_window(pack, scores.window), dropout_p=scores.dropout)


@cache
def _grouped_head_options(varlen_attn: Callable[..., Any]) -> dict[str, bool]:
    """The kernel reads grouped KV heads in place. After torch 2.11, its wrapper must be told to allow them."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _varlen(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    """The FlashAttention 2 that comes with torch."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    options: dict[str, Any] = {"scale": scores.scale, "window_size": _flash_window(pack, scores.window)}
    options |= _grouped_head_options(varlen_attn)
    longest = max(pack.lengths)
    kernel = partial(varlen_attn, q, k, v, pack.cu_seqlens, pack.cu_seqlens, longest, longest, **options)
    if scores.sinks is not None:
        return flash_with_sinks(partial(kernel, return_aux=AuxRequest(lse=True)), scores.sinks)
    out = kernel()
    assert isinstance(out, Tensor)
    return out


# Our own kernels, which take every feature but dropout.


def _own(backend: str, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    return ops.attend(q, k, v, Documents(pack.lengths, pack.document_bounds, pack.causal), scores, backend)


# The paths that take one document at a time.


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    """`[length, length]`: whether the row's token sees the column's."""
    mask = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return mask if window is None else mask.triu(1 - window)


def _per_document(
    q: Tensor, k: Tensor, v: Tensor, pack: Pack, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """`attend` takes and returns one document, as `[1, heads, length, head_dim]`."""
    outs = []
    for document in zip(q.split(pack.lengths), k.split(pack.lengths), v.split(pack.lengths), strict=True):
        out = attend(*(heads.transpose(0, 1)[None] for heads in document))
        outs.append(out[0].transpose(0, 1))
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    """torch's `scaled_dot_product_attention`."""

    def attend_under(mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        is_causal = pack.causal and mask is None
        if q.is_cuda:
            # Of the fused kernels only flash attention takes grouped heads. Otherwise torch drops to plain maths.
            call = torch.backends.cuda.SDPAParams(q, k, v, mask, scores.dropout, is_causal, True)
            if not torch.backends.cuda.can_use_flash_attention(call):
                k = _repeat_heads(k, q.shape[1])
                v = _repeat_heads(v, q.shape[1])
        is_grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, scores.dropout, is_causal, scale=scores.scale, enable_gqa=is_grouped
        )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length, head_dim = q.shape[2:]
        mask = None
        if scores.window is not None and scores.window < length:
            mask = _causal_mask(length, scores.window, q.device)
        if scores.sinks is None:
            return attend_under(mask, q, k, v)
        if mask is not None:
            mask = F.pad(mask, (1, 0, 1, 0), value=True)  # no window hides the sink token
        out = attend_under(mask, *prepend_sink_token(q, k, v, scores.sinks, scores.scale))
        return out[:, :, 1:, :head_dim]

    return _per_document(q, k, v, pack, attend)


def _maths(q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: ScoreSettings) -> Tensor:
    """The plain formula (Vaswani et al., 2017, arXiv:1706.03762), with the scores in fp32."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        logits = q.float() @ k.float().mT * scores.scale  # [1, heads, length, length]
        if scores.softcap is not None:
            logits = scores.softcap * torch.tanh(logits / scores.softcap)
        if pack.causal:
            logits = logits.masked_fill(~_causal_mask(q.shape[2], scores.window, q.device), -torch.inf)
        if scores.sinks is not None:
            sink_column = scores.sinks.float()[:, None, None].expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, sink_column], -1)
        probabilities = logits.softmax(-1)[..., : k.shape[2]]
        return F.dropout(probabilities, scores.dropout).to(v.dtype) @ v

    heads = q.shape[1]
    return _per_document(q, _repeat_heads(k, heads), _repeat_heads(v, heads), pack, attend)


PATHS: dict[str, Attend] = {
    "flash-attn-4": _with_equal_widths(_flash_4),
    "flash-attn-3": _with_equal_widths(_flash_3),
    "flash-attn-2": _with_equal_widths(_flash_2),
    "varlen": _with_equal_widths(_varlen),
    "triton": partial(_own, "triton"),
    "sdpa": _with_equal_widths(_sdpa),
    "blocked": partial(_own, "torch"),
    "maths": _maths,
}
