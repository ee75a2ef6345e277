"""The attention paths, one for each kernel that can attend over packed documents, and the choice among them.

Every path takes q as `[tokens, heads, head_dim]`, k as `[tokens, KV heads, head_dim]` and v as `[tokens, KV heads,
value_dim]`. Its result is `[tokens, heads, value_dim]`. Where only a document's last tokens have queries, q and the
result have only their rows, and the causal mask is aligned at the lower right.
"""

import importlib
import importlib.metadata
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from stillhouse.core.model.batch import Attend
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.kernels.attention import ops
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.attention.tiles import widest_head
from stillhouse.kernels.documents import Documents
from stillhouse.parallel.dropout import ForwardMode

# Attention sinks, for kernels that have none. A sink is a learned logit for each head, which takes part in every
# softmax of that head and has no value. So it only scales a token's output, by `sigmoid(log_sum_exp - sink)`.

SINK_FEATURES = 8  # one would do, but fused kernels need heads of a multiple of 8


def _kept_share(log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """Returns `[tokens, heads, 1]` in fp32, from `log_sum_exp` `[heads, tokens]` and `sinks` `[heads]`."""
    return torch.sigmoid(log_sum_exp.T - sinks.float())[..., None]


class _ScaleFlashOutput(torch.autograd.Function):
    """Scales a FlashAttention kernel's output, and lets that kernel's own backward pass account for the sinks.

    The kernel has no gradient for its log-sum-exp. It takes a score's as `p * (grad · v - grad · out)`, where `out` is
    its saved output. With the scaled `grad` and the scaled `out`, that is exactly the gradient under sinks.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, log_sum_exp: Tensor, sinks: Tensor, kernel_saved: list[Tensor]) -> Tensor:
        scaled = torch.mul(out, _kept_share(log_sum_exp, sinks), out=torch.empty_like(out))  # with the same strides
        outputs = [
            index for index, saved in enumerate(kernel_saved) if saved.untyped_storage() is out.untyped_storage()
        ]
        assert outputs or not out.requires_grad, "the attention kernel did not save its output for backward"
        for index in outputs:
            kernel_saved[index] = scaled.as_strided(kernel_saved[index].shape, kernel_saved[index].stride())
        # Saved from here, so that they can be recomputed or offloaded like any others.
        ctx.save_for_backward(scaled, log_sum_exp, sinks, *kernel_saved)
        kernel_saved.clear()
        ctx.kernel_saved = kernel_saved
        return scaled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
        scaled, log_sum_exp, sinks, *for_kernel = ctx.saved_tensors
        ctx.kernel_saved.extend(tensor.detach() for tensor in for_kernel)
        del ctx.kernel_saved  # so that they are freed once the kernel has used them
        share = _kept_share(log_sum_exp, sinks)
        grad_dot_out = (grad * scaled).sum(2, keepdim=True, dtype=torch.float32)  # [tokens, heads, 1]
        grad_sinks = ((share - 1) * grad_dot_out).sum((0, 2))
        return torch.mul(grad, share, out=torch.empty_like(grad)), None, grad_sinks, None


def flash_with_sinks(kernel: Callable[[], Any], sinks: Tensor) -> Tensor:
    """Adds sinks to a FlashAttention `kernel`, which returns the output and the log-sum-exp `[heads, tokens]`."""
    kernel_saved: list[Tensor] = []

    def hold(tensor: Tensor) -> int:
        kernel_saved.append(tensor.detach())
        return len(kernel_saved) - 1

    with saved_tensors_hooks(hold, kernel_saved.__getitem__):
        out, log_sum_exp, *_ = kernel()
    return _ScaleFlashOutput.apply(out, log_sum_exp.detach(), sinks, kernel_saved)


def prepend_sink_token(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a token that acts as the sinks before one document, `[1, heads, length, head_dim]`. All must see it.

    Heads grow by a feature in which each query holds its sink, and only the new token's key is not zero.
    """
    head_dim = q.shape[3]
    padding = (0, SINK_FEATURES, 1, 0)
    q = F.pad(q, padding)
    k = F.pad(k, padding)
    q[..., head_dim] = sinks[:, None]
    k[:, :, 0, head_dim] = 1 / scale
    return q, k, F.pad(v, padding)


FLASH_MODULES = {
    "flash-attn-4": "flash_attn.cute",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-2": "flash_attn",
}
FLASH_UNBOUNDED = -1  # as one side of a window


def attend_with_dropout(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scores: ScoreSettings,
    mode: ForwardMode,
    site: str,
) -> Tensor:
    """Calls a path, with the dropout mask that `site` seeds, so that a recompute draws the same one."""
    if not scores.dropout:
        return attend(q, k, v, documents, scores)
    if mode.seed is None:  # a pass without dropout, such as an evaluation
        return attend(q, k, v, documents, replace(scores, dropout=0.0))
    with mode.seeding(q.device, site):
        return attend(q, k, v, documents, scores)


def _repeat_heads(kv: Tensor, heads: int) -> Tensor:
    """Returns k or v with a head for each query head, for kernels that do not take grouped heads."""
    return kv if kv.shape[1] == heads else kv.repeat_interleave(heads // kv.shape[1], 1)


def _with_equal_widths(attend: Attend) -> Attend:
    """Wraps a path whose kernel needs q, k and v of one width. Zeros change no score, and are cut from the result."""

    def padded(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> Tensor:
        head_dim = q.shape[2]
        value_dim = v.shape[2]
        if value_dim < head_dim:
            return attend(q, k, F.pad(v, (0, head_dim - value_dim)), documents, scores)[..., :value_dim]
        if value_dim > head_dim:
            q = F.pad(q, (0, value_dim - head_dim))
            k = F.pad(k, (0, value_dim - head_dim))
        return attend(q, k, v, documents, scores)

    return padded


# FlashAttention (Dao et al., 2022, arXiv:2205.14135), which takes a whole pack in one call.


def _flash_window(documents: Documents, window: int | None) -> tuple[int, int]:
    """Returns how many tokens each token sees before itself, and after itself."""
    before = FLASH_UNBOUNDED if window is None else window - 1
    after = 0 if documents.causal else FLASH_UNBOUNDED
    return before, after


def _longest(documents: Documents) -> tuple[int, int]:
    """Returns bounds on a document's queries and keys. At one query, FlashAttention would take it for a decode step."""
    return max(2, *documents.queries.lengths), max(2, *documents.lengths)


def _flash_kernel(
    path: str, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings
) -> Callable[..., Any]:
    """Returns the path's kernel, bound to the arguments that all three versions take."""
    most_queries, most_keys = _longest(documents)
    # By keyword, because the three versions order their arguments differently.
    return partial(
        importlib.import_module(FLASH_MODULES[path]).flash_attn_varlen_func,
        q,
        k,
        v,
        cu_seqlens_q=documents.queries.cu_seqlens,
        cu_seqlens_k=documents.cu_seqlens,
        max_seqlen_q=most_queries,
        max_seqlen_k=most_keys,
        softmax_scale=scores.scale,
        causal=documents.causal,
        softcap=scores.softcap or 0.0,
    )


def _flash_4(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> Tensor:
    window = (None, None) if scores.window is None else _flash_window(documents, scores.window)
    out, _ = _flash_kernel("flash-attn-4", q, k, v, documents, scores)(window_size=window, learnable_sink=scores.sinks)
    return out


def _flash_2_or_3(path: str, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> Tensor:
    """Runs version 2 or 3, which have no sinks of their own. Only version 2 has dropout."""
    kernel = partial(
        _flash_kernel(path, q, k, v, documents, scores), window_size=_flash_window(documents, scores.window)
    )
    if path == "flash-attn-2":
        kernel = partial(kernel, dropout_p=scores.dropout)
    if scores.sinks is not None:
        return flash_with_sinks(partial(kernel, return_attn_probs=True), scores.sinks)
    result = kernel()
    return result[0] if isinstance(result, tuple) else result  # early version 3 also gives the log-sum-exp


@cache
def _grouped_head_options(varlen_attn: Callable[..., Any]) -> dict[str, bool]:
    """Returns the option that allows grouped KV heads, which torch's wrapper needs after 2.11."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> Tensor:
    """Runs the FlashAttention 2 that comes with torch."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    options: dict[str, Any] = {"scale": scores.scale, "window_size": _flash_window(documents, scores.window)}
    options |= _grouped_head_options(varlen_attn)
    bounds = (documents.queries.cu_seqlens, documents.cu_seqlens, *_longest(documents))
    kernel = partial(varlen_attn, q, k, v, *bounds, **options)
    if scores.sinks is not None:
        return flash_with_sinks(partial(kernel, return_aux=AuxRequest(lse=True)), scores.sinks)
    out = kernel()
    assert isinstance(out, Tensor)
    return out


# The paths that take one document at a time.


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Returns `[queries, keys]`: whether the row's token sees the column's. The queries are the last tokens."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask if window is None else mask.triu(keys - queries + 1 - window)


def _per_document(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Calls `attend` on each document, as `[1, heads, length, head_dim]`, and joins the results."""
    outs = []
    lengths = documents.lengths
    for document in zip(q.split(documents.queries.lengths), k.split(lengths), v.split(lengths), strict=True):
        out = attend(*(heads.transpose(0, 1)[None] for heads in document))
        outs.append(out[0].transpose(0, 1))
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> Tensor:
    """Runs torch's `scaled_dot_product_attention`."""

    def attend_under(mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        is_causal = documents.causal and mask is None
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
        queries, head_dim = q.shape[2:]
        keys = k.shape[2]
        mask = None
        if queries < keys or (scores.window or keys) < keys:  # SDPA's own mask is aligned at the upper left
            mask = _causal_mask(queries, keys, scores.window, q.device)
        if scores.sinks is None:
            return attend_under(mask, q, k, v)
        if mask is not None:
            mask = F.pad(mask, (1, 0, 1, 0), value=True)  # no window hides the sink token
        out = attend_under(mask, *prepend_sink_token(q, k, v, scores.sinks, scores.scale))
        return out[:, :, 1:, :head_dim]

    return _per_document(q, k, v, documents, attend)


def _maths(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> Tensor:
    """Computes the plain formula (Vaswani et al., 2017, arXiv:1706.03762), with the scores in fp32."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        logits = q.float() @ k.float().mT * scores.scale  # [1, heads, queries, keys]
        if scores.softcap is not None:
            logits = scores.softcap * torch.tanh(logits / scores.softcap)
        if documents.causal:
            logits = logits.masked_fill(~_causal_mask(q.shape[2], k.shape[2], scores.window, q.device), -torch.inf)
        if scores.sinks is not None:
            sink_column = scores.sinks.float()[:, None, None].expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, sink_column], -1)
        probabilities = logits.softmax(-1)[..., : k.shape[2]]
        return F.dropout(probabilities, scores.dropout).to(v.dtype) @ v

    heads = q.shape[1]
    return _per_document(q, _repeat_heads(k, heads), _repeat_heads(v, heads), documents, attend)


PATHS: dict[str, Attend] = {
    "flash-attn-4": _with_equal_widths(_flash_4),
    "flash-attn-3": _with_equal_widths(partial(_flash_2_or_3, "flash-attn-3")),
    "flash-attn-2": _with_equal_widths(partial(_flash_2_or_3, "flash-attn-2")),
    "varlen": _with_equal_widths(_varlen),
    "triton": partial(ops.attend, backend="triton"),  # this and `blocked` are ours, and take all but dropout
    "sdpa": _with_equal_widths(_sdpa),
    "blocked": partial(ops.attend, backend="torch"),
    "maths": _maths,
}


# The choice of a path.

# Versions 2 and 4 share the `flash_attn` folder, and 2 ships an early copy of 4 that does not run without further
# packages. So only the distribution's name says which is there.
FLASH_PACKAGES = {"flash-attn-4": "flash-attn-4", "flash-attn-3": "flash-attn-3", "flash-attn-2": "flash-attn"}
FLASH_PATHS = (*FLASH_PACKAGES, "varlen")  # torch's varlen attention is FlashAttention 2 as well
WITHOUT_DROPOUT = ("flash-attn-4", "flash-attn-3", "varlen", "triton", "blocked")

# The orders in which `auto` tries the paths, with the fastest first.
ON_CPU = ("blocked", "sdpa", "maths")
ON_HOPPER = ("flash-attn-4", "flash-attn-3", "triton", "flash-attn-2", "varlen", "sdpa", "blocked", "maths")
ON_GPU = (*FLASH_PATHS, "triton", "sdpa", "blocked", "maths")
ON_GPU_IN_FP32 = ("sdpa", "triton", "blocked", "maths")  # in fp32, only SDPA uses the tensor cores


def saves_only_its_inputs(attend: Attend, k: Tensor, v: Tensor) -> bool:
    """Returns whether a path keeps k and v themselves for backward, and nothing else that grows with the keys."""
    names = ["triton", "blocked", *(FLASH_PATHS if k.shape[2] == v.shape[2] else ())]
    return any(attend is PATHS[name] for name in names)


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _nvidia_generation(device: torch.device) -> int:
    """Returns 8 for Ampere, 9 for Hopper and so on, or 0 for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


def _unmet_requirement(path: str, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns what keeps a path from running every layer of the model, in words that complete "it needs ..."."""
    on_gpu = device.type == "cuda"
    generation = torch.cuda.get_device_capability(device)[0] if on_gpu else 0
    nvidia_generation = _nvidia_generation(device)
    runs_triton = generation >= 8 if on_gpu else os.environ.get("TRITON_INTERPRET") == "1"
    # Each has the paths that it applies to, whether it is met, and its wording.
    requirements = [
        (FLASH_PATHS, on_gpu, "a GPU"),
        (("triton",), runs_triton, "an Ampere GPU or a later one"),
        (FLASH_PATHS, dtype != torch.float32, "run.precision bf16 or fp16"),
        (FLASH_PATHS, generation >= 8, "an Ampere GPU or a later one"),
        (("flash-attn-4",), nvidia_generation in (9, 10, 11), "a Hopper or a data-centre Blackwell GPU"),
        (("flash-attn-3",), nvidia_generation == 9, "a Hopper GPU"),
    ]
    for head_dim in sorted({max(attention.head_dim, attention.value_dim) for attention in spec.attention_specs}):
        fits_flash_4 = head_dim <= 128 or (head_dim == 256 and generation == 9)
        requirements += [
            (FLASH_PATHS, head_dim % 8 == 0 and head_dim <= 256, f"heads of a multiple of 8 up to 256, not {head_dim}"),
            (("flash-attn-4",), fits_flash_4, f"heads of at most 128, or 256 on Hopper, not {head_dim}"),
            (("triton",), head_dim <= widest_head(dtype), f"heads of at most {widest_head(dtype)}, not {head_dim}"),
        ]
    has_softcap = any(attention.softcap is not None for attention in spec.attention_specs)
    has_sinks = any(attention.sinks for attention in spec.attention_specs)
    has_dropout = spec.dropout.attention > 0
    requirements += [
        (("varlen", "sdpa"), not has_softcap, "a model without a soft cap on attention"),
        (WITHOUT_DROPOUT, not has_dropout, "model.dropout.attention=0"),
        (("flash-attn-2",), not (has_softcap and has_dropout), "model.dropout.attention=0 beside a soft cap"),
        # Asked for its log-sum-exp, it would also return a whole dropout mask.
        (("flash-attn-2",), not (has_sinks and has_dropout), "model.dropout.attention=0 beside attention sinks"),
    ]
    for paths, is_met, wording in requirements:
        if path in paths and not is_met:
            return wording
    if path in FLASH_PACKAGES and not _is_installed(FLASH_PACKAGES[path]):
        return f"the package {FLASH_PACKAGES[path]}, which is not installed"
    return None


def _fastest_first(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    if device.type != "cuda":
        return ON_CPU
    if dtype == torch.float32:
        return ON_GPU_IN_FP32
    return ON_HOPPER if _nvidia_generation(device) == 9 else ON_GPU


def usable_paths(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Returns the paths that can run every layer of the model, with the fastest first."""
    return [path for path in _fastest_first(device, dtype) if _unmet_requirement(path, spec, device, dtype) is None]


def choose_path(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, wanted: str = "auto", key: str = "model.attention"
) -> str:
    """Returns the key of `PATHS` that is `wanted`, or for `auto` the fastest that can run. Errors name `key`."""
    usable = usable_paths(spec, device, dtype)
    path = usable[0] if wanted == "auto" else wanted
    if need := _unmet_requirement(path, spec, device, dtype):
        raise UserError(f"{key}={path} needs {need}. These can run: {', '.join(usable)}")
    if path in FLASH_MODULES:
        try:
            importlib.import_module(FLASH_MODULES[path])
        except Exception as error:  # a build for another release of torch or CUDA fails in many ways
            next_best = usable[usable.index(path) + 1]
            raise UserError(
                f"{FLASH_PACKAGES[path]} is installed but does not import ({first_line(error)}). "
                f"Install it again, or set {key}={next_best}"
            ) from error
    return path
