# mypy: allow-untyped-defs
"""QK norm and RoPE, in Triton. `rope_torch` is its twin and documents it.

Heads are held as three tiles, each read in whole vectors: the first feature of each pair, the second, and the features
that are not rotated. In forward a tile's rows are up to 16 heads of one token, which spreads even a decode step over
the GPU. In backward they are one head of several tokens, so that a program sums the norm's gradient as it goes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.triton_math import load_fp32, store_rounded

BLOCK_HEADS = tl.constexpr(16)
# By the head's size, so that a thread reads 16 bytes of each tile.
FORWARD_LAUNCH: dict[float, dict[str, int]] = {64: {"num_warps": 2}, 128: {"num_warps": 4}, math.inf: {"num_warps": 16}}
BACKWARD_LAUNCH: dict[float, dict[str, int]] = {
    128: {"TOKENS": 8, "STAGES": 1, "num_warps": 4},
    math.inf: {"TOKENS": 4, "STAGES": 3, "num_warps": 4},
}


@triton.constexpr_function
def _padded(count):
    return triton.next_power_of_2(max(count, 1))


@triton.constexpr_function
def _block_heads(heads):
    return min(_padded(heads), BLOCK_HEADS.value)


@triton.jit
def _load_heads(heads, is_head, DIM: tl.constexpr, PAIRS: tl.constexpr):
    """Loads some heads. `heads` `[rows, 1]` points to the first feature of each, and `is_head` is their mask."""
    pairs = tl.arange(0, _padded(PAIRS))[None, :]
    others = 2 * PAIRS + tl.arange(0, _padded(DIM - 2 * PAIRS))[None, :]
    first = load_fp32(heads + pairs, (pairs < PAIRS) & is_head)  # [rows, pairs]
    second = load_fp32(heads + PAIRS + pairs, (pairs < PAIRS) & is_head)
    rest = load_fp32(heads + others, (others < DIM) & is_head)  # [rows, features that are not rotated]
    return first, second, rest


@triton.jit
def _store_heads(heads, is_head, first, second, rest, DIM: tl.constexpr, PAIRS: tl.constexpr):
    pairs = tl.arange(0, _padded(PAIRS))[None, :]
    store_rounded(heads + pairs, first, (pairs < PAIRS) & is_head)
    store_rounded(heads + PAIRS + pairs, second, (pairs < PAIRS) & is_head)
    if DIM > 2 * PAIRS:  # an empty tile would still cost a change of layout
        others = 2 * PAIRS + tl.arange(0, _padded(DIM - 2 * PAIRS))[None, :]
        store_rounded(heads + others, rest, (others < DIM) & is_head)


@triton.jit
def _copy_heads(source, target, is_head, DIM: tl.constexpr):
    features = tl.arange(0, _padded(DIM))[None, :]
    mask = (features < DIM) & is_head
    tl.store(target + features, tl.load(source + features, mask), mask)


@triton.jit
def _load_weight(weight, weight_offset, DIM: tl.constexpr, PAIRS: tl.constexpr):
    first, second, rest = _load_heads(weight, True, DIM, PAIRS)
    return first + weight_offset, second + weight_offset, rest + weight_offset


@triton.jit
def _head_mean(first, second, rest, DIM: tl.constexpr, PAIRS: tl.constexpr):
    """Returns `[rows, 1]`: the mean over all of a head's features."""
    total = tl.sum(first + second, 1)
    if DIM > 2 * PAIRS:
        total += tl.sum(rest, 1)
    return total[:, None] / DIM


@triton.jit
def _heads_forward(
    source, target, is_head, weight, cos, sin, eps, weight_offset, DIM: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Normalizes one block of heads, if there is a `weight`, and rotates it."""
    first, second, rest = _load_heads(source, is_head, DIM, PAIRS)
    if weight is not None:
        first_weight, second_weight, rest_weight = _load_weight(weight, weight_offset, DIM, PAIRS)
        inverse_rms = tl.rsqrt(_head_mean(first * first, second * second, rest * rest, DIM, PAIRS) + eps)
        first *= inverse_rms * first_weight
        second *= inverse_rms * second_weight
        rest *= inverse_rms * rest_weight
    rotated_first = first * cos - second * sin
    rotated_second = second * cos + first * sin
    _store_heads(target, is_head, rotated_first, rotated_second, rest, DIM, PAIRS)


@triton.jit
def rope_forward_kernel(
    qkv, qkv_stride, out, rotation, q_weight, k_weight, eps, weight_offset,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, OUT_HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    qkv += token * qkv_stride
    out += token * OUT_HEADS * DIM
    cos, sin, _ = _load_heads(rotation + token * 2 * PAIRS, True, 2 * PAIRS, PAIRS)  # [1, pairs]
    for first_head in tl.static_range(0, Q_HEADS, BLOCK_HEADS):
        q_heads = first_head + tl.arange(0, _block_heads(Q_HEADS))[:, None]
        q_starts = q_heads * DIM
        _heads_forward(
            qkv + q_starts, out + q_starts, q_heads < Q_HEADS, q_weight, cos, sin, eps, weight_offset, DIM, PAIRS
        )
    for first_head in tl.static_range(0, KV_HEADS, BLOCK_HEADS):
        kv_heads = first_head + tl.arange(0, _block_heads(KV_HEADS))[:, None]
        is_head = kv_heads < KV_HEADS
        k_starts = (Q_HEADS + kv_heads) * DIM
        _heads_forward(qkv + k_starts, out + k_starts, is_head, k_weight, cos, sin, eps, weight_offset, DIM, PAIRS)
        if q_weight is None:  # then the result holds v too
            v_starts = k_starts + KV_HEADS * DIM
            _copy_heads(qkv + v_starts, out + v_starts, is_head, DIM)


@triton.jit
def _heads_backward(
    grad, target, qkv, source_starts, weight, grad_weight_parts, part, is_token, cos, sin, eps, weight_offset,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Rotates the gradient of q or k back, a head at a time, and takes it through the norm if there is a `weight`."""
    if weight is not None:
        first_weight, second_weight, rest_weight = _load_weight(weight, weight_offset, DIM, PAIRS)
    # The weight's gradient is kept by token until the end, since a sum over a tile's rows crosses the warps.
    first_sum = tl.zeros(cos.shape, tl.float32)
    second_sum = tl.zeros(cos.shape, tl.float32)
    rest_sum = tl.zeros((cos.shape[0], _padded(DIM - 2 * PAIRS)), tl.float32)
    for start in tl.range(0, HEADS * DIM, DIM, num_stages=STAGES):
        grad_rotated_first, grad_rotated_second, grad_rest = _load_heads(grad + start, is_token, DIM, PAIRS)
        grad_first = grad_rotated_first * cos + grad_rotated_second * sin
        grad_second = grad_rotated_second * cos - grad_rotated_first * sin
        if weight is not None:
            first, second, rest = _load_heads(qkv + source_starts + start, is_token, DIM, PAIRS)
            inverse_rms = tl.rsqrt(_head_mean(first * first, second * second, rest * rest, DIM, PAIRS) + eps)
            first *= inverse_rms
            second *= inverse_rms
            rest *= inverse_rms
            first_sum += grad_first * first
            second_sum += grad_second * second
            rest_sum += grad_rest * rest
            grad_first *= first_weight
            grad_second *= second_weight
            grad_rest *= rest_weight
            along_x = _head_mean(grad_first * first, grad_second * second, grad_rest * rest, DIM, PAIRS)
            grad_first = (grad_first - first * along_x) * inverse_rms
            grad_second = (grad_second - second * along_x) * inverse_rms
            grad_rest = (grad_rest - rest * along_x) * inverse_rms
        _store_heads(target + start, is_token, grad_first, grad_second, grad_rest, DIM, PAIRS)
    if grad_weight_parts is not None:
        first_total = tl.sum(first_sum, 0)[None, :]
        second_total = tl.sum(second_sum, 0)[None, :]
        rest_total = tl.sum(rest_sum, 0)[None, :]
        _store_heads(grad_weight_parts + part * DIM, True, first_total, second_total, rest_total, DIM, PAIRS)


@triton.jit(do_not_specialize=["tokens"])
def rope_backward_kernel(
    grad_q, grad_k, grad_v, grad_qkv, qkv, qkv_stride, rotation, q_weight, k_weight,
    grad_weight_parts, tokens, eps, weight_offset,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    TOKENS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of `qkv`. The grid's second axis has q, and then k with v."""
    Q_WIDTH: tl.constexpr = Q_HEADS * DIM
    KV_WIDTH: tl.constexpr = KV_HEADS * DIM
    block = tl.program_id(0).to(tl.int64)
    rows = (block * TOKENS + tl.arange(0, TOKENS))[:, None]
    is_token = rows < tokens
    cos, sin, _ = _load_heads(rotation + rows * 2 * PAIRS, is_token, 2 * PAIRS, PAIRS)  # [TOKENS, pairs]
    target = grad_qkv + rows * (Q_WIDTH + 2 * KV_WIDTH)
    if tl.program_id(1) == 0:
        _heads_backward(
            grad_q + rows * Q_WIDTH, target, qkv, rows * qkv_stride, q_weight, grad_weight_parts, 2 * block,
            is_token, cos, sin, eps, weight_offset, Q_HEADS, DIM, PAIRS, STAGES,
        )  # fmt: skip
    else:
        _heads_backward(
            grad_k + rows * KV_WIDTH, target + Q_WIDTH, qkv, rows * qkv_stride + Q_WIDTH, k_weight,
            grad_weight_parts, 2 * block + 1, is_token, cos, sin, eps, weight_offset, KV_HEADS, DIM, PAIRS, STAGES,
        )  # fmt: skip
        for start in tl.range(0, KV_WIDTH, DIM, num_stages=STAGES):
            _copy_heads(grad_v + rows * KV_WIDTH + start, target + Q_WIDTH + KV_WIDTH + start, is_token, DIM)


def _shape(q_heads: int, kv_heads: int, head_dim: int, rotation: Tensor) -> dict[str, int]:
    return {"Q_HEADS": q_heads, "KV_HEADS": kv_heads, "DIM": head_dim, "PAIRS": rotation.shape[2]}


def forward(
    qkv: Tensor,
    kv_heads: int,
    rotation: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: NormSettings,
) -> Tensor:
    tokens, heads, head_dim = qkv.shape
    out_heads = heads if q_weight is None else heads - kv_heads
    out = qkv.new_empty(tokens, out_heads, head_dim)
    constants = _shape(heads - 2 * kv_heads, kv_heads, head_dim, rotation) | settings_for(FORWARD_LAUNCH, head_dim)
    launch(
        rope_forward_kernel, (tokens,), qkv, qkv.stride(0), out, rotation, q_weight, k_weight,
        settings.eps, settings.offset, OUT_HEADS=out_heads, **constants,
    )  # fmt: skip
    return out


def backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    qkv: Tensor | None,
    rotation: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: NormSettings,
    trains_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    tokens, q_heads, head_dim = grad_q.shape
    kv_heads = grad_k.shape[1]
    grad_qkv = grad_q.new_empty(tokens, q_heads + 2 * kv_heads, head_dim)
    tiling = settings_for(BACKWARD_LAUNCH, head_dim)
    blocks = triton.cdiv(tokens, tiling["TOKENS"])
    qkv_stride = 0 if qkv is None else qkv.stride(0)
    grad_weight_parts = None
    if trains_weights:
        grad_weight_parts = grad_q.new_empty(blocks, 2, head_dim, dtype=torch.float32)
    launch(
        rope_backward_kernel, (blocks, 2), grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous(), grad_qkv,
        qkv, qkv_stride, rotation, q_weight, k_weight, grad_weight_parts, tokens, settings.eps, settings.offset,
        **_shape(q_heads, kv_heads, head_dim, rotation), **tiling,
    )  # fmt: skip
    if grad_weight_parts is None:
        return grad_qkv, None
    return grad_qkv, grad_weight_parts.sum(0)
