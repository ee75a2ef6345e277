# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
# ruff: noqa: RUF005
# (In Triton a tuple grows by + only, and takes no annotation.)
"""The short causal convolution, in Triton. `conv_torch` is its twin and documents it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.documents import Documents
from stillhouse.kernels.launch import launch
from stillhouse.kernels.triton_math import load_fp32, store_rounded

# A program takes ROWS tokens of BLOCK features. In backward it loads STEP tokens at once.
FORWARD_LAUNCH = {"ROWS": 8, "BLOCK": 256, "num_warps": 4}
BACKWARD_LAUNCH = {"ROWS": 64, "BLOCK": 128, "STEP": 8, "num_warps": 1}


@triton.jit
def silu_and_slope(x):
    """Returns SiLU and its derivative."""
    sigmoid = tl.sigmoid(x)
    return x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))


@triton.jit
def _load_by_lag(weight, columns, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """Returns a tuple, whose entry `lag` multiplies the token that lies `lag` before."""
    by_lag = ()
    for lag in tl.static_range(TAPS):
        by_lag += (load_fp32(weight + columns * TAPS + (TAPS - 1 - lag), columns < WIDTH),)
    return by_lag


@triton.jit(do_not_specialize=["tokens"])
def conv_forward_kernel(
    x, weight, positions, out, tokens,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Loads its tile once for each lag. All but the first of those loads hit the cache."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    by_lag = _load_by_lag(weight, columns, WIDTH, TAPS)
    position = tl.load(positions + rows, mask=rows < tokens, other=-1)
    total = 0.0
    for lag in tl.static_range(TAPS):
        total += by_lag[lag] * load_fp32(x + (rows - lag) * STRIDE + columns, (position >= lag) & (columns < WIDTH))
    if SILU:
        total, _ = silu_and_slope(total)
    store_rounded(out + rows * WIDTH + columns, total, (rows < tokens) & (columns < WIDTH))


@triton.jit
def _load_token(x, grad, positions, token, columns, tokens, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Returns a token's input, its gradient and its position. All are 0 past the end of the pack."""
    mask = columns < tl.where(token < tokens, WIDTH, 0)
    x_row = tl.load(x + token * STRIDE + columns, mask=mask, other=0.0)
    grad_row = tl.load(grad + token * WIDTH + columns, mask=mask, other=0.0)
    return x_row, grad_row, tl.load(positions + token, mask=token < tokens, other=0).to(tl.int32)


@triton.jit
def _grad_products(grad_row, window, by_lag, position, TAPS: tl.constexpr, SILU: tl.constexpr):
    """Returns, by lag, the gradient of each product in a token's sum. It is 0 where that is of another document."""
    grad_total = grad_row.to(tl.float32)
    if SILU:
        total = 0.0
        for lag in tl.static_range(TAPS):
            total += by_lag[lag] * tl.where(position >= lag, window[lag], 0.0)
        _, slope = silu_and_slope(total)
        grad_total *= slope
    grad_products = ()
    for lag in tl.static_range(TAPS):
        grad_products += (tl.where(position >= lag, grad_total, 0.0),)
    return grad_products


@triton.jit
def _add_products(totals, left, right, TAPS: tl.constexpr):
    """Returns `totals + left * right`, for tuples."""
    sums = ()
    for lag in tl.static_range(TAPS):
        sums += (totals[lag] + left[lag] * right[lag],)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def conv_backward_kernel(
    grad, x, weight, positions, grad_x, grad_weight_parts, tokens,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Walks along its tokens, and computes each one's convolution again, so that forward keeps only its input.

    It starts `TAPS - 1` tokens early, to fill its window, and ends as many late, since those read its last tokens.
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = program * ROWS
    end = tl.minimum(start + ROWS, tokens)
    by_lag = _load_by_lag(weight, columns, WIDTH, TAPS)
    zeros = (tl.zeros((BLOCK,), tl.float32),) * TAPS
    window = zeros  # by lag: the inputs
    grad_window = zeros  # by lag: the inputs' gradients so far
    grad_by_lag = zeros
    for first in range(tl.maximum(start - (TAPS - 1), 0), end + (TAPS - 1), STEP):
        loaded = ()  # all at once, so that their waits overlap
        for offset in tl.static_range(STEP):
            loaded += (_load_token(x, grad, positions, first + offset, columns, tokens, WIDTH, STRIDE),)
        for offset in tl.static_range(STEP):
            token = first + offset
            x_row, grad_row, position = loaded[offset]
            window = (x_row.to(tl.float32),) + window[:-1]
            grad_products = _grad_products(grad_row, window, by_lag, position, TAPS, SILU)
            grad_window = _add_products((zeros[0],) + grad_window[:-1], grad_products, by_lag, TAPS)
            if start <= token and token < end:
                grad_by_lag = _add_products(grad_by_lag, grad_products, window, TAPS)
            oldest = token - (TAPS - 1)  # no later token reads it
            if start <= oldest and oldest < end:
                store_rounded(grad_x + oldest * STRIDE + columns, grad_window[TAPS - 1], columns < WIDTH)
    if grad_weight_parts is not None:
        for lag in tl.static_range(TAPS):
            part = grad_weight_parts + (program * TAPS + TAPS - 1 - lag) * WIDTH
            tl.store(part + columns, grad_by_lag[lag], mask=columns < WIDTH)


def _settings(x: Tensor, weight: Tensor, silu: bool) -> dict[str, int]:
    assert x.stride(1) == 1 and weight.is_contiguous()
    return {"WIDTH": x.shape[1], "STRIDE": x.stride(0), "TAPS": weight.shape[1], "SILU": silu}


def forward(x: Tensor, weight: Tensor, documents: Documents, silu: bool) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    grid = (triton.cdiv(tokens, FORWARD_LAUNCH["ROWS"]), triton.cdiv(width, FORWARD_LAUNCH["BLOCK"]))
    settings = _settings(x, weight, silu)
    launch(conv_forward_kernel, grid, x, weight, documents.positions, out, tokens, **settings, **FORWARD_LAUNCH)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, documents: Documents, silu: bool, grad_x: Tensor, trains_weight: bool
) -> Tensor | None:
    tokens, width = x.shape
    row_programs = triton.cdiv(tokens, BACKWARD_LAUNCH["ROWS"])
    grid = (row_programs, triton.cdiv(width, BACKWARD_LAUNCH["BLOCK"]))
    grad_weight_parts = None
    if trains_weight:
        # Summed afterwards and not with atomics, so that a step repeats bit for bit.
        grad_weight_parts = x.new_empty(row_programs, weight.shape[1], width, dtype=torch.float32)
    launch(
        conv_backward_kernel, grid, grad.contiguous(), x, weight, documents.positions, grad_x, grad_weight_parts,
        tokens, **_settings(x, weight, silu), **BACKWARD_LAUNCH,
    )  # fmt: skip
    return None if grad_weight_parts is None else grad_weight_parts.sum(0).T
