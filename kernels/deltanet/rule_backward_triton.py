# mypy: allow-untyped-defs
"""The kernels of the delta rule's backward pass. `rule_triton` launches them, and `rule_torch` has the formulas."""

import triton
import triton.language as tl

from stillhouse.kernels.deltanet.rule_forward_triton import own_part, scan_program
from stillhouse.kernels.deltanet.rule_tiles import (
    CHUNK,
    K_READ,
    K_SCALE,
    K_WRITE,
    LOG_TOTAL,
    Q_READ,
    Q_SCALE,
    chunk_program,
    exp_where,
    is_visible,
    load_by_head,
    load_factor,
    load_matrix,
    load_positions,
    load_rows,
    load_tokens,
    pair_factors,
    rows_program,
    store_matrix,
    store_tokens,
    sum_earlier,
    sum_later,
    token_tile,
)
from stillhouse.kernels.triton_math import load_fp32

# The rows of the table of terms, `[chunks, heads, TERMS, CHUNK]` in fp32: each token's parts of `x . grad_x`.
READS = tl.constexpr(0)
WRITES = tl.constexpr(1)
STATE_WRITES = tl.constexpr(2)  # the part of WRITES that later chunks read
TERMS = tl.constexpr(3)


@triton.jit(do_not_specialize=["tokens"])
def rule_backward_scan_kernel(
    grad, q, k, factors, solver, scores, cu_seqlens, grad_v, grad_states, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Takes the gradient of some rows of one head's state back through the chunks of one document.

    For each chunk it stores the gradient of the state that the chunk leaves.
    """
    _, start, end, head, values = scan_program(cu_seqlens, HEADS, VALUE_SIZE, ROWS)
    dtype = q.dtype.element_ty
    key_head = head // (HEADS // KEY_HEADS)
    rows = tl.arange(0, CHUNK)
    columns = rows[None, :]
    keys = tl.arange(0, KEY_BLOCK)
    grad_state = tl.zeros((ROWS, KEY_BLOCK), tl.float32)
    last_chunk = (end - 1) // CHUNK
    for step in tl.range(last_chunk - start // CHUNK + 1, num_stages=STAGES):
        chunk = (last_chunk - step).to(tl.int64)
        index = chunk * HEADS + head
        is_own, carry = own_part(factors, chunk, head, start, end, HEADS)
        rounded_grad_state = grad_state.to(dtype)
        if end >= tl.minimum((chunk + 1) * CHUNK, tokens):  # the chunk's last token is this document's
            store_matrix(grad_states, rounded_grad_state, index, values, keys, VALUE_SIZE, KEY_SIZE)

        k_tile = load_tokens(k, chunk, key_head, rows[:, None], is_own[:, None], keys[None, :], KEY_HEADS, KEY_SIZE)
        grad_correction = tl.dot(rounded_grad_state, tl.trans(k_tile))
        grad_correction *= load_factor(factors, chunk, head, rows, K_WRITE, HEADS)
        grad_out = load_tokens(grad, chunk, head, columns, is_own[None, :], values[:, None], HEADS, VALUE_SIZE)
        grad_correction = tl.dot(grad_out, load_matrix(scores, index, rows, rows, CHUNK, CHUNK), grad_correction)
        grad_values = tl.dot(grad_correction.to(dtype), load_matrix(solver, index, rows, rows, CHUNK, CHUNK))
        store_tokens(grad_v, grad_values, chunk, head, columns, is_own[None, :], values[:, None], HEADS, VALUE_SIZE)

        grad_recalled = -grad_values * load_factor(factors, chunk, head, rows, K_READ, HEADS)
        grad_state = tl.dot(grad_recalled.to(dtype), k_tile, grad_state * carry)
        grad_read = grad_out * load_factor(factors, chunk, head, rows, Q_READ, HEADS)
        q_tile = load_tokens(q, chunk, key_head, rows[:, None], is_own[:, None], keys[None, :], KEY_HEADS, KEY_SIZE)
        grad_state = tl.dot(grad_read.to(dtype), q_tile, grad_state)


@triton.jit
def _term_row(terms, chunk, head, TERM: tl.constexpr, HEADS: tl.constexpr):
    return terms + ((chunk * HEADS + head) * TERMS + TERM) * CHUNK


@triton.jit
def _take_out_length(grad_x, x, inverse_length):
    """Returns the gradient less its part along `x`, whose length does not change the result, and `x . grad_x`."""
    along = tl.sum(grad_x * x, 1)
    return grad_x - x * (along * inverse_length * inverse_length)[:, None], along


@triton.jit(do_not_specialize=["tokens"])
def rule_reads_kernel(
    grad, grad_v, q, k, factors, corrections, states, positions, grad_q, grad_k, terms, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Stores one value head's gradient of some queries and keys, for what they read of the state and of the chunk.

    What a query reads is the output, and what a key reads is subtracted from its value.
    """
    chunk, head, rows = rows_program(HEADS, ROWS)
    key_head = head // (HEADS // KEY_HEADS)
    all_rows = tl.arange(0, CHUNK)
    keys = tl.arange(0, KEY_BLOCK)
    q_from_state = tl.zeros((ROWS, KEY_BLOCK), tl.float32)
    k_from_state = tl.zeros((ROWS, KEY_BLOCK), tl.float32)
    grad_qk = tl.zeros((ROWS, CHUNK), tl.float32)
    grad_kk = tl.zeros((ROWS, CHUNK), tl.float32)
    for first_value in range(0, VALUE_SIZE, STEP):
        values = first_value + tl.arange(0, STEP)
        grad_out = load_rows(grad, chunk, head, rows, values, tokens, HEADS, VALUE_SIZE)
        grad_values = load_rows(grad_v, chunk, head, rows, values, tokens, HEADS, VALUE_SIZE)
        state = load_matrix(states, chunk * HEADS + head, values, keys, VALUE_SIZE, KEY_SIZE)
        written = tl.trans(load_rows(corrections, chunk, head, all_rows, values, tokens, HEADS, VALUE_SIZE))
        q_from_state = tl.dot(grad_out, state, q_from_state)
        k_from_state = tl.dot(grad_values, state, k_from_state)
        grad_qk = tl.dot(grad_out, written, grad_qk)
        grad_kk = tl.dot(grad_values, written, grad_kk)

    readers = rows[:, None]
    writers = all_rows[None, :]
    is_real = chunk * CHUNK + readers < tokens
    grad_qk *= pair_factors(factors, positions, chunk, head, readers, writers, tokens, Q_SCALE, HEADS)
    grad_kk *= pair_factors(factors, positions, chunk, head, readers, writers, tokens, K_SCALE, HEADS)
    all_k = load_rows(k, chunk, key_head, all_rows, keys, tokens, KEY_HEADS, KEY_SIZE)
    q_from_state *= load_factor(factors, chunk, head, readers, Q_READ, HEADS)
    k_from_state *= load_factor(factors, chunk, head, readers, K_READ, HEADS)
    q_total = tl.dot(grad_qk.to(all_k.dtype), all_k, q_from_state)
    k_total = -tl.dot(grad_kk.to(all_k.dtype), all_k, k_from_state)

    q_rows = load_rows(q, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE)
    q_inverse_length = load_factor(factors, chunk, head, rows, Q_SCALE, HEADS) * KEY_SIZE**0.5
    result, query_reads = _take_out_length(q_total, q_rows, q_inverse_length)
    store_tokens(grad_q, result, chunk, head, readers, is_real, keys[None, :], HEADS, KEY_SIZE)
    k_rows = load_rows(k, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE)
    result, key_reads = _take_out_length(k_total, k_rows, load_factor(factors, chunk, head, rows, K_SCALE, HEADS))
    store_tokens(grad_k, result, chunk, head, readers, is_real, keys[None, :], HEADS, KEY_SIZE)
    tl.store(_term_row(terms, chunk, head, READS, HEADS) + rows, query_reads + key_reads)


@triton.jit(do_not_specialize=["tokens"])
def rule_writes_kernel(
    grad, grad_v, q, k, factors, corrections, grad_states, positions, grad_k, terms, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds to one value head's gradient of some keys, for what later chunks and this chunk read of their writes."""
    chunk, head, rows = rows_program(HEADS, ROWS)
    key_head = head // (HEADS // KEY_HEADS)
    all_rows = tl.arange(0, CHUNK)
    keys = tl.arange(0, KEY_BLOCK)
    to_state = tl.zeros((ROWS, KEY_BLOCK), tl.float32)
    grad_kq = tl.zeros((ROWS, CHUNK), tl.float32)
    grad_kk = tl.zeros((ROWS, CHUNK), tl.float32)
    for first_value in range(0, VALUE_SIZE, STEP):
        values = first_value + tl.arange(0, STEP)
        written = load_rows(corrections, chunk, head, rows, values, tokens, HEADS, VALUE_SIZE)
        grad_state = load_matrix(grad_states, chunk * HEADS + head, values, keys, VALUE_SIZE, KEY_SIZE)
        grad_out = load_rows(grad, chunk, head, all_rows, values, tokens, HEADS, VALUE_SIZE)
        grad_values = load_rows(grad_v, chunk, head, all_rows, values, tokens, HEADS, VALUE_SIZE)
        to_state = tl.dot(written, grad_state, to_state)
        grad_kq = tl.dot(written, tl.trans(grad_out), grad_kq)
        grad_kk = tl.dot(written, tl.trans(grad_values), grad_kk)

    writers = rows[:, None]
    readers = all_rows[None, :]
    grad_kq *= pair_factors(factors, positions, chunk, head, readers, writers, tokens, Q_SCALE, HEADS)
    all_q = load_rows(q, chunk, key_head, all_rows, keys, tokens, KEY_HEADS, KEY_SIZE)
    to_chunk = tl.dot(grad_kq.to(all_q.dtype), all_q)
    grad_kk *= -pair_factors(factors, positions, chunk, head, readers, writers, tokens, K_SCALE, HEADS)
    all_k = load_rows(k, chunk, key_head, all_rows, keys, tokens, KEY_HEADS, KEY_SIZE)
    to_chunk = tl.dot(grad_kk.to(all_k.dtype), all_k, to_chunk)
    reaches_end = is_visible(writers, CHUNK - 1, load_positions(positions, chunk, CHUNK - 1, tokens))
    to_state *= tl.where(reaches_end, load_factor(factors, chunk, head, writers, K_WRITE, HEADS), 0.0)

    k_rows = load_rows(k, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE)
    state_writes = tl.sum(to_state * k_rows, 1)
    total = to_state + to_chunk
    result, writes = _take_out_length(total, k_rows, load_factor(factors, chunk, head, rows, K_SCALE, HEADS))
    result += load_rows(grad_k, chunk, head, rows, keys, tokens, HEADS, KEY_SIZE)
    store_tokens(grad_k, result, chunk, head, writers, chunk * CHUNK + writers < tokens, keys[None, :], HEADS, KEY_SIZE)
    tl.store(_term_row(terms, chunk, head, WRITES, HEADS) + rows, writes)
    tl.store(_term_row(terms, chunk, head, STATE_WRITES, HEADS) + rows, state_writes)


@triton.jit(do_not_specialize=["tokens"])
def rule_gates_kernel(
    terms, factors, states, grad_states, beta_logit, positions, grad_log_decay, grad_beta_logit, tokens,
    HEADS: tl.constexpr, STATE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Turns the terms of one head of one chunk into the gradients of its decays and its betas."""
    chunk, head = chunk_program(HEADS)
    # Every decay of the chunk scales what it carries over of the state that it starts from.
    products = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, STATE_SIZE, BLOCK):
        elements = first + tl.arange(0, BLOCK)
        offsets = (chunk * HEADS + head) * STATE_SIZE + elements
        mask = elements < STATE_SIZE
        products += load_fp32(states + offsets, mask) * load_fp32(grad_states + offsets, mask)
    last: tl.constexpr = CHUNK - 1
    is_one_document = load_positions(positions, chunk, last, tokens) > last
    carry = exp_where(load_factor(factors, chunk, head, last, LOG_TOTAL, HEADS), is_one_document)
    from_carried = carry * tl.sum(products)

    rows = tl.arange(0, CHUNK)
    own_positions = load_positions(positions, chunk, rows, tokens)
    writes = tl.load(_term_row(terms, chunk, head, WRITES, HEADS) + rows)
    state_writes = tl.load(_term_row(terms, chunk, head, STATE_WRITES, HEADS) + rows)
    net_reads = tl.load(_term_row(terms, chunk, head, READS, HEADS) + rows) - (writes - state_writes)
    from_later = net_reads + sum_later(net_reads, own_positions)
    result = from_later + sum_earlier(state_writes, own_positions) + from_carried

    is_real = chunk * CHUNK + rows < tokens
    tl.store(token_tile(grad_log_decay, chunk, head, rows, 0, HEADS, 1), result, mask=is_real)
    logit = load_by_head(beta_logit, chunk, head, rows, tokens, HEADS)
    tl.store(token_tile(grad_beta_logit, chunk, head, rows, 0, HEADS, 1), writes * tl.sigmoid(-logit), mask=is_real)
