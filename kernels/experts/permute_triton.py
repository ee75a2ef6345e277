# mypy: allow-untyped-defs
"""Moves between tokens and rows that are sorted by expert, in Triton. `permute_torch` is its twin and documents it.

In both directions a program owns one token and all its rows. So each value is moved once, and no sum needs atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.triton_math import load_fp32, store_rounded

SORT_LAUNCH = {"BLOCK": 4096, "num_warps": 8}
# By the width. A program holds a whole token, because a weight's gradient is a sum over it.
PERMUTE_WARPS: dict[float, int] = {1024: 4, 4096: 8, math.inf: 16}
UNPERMUTE_LAUNCH = {"BLOCK": 1024, "num_warps": 4}


@triton.jit(do_not_specialize=["choice_count"])
def sort_choices_kernel(chosen, row_of_choice, ends, choice_count, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """Sorts by counting: each program counts the choices of lower experts, and then numbers those of its own."""
    expert = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    lower_counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, choice_count, BLOCK):
        experts = tl.load(chosen + first + offsets, first + offsets < choice_count, other=EXPERTS)
        lower_counts += (experts < expert).to(tl.int32)
    next_row = tl.sum(lower_counts)
    for first in range(0, choice_count, BLOCK):
        is_own = tl.load(chosen + first + offsets, first + offsets < choice_count, other=-1) == expert
        own_so_far = tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(row_of_choice + first + offsets, next_row + own_so_far - 1, is_own)
        next_row += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, next_row, expert < EXPERTS)


@triton.jit
def _row_offsets(row_of_choice, choice, columns, row_count, WIDTH: tl.constexpr):
    """Returns the offsets of `columns` in a choice's row, and their mask. It is all false for an omitted choice."""
    offsets = tl.load(row_of_choice + choice).to(tl.int64) * WIDTH + columns
    return offsets, (columns < WIDTH) & (offsets < row_count.to(tl.int64) * WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def permute_kernel(
    x, row_of_choice, out, weights, rows, grad_weights, row_count,
    K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies a token to its rows of `out`. With `weights`, `x` is a gradient, and this is the backward of unpermute."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = load_fp32(x + token * WIDTH + columns, columns < WIDTH)
    for index in tl.static_range(K):
        choice = token * K + index
        offsets, mask = _row_offsets(row_of_choice, choice, columns, row_count, WIDTH)
        if weights is None:
            store_rounded(out + offsets, values, mask)
        else:
            tl.store(grad_weights + choice, tl.sum(values * load_fp32(rows + offsets, mask)))
            store_rounded(out + offsets, values * tl.load(weights + choice), mask)


@triton.jit(do_not_specialize=["row_count"])
def unpermute_kernel(
    rows, row_of_choice, weights, out, row_count, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(K):
        choice = token * K + index
        offsets, mask = _row_offsets(row_of_choice, choice, columns, row_count, WIDTH)
        values = load_fp32(rows + offsets, mask)
        if weights is not None:
            values *= tl.load(weights + choice)
        total += values
    store_rounded(out + token * WIDTH + columns, total, columns < WIDTH)


def sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    row_of_choice = chosen.new_empty(chosen.shape, dtype=torch.int32)
    ends = chosen.new_empty(experts, dtype=torch.int32)
    launch(
        sort_choices_kernel, (experts + 1,), chosen.contiguous(), row_of_choice, ends, chosen.numel(),
        EXPERTS=experts, **SORT_LAUNCH,
    )  # fmt: skip
    return row_of_choice, ends


def _launch_permute(
    x: Tensor,
    row_of_choice: Tensor,
    row_count: int,
    weights: Tensor | None = None,
    rows: Tensor | None = None,
    grad_weights: Tensor | None = None,
) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(row_count, width)
    launch(
        permute_kernel, (tokens,), x.contiguous(), row_of_choice, out, weights, rows, grad_weights, row_count,
        K=row_of_choice.shape[1], WIDTH=width, BLOCK=triton.next_power_of_2(width),
        num_warps=settings_for(PERMUTE_WARPS, width),
    )  # fmt: skip
    return out


def permute(x: Tensor, row_of_choice: Tensor, row_count: int) -> Tensor:
    return _launch_permute(x, row_of_choice, row_count)


def unpermute(rows: Tensor, row_of_choice: Tensor, weights: Tensor | None) -> Tensor:
    tokens, per_token = row_of_choice.shape
    width = rows.shape[1]
    out = rows.new_empty(tokens, width)
    weights = None if weights is None else weights.contiguous()
    grid = (tokens, triton.cdiv(width, UNPERMUTE_LAUNCH["BLOCK"]))
    launch(
        unpermute_kernel, grid, rows.contiguous(), row_of_choice, weights, out, len(rows),
        K=per_token, WIDTH=width, **UNPERMUTE_LAUNCH,
    )  # fmt: skip
    return out


def unpermute_backward(grad: Tensor, rows: Tensor, row_of_choice: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grad_weights = weights.new_empty(weights.shape)
    grad_rows = _launch_permute(grad, row_of_choice, len(rows), weights.contiguous(), rows.contiguous(), grad_weights)
    return grad_rows, grad_weights
