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


@triton.jit(do_not_specialize=["table_stride"])
def decode_attention_kernel(
    q, q_stride, k, k_stride, v, v_stride, cached_keys, cached_values, page_table, table_stride, slots, positions,
    out, log_sums, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr, MIN_KEYS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)  # the fastest axis: the heads of one token are neighbours in memory
    row = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    position = tl.load(positions + row).to(tl.int32)
    row_pages = page_table + tl.load(slots + row) * table_stride

    # This program's part of the earlier tokens. A short row leaves the later splits nothing.
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    split_keys = tl.maximum(tl.cdiv(position - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS, MIN_KEYS)
    start = oldest + split * split_keys
    stop = tl.minimum(start + split_keys, position)

    group = tl.arange(0, BLOCK_GROUP)
    heads = kv_head * GROUP + group
    features = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = features < DIM
    in_group = (group < GROUP)[:, None] & in_head
    kv_features = kv_head * DIM + features
    queries = tl.load(q + row * q_stride + heads[:, None] * DIM + features, in_group, 0.0)

    # The first split stores the new token and starts from it. No program reads that page in this launch.
    is_first = split == 0
    new_key = tl.load(k + row * k_stride + kv_features, in_head, 0.0)
    new_value = tl.load(v + row * v_stride + kv_features, in_head, 0.0)
    if is_first:
        new_at = tl.load(row_pages + position).to(tl.int64) * (KV_HEADS * DIM) + kv_features
        tl.store(cached_keys + new_at, new_key, in_head)
        tl.store(cached_values + new_at, new_value, in_head)
    new_score = soft_cap(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scale, CAP)
    row_max = tl.where(is_first, new_score, float("-inf"))  # [BLOCK_GROUP]
    row_sum = tl.zeros((BLOCK_GROUP,), tl.float32) + tl.where(is_first, 1.0, 0.0)
    total = tl.zeros((BLOCK_GROUP, BLOCK_DIM), tl.float32) + tl.where(is_first, new_value.to(tl.float32), 0.0)

    for first in range(start, stop, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        is_token = tokens < stop
        pages = tl.load(row_pages + tokens, is_token, 0).to(tl.int64)
        at = pages[:, None] * (KV_HEADS * DIM) + kv_features
        keys = tl.load(cached_keys + at, is_token[:, None] & in_head, 0.0)
        scores = soft_cap(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, CAP)
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp(row_max - new_max)
        weights = tl.exp(scores - new_max[:, None])
        values = tl.load(cached_values + at, is_token[:, None] & in_head, 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * rescale[:, None], input_precision="ieee")
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max

    # A sum is at least 1, or else the split is empty: then its log-sum is -inf, and the merge reads nothing of it.
    has_keys = (row_sum != 0)[:, None]
    row_sum = tl.maximum(row_sum, 1.0)
    part = (row * (KV_HEADS * GROUP) + heads) * splits + split
    store_rounded(out + part[:, None] * DIM + features, total / row_sum[:, None], in_group & has_keys)
    if log_sums is not None:
        tl.store(log_sums + part, row_max + tl.log(row_sum), group < GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    parts, log_sums, out, splits, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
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
    wanted = max(BUSY_PROGRAMS // programs, triton.cdiv(longest, MAX_SPLIT_KEYS))
    return min(wanted, triton.cdiv(longest, MIN_SPLIT_KEYS), MAX_SPLITS)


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
) -> Tensor:
    count, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    splits = count_splits(count * kv_heads, min(rows.longest, window or rows.longest))
    out = q.new_empty(count, heads, head_dim)
    parts = out
    log_sums = None
    if splits > 1:
        parts = q.new_empty(count, heads, splits, head_dim, dtype=torch.float32)
        log_sums = q.new_empty(count, heads, splits, dtype=torch.float32)
    block_dim = max(triton.next_power_of_2(head_dim), MIN_DOT_SIDE)
    launch(
        decode_attention_kernel, (kv_heads, count, splits),
        q, q.stride(0), k, k.stride(0), v, v.stride(0), cached_keys, cached_values,
        rows.page_table, rows.page_table.stride(0), rows.slots, rows.positions, parts, log_sums, float(scale),
        GROUP=heads // kv_heads, KV_HEADS=kv_heads, DIM=head_dim, WINDOW=window or 0, CAP=float(softcap or 0),
        BLOCK_GROUP=max(triton.next_power_of_2(heads // kv_heads), MIN_DOT_SIDE), BLOCK_DIM=block_dim,
        MIN_KEYS=MIN_SPLIT_KEYS, **settings_for(LAUNCH, block_dim * q.itemsize),
    )  # fmt: skip
    if splits > 1:
        shape = {"DIM": head_dim, "BLOCK_DIM": block_dim, "BLOCK_SPLITS": MAX_SPLITS}
        launch(merge_splits_kernel, (count * heads,), parts, log_sums, out, splits, **shape)
    return out
