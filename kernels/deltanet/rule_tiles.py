# mypy: allow-untyped-defs
"""How the delta rule's Triton kernels address their tensors. `rule_torch` explains the terms."""

import triton
import triton.language as tl

from stillhouse.kernels.deltanet import rule_torch

CHUNK = tl.constexpr(rule_torch.CHUNK)

# The rows of the table of factors, `[chunks, heads, FACTORS, CHUNK]` in fp32. The kernels multiply q and k as they are
# stored, and scale the products, so that neither is rounded again.
LOG_TOTAL = tl.constexpr(0)  # the sum of g since the start of the chunk, or of the token's document if that is later
Q_SCALE = tl.constexpr(1)
K_SCALE = tl.constexpr(2)
Q_READ = tl.constexpr(3)  # read * Q_SCALE
K_READ = tl.constexpr(4)  # read * K_SCALE
K_WRITE = tl.constexpr(5)  # write * K_SCALE, where write is to the document's last token in the chunk
FACTORS = tl.constexpr(6)


@triton.jit
def factor_row(factors, chunk, head, FACTOR: tl.constexpr, HEADS: tl.constexpr):
    """Returns the pointer to one row of the table of factors."""
    return factors + ((chunk * HEADS + head) * FACTORS + FACTOR) * CHUNK


@triton.jit
def load_factor(factors, chunk, head, rows, FACTOR: tl.constexpr, HEADS: tl.constexpr):
    return tl.load(factor_row(factors, chunk, head, FACTOR, HEADS) + rows)


@triton.jit
def token_tile(x, chunk, head, rows, features, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Returns pointers into `[tokens, HEADS, SIZE]`. `rows` count within the chunk, and broadcast with `features`."""
    return x + (chunk * CHUNK * HEADS + head) * SIZE + rows * (HEADS * SIZE) + features


@triton.jit
def load_tokens(x, chunk, head, rows, row_mask, features, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Loads a `token_tile`, in the dtype that it is stored in."""
    pointers = token_tile(x, chunk, head, rows, features, HEADS, SIZE)
    return tl.load(pointers, mask=row_mask & (features < SIZE), other=0.0)


@triton.jit
def store_tokens(x, values, chunk, head, rows, row_mask, features, HEADS: tl.constexpr, SIZE: tl.constexpr):
    pointers = token_tile(x, chunk, head, rows, features, HEADS, SIZE)
    tl.store(pointers, values.to(x.dtype.element_ty), mask=row_mask & (features < SIZE))


@triton.jit
def matrix_tile(x, index, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Returns pointers to `[rows, columns]` of matrix number `index` in `[..., HEIGHT, WIDTH]`, and their mask."""
    pointers = x + index * (HEIGHT * WIDTH) + (rows[:, None] * WIDTH + columns[None, :])
    return pointers, (rows[:, None] < HEIGHT) & (columns[None, :] < WIDTH)


@triton.jit
def load_matrix(x, index, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = matrix_tile(x, index, rows, columns, HEIGHT, WIDTH)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_matrix(x, values, index, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = matrix_tile(x, index, rows, columns, HEIGHT, WIDTH)
    tl.store(pointers, values.to(x.dtype.element_ty), mask=mask)


@triton.jit
def load_positions(positions, chunk, rows, tokens):
    """Loads the positions of a chunk's tokens. Each token of padding is a document of its own."""
    token = chunk * CHUNK + rows
    return tl.load(positions + token, mask=token < tokens, other=0).to(tl.int32)


@triton.jit
def is_visible(writers, readers, reader_positions):
    """Whether each writer is the reader itself, or before it in its document. The arguments broadcast."""
    return (writers <= readers) & (readers - writers <= reader_positions)


@triton.jit
def exp_where(logs, keep):
    return tl.exp(tl.where(keep, logs, float("-inf")))


@triton.jit
def load_rows(x, chunk, head, rows, features, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Returns `[rows, features]` of one head, with zeros past the end of the pack."""
    is_real = chunk * CHUNK + rows[:, None] < tokens
    return load_tokens(x, chunk, head, rows[:, None], is_real, features[None, :], HEADS, SIZE)


@triton.jit
def pair_factors(factors, positions, chunk, head, readers, writers, tokens, SCALE: tl.constexpr, HEADS: tl.constexpr):
    """Returns the decay from each writer to each reader, times the scales of their vectors. The two broadcast.

    `SCALE` says whether the readers are queries or keys. A key does not read its own write.
    """
    visible = is_visible(writers, readers, load_positions(positions, chunk, readers, tokens))
    if SCALE == K_SCALE:
        visible &= writers < readers
    reader_total = load_factor(factors, chunk, head, readers, LOG_TOTAL, HEADS)
    writer_total = load_factor(factors, chunk, head, writers, LOG_TOTAL, HEADS)
    reader_scale = load_factor(factors, chunk, head, readers, SCALE, HEADS)
    writer_scale = load_factor(factors, chunk, head, writers, K_SCALE, HEADS)
    return exp_where(reader_total - writer_total, visible) * reader_scale * writer_scale


@triton.jit
def load_by_head(x, chunk, head, rows, tokens, HEADS: tl.constexpr):
    """Returns `[rows]`: one head's column of `[tokens, HEADS]`."""
    return tl.load(token_tile(x, chunk, head, rows, 0, HEADS, 1), mask=chunk * CHUNK + rows < tokens, other=0.0)


@triton.jit
def sum_earlier(x, positions):
    """Returns, for each token of a chunk, the sum of `x` `[CHUNK]` over the earlier tokens of its document."""
    own = tl.arange(0, CHUNK)[None, :]
    others = tl.arange(0, CHUNK)[:, None]
    return tl.sum(tl.where(is_visible(others, own, positions[None, :]) & (others != own), x[:, None], 0.0), 0)


@triton.jit
def sum_later(x, positions):
    """Returns the same over the later tokens."""
    own = tl.arange(0, CHUNK)[None, :]
    others = tl.arange(0, CHUNK)[:, None]
    return tl.sum(tl.where(is_visible(own, others, positions[:, None]) & (others != own), x[:, None], 0.0), 0)


@triton.jit
def chunk_program(HEADS: tl.constexpr):
    """Returns the chunk and the head of a program in a grid that has one for each."""
    program = tl.program_id(0)
    return (program // HEADS).to(tl.int64), program % HEADS


@triton.jit
def rows_program(HEADS: tl.constexpr, ROWS: tl.constexpr):
    """Returns a program's chunk, its head, and its `ROWS` tokens of the chunk."""
    parts: tl.constexpr = CHUNK // ROWS
    program = tl.program_id(0)
    chunk = (program // (HEADS * parts)).to(tl.int64)
    return chunk, program // parts % HEADS, program % parts * ROWS + tl.arange(0, ROWS)
