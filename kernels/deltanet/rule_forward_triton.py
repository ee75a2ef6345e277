# mypy: allow-untyped-defs
"""The kernels of the delta rule's forward pass. `rule_triton` launches them, and `rule_torch` has the formulas."""

import triton
import triton.language as tl

from stillhouse.kernels.deltanet import rule_torch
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
    factor_row,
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
)

LENGTH_EPS = tl.constexpr(rule_torch.LENGTH_EPS)
HALF = tl.constexpr(rule_torch.CHUNK // 2)
HALF_LEVELS = tl.constexpr(HALF.value.bit_length() - 1)  # how many times a block of 1 doubles to reach HALF


@triton.jit
def inverse_length(x):
    """Returns the factor that scales `x` to length 1 along its last axis."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + LENGTH_EPS)


@triton.jit(do_not_specialize=["tokens"])
def rule_factors_kernel(
    q, k, log_decay, positions, factors, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills in the table of factors for one head of one chunk."""
    chunk, head = chunk_program(HEADS)
    key_head = head // (HEADS // KEY_HEADS)
    rows = tl.arange(0, CHUNK)
    keys = tl.arange(0, KEY_BLOCK)
    q_scale = inverse_length(load_rows(q, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE)) * KEY_SIZE**-0.5
    k_scale = inverse_length(load_rows(k, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE))
    own_positions = load_positions(positions, chunk, rows, tokens)
    g = load_by_head(log_decay, chunk, head, rows, tokens, HEADS)
    log_total = g + sum_earlier(g, own_positions)
    read = exp_where(log_total, own_positions > rows)
    write = tl.exp(sum_later(g, own_positions))
    tl.store(factor_row(factors, chunk, head, LOG_TOTAL, HEADS) + rows, log_total)
    tl.store(factor_row(factors, chunk, head, Q_SCALE, HEADS) + rows, q_scale)
    tl.store(factor_row(factors, chunk, head, K_SCALE, HEADS) + rows, k_scale)
    tl.store(factor_row(factors, chunk, head, Q_READ, HEADS) + rows, read * q_scale)
    tl.store(factor_row(factors, chunk, head, K_READ, HEADS) + rows, read * k_scale)
    tl.store(factor_row(factors, chunk, head, K_WRITE, HEADS) + rows, write * k_scale)


@triton.jit(do_not_specialize=["tokens"])
def rule_pairs_kernel(
    q, k, beta_logit, positions, factors, scores, system, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Stores some rows of a chunk's scores `decay * (Q K.T)`, and of its system `beta * decay * (K K.T)`."""
    chunk, head, rows = rows_program(HEADS, ROWS)
    key_head = head // (HEADS // KEY_HEADS)
    all_rows = tl.arange(0, CHUNK)
    qk = tl.zeros((ROWS, CHUNK), tl.float32)
    kk = tl.zeros((ROWS, CHUNK), tl.float32)
    for first_key in range(0, KEY_SIZE, STEP):
        keys = first_key + tl.arange(0, STEP)
        all_k = tl.trans(load_rows(k, chunk, key_head, all_rows, keys, tokens, KEY_HEADS, KEY_SIZE))
        qk = tl.dot(load_rows(q, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE), all_k, qk)
        kk = tl.dot(load_rows(k, chunk, key_head, rows, keys, tokens, KEY_HEADS, KEY_SIZE), all_k, kk)
    qk *= pair_factors(factors, positions, chunk, head, rows[:, None], all_rows[None, :], tokens, Q_SCALE, HEADS)
    kk *= pair_factors(factors, positions, chunk, head, rows[:, None], all_rows[None, :], tokens, K_SCALE, HEADS)
    beta = tl.sigmoid(load_by_head(beta_logit, chunk, head, rows, tokens, HEADS))
    store_matrix(scores, qk, chunk * HEADS + head, rows, all_rows, CHUNK, CHUNK)
    store_matrix(system, beta[:, None] * kk, chunk * HEADS + head, rows, all_rows, CHUNK, CHUNK)


@triton.jit
def _product(first, second, third):
    return tl.dot(tl.dot(first, second).to(third.dtype), third).to(third.dtype)


@triton.jit
def _invert(system):
    """Returns the inverse of `I + system`, which is `[HALF, HALF]` and zero on and above its diagonal.

    It inverts the diagonal blocks of size 2, then those of size 4, and so on. The inverse of `[[A, 0], [C, B]]` has
    `-inverse(B) C inverse(A)` below its diagonal, and two matmuls give that for all blocks of a size.
    """
    rows = tl.arange(0, HALF)
    differing_bits = rows[:, None] ^ rows[None, :]
    inverse = tl.where(differing_bits == 1, -system, (differing_bits == 0).to(system.dtype))
    for level in range(1, HALF_LEVELS):
        corners = tl.where(differing_bits >> level == 1, system, 0.0).to(system.dtype)
        inverse -= _product(inverse, corners, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def rule_solver_kernel(system, beta_logit, solver, tokens, HEADS: tl.constexpr):
    """Turns the triangular system of one head of one chunk into its solver, a quarter at a time."""
    chunk, head = chunk_program(HEADS)
    index = chunk * HEADS + head
    first = tl.arange(0, HALF)
    second = HALF + first
    first_inverse = _invert(load_matrix(system, index, first, first, CHUNK, CHUNK))
    second_inverse = _invert(load_matrix(system, index, second, second, CHUNK, CHUNK))
    corner = -_product(second_inverse, load_matrix(system, index, second, first, CHUNK, CHUNK), first_inverse)
    first_beta = tl.sigmoid(load_by_head(beta_logit, chunk, head, first, tokens, HEADS))[None, :]
    second_beta = tl.sigmoid(load_by_head(beta_logit, chunk, head, second, tokens, HEADS))[None, :]
    store_matrix(solver, first_inverse * first_beta, index, first, first, CHUNK, CHUNK)
    store_matrix(solver, tl.zeros_like(corner), index, first, second, CHUNK, CHUNK)
    store_matrix(solver, corner * first_beta, index, second, first, CHUNK, CHUNK)
    store_matrix(solver, second_inverse * second_beta, index, second, second, CHUNK, CHUNK)


@triton.jit
def scan_program(cu_seqlens, HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr):
    """Returns a scan program's document, its first token and its end, its head, and its `ROWS` rows of the state."""
    blocks: tl.constexpr = (VALUE_SIZE + ROWS - 1) // ROWS
    program = tl.program_id(0)
    document = program // (HEADS * blocks)
    start = tl.load(cu_seqlens + document)
    end = tl.load(cu_seqlens + document + 1)
    return document, start, end, program // blocks % HEADS, program % blocks * ROWS + tl.arange(0, ROWS)


@triton.jit
def own_part(factors, chunk, head, start, end, HEADS: tl.constexpr):
    """Returns which tokens of a chunk are a document's, and what is left of a state after the last of them."""
    token = chunk.to(tl.int32) * CHUNK + tl.arange(0, CHUNK)
    last_row = tl.minimum(end - chunk * CHUNK, CHUNK) - 1
    return (token >= start) & (token < end), tl.exp(load_factor(factors, chunk, head, last_row, LOG_TOTAL, HEADS))


@triton.jit
def rule_forward_scan_kernel(
    q, k, v, factors, solver, scores, cu_seqlens, out, corrections, states, last_states,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Takes some rows of one head's state through the chunks of one document.

    Tiles of values are `[ROWS, CHUNK]`, with tokens as columns, so that all matmuls have `ROWS` rows. Each tile
    is loaded just before its use, or the registers would not hold them.
    """
    document, start, end, head, values = scan_program(cu_seqlens, HEADS, VALUE_SIZE, ROWS)
    dtype = q.dtype.element_ty
    key_head = head // (HEADS // KEY_HEADS)
    rows = tl.arange(0, CHUNK)
    columns = rows[None, :]
    keys = tl.arange(0, KEY_BLOCK)
    state = tl.zeros((ROWS, KEY_BLOCK), tl.float32)
    for number in tl.range(start // CHUNK, tl.cdiv(end, CHUNK), num_stages=STAGES):
        chunk = tl.cast(number, tl.int64)
        index = chunk * HEADS + head
        is_own, carry = own_part(factors, chunk, head, start, end, HEADS)
        rounded_state = state.to(dtype)
        if states is not None and start <= chunk * CHUNK:  # the chunk's first token is this document's
            store_matrix(states, rounded_state, index, values, keys, VALUE_SIZE, KEY_SIZE)

        k_tile = load_tokens(k, chunk, key_head, rows[:, None], is_own[:, None], keys[None, :], KEY_HEADS, KEY_SIZE)
        recalled = tl.dot(rounded_state, tl.trans(k_tile)) * load_factor(factors, chunk, head, rows, K_READ, HEADS)
        q_tile = load_tokens(q, chunk, key_head, rows[:, None], is_own[:, None], keys[None, :], KEY_HEADS, KEY_SIZE)
        result = tl.dot(rounded_state, tl.trans(q_tile)) * load_factor(factors, chunk, head, rows, Q_READ, HEADS)
        v_tile = load_tokens(v, chunk, head, columns, is_own[None, :], values[:, None], HEADS, VALUE_SIZE)
        errors = (v_tile - recalled).to(dtype)
        correction = tl.dot(errors, tl.trans(load_matrix(solver, index, rows, rows, CHUNK, CHUNK)))
        written = correction * load_factor(factors, chunk, head, rows, K_WRITE, HEADS)
        state = tl.dot(written.to(dtype), k_tile, state * carry)
        result = tl.dot(correction.to(dtype), tl.trans(load_matrix(scores, index, rows, rows, CHUNK, CHUNK)), result)

        store_tokens(out, result, chunk, head, columns, is_own[None, :], values[:, None], HEADS, VALUE_SIZE)
        if corrections is not None:
            store_tokens(
                corrections, correction, chunk, head, columns, is_own[None, :], values[:, None], HEADS, VALUE_SIZE
            )
    if last_states is not None:
        store_matrix(last_states, state, document.to(tl.int64) * HEADS + head, values, keys, VALUE_SIZE, KEY_SIZE)
