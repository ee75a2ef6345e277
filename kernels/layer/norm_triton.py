# mypy: allow-untyped-defs
"""The residual add and RMSNorm, in Triton. `norm_torch` is its twin and documents it."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.triton_math import load_fp32, store_rounded

# By width. A tile is ROWS whole rows, of which a thread holds at most 16 numbers up to a width of 8,192.
LAUNCH: dict[float, dict[str, int]] = {
    256: {"ROWS": 8, "num_warps": 4},
    1024: {"ROWS": 2, "num_warps": 4},
    2048: {"ROWS": 1, "num_warps": 4},
    4096: {"ROWS": 1, "num_warps": 8},
    math.inf: {"ROWS": 1, "num_warps": 16},
}
# In backward, each program takes many tiles, and sums its own part of the weight's gradient. So many warps in all are
# resident at once on an H100, and no program is left to run alone at the end.
BACKWARD_WARPS = 2112
PREFETCHED_ROW_BYTES = 2**15  # up to here, the next tile of all three inputs fits in shared memory


@triton.jit
def _tile(index, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the offsets and the mask of one tile, both `[ROWS, BLOCK]`."""
    rows = (tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)


@triton.jit
def _inverse_rms(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def norm_forward_kernel(
    x, residual, total, out, weight, tokens, eps, weight_offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offsets, mask = _tile(tl.program_id(0), tokens, WIDTH, ROWS, BLOCK)
    values = load_fp32(x + offsets, mask)
    if residual is not None:
        # The norm is taken of the rounded sum, because that is what backward will read.
        rounded = (values + load_fp32(residual + offsets, mask)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask=mask)
        values = rounded.to(tl.float32)
    columns = tl.arange(0, BLOCK)[None, :]
    scale = load_fp32(weight + columns, columns < WIDTH) + weight_offset
    store_rounded(out + offsets, values * _inverse_rms(values, eps, WIDTH) * scale, mask)


@triton.jit(do_not_specialize=["tokens"])
def norm_backward_kernel(
    grad, grad_total, total, weight, grad_x, grad_weight_parts, tokens, eps, weight_offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    scale = (load_fp32(weight + columns, columns < WIDTH) + weight_offset)[None, :]
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in tl.range(program, tl.cdiv(tokens, ROWS), tl.num_programs(0), num_stages=STAGES):
        offsets, mask = _tile(index, tokens, WIDTH, ROWS, BLOCK)
        grad_out = load_fp32(grad + offsets, mask)
        x = load_fp32(total + offsets, mask)
        if grad_total is not None:  # read before the sums, so that all three loads are in flight together
            grad_residual = load_fp32(grad_total + offsets, mask)
        inverse_rms = _inverse_rms(x, eps, WIDTH)
        normed = x * inverse_rms
        grad_normed = grad_out * scale
        along_x = tl.sum(grad_normed * normed, 1)[:, None] / WIDTH
        result = (grad_normed - normed * along_x) * inverse_rms
        if grad_total is not None:
            result += grad_residual
        store_rounded(grad_x + offsets, result, mask)
        grad_weight += grad_out * normed
    if grad_weight_parts is not None:
        tl.store(grad_weight_parts + program.to(tl.int64) * WIDTH + columns, tl.sum(grad_weight, 0), columns < WIDTH)


def _constants(width: int) -> dict[str, Any]:
    return {"WIDTH": width, "BLOCK": triton.next_power_of_2(width), **settings_for(LAUNCH, width)}


def forward(x: Tensor, residual: Tensor | None, weight: Tensor, settings: NormSettings) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    constants = _constants(width)
    x = x.contiguous()
    out = torch.empty_like(x)
    total = None
    if residual is not None:
        residual = residual.contiguous()
        total = torch.empty_like(x)
    grid = (triton.cdiv(tokens, constants["ROWS"]),)
    launch(
        norm_forward_kernel, grid, x, residual, total, out, weight, tokens, settings.eps, settings.offset, **constants
    )
    if total is None:
        return x, out
    return total, out


def backward(
    grad_total: Tensor | None, grad: Tensor, total: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    tokens, width = total.shape
    constants = _constants(width)
    constants["STAGES"] = 2 if constants["BLOCK"] * total.itemsize <= PREFETCHED_ROW_BYTES else 1
    programs = min(triton.cdiv(tokens, constants["ROWS"]), BACKWARD_WARPS // constants["num_warps"])
    grad_x = total.new_empty(tokens, width)
    if grad_total is not None:
        grad_total = grad_total.contiguous()
    grad_weight_parts = None
    if trains_weight:
        # Summed afterwards and not with atomics, so that replicas of the weight get the same bits.
        grad_weight_parts = total.new_empty(programs, width, dtype=torch.float32)
    launch(
        norm_backward_kernel, (programs,), grad.contiguous(), grad_total, total.contiguous(), weight,
        grad_x, grad_weight_parts, tokens, settings.eps, settings.offset, **constants,
    )  # fmt: skip
    if grad_weight_parts is None:
        return grad_x, None
    return grad_x, grad_weight_parts.sum(0)
