# mypy: allow-untyped-defs
"""The gated activation, in Triton. `gate_torch` is its twin and documents it. Backward needs only `gate_up`."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.triton_math import load_fp32, store_rounded

# By the number of features. A thread reads 16 bytes of each half. Experts are narrow, and a long block would idle.
LAUNCH: dict[float, dict[str, int]] = {
    256: {"BLOCK": 256, "num_warps": 1},
    512: {"BLOCK": 512, "num_warps": 2},
    math.inf: {"BLOCK": 1024, "num_warps": 4},
}


@triton.jit
def _block_offsets(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Returns this program's offsets in `gate_up` and in the result, and their mask."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return token * 2 * WIDTH + columns, token * WIDTH + columns, columns < WIDTH


@triton.jit
def _activation(gate, GELU: tl.constexpr):
    """Returns the activation and its derivative. Both kinds are `gate * sigmoid(u)`.

    For SiLU, u is the gate. For GELU's tanh form (Hendrycks and Gimpel, 2016, arXiv:1606.08415), it is
    `2 * sqrt(2 / pi) * (gate + 0.044715 * gate^3)`.
    """
    if GELU:
        sigmoid = tl.sigmoid(1.5957691216 * gate * (1.0 + 0.044715 * gate * gate))
        gate_times_du = 1.5957691216 * gate * (1.0 + 3 * 0.044715 * gate * gate)
    else:
        sigmoid = tl.sigmoid(gate)
        gate_times_du = gate
    return gate * sigmoid, sigmoid * (1.0 + gate_times_du * (1.0 - sigmoid))


@triton.jit
def gate_forward_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    gate_offsets, out_offsets, mask = _block_offsets(WIDTH, BLOCK)
    activation, _ = _activation(load_fp32(gate_up + gate_offsets, mask), GELU)
    up = load_fp32(gate_up + gate_offsets + WIDTH, mask)
    store_rounded(out + out_offsets, activation * up, mask)


@triton.jit
def gate_backward_kernel(grad, gate_up, grad_gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    gate_offsets, out_offsets, mask = _block_offsets(WIDTH, BLOCK)
    activation, derivative = _activation(load_fp32(gate_up + gate_offsets, mask), GELU)
    up = load_fp32(gate_up + gate_offsets + WIDTH, mask)
    grad_out = load_fp32(grad + out_offsets, mask)
    store_rounded(grad_gate_up + gate_offsets, grad_out * up * derivative, mask)
    store_rounded(grad_gate_up + gate_offsets + WIDTH, grad_out * activation, mask)


def _launch(kernel: Any, *tensors: Tensor, kind: str, out_shape: tuple[int, ...]) -> None:
    tokens, width = out_shape
    settings = settings_for(LAUNCH, width)
    grid = (tokens, triton.cdiv(width, settings["BLOCK"]))
    launch(kernel, grid, *tensors, WIDTH=width, GELU=kind != "silu", **settings)


def forward(gate_up: Tensor, kind: str, needs_grad: bool) -> tuple[Tensor, Tensor]:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _launch(gate_forward_kernel, gate_up.contiguous(), out, kind=kind, out_shape=out.shape)
    return out, gate_up


def backward(grad: Tensor, saved: Tensor, kind: str) -> Tensor:
    grad_gate_up = saved.new_empty(saved.shape)
    _launch(gate_backward_kernel, grad.contiguous(), saved.contiguous(), grad_gate_up, kind=kind, out_shape=grad.shape)
    return grad_gate_up
