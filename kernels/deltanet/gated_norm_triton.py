# mypy: allow-untyped-defs
"""The mixer's output norm, in Triton. `gated_norm_torch` is its twin and documents it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.deltanet.conv_triton import silu_and_slope
from stillhouse.kernels.launch import launch
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.triton_math import load_fp32, store_rounded

# A row is one head of one token, and a tile is ROWS of them. In backward, a program takes TILES tiles.
FORWARD_LAUNCH = {"ROWS": 16, "num_warps": 4}
BACKWARD_LAUNCH = {"ROWS": 8, "TILES": 16, "num_warps": 4}


@triton.jit
def _load_tile(
    x, gate, index, row_count, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GATE_STRIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Returns a tile's offsets and mask, `x` over its root mean square, one over that, and the gate."""
    rows = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = rows * SIZE + columns
    mask = (rows < row_count) & (columns < SIZE)
    values = load_fp32(x + offsets, mask)
    gate_values = load_fp32(gate + rows // HEADS * GATE_STRIDE + rows % HEADS * SIZE + columns, mask)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    return offsets, mask, values * inverse_rms, inverse_rms, gate_values


@triton.jit(do_not_specialize=["row_count"])
def gated_norm_forward_kernel(
    x, gate, weight, out, row_count, eps, weight_offset,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GATE_STRIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    scale = load_fp32(weight + columns, columns < SIZE) + weight_offset
    offsets, mask, normed, _, gate_values = _load_tile(
        x, gate, tl.program_id(0), row_count, eps, HEADS, SIZE, GATE_STRIDE, ROWS, BLOCK
    )
    activation, _ = silu_and_slope(gate_values)
    store_rounded(out + offsets, normed * scale * activation, mask)


@triton.jit(do_not_specialize=["row_count"])
def gated_norm_backward_kernel(
    grad, x, gate, weight, grad_x, grad_gate, grad_weight_parts, row_count, eps, weight_offset,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GATE_STRIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    scale = (load_fp32(weight + columns, columns < SIZE) + weight_offset)[None, :]
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        offsets, mask, normed, inverse_rms, gate_values = _load_tile(
            x, gate, program * TILES + tile, row_count, eps, HEADS, SIZE, GATE_STRIDE, ROWS, BLOCK
        )
        grad_out = load_fp32(grad + offsets, mask)
        activation, slope = silu_and_slope(gate_values)
        store_rounded(grad_gate + offsets, grad_out * normed * scale * slope, mask)
        grad_weight += grad_out * activation * normed
        grad_normed = grad_out * activation * scale
        mean_product = tl.sum(grad_normed * normed, 1)[:, None] / SIZE
        store_rounded(grad_x + offsets, (grad_normed - normed * mean_product) * inverse_rms, mask)
    if grad_weight_parts is not None:
        tl.store(grad_weight_parts + program * SIZE + columns, tl.sum(grad_weight, 0), mask=columns < SIZE)


def _sizes(x: Tensor, gate: Tensor) -> dict[str, int]:
    assert x.is_contiguous() and gate.stride(1) == 1
    _, heads, size = x.shape
    return {"HEADS": heads, "SIZE": size, "GATE_STRIDE": gate.stride(0), "BLOCK": triton.next_power_of_2(size)}


def forward(x: Tensor, gate: Tensor, weight: Tensor, settings: NormSettings) -> Tensor:
    rows = x.shape[0] * x.shape[1]
    out = x.new_empty(gate.shape)
    launch(
        gated_norm_forward_kernel, (triton.cdiv(rows, FORWARD_LAUNCH["ROWS"]),), x, gate, weight, out,
        rows, settings.eps, settings.offset, **_sizes(x, gate), **FORWARD_LAUNCH,
    )  # fmt: skip
    return out


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows = x.shape[0] * x.shape[1]
    programs = triton.cdiv(rows, BACKWARD_LAUNCH["ROWS"] * BACKWARD_LAUNCH["TILES"])
    grad_x = torch.empty_like(x)
    grad_gate = x.new_empty(gate.shape)
    grad_weight_parts = x.new_empty(programs, len(weight), dtype=torch.float32) if trains_weight else None
    launch(
        gated_norm_backward_kernel, (programs,), grad.contiguous(), x, gate, weight, grad_x, grad_gate,
        grad_weight_parts, rows, settings.eps, settings.offset, **_sizes(x, gate), **BACKWARD_LAUNCH,
    )  # fmt: skip
    return grad_x, grad_gate, None if grad_weight_parts is None else grad_weight_parts.sum(0)
