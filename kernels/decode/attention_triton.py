# mypy: allow-untyped-defs
"""One decode step's attention over a paged KV cache, in Triton. `attention_torch` is its twin and documents it.

One program takes all query heads of one KV head of one row, and reads that row's own tokens and no others.
Where that would leave the GPU idle, or a row is long, several programs split its keys and a second kernel
merges their results (Flash-Decoding; Dao et al., 2023).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.decode.attention_torch import DecodeRows
from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.triton_math import load_fp32, soft_cap, store_rounded

# By the bytes of one head. A block of keys is at most 16 KiB, so that several programs fit in an SM's shared memory.
LAUNCH: dict[float, dict[str, int]] = {
    256: {"BLOCK_KEYS": 64, "num_warps": 4, "num_stages": 3},
    512: {"BLOCK_KEYS": 32, "num_warps": 8, "num_stages": 3},
    math.inf: {"BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 2},
}
BUSY_PROGRAMS = 512  # about four for each SM of an H100
MIN_SPLIT_KEYS = 128  # fewer would not repay the merge
MAX_SPLIT_KEYS = 4096  # more would keep a large batch waiting for its longest row
MAX_SPLITS = 32
MIN_DOT_SIDE = 16
# A latent is several times as wide as a head, so a program takes only some heads, and few tokens at a time.
LATENT_LAUNCH = {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 2}


@triton.jit
def _split_bounds(oldest, position, BLOCK_KEYS: tl.constexpr, MIN_KEYS: tl.constexpr):
    """Returns this program's part of the tokens from `oldest` to `position`. Later splits of a short row get none."""
    split_keys = tl.maximum(tl.cdiv(position - oldest, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS, MIN_KEYS)
    start = oldest + tl.program_id(2) * split_keys
    return start, tl.minimum(start + split_keys, position)


@triton.jit
def _add_block(row_max, row_sum, accumulator, scores, values):
    """Adds a block to an online softmax (Milakov and Gimelshein, 2018, arXiv:1805.02867), relative to its max."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    rescale = tl.exp(row_max - new_max)
    weights = tl.exp(scores - new_max[:, None])
    accumulator *= rescale[:, None]
    accumulator = tl.dot(weights.to(values.dtype), values, accumulator, input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), accumulator


@triton.jit
def _store_split(out, log_sums, heads, is_head, row_max, row_sum, accumulator, features, DIM: tl.constexpr):
    """Writes this split's result for `heads`, which count over all rows."""
    # A sum is at least 1, or else the split is empty: then its log-sum is -inf, and the merge reads nothing of it.
    has_keys = is_head & (row_sum != 0)
    row_sum = tl.maximum(row_sum, 1.0)
    part = heads * tl.num_programs(2) + tl.program_id(2)
    is_written = has_keys[:, None] & (features < DIM)
    store_rounded(out + part[:, None] * DIM + features, accumulator / row_sum[:, None], is_written)
    if log_sums is not None:
        tl.store(log_sums + part, row_max + tl.log(row_sum), is_head)


@triton.jit(do_not_specialize=["table_stride"])
def decode_attention_kernel(
    q, q_stride, k, k_stride, v, v_stride, cached_keys, cached_values, page_table, table_stride, slots, positions,
    sinks, out, log_sums, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr, MIN_KEYS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)  # the fastest axis: the heads of one token are neighbours in memory
    row = tl.program_id(1).to(tl.int64)
    position = tl.load(positions + row).to(tl.int32)
    row_pages = page_table + tl.load(slots + row) * table_stride

    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    start, stop = _split_bounds(oldest, position, BLOCK_KEYS, MIN_KEYS)

    group = tl.arange(0, BLOCK_GROUP)
    heads = kv_head * GROUP + group
    features = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = features < DIM
    in_group = (group < GROUP)[:, None] & in_head
    kv_features = kv_head * DIM + features
    queries = tl.load(q + row * q_stride + heads[:, None] * DIM + features, in_group, 0.0)  # [group, features]

    # The first split stores the new token and starts from it. No program reads that page in this launch.
    is_first = tl.program_id(2) == 0
    new_key = tl.load(k + row * k_stride + kv_features, in_head, 0.0)
    new_value = tl.load(v + row * v_stride + kv_features, in_head, 0.0)
    if is_first:
        new_offsets = tl.load(row_pages + position).to(tl.int64) * (KV_HEADS * DIM) + kv_features
        tl.store(cached_keys + new_offsets, new_key, in_head)
        tl.store(cached_values + new_offsets, new_value, in_head)
    new_score = soft_cap(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scale, CAP)
    accumulator = tl.zeros((BLOCK_GROUP, BLOCK_DIM), tl.float32)
    accumulator += tl.where(is_first, new_value.to(tl.float32), 0.0)
    if sinks is not None:
        # The sink has no value, so it and the new token are as one key with their joint weight and a scaled value.
        sink = load_fp32(sinks + heads, group < GROUP)
        accumulator *= tl.sigmoid(new_score - sink)[:, None]
        new_score = tl.maximum(new_score, sink) + tl.log(1.0 + tl.exp(-tl.abs(new_score - sink)))
    row_max = tl.where(is_first, new_score, float("-inf"))  # [BLOCK_GROUP]
    row_sum = tl.zeros((BLOCK_GROUP,), tl.float32) + tl.where(is_first, 1.0, 0.0)

    for block_start in range(start, stop, BLOCK_KEYS):
        tokens = block_start + tl.arange(0, BLOCK_KEYS)
        is_token = tokens < stop
        pages = tl.load(row_pages + tokens, is_token, 0).to(tl.int64)
        offsets = pages[:, None] * (KV_HEADS * DIM) + kv_features
        keys = tl.load(cached_keys + offsets, is_token[:, None] & in_head, 0.0)
        scores = soft_cap(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, CAP)
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        values = tl.load(cached_values + offsets, is_token[:, None] & in_head, 0.0)
        row_max, row_sum, accumulator = _add_block(row_max, row_sum, accumulator, scores, values)

    all_heads = row * (KV_HEADS * GROUP) + heads
    _store_split(out, log_sums, all_heads, group < GROUP, row_max, row_sum, accumulator, features, DIM)


@triton.jit(do_not_specialize=["table_stride"])
def decode_latent_kernel(
    q, cached, page_table, table_stride, slots, positions, out, log_sums, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_REST: tl.constexpr, BLOCK_KEYS: tl.constexpr, MIN_KEYS: tl.constexpr,
):  # fmt: skip
    """Attends over cached latents, with the new token's. Each is read once, in two parts: the value, and the rest."""
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    row = tl.program_id(1).to(tl.int64)
    row_pages = page_table + tl.load(slots + row) * table_stride
    start, stop = _split_bounds(0, tl.load(positions + row).to(tl.int32) + 1, BLOCK_KEYS, MIN_KEYS)

    is_head = heads < HEADS
    all_heads = row * HEADS + heads
    features = tl.arange(0, BLOCK_DIM)[None, :]
    rest = DIM + tl.arange(0, BLOCK_REST)[None, :]
    queries = tl.load(q + all_heads[:, None] * WIDTH + features, is_head[:, None] & (features < DIM), 0.0)
    rest_queries = tl.load(q + all_heads[:, None] * WIDTH + rest, is_head[:, None] & (rest < WIDTH), 0.0)

    row_max = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    accumulator = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32)
    for block_start in range(start, stop, BLOCK_KEYS):
        tokens = block_start + tl.arange(0, BLOCK_KEYS)
        is_token = tokens < stop
        latents = cached + tl.load(row_pages + tokens, is_token, 0).to(tl.int64)[:, None] * WIDTH
        values = tl.load(latents + features, is_token[:, None] & (features < DIM), 0.0)
        rest_keys = tl.load(latents + rest, is_token[:, None] & (rest < WIDTH), 0.0)
        scores = tl.dot(queries, tl.trans(values), input_precision="ieee")
        scores = tl.dot(rest_queries, tl.trans(rest_keys), scores, input_precision="ieee")
        scores = tl.where(is_token[None, :], scores * scale, float("-inf"))
        row_max, row_sum, accumulator = _add_block(row_max, row_sum, accumulator, scores, values)

    _store_split(out, log_sums, all_heads, is_head, row_max, row_sum, accumulator, features, DIM)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    parts, log_sums, out, splits, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """Averages the splits' results for one head, each weighted by its share of the softmax's denominator."""
    head = tl.program_id(0).to(tl.int64)  # over all rows
    split = tl.arange(0, BLOCK_SPLITS)
    features = tl.arange(0, BLOCK_DIM)
    part = head * splits + split
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    is_written = (log_sum != float("-inf"))[:, None] & (features < DIM)[None, :]
    values = load_fp32(parts + part[:, None] * DIM + features[None, :], is_written)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    store_rounded(out + head * DIM + features, merged, features < DIM)


def count_splits(programs: int, longest: int) -> int:
    """Returns the number of programs that share a row's keys, if there would be `programs` without splitting."""
    wanted = max(BUSY_PROGRAMS // programs, triton.cdiv(longest, MAX_SPLIT_KEYS))
    return min(wanted, triton.cdiv(longest, MIN_SPLIT_KEYS), MAX_SPLITS)


def _block_side(size: int) -> int:
    return max(triton.next_power_of_2(size), MIN_DOT_SIDE)


def _split_results(out: Tensor, splits: int) -> tuple[Tensor, Tensor | None]:
    """Returns where the splits write their results and their log-sums. A single one writes straight to `out`."""
    if splits == 1:
        return out, None
    num_rows, heads, dim = out.shape
    parts = out.new_empty(num_rows, heads, splits, dim, dtype=torch.float32)
    return parts, out.new_empty(num_rows, heads, splits, dtype=torch.float32)


def _merge_splits(parts: Tensor, log_sums: Tensor | None, out: Tensor) -> Tensor:
    if log_sums is not None:
        num_rows, heads, splits, dim = parts.shape
        launch(
            merge_splits_kernel, (num_rows * heads,), parts, log_sums, out, splits,
            DIM=dim, BLOCK_DIM=_block_side(dim), BLOCK_SPLITS=MAX_SPLITS,
        )  # fmt: skip
    return out


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cached_keys: Tensor,
    cached_values: Tensor,
    rows: DecodeRows,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    num_rows, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    most_keys = min(rows.longest, window or rows.longest)
    splits = count_splits(num_rows * kv_heads, most_keys)
    out = q.new_empty(num_rows, heads, head_dim)
    parts, log_sums = _split_results(out, splits)
    block_dim = _block_side(head_dim)
    launch(
        decode_attention_kernel, (kv_heads, num_rows, splits),
        q, q.stride(0), k, k.stride(0), v, v.stride(0), cached_keys, cached_values,
        rows.page_table, rows.page_table.stride(0), rows.slots, rows.positions, sinks, parts, log_sums, float(scale),
        GROUP=heads // kv_heads, KV_HEADS=kv_heads, DIM=head_dim, WINDOW=window or 0, CAP=float(softcap or 0),
        BLOCK_GROUP=_block_side(heads // kv_heads), BLOCK_DIM=block_dim,
        MIN_KEYS=MIN_SPLIT_KEYS, **settings_for(LAUNCH, block_dim * q.itemsize),
    )  # fmt: skip
    return _merge_splits(parts, log_sums, out)


def attend_latent(q: Tensor, latent: Tensor, cached: Tensor, rows: DecodeRows, value_dim: int, scale: float) -> Tensor:
    num_rows, heads, width = q.shape
    cached.index_copy_(0, rows.page_table[rows.slots, rows.positions].long(), latent)
    head_blocks = triton.cdiv(heads, LATENT_LAUNCH["BLOCK_HEADS"])
    splits = count_splits(num_rows * head_blocks, rows.longest)
    out = q.new_empty(num_rows, heads, value_dim)
    parts, log_sums = _split_results(out, splits)
    launch(
        decode_latent_kernel, (head_blocks, num_rows, splits),
        q.contiguous(), cached, rows.page_table, rows.page_table.stride(0), rows.slots, rows.positions,
        parts, log_sums, float(scale),
        HEADS=heads, WIDTH=width, DIM=value_dim, BLOCK_DIM=_block_side(value_dim),
        BLOCK_REST=_block_side(width - value_dim), MIN_KEYS=MIN_SPLIT_KEYS, **LATENT_LAUNCH,
    )  # fmt: skip
    return _merge_splits(parts, log_sums, out)
