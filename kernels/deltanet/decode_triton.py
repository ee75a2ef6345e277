# mypy: allow-untyped-defs, disable-error-code="assignment"
"""One decode step of the convolution and of the delta rule, in Triton. `decode_torch` is its twin and documents it.

Each state is read once and written once, where it lies. The host reads nothing, so a CUDA graph can hold a step.
"""

import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.deltanet.conv_triton import silu_and_slope
from stillhouse.kernels.deltanet.rule_forward_triton import inverse_length
from stillhouse.kernels.deltanet.rule_tiles import matrix_tile
from stillhouse.kernels.launch import launch
from stillhouse.kernels.triton_math import load_fp32, store_rounded

CONV_LAUNCH = {"BLOCK": 512, "num_warps": 2}  # features
RULE_LAUNCH = {"ROWS": 32, "num_warps": 4}  # of one head's state


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def conv_step_kernel(
    state, slots, positions, x, weight, out,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    position = tl.load(positions + row)
    history = state + tl.load(slots + row) * ((TAPS - 1) * WIDTH) + columns
    window = ()
    for tap in tl.static_range(TAPS - 1):
        window += (tl.where(position >= TAPS - 1 - tap, load_fp32(history + tap * WIDTH, mask), 0.0),)
    window += (load_fp32(x + row * STRIDE + columns, mask),)
    total = 0.0
    for tap in tl.static_range(TAPS):
        total += window[tap] * load_fp32(weight + columns * TAPS + tap, mask)
    if SILU:
        total, _ = silu_and_slope(total)
    store_rounded(out + row * WIDTH + columns, total, mask)
    tl.debug_barrier()  # all of the window is read before it moves
    for tap in tl.static_range(TAPS - 1):
        store_rounded(history + tap * WIDTH, window[tap + 1], mask)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def rule_step_kernel(
    state, slots, positions, qkv, beta_logit, step, log_rate, step_bias, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, GATE_STRIDE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    values = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    keys = tl.arange(0, KEY_BLOCK)
    own, mask = matrix_tile(state, tl.load(slots + row) * HEADS + head, values, keys, VALUE_SIZE, KEY_SIZE)
    tile = tl.where(tl.load(positions + row) > 0, load_fp32(own, mask), 0.0)

    key_width: tl.constexpr = KEY_HEADS * KEY_SIZE
    features = qkv + row * (2 * key_width + HEADS * VALUE_SIZE)
    key_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
    q = load_fp32(features + key_columns, keys < KEY_SIZE)
    k = load_fp32(features + key_width + key_columns, keys < KEY_SIZE)
    v = load_fp32(features + 2 * key_width + head * VALUE_SIZE + values, values < VALUE_SIZE)
    q *= inverse_length(q) * KEY_SIZE**-0.5
    k *= inverse_length(k)
    beta = tl.sigmoid(tl.load(beta_logit + row * GATE_STRIDE + head).to(tl.float32))
    biased_step = tl.load(step + row * GATE_STRIDE + head).to(tl.float32) + tl.load(step_bias + head)
    softplus = tl.maximum(biased_step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(biased_step)))

    tile *= tl.exp(-tl.exp(tl.load(log_rate + head).to(tl.float32)) * softplus)
    tile += (beta * (v - tl.sum(tile * k[None, :], 1)))[:, None] * k[None, :]
    tl.store(own, tile, mask=mask)
    store_rounded(out + (row * HEADS + head) * VALUE_SIZE + values, tl.sum(tile * q[None, :], 1), values < VALUE_SIZE)


def conv_step(state: Tensor, slots: Tensor, positions: Tensor, x: Tensor, weight: Tensor, silu: bool = True) -> Tensor:
    assert state.is_contiguous() and weight.is_contiguous() and x.stride(1) == 1
    rows, width = x.shape
    out = x.new_empty(rows, width)
    launch(
        conv_step_kernel, (rows, triton.cdiv(width, CONV_LAUNCH["BLOCK"])), state, slots, positions, x, weight, out,
        WIDTH=width, STRIDE=x.stride(0), TAPS=weight.shape[1], SILU=silu, **CONV_LAUNCH,
    )  # fmt: skip
    return out


def rule_step(
    state: Tensor,
    slots: Tensor,
    positions: Tensor,
    qkv: Tensor,
    beta_logit: Tensor,
    step: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
) -> Tensor:
    assert state.is_contiguous() and qkv.is_contiguous() and beta_logit.stride() == step.stride()
    rows, width = qkv.shape
    _, heads, value_size, key_size = state.shape
    key_heads = (width - heads * value_size) // (2 * key_size)
    out = qkv.new_empty(rows, heads, value_size)
    launch(
        rule_step_kernel, (rows, heads, triton.cdiv(value_size, RULE_LAUNCH["ROWS"])),
        state, slots, positions, qkv, beta_logit, step, log_rate, step_bias, out,
        KEY_HEADS=key_heads, HEADS=heads, KEY_SIZE=key_size, KEY_BLOCK=triton.next_power_of_2(key_size),
        VALUE_SIZE=value_size, GATE_STRIDE=step.stride(0), **RULE_LAUNCH,
    )  # fmt: skip
    return out
