# mypy: allow-untyped-defs
"""FlashAttention 2 (Dao, 2023, arXiv:2307.08691) over a pack, in Triton. `flash_torch` is its twin and documents it.

The pack is cut into blocks of tokens with no regard to its documents, so short ones waste little. Each token is paired
with one range of tokens, from `Documents.ranges`, which covers documents, causality and the window alike. A program
owns one block of one head, and steps through the union of its tokens' ranges. It masks only the steps that do not lie
inside all of them.

Backward is one kernel for q, and one for k and v. So each gradient has one writer, and repeats bit for bit.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.attention.tiles import TMA_BYTES, Tiles, block_width, tiles_for
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.launch import launch
from stillhouse.kernels.triton_math import store_rounded

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # a running maximum starts here: from -inf, a step that is all masked would give NaN
ALIGNMENT = tl.constexpr(4)  # tokens. TMA reads their fp32 statistics only from multiples of 16 bytes
RUN_TIME_COUNTS = ["query_count", "key_count"]


@triton.jit
def _load(source, start, head, tokens, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Returns `[ROWS, WIDTH]` of one head, from token `start` on. Tokens beyond the pack are 0.

    So are features beyond the head, but TMA reads the next head's. Those only ever meet the zeros of the owned block.
    """
    if isinstance(source, tl.tensor_descriptor):
        block = source.load([start, head * DIM])
    else:
        base, stride = source
        rows = tl.arange(0, ROWS)[:, None]
        features = tl.arange(0, WIDTH)[None, :]
        corner = base + start.to(tl.int64) * stride + head * DIM
        block = tl.load(corner + (rows * stride + features), (rows < tokens - start) & (features < DIM), 0.0)
    return block


@triton.jit
def _store(target, block, start, head, tokens, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Writes `block` to one head of a contiguous `[tokens, HEADS, DIM]`, from token `start` on."""
    rows = start.to(tl.int64) + tl.arange(0, block.shape[0])[:, None]
    features = tl.arange(0, block.shape[1])[None, :]
    store_rounded(target + (rows * HEADS + head) * DIM + features, block, (rows < tokens) & (features < DIM))


@triton.jit
def _statistics_of(statistics, head, tokens):
    """Returns a pointer to one head's row of `[heads, tokens]`, whose rows are padded to `ALIGNMENT`."""
    return statistics + head.to(tl.int64) * (tl.cdiv(tokens, ALIGNMENT) * ALIGNMENT)


@triton.jit
def _load_statistics(source, start, head, tokens, COLUMNS: tl.constexpr):
    """Returns `[1, COLUMNS]` of one head's statistics, from token `start` on."""
    if isinstance(source, tl.tensor_descriptor):
        row = source.load([head, start])
    else:
        columns = start + tl.arange(0, COLUMNS)[None, :]
        row = tl.load(_statistics_of(source, head, tokens) + columns, columns < tokens, 0.0)
    return row


@triton.jit
def _range_of(token, bounds, tokens):
    """Returns the start and the stop of the tokens that `token` is paired with. Neither falls as `token` rises."""
    token = tl.minimum(token, tokens - 1)
    return tl.load(bounds + 2 * token), tl.load(bounds + 2 * token + 1)


@triton.jit
def _plan_steps(start, bounds, tokens, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Returns the first token of the block's steps, their number, and what `_mask` needs to know of its ranges."""
    starts, stops = _range_of(start + tl.arange(0, BLOCK), bounds, tokens)
    union_start, common_stop = _range_of(start, bounds, tokens)
    common_start, union_stop = _range_of(start + BLOCK - 1, bounds, tokens)
    first = union_start // ALIGNMENT * ALIGNMENT
    # There is always a step. A compiler that does not know it makes Hopper's matmuls wait for each other.
    steps = tl.maximum(tl.cdiv(union_stop - first, STEP), 1)
    return first, steps, (starts, stops, common_start, common_stop)


@triton.jit
def _mask(pairs, fill, step_start, ranges):
    """Returns `pairs`, `[BLOCK, STEP]`, with `fill` wherever the column is outside the row's range."""
    starts, stops, common_start, common_stop = ranges
    if (step_start < common_start) | (step_start + pairs.shape[1] > common_stop):
        columns = tl.arange(0, pairs.shape[1])[None, :]
        is_inside = (columns >= (starts - step_start)[:, None]) & (columns < (stops - step_start)[:, None])
        pairs = tl.where(is_inside, pairs, fill)
    return pairs


@triton.jit
def _scores(left, right, SCALE: tl.constexpr, CAP: tl.constexpr):
    """Returns the scores of two blocks, divided by `CAP` if there is one, or else by `SCALE`."""
    scores = tl.dot(left, tl.trans(right), input_precision="ieee")
    if CAP > 0:
        scores = 1.0 - 2.0 / (1.0 + tl.exp2(scores * (2.0 * LOG2_E * SCALE / CAP)))  # tanh
    return scores


@triton.jit
def _grad_scores(weights, grad_weights, deltas, scores, CAP: tl.constexpr):
    """Returns the gradient of the scaled q · k, through the softmax and the soft cap."""
    grad = weights * (grad_weights - deltas)
    if CAP > 0:
        grad *= 1.0 - scores * scores
    return grad


@triton.jit
def _own_queries(HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns this program's head and first token.

    Programs start from the end of the pack. A document's last queries have the most work, and its first fill the gaps.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    return program % HEADS, program // HEADS * BLOCK


@triton.jit(do_not_specialize=RUN_TIME_COUNTS)
def attention_forward_kernel(
    bounds, out, log_sums, q, k, v, sinks, query_count, key_count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, TO_LOG2: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, start = _own_queries(HEADS, BLOCK)
    queries = _load(q, start, head, query_count, BLOCK, DIM, WIDTH)
    first_key, steps, ranges = _plan_steps(start, bounds, query_count, BLOCK, STEP)

    # Online softmax: both sums are relative to the running maximum. A sink is a first key with no value.
    row_max = tl.full((BLOCK,), LOWEST, tl.float32)
    row_sum = tl.zeros((BLOCK,), tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + head).to(tl.float32) * LOG2_E)
        row_sum += 1.0
    accumulator = tl.zeros((BLOCK, VALUE_WIDTH), tl.float32)
    for step in range(steps):
        key_start = first_key + step * STEP
        keys = _load(k, key_start, head // GROUP, key_count, STEP, DIM, WIDTH)
        scores = _mask(_scores(queries, keys, SCALE, CAP), float("-inf"), key_start, ranges)  # [BLOCK, STEP]
        new_max = tl.maximum(row_max, tl.max(scores, 1) * TO_LOG2)
        weights = tl.exp2(scores * TO_LOG2 - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        values = _load(v, key_start, head // GROUP, key_count, STEP, VALUE_DIM, VALUE_WIDTH)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None], input_precision="ieee")

    _store(out, accumulator * (1.0 / row_sum)[:, None], start, head, query_count, HEADS, VALUE_DIM)
    rows = start + tl.arange(0, BLOCK)
    tl.store(_statistics_of(log_sums, head, query_count) + rows, row_max + tl.log2(row_sum), rows < query_count)


@triton.jit(do_not_specialize=RUN_TIME_COUNTS)
def attention_grad_q_kernel(
    bounds, grad_q, deltas, grad, q, k, v, out, log_sums, query_count, key_count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, TO_LOG2: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of a block of queries, and `deltas` for the next kernel."""
    head, start = _own_queries(HEADS, BLOCK)
    queries = _load(q, start, head, query_count, BLOCK, DIM, WIDTH)
    grads = _load(grad, start, head, query_count, BLOCK, VALUE_DIM, VALUE_WIDTH)
    outs = _load(out, start, head, query_count, BLOCK, VALUE_DIM, VALUE_WIDTH)
    rows = start + tl.arange(0, BLOCK)
    log_sum = tl.load(_statistics_of(log_sums, head, query_count) + rows, rows < query_count, 0.0)
    delta = tl.sum(grads.to(tl.float32) * outs.to(tl.float32), 1)
    tl.store(_statistics_of(deltas, head, query_count) + rows, delta, rows < query_count)
    first_key, steps, ranges = _plan_steps(start, bounds, query_count, BLOCK, STEP)

    accumulator = tl.zeros((BLOCK, WIDTH), tl.float32)
    for step in range(steps):
        key_start = first_key + step * STEP
        keys = _load(k, key_start, head // GROUP, key_count, STEP, DIM, WIDTH)
        values = _load(v, key_start, head // GROUP, key_count, STEP, VALUE_DIM, VALUE_WIDTH)
        scores = _scores(queries, keys, SCALE, CAP)  # [BLOCK, STEP]
        grad_weights = tl.dot(grads, tl.trans(values), input_precision="ieee")
        weights = _mask(tl.exp2(scores * TO_LOG2 - log_sum[:, None]), 0.0, key_start, ranges)
        grad_scores = _grad_scores(weights, grad_weights, delta[:, None], scores, CAP)
        accumulator = tl.dot(grad_scores.to(keys.dtype), keys, accumulator, input_precision="ieee")

    _store(grad_q, accumulator * SCALE, start, head, query_count, HEADS, DIM)


@triton.jit(do_not_specialize=RUN_TIME_COUNTS)
def attention_grad_kv_kernel(
    bounds, grad_k, grad_v, grad, q, k, v, log_sums, deltas, query_count, key_count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, TO_LOG2: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of a block of keys and values, stepping through the queries that read them.

    Either gradient may be None. The compiler then drops all that only it needs.
    """
    KV_HEADS: tl.constexpr = HEADS // GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    start = tl.program_id(0) // KV_HEADS * BLOCK
    keys = _load(k, start, kv_head, key_count, BLOCK, DIM, WIDTH)
    values = _load(v, start, kv_head, key_count, BLOCK, VALUE_DIM, VALUE_WIDTH)
    first_query, steps, ranges = _plan_steps(start, bounds, key_count, BLOCK, STEP)

    key_accumulator = tl.zeros((BLOCK, WIDTH), tl.float32)
    value_accumulator = tl.zeros((BLOCK, VALUE_WIDTH), tl.float32)
    for index in range(steps * GROUP):
        head = kv_head * GROUP + index % GROUP
        query_start = first_query + index // GROUP * STEP
        queries = _load(q, query_start, head, query_count, STEP, DIM, WIDTH)
        grads = _load(grad, query_start, head, query_count, STEP, VALUE_DIM, VALUE_WIDTH)
        scores = _scores(keys, queries, SCALE, CAP)  # [BLOCK, STEP]: a row for each key
        log_sum = _load_statistics(log_sums, query_start, head, query_count, STEP)
        weights = _mask(tl.exp2(scores * TO_LOG2 - log_sum), 0.0, query_start, ranges)
        grad_weights = tl.dot(values, tl.trans(grads), input_precision="ieee")
        delta = _load_statistics(deltas, query_start, head, query_count, STEP)
        value_accumulator = tl.dot(weights.to(grads.dtype), grads, value_accumulator, input_precision="ieee")
        grad_scores = _grad_scores(weights, grad_weights, delta, scores, CAP)
        key_accumulator = tl.dot(grad_scores.to(queries.dtype), queries, key_accumulator, input_precision="ieee")

    if grad_k is not None:
        _store(grad_k, key_accumulator * SCALE, start, kv_head, key_count, KV_HEADS, DIM)
    if grad_v is not None:
        _store(grad_v, value_accumulator, start, kv_head, key_count, KV_HEADS, VALUE_DIM)


def _source(heads: Tensor, block_tokens: int, tma: bool) -> Any:
    """Returns what `_load` takes. Heads that are a slice of more heads are not copied."""
    rows = heads.flatten(1)
    is_aligned = all(count * rows.itemsize % TMA_BYTES == 0 for count in (rows.storage_offset(), rows.stride(0)))
    if rows.stride(1) != 1 or (tma and not is_aligned):
        rows = rows.clone(memory_format=torch.contiguous_format)
    # With two axes, a block stays in shared memory. One that is reshaped would stay in registers, where ptxas 12.8 can
    # overwrite it with the weights.
    return TensorDescriptor.from_tensor(rows, [block_tokens, block_width(heads)]) if tma else (rows, rows.stride(0))


def _owned(heads: Tensor, tiles: Tiles) -> Any:
    return _source(heads, tiles.block, tiles.tma and heads.shape[2] == block_width(heads))


def _stepped(heads: Tensor, tiles: Tiles) -> Any:
    return _source(heads, tiles.step, tiles.tma)


def _stepped_statistics(statistics: Tensor, tiles: Tiles) -> Any:
    return TensorDescriptor.from_tensor(statistics, [1, tiles.step]) if tiles.tma else statistics


def _new_statistics(q: Tensor) -> Tensor:
    """Returns an empty `[heads, tokens]` in fp32, in the layout of `_statistics_of`."""
    tokens, heads, _ = q.shape
    padded_tokens = tokens + -tokens % ALIGNMENT.value
    return q.new_empty(heads, padded_tokens, dtype=torch.float32)[:, :tokens]


def _grid(owned: Tensor, tiles: Tiles) -> tuple[int]:
    tokens, heads, _ = owned.shape
    return (triton.cdiv(tokens, tiles.block) * heads,)


def _settings(q: Tensor, v: Tensor, scores: ScoreSettings, tiles: Tiles) -> dict[str, Any]:
    """Returns the arguments that all three kernels take."""
    return {
        "query_count": len(q),
        "key_count": len(v),
        "HEADS": q.shape[1],
        "GROUP": q.shape[1] // v.shape[1],
        "DIM": q.shape[2],
        "VALUE_DIM": v.shape[2],
        "WIDTH": block_width(q),
        "VALUE_WIDTH": block_width(v),
        "SCALE": float(scores.scale),
        "CAP": float(scores.softcap or 0),
        "TO_LOG2": (scores.softcap or scores.scale) * LOG2_E.value,  # from the result of `_scores` to a power of 2
        "BLOCK": tiles.block,
        "STEP": tiles.step,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    log_sums = _new_statistics(q)
    tiles = tiles_for(q, v, scores).forward
    launch(
        attention_forward_kernel, _grid(q, tiles), documents.ranges(scores.window, of_keys=False), out, log_sums,
        _owned(q, tiles), _stepped(k, tiles), _stepped(v, tiles), scores.sinks,
        **_settings(q, v, scores, tiles),
    )  # fmt: skip
    return out, log_sums


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    documents: Documents,
    scores: ScoreSettings,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad = grad.contiguous()
    grad_q, grad_k, grad_v = (heads.new_empty(heads.shape) for heads in (q, k, v))
    deltas = _new_statistics(q)
    by_kernel = tiles_for(q, v, scores)
    tiles = by_kernel.grad_q
    launch(
        attention_grad_q_kernel, _grid(q, tiles), documents.ranges(scores.window, of_keys=False), grad_q, deltas,
        _owned(grad, tiles), _owned(q, tiles), _stepped(k, tiles), _stepped(v, tiles),
        _owned(out, tiles), log_sums, **_settings(q, v, scores, tiles),
    )  # fmt: skip

    def write_key_gradients(grad_k: Tensor | None, grad_v: Tensor | None, tiles: Tiles) -> None:
        launch(
            attention_grad_kv_kernel, _grid(k, tiles), documents.ranges(scores.window, of_keys=True), grad_k, grad_v,
            _stepped(grad, tiles), _stepped(q, tiles), _owned(k, tiles), _owned(v, tiles),
            _stepped_statistics(log_sums, tiles), _stepped_statistics(deltas, tiles),
            **_settings(q, v, scores, tiles),
        )  # fmt: skip

    if by_kernel.grad_v is None:
        write_key_gradients(grad_k, grad_v, by_kernel.grad_k)
    else:
        write_key_gradients(grad_k, None, by_kernel.grad_k)
        write_key_gradients(None, grad_v, by_kernel.grad_v)
    return grad_q, grad_k, grad_v, deltas
