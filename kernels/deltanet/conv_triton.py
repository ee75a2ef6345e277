# mypy: allow-untyped-defs
"""The short causal convolution and its SiLU, in Triton. `conv_torch` is its twin and documents it.

A program loads its tile once for each shift along the tokens. All but the first of those loads hit the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.deltanet.documents import Documents
from stillhouse.kernels.launch import launch
from stillhouse.kernels.triton_math import load_fp32, store_rounded

# A tile is ROWS tokens of BLOCK features. In backward, a program sums the weight's gradient over TILES of them.
FORWARD_LAUNCH = {"ROWS": 16, "BLOCK": 256, "num_warps": 4}
BACKWARD_LAUNCH = {"ROWS": 4, "BLOCK": 256, "TILES": 32, "num_warps": 4}


@triton.jit
def silu_and_slope(x):
    """SiLU and its derivative."""
    sigmoid = tl.sigmoid(x)
    return x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))


@triton.jit
def _load_by_lag(weight, columns, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """A tuple of `[1, BLOCK]`. Entry `lag` multiplies the token that lies `lag` before."""
    by_lag = ()
    for lag in tl.static_range(TAPS):
        by_lag += (load_fp32(weight + columns * TAPS + (TAPS - 1 - lag), columns < WIDTH),)
    return by_lag


@triton.jit
def _load_shifted(x, positions, rows, columns, tokens, SHIFT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """The token that lies `SHIFT` after each of `rows`, or zeros where that is in another document."""
    later = rows + max(SHIFT, 0)
    is_same_document = tl.load(positions + later, mask=later < tokens, other=-1) >= max(SHIFT, -SHIFT)
    return load_fp32(x + rows * STRIDE + columns + SHIFT * STRIDE, is_same_document & (columns < WIDTH))


@triton.jit
def _convolve(
    x, by_lag, positions, rows, columns, tokens,
    SHIFT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The convolution at the token that lies `SHIFT` after each of `rows`, if that is in the same document."""
    total = 0.0
    for lag in tl.static_range(TAPS):
        total += by_lag[lag] * _load_shifted(x, positions, rows, columns, tokens, SHIFT - lag, WIDTH, STRIDE)
    return total


@triton.jit(do_not_specialize=["tokens"])
def conv_forward_kernel(
    x, weight, positions, out, tokens,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    by_lag = _load_by_lag(weight, columns, WIDTH, TAPS)
    activated, _ = silu_and_slope(_convolve(x, by_lag, positions, rows, columns, tokens, 0, WIDTH, STRIDE, TAPS))
    store_rounded(out + rows * WIDTH + columns, activated, (rows < tokens) & (columns < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def conv_backward_kernel(
    grad, x, weight, positions, grad_x, grad_weight_parts, tokens,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Computes the convolution again at each token that read this one, so that forward keeps only its input."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    by_lag = _load_by_lag(weight, columns, WIDTH, TAPS)
    grad_by_lag = (tl.zeros((ROWS, BLOCK), tl.float32),) * TAPS
    for tile in range(program * TILES, tl.minimum((program + 1) * TILES, tl.cdiv(tokens, ROWS))):
        rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
        own = _load_shifted(x, positions, rows, columns, tokens, 0, WIDTH, STRIDE)
        result = tl.zeros((ROWS, BLOCK), tl.float32)
        summed = ()
        for lag in tl.static_range(TAPS):
            _, slope = silu_and_slope(_convolve(x, by_lag, positions, rows, columns, tokens, lag, WIDTH, STRIDE, TAPS))
            grad_total = slope * _load_shifted(grad, positions, rows, columns, tokens, lag, WIDTH, WIDTH)
            result += grad_total * by_lag[lag]
            summed += (grad_by_lag[lag] + grad_total * own,)
        grad_by_lag = summed
        store_rounded(grad_x + rows * STRIDE + columns, result, (rows < tokens) & (columns < WIDTH))
    if grad_weight_parts is not None:
        for lag in tl.static_range(TAPS):
            part = grad_weight_parts + (program * TAPS + TAPS - 1 - lag) * WIDTH
            tl.store(part + columns, tl.sum(grad_by_lag[lag], 0)[None, :], mask=columns < WIDTH)


def _sizes(x: Tensor, weight: Tensor) -> dict[str, int]:
    assert x.stride(1) == 1 and weight.is_contiguous()
    return {"WIDTH": x.shape[1], "STRIDE": x.stride(0), "TAPS": weight.shape[1]}


def forward(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    grid = (triton.cdiv(tokens, FORWARD_LAUNCH["ROWS"]), triton.cdiv(width, FORWARD_LAUNCH["BLOCK"]))
    launch(
        conv_forward_kernel, grid, x, weight, documents.positions, out, tokens, **_sizes(x, weight), **FORWARD_LAUNCH
    )
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, documents: Documents, grad_x: Tensor, trains_weight: bool
) -> Tensor | None:
    tokens, width = x.shape
    row_programs = triton.cdiv(tokens, BACKWARD_LAUNCH["ROWS"] * BACKWARD_LAUNCH["TILES"])
    grid = (row_programs, triton.cdiv(width, BACKWARD_LAUNCH["BLOCK"]))
    grad_weight_parts = None
    if trains_weight:
        # Summed afterwards and not with atomics, so that a step repeats bit for bit.
        grad_weight_parts = x.new_empty(row_programs, weight.shape[1], width, dtype=torch.float32)
    launch(
        conv_backward_kernel, grid, grad.contiguous(), x, weight, documents.positions, grad_x, grad_weight_parts,
        tokens, **_sizes(x, weight), **BACKWARD_LAUNCH,
    )  # fmt: skip
    return None if grad_weight_parts is None else grad_weight_parts.sum(0).T
