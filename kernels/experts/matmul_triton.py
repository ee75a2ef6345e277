# mypy: allow-untyped-defs
"""Grouped matmuls, in Triton. `matmul_torch` is their twin and documents them.

Each is one launch, and the host never learns how many rows an expert has. One program owns each tile of a result and
sums it in a fixed order, so a result repeats bit for bit.
"""

import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.launch import is_hopper, launch
from stillhouse.kernels.triton_math import load_fp32, store_rounded

# `_settings` says what each entry is for. Hopper's were chosen by timing them on an H100, and need its shared
# memory. Exact fp32 runs without tensor cores, and holds its operands in registers.
MULTIPLY_LAUNCH = {
    "fp32": {"BLOCK_ROWS": 64, "BLOCK_OUT": 64, "BLOCK_IN": 16, "num_warps": 8, "num_stages": 2},
    "narrow": {"BLOCK_ROWS": 64, "BLOCK_OUT": 64, "BLOCK_IN": 32, "num_warps": 4, "num_stages": 3},
    "hopper": {"BLOCK_ROWS": 128, "BLOCK_OUT": 256, "BLOCK_IN": 64, "num_warps": 8, "num_stages": 4},
    "portable": {"BLOCK_ROWS": 128, "BLOCK_OUT": 128, "BLOCK_IN": 64, "num_warps": 8, "num_stages": 3},
}
GRAD_LAUNCH = {
    "fp32": {"BLOCK_LEFT": 64, "BLOCK_RIGHT": 64, "BLOCK_ROWS": 16, "num_warps": 8, "num_stages": 2},
    "narrow": {"BLOCK_LEFT": 64, "BLOCK_RIGHT": 64, "BLOCK_ROWS": 32, "num_warps": 4, "num_stages": 3},
    "hopper": {"BLOCK_LEFT": 128, "BLOCK_RIGHT": 256, "BLOCK_ROWS": 64, "num_warps": 8, "num_stages": 3},
    "portable": {"BLOCK_LEFT": 128, "BLOCK_RIGHT": 128, "BLOCK_ROWS": 32, "num_warps": 8, "num_stages": 4},
}
NARROW_BELOW = 128  # a matrix with a shorter side than this would leave most of a large tile empty
ROW_TILES_TOGETHER = 8  # run side by side, so that they find each other's part of the matrix in the L2 cache


@triton.jit
def _rows_of(ends, expert):
    """Returns where an expert's rows start and stop."""
    return tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)


@triton.jit
def _find_row_tile(ends, tile, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Returns the expert that a tile of rows belongs to, the tile's first row, and where the expert's rows stop.

    Expert e's tiles are numbered from `start // BLOCK_ROWS + e`. That leaves each expert room for a last, partial tile,
    and needs no running sum of the experts' tiles. A number that is left over gets a first row beyond the stop.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    has_next = experts < EXPERTS - 1
    first_tile_of_next = tl.load(ends + experts, has_next, other=0) // BLOCK_ROWS + experts + 1
    expert = tl.sum((has_next & (first_tile_of_next <= tile)).to(tl.int32))
    start, stop = _rows_of(ends, expert)
    return expert, start + (tile - start // BLOCK_ROWS - expert) * BLOCK_ROWS, stop


@triton.jit
def _within(indices, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns `indices < SIZE`, which the compiler drops if `SIZE` is whole blocks."""
    return (indices < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def grouped_matmul_kernel(
    x, matrices, ends, bias, out,
    EXPERTS: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, IN_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    BIAS_START: tl.constexpr, BIAS_WIDTH: tl.constexpr, ADDS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    row_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert, first_row, stop = _find_row_tile(ends, row_tile, EXPERTS, BLOCK_EXPERTS, BLOCK_ROWS)
    if first_row < stop:
        # Only the tile's corner needs 64 bits.
        x += first_row.to(tl.int64) * IN
        out += first_row.to(tl.int64) * OUT
        matrices += expert.to(tl.int64) * EXPERT_STRIDE
        rows = tl.arange(0, BLOCK_ROWS)[:, None]
        outputs = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
        is_row = rows < stop - first_row
        is_output = _within(outputs, OUT, BLOCK_OUT)
        inputs = tl.arange(0, BLOCK_IN)
        x_offsets = rows * IN + inputs[None, :]
        matrix_offsets = inputs[:, None] * IN_STRIDE + outputs * OUT_STRIDE

        accumulator = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
        for first_input in range(0, IN, BLOCK_IN):
            is_input = _within(first_input + inputs, IN, BLOCK_IN)
            x_block = tl.load(x + first_input + x_offsets, is_row & is_input[None, :], other=0.0)
            matrix_mask = is_input[:, None] & is_output
            matrix_block = tl.load(matrices + first_input * IN_STRIDE + matrix_offsets, matrix_mask, other=0.0)
            accumulator = tl.dot(x_block, matrix_block, accumulator, input_precision="ieee")
        if bias is not None:
            biased = outputs - BIAS_START
            accumulator += load_fp32(bias + expert * BIAS_WIDTH + biased, (biased >= 0) & (biased < BIAS_WIDTH))
        if ADDS:
            accumulator += load_fp32(out + rows * OUT + outputs, is_row & is_output)
        store_rounded(out + rows * OUT + outputs, accumulator, is_row & is_output)


@triton.jit
def _add_product_tile(
    total, left, right, row_count, tile,
    LEFT: tl.constexpr, RIGHT: tl.constexpr,
    BLOCK_LEFT: tl.constexpr, BLOCK_RIGHT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Adds one tile of `left.T @ right` to `total`. `left` is `[row_count, LEFT]` and `right` `[row_count, RIGHT]`."""
    right_tiles = tl.cdiv(RIGHT, BLOCK_RIGHT)
    left_columns = tile // right_tiles * BLOCK_LEFT + tl.arange(0, BLOCK_LEFT)
    right_columns = tile % right_tiles * BLOCK_RIGHT + tl.arange(0, BLOCK_RIGHT)
    in_left = _within(left_columns, LEFT, BLOCK_LEFT)
    in_right = _within(right_columns, RIGHT, BLOCK_RIGHT)
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    accumulator = tl.zeros((BLOCK_LEFT, BLOCK_RIGHT), tl.float32)
    for first_row in range(0, row_count, BLOCK_ROWS):
        is_row = rows < row_count - first_row
        left_block = tl.load(left + (rows * LEFT + left_columns[None, :]), is_row & in_left[None, :], other=0.0)
        right_block = tl.load(right + (rows * RIGHT + right_columns[None, :]), is_row & in_right[None, :], other=0.0)
        accumulator = tl.dot(tl.trans(left_block), right_block, accumulator, input_precision="ieee")
        left += BLOCK_ROWS * LEFT
        right += BLOCK_ROWS * RIGHT
    pointers = total + (left_columns[:, None] * RIGHT + right_columns[None, :])
    mask = in_left[:, None] & in_right[None, :]
    # No other program adds here. The atomic only leaves the addition to the L2 cache, which saves registers.
    tl.atomic_add(pointers, accumulator, mask, sem="relaxed")


@triton.jit
def _add_column_sums(
    total, values, row_count, tile,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Adds one tile of `values.sum(0)` to `total`. `values` is `[row_count, WIDTH]`, with rows `STRIDE` apart."""
    columns = tile * BLOCK + tl.arange(0, BLOCK)
    is_column = columns < WIDTH
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    sums = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for first_row in range(0, row_count, BLOCK_ROWS):
        is_row = rows < row_count - first_row
        sums += load_fp32(values + (rows * STRIDE + columns[None, :]), is_row & is_column[None, :])
        values += BLOCK_ROWS * STRIDE
    tl.store(total + columns, tl.load(total + columns, is_column) + tl.sum(sums, 0), is_column)


@triton.jit
def grouped_matmul_grad_kernel(
    grad, ends, left, right, matrices_grad, bias_grad,
    OUT: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    BIAS_START: tl.constexpr, BIAS_WIDTH: tl.constexpr, BIAS_TILES: tl.constexpr,
    BLOCK_LEFT: tl.constexpr, BLOCK_RIGHT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """An expert's first `BIAS_TILES` programs sum its bias's gradient, and each other one a tile of its matrix's."""
    tile = tl.program_id(0)
    expert = tl.program_id(1)  # the slower axis, so that all of an expert's programs find its rows in the L2 cache
    start, stop = _rows_of(ends, expert)
    first_row = start.to(tl.int64)
    if start < stop:
        if tile < BIAS_TILES:
            if bias_grad is not None:
                _add_column_sums(
                    bias_grad + expert * BIAS_WIDTH, grad + first_row * OUT + BIAS_START, stop - start, tile,
                    OUT, BIAS_WIDTH, BLOCK_RIGHT, BLOCK_ROWS,
                )  # fmt: skip
        elif matrices_grad is not None:
            _add_product_tile(
                matrices_grad + expert.to(tl.int64) * LEFT * RIGHT, left + first_row * LEFT, right + first_row * RIGHT,
                stop - start, tile - BIAS_TILES, LEFT, RIGHT, BLOCK_LEFT, BLOCK_RIGHT, BLOCK_ROWS,
            )  # fmt: skip


def _settings(table: dict[str, dict[str, int]], x: Tensor, shorter_side: int) -> dict[str, int]:
    if x.itemsize > 2:
        return table["fp32"]
    if shorter_side < NARROW_BELOW:
        return table["narrow"]
    return table["hopper" if is_hopper(x.device) else "portable"]


def _multiply_into(
    out: Tensor, x: Tensor, matrices: Tensor, ends: Tensor, bias: Tensor | None, bias_start: int, *, adds: bool
) -> None:
    experts, inputs, outputs = matrices.shape
    settings = _settings(MULTIPLY_LAUNCH, x, min(inputs, outputs))
    row_tiles = len(x) // settings["BLOCK_ROWS"] + experts
    grid = (ROW_TILES_TOGETHER, triton.cdiv(outputs, settings["BLOCK_OUT"]), triton.cdiv(row_tiles, ROW_TILES_TOGETHER))
    expert_stride, in_stride, out_stride = matrices.stride()
    launch(
        grouped_matmul_kernel, grid, x.contiguous(), matrices, ends, bias, out,
        EXPERTS=experts, IN=inputs, OUT=outputs,
        EXPERT_STRIDE=expert_stride, IN_STRIDE=in_stride, OUT_STRIDE=out_stride,
        BIAS_START=bias_start, BIAS_WIDTH=0 if bias is None else bias.shape[1], ADDS=adds,
        BLOCK_EXPERTS=triton.next_power_of_2(experts), **settings,
    )  # fmt: skip


def multiply(x: Tensor, matrices: Tensor, ends: Tensor, bias: Tensor | None = None, bias_start: int = 0) -> Tensor:
    out = x.new_empty(len(x), matrices.shape[2])
    _multiply_into(out, x, matrices, ends, bias, bias_start, adds=False)
    return out


def add_product(total: Tensor, x: Tensor, matrices: Tensor, ends: Tensor) -> None:
    assert total.is_contiguous()
    _multiply_into(total, x, matrices, ends, None, 0, adds=True)


def add_grads(
    x: Tensor | None,
    grad: Tensor,
    ends: Tensor,
    matrices_grad: Tensor | None,
    bias_grad: Tensor | None,
    bias_start: int = 0,
) -> None:
    grad = grad.contiguous()
    left = right = grad
    if x is not None and matrices_grad is not None:
        # The kernel writes `left.T @ right` row by row, so the operands follow the buffer's order in memory.
        if matrices_grad.is_contiguous():
            left = x.contiguous()
        else:
            right = x.contiguous()
            matrices_grad = matrices_grad.mT
    settings = _settings(GRAD_LAUNCH, grad, min(left.shape[1], right.shape[1]))
    bias_width = 0 if bias_grad is None else bias_grad.shape[1]
    tiles = bias_tiles = triton.cdiv(bias_width, settings["BLOCK_RIGHT"])
    if matrices_grad is not None:
        left_tiles = triton.cdiv(left.shape[1], settings["BLOCK_LEFT"])
        tiles += left_tiles * triton.cdiv(right.shape[1], settings["BLOCK_RIGHT"])
    launch(
        grouped_matmul_grad_kernel, (tiles, len(ends)), grad, ends, left, right, matrices_grad, bias_grad,
        OUT=grad.shape[1], LEFT=left.shape[1], RIGHT=right.shape[1],
        BIAS_START=bias_start, BIAS_WIDTH=bias_width, BIAS_TILES=bias_tiles, **settings,
    )  # fmt: skip
