# mypy: allow-untyped-defs
"""From logits to sampled tokens, in Triton. `draw_torch` is its twin and documents it.

`block_sums_kernel` sums each block's exponentials, and `draw_kernel` picks a block and then a token in it. So the
logits are read once, and nothing of their size is written. With top-k or top-p, `cutoff_kernel` comes between them, and
the blocks are summed again over the tokens that it keeps.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.head import divergence
from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.triton_math import soft_cap

LOG_ZERO = tl.constexpr(divergence.LOG_ZERO)
LOWEST_KEY = tl.constexpr(-(2**31))
# The leading bits of an fp32 number that can differ between two values of the dtype, rounded up to an even count.
# fp16's subnormal numbers are normal ones in fp32, and need no more.
KEY_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}

# Both by the vocabulary's size. A program takes one block when summing and drawing, and a whole row for the cutoff.
BLOCK_LAUNCH: dict[float, dict[str, int]] = {
    4096: {"BLOCK": 256, "num_warps": 1},
    math.inf: {"BLOCK": 2048, "num_warps": 8},
}
CUTOFF_LAUNCH: dict[float, dict[str, int]] = {
    4096: {"BLOCK": 1024, "num_warps": 4},
    math.inf: {"BLOCK": 4096, "num_warps": 16},
}


@triton.jit
def _load_block(row_logits, start, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr):
    """Returns the capped logits at the temperature, and int32 keys that are ordered as they are."""
    columns = start + tl.arange(0, BLOCK)
    raw = tl.load(row_logits + columns, columns < WIDTH, float("-inf")).to(tl.float32)
    bits = (raw + 0.0).to(tl.int32, bitcast=True)  # the addition turns -0 into 0
    scaled = soft_cap(raw, CAP) * scale
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # a negative number's other bits grow as it falls
    return scaled, keys


@triton.jit
def _load_per_block(values, row, other, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr):
    blocks = tl.arange(0, PADDED_BLOCKS)
    return tl.load(values + row * BLOCKS + blocks, blocks < BLOCKS, other)


@triton.jit
def block_sums_kernel(
    logits, stride, cutoffs, maxima, sums, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """Writes each block's largest logit and its sum of exponentials relative to that, from the cutoff up."""
    row = tl.program_id(1).to(tl.int64)
    scaled, keys = _load_block(logits + row * stride, tl.program_id(0) * BLOCK, scale, WIDTH, BLOCK, CAP)
    block_max = tl.maximum(tl.max(scaled, 0), LOG_ZERO)
    weights = tl.exp(scaled - block_max)
    if cutoffs is not None:
        weights = tl.where(keys >= tl.load(cutoffs + row), weights, 0.0)
    index = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(maxima + index, block_max)
    tl.store(sums + index, tl.sum(weights, 0))


@triton.jit
def _search_cutoff(
    row_logits, row_max, scale, floor, goal,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, BITS: tl.constexpr, BY_MASS: tl.constexpr,
):  # fmt: skip
    """Returns the largest key that leaves `goal` tokens or, by mass, that share of the mass from `floor` up.

    Each pass over the row settles the next two bits.
    """
    cutoff = tl.full((), LOWEST_KEY, tl.int64)
    for index in range(BITS // 2):
        step = tl.full((), 2**30, tl.int64) >> (2 * index)
        # The whole, and the amounts from each candidate up. They stay spread over the lanes until the pass ends.
        whole = tl.zeros((BLOCK,), tl.float32)
        from_1 = tl.zeros((BLOCK,), tl.float32)
        from_2 = tl.zeros((BLOCK,), tl.float32)
        from_3 = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            scaled, keys = _load_block(row_logits, start, scale, WIDTH, BLOCK, CAP)
            amounts = tl.exp(scaled - row_max) if BY_MASS else 1.0
            weights = tl.where(keys >= floor, amounts, 0.0)
            whole += weights
            from_1 += tl.where(keys >= (cutoff + step).to(tl.int32), weights, 0.0)
            from_2 += tl.where(keys >= (cutoff + 2 * step).to(tl.int32), weights, 0.0)
            from_3 += tl.where(keys >= (cutoff + 3 * step).to(tl.int32), weights, 0.0)
        needed = goal * tl.sum(whole, 0) if BY_MASS else goal
        digit = tl.where(tl.sum(from_1, 0) >= needed, 1, 0)
        digit += tl.where(tl.sum(from_2, 0) >= needed, 1, 0)
        digit += tl.where(tl.sum(from_3, 0) >= needed, 1, 0)
        cutoff += digit * step
    return tl.maximum(cutoff.to(tl.int32), floor)


@triton.jit
def cutoff_kernel(
    logits, stride, maxima, cutoffs, scale, top_k, top_p,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, BITS: tl.constexpr,
    BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Writes the smallest key of one row that top-k and then top-p keep."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * stride
    row_max = tl.max(_load_per_block(maxima, row, LOG_ZERO, BLOCKS, PADDED_BLOCKS), 0)
    cutoff = tl.full((), LOWEST_KEY, tl.int32)
    if top_k is not None:
        cutoff = _search_cutoff(row_logits, row_max, scale, cutoff, top_k, WIDTH, BLOCK, CAP, BITS, BY_MASS=False)
    if top_p is not None:
        cutoff = _search_cutoff(row_logits, row_max, scale, cutoff, top_p, WIDTH, BLOCK, CAP, BITS, BY_MASS=True)
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _first_true(condition, SIZE: tl.constexpr):
    """Returns the index of the first true entry. After NaN there is none, and any index will do."""
    return tl.min(tl.where(condition, tl.arange(0, SIZE), SIZE), 0) % SIZE


@triton.jit
def _entry(values, index, SIZE: tl.constexpr):
    """Returns `values[index]`, which Triton cannot write as such."""
    return tl.sum(tl.where(tl.arange(0, SIZE) == index, values, 0.0), 0)


@triton.jit
def _pick(weights, fraction, SIZE: tl.constexpr):
    """Returns the first entry at which the running sum reaches `fraction` of the whole, and how far into it."""
    weights = weights.to(tl.float64)
    # A parallel scan may round upwards across an entry of weight 0, which must never be picked.
    cumulative = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    level = fraction * tl.max(cumulative, 0)
    index = _first_true(cumulative >= level, SIZE)
    beyond = (_entry(cumulative, index, SIZE) - level) / _entry(weights, index, SIZE)
    return index, tl.maximum(1.0 - beyond, 0.0)


@triton.jit
def draw_kernel(
    logits, stride, maxima, sums, kept_sums, cutoffs, uniforms, tokens, logprobs, scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Writes one row's token and its log-probability. The draw is greedy if there are no `uniforms`."""
    row = tl.program_id(0).to(tl.int64)
    block_maxima = _load_per_block(maxima, row, LOG_ZERO, BLOCKS, PADDED_BLOCKS)
    row_max = tl.max(block_maxima, 0)
    rescale = tl.exp(block_maxima - row_max)
    log_sum = tl.log(tl.sum(_load_per_block(sums, row, 0.0, BLOCKS, PADDED_BLOCKS) * rescale, 0))
    if uniforms is None:
        block = _first_true(block_maxima == row_max, PADDED_BLOCKS)
        scaled, keys = _load_block(logits + row * stride, block * BLOCK, scale, WIDTH, BLOCK, CAP)
        offset = _first_true(scaled == tl.max(scaled, 0), BLOCK)
    else:
        block_weights = _load_per_block(kept_sums, row, 0.0, BLOCKS, PADDED_BLOCKS) * rescale
        block, fraction = _pick(block_weights, 1.0 - tl.load(uniforms + row), PADDED_BLOCKS)
        scaled, keys = _load_block(logits + row * stride, block * BLOCK, scale, WIDTH, BLOCK, CAP)
        weights = tl.exp(scaled - tl.max(scaled, 0))
        if cutoffs is not None:
            weights = tl.where(keys >= tl.load(cutoffs + row), weights, 0.0)
        offset, _ = _pick(weights, fraction, BLOCK)
    tl.store(tokens + row, tl.minimum(block * BLOCK + offset, WIDTH - 1).to(tl.int64))
    tl.store(logprobs + row, _entry(scaled, offset, BLOCK) - row_max - log_sum)


def draw(logits: Tensor, uniforms: Tensor, params: SamplingParams, softcap: float | None) -> tuple[Tensor, Tensor]:
    rows, width = logits.shape
    settings = settings_for(BLOCK_LAUNCH, width)
    blocks = triton.cdiv(width, settings["BLOCK"])
    shape = {"WIDTH": width, "CAP": float(softcap or 0)}
    block_counts = {"BLOCKS": blocks, "PADDED_BLOCKS": triton.next_power_of_2(blocks)}
    stride = logits.stride(0)
    scale = 1 / (params.temperature or 1)
    maxima = logits.new_empty(rows, blocks, dtype=torch.float32)

    def block_sums(cutoffs: Tensor | None) -> Tensor:
        sums = torch.empty_like(maxima)
        launch(block_sums_kernel, (blocks, rows), logits, stride, cutoffs, maxima, sums, scale, **shape, **settings)
        return sums

    sums = block_sums(cutoffs=None)
    kept_sums = sums
    top_k = float(params.top_k) if 0 < params.top_k < width else None
    top_p = float(params.top_p) if params.top_p < 1 else None
    cutoffs = None
    if params.temperature and (top_k or top_p):
        cutoffs = logits.new_empty(rows, dtype=torch.int32)
        constants = shape | block_counts | settings_for(CUTOFF_LAUNCH, width) | {"BITS": KEY_BITS[logits.dtype]}
        launch(cutoff_kernel, (rows,), logits, stride, maxima, cutoffs, scale, top_k, top_p, **constants)
        kept_sums = block_sums(cutoffs)
    tokens = logits.new_empty(rows, dtype=torch.long)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    launch(
        draw_kernel, (rows,), logits, stride, maxima, sums, kept_sums, cutoffs,
        uniforms if params.temperature else None, tokens, logprobs, scale, **shape, **block_counts, **settings,
    )  # fmt: skip
    return tokens, logprobs
