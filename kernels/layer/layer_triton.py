# mypy: allow-untyped-defs
"""All that a decoder layer does between its products, in Triton. `layer_torch` is its twin and documents it.

Widths are compile-time constants, since a model has few. The number of tokens never is, so no pack compiles anew.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # elements that a program holds at once, in whole rows
TILES_PER_PROGRAM = 8  # in backward, which sums a share of the weight's gradient over them
GATE_BLOCK = 1024


@triton.jit
def _tile(tile, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _inverse_rms(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def _normalize_backward(grad, x, scale, eps, WIDTH: tl.constexpr):
    inverse = _inverse_rms(x, eps, WIDTH)
    unit, scaled = x * inverse, grad * scale
    along = tl.sum(scaled * unit, 1)[:, None] / WIDTH
    return (scaled - unit * along) * inverse, grad * unit


@triton.jit
def _store_share(shares, share, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.store(shares + tl.program_id(0).to(tl.int64) * WIDTH + columns, tl.sum(share, 0), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def norm_forward_kernel(
    x, added, total, out, weight, count, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tl.program_id(0), count, WIDTH, ROWS, BLOCK)
    at = rows * WIDTH + columns
    values = _load(x + at, mask)
    if ADDS:
        rounded = (values + _load(added + at, mask)).to(total.dtype.element_ty)  # as backward will read it
        tl.store(total + at, rounded, mask=mask)
        values = rounded.to(tl.float32)
    scale = _load(weight + columns, columns < WIDTH) + offset
    tl.store(out + at, (values * _inverse_rms(values, eps, WIDTH) * scale).to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"])
def norm_backward_kernel(
    grad_total, grad, total, out, weight, shares, count, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    share = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in range(TILES):
        rows, columns, mask = _tile(tl.program_id(0) * TILES + index, count, WIDTH, ROWS, BLOCK)
        at = rows * WIDTH + columns
        scale = _load(weight + columns, columns < WIDTH) + offset
        result, own = _normalize_backward(_load(grad + at, mask), _load(total + at, mask), scale, eps, WIDTH)
        if ADDS:
            result += _load(grad_total + at, mask)
        tl.store(out + at, result.to(out.dtype.element_ty), mask=mask)
        share += own
    _store_share(shares, share, WIDTH, BLOCK)


@triton.jit
def _rotation(cos, sin, tokens, columns, mask, HALF: tl.constexpr):
    """Each feature's partner, cosine and signed sine. Features that are not turned get 1 and 0."""
    first, turned = columns < HALF, columns < 2 * HALF
    at = tokens * HALF + tl.where(first, columns, columns - HALF)
    sine = _load(sin + at, mask & turned)
    partners = tl.where(first, columns + HALF, tl.where(turned, columns - HALF, columns))
    return partners, tl.load(cos + at, mask=mask & turned, other=1.0), tl.where(first, -sine, sine)


@triton.jit(do_not_specialize=["count"])
def rope_forward_kernel(
    x, stride, cos, sin, out, weight, count, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr,
    NORMS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _tile(tl.program_id(0), count, WIDTH, ROWS, BLOCK)  # a row is one head of one token
    partners, cosine, sine = _rotation(cos, sin, rows // HEADS, columns, mask, HALF)
    head = x + rows // HEADS * stride + rows % HEADS * WIDTH
    own, other = _load(head + columns, mask), _load(head + partners, mask)
    if NORMS:
        inverse = _inverse_rms(own, eps, WIDTH)
        own *= inverse * (_load(weight + columns, columns < WIDTH) + offset)
        other *= inverse * (_load(weight + partners, columns < WIDTH) + offset)
    tl.store(out + rows * WIDTH + columns, (own * cosine + other * sine).to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"])
def rope_backward_kernel(
    grad, x, stride, cos, sin, out, weight, shares, count, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, NORMS: tl.constexpr,
):  # fmt: skip
    share = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in range(TILES):
        rows, columns, mask = _tile(tl.program_id(0) * TILES + index, count, WIDTH, ROWS, BLOCK)
        partners, cosine, sine = _rotation(cos, sin, rows // HEADS, columns, mask, HALF)
        head = grad + rows * WIDTH
        result = _load(head + columns, mask) * cosine - _load(head + partners, mask) * sine
        if NORMS:
            inputs = _load(x + rows // HEADS * stride + rows % HEADS * WIDTH + columns, mask)
            scale = _load(weight + columns, columns < WIDTH) + offset
            result, own = _normalize_backward(result, inputs, scale, eps, WIDTH)
            share += own
        tl.store(out + rows * WIDTH + columns, result.to(out.dtype.element_ty), mask=mask)
    if NORMS:
        _store_share(shares, share, WIDTH, BLOCK)


@triton.jit
def _gate(wide, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    """Both activations are `gate * sigmoid(u)`: u is the gate for SiLU, and a cubic for GELU."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, at = columns < WIDTH, row * 2 * WIDTH + columns
    gate, up = _load(wide + at, mask), _load(wide + at + WIDTH, mask)
    if GELU:
        opened = tl.sigmoid(1.5957691216 * gate * (1.0 + 0.044715 * gate * gate))
        steepness = 1.5957691216 * gate * (1.0 + 3 * 0.044715 * gate * gate)
    else:
        opened, steepness = tl.sigmoid(gate), gate
    return at, row * WIDTH + columns, mask, gate * opened, opened * (1.0 + steepness * (1.0 - opened)), up


@triton.jit
def gate_forward_kernel(wide, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    _, narrow, mask, active, _slope, up = _gate(wide, WIDTH, BLOCK, GELU)
    tl.store(out + narrow, (active * up).to(out.dtype.element_ty), mask=mask)


@triton.jit
def gate_backward_kernel(grad, wide, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    at, narrow, mask, active, slope, up = _gate(wide, WIDTH, BLOCK, GELU)
    upstream = _load(grad + narrow, mask)
    tl.store(out + at, (upstream * up * slope).to(out.dtype.element_ty), mask=mask)
    tl.store(out + at + WIDTH, (upstream * active).to(out.dtype.element_ty), mask=mask)


def tiling(width: int, tile: int = TILE) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "ROWS": max(1, tile // block), "BLOCK": block, "num_warps": 16 if block > TILE else 8}


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if grid[0]:
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants)


def _shares(x: Tensor, count: int, constants: dict[str, Any]) -> Tensor:
    programs = triton.cdiv(count, constants["ROWS"] * TILES_PER_PROGRAM)
    return x.new_empty(programs, x.shape[-1], dtype=torch.float32)


def norm_forward(x: Tensor, added: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    x, constants = x.contiguous(), tiling(x.shape[1]) | {"ADDS": added is not None}
    total, out = x if added is None else torch.empty_like(x), torch.empty_like(x)
    tensors = x, x if added is None else added.contiguous(), total, out, weight
    _launch(norm_forward_kernel, (triton.cdiv(len(x), constants["ROWS"]),), *tensors, len(x), eps, offset, **constants)
    return total, out


def norm_backward(
    grad_total: Tensor | None, grad: Tensor, total: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    constants = tiling(total.shape[1]) | {"TILES": TILES_PER_PROGRAM, "ADDS": grad_total is not None}
    grad, out, shares = grad.contiguous(), total.new_empty(total.shape), _shares(total, len(total), constants)
    tensors = grad if grad_total is None else grad_total.contiguous(), grad, total.contiguous(), out, weight, shares
    _launch(norm_backward_kernel, (len(shares),), *tensors, len(total), eps, offset, **constants)
    return out, shares.sum(0)


def rope_tiling(heads: int, width: int, half: int, norms: bool) -> dict[str, Any]:
    return tiling(width, TILE // 4) | {"HEADS": heads, "HALF": half, "NORMS": norms}


def rope_forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    out, count = x.new_empty(x.shape), len(x) * x.shape[1]
    constants = rope_tiling(x.shape[1], x.shape[2], cos.shape[1], weight is not None)
    tensors = x, x.stride(0), cos, sin, out, x if weight is None else weight
    _launch(rope_forward_kernel, (triton.cdiv(count, constants["ROWS"]),), *tensors, count, eps, offset, **constants)
    return out


def rope_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor | None]:
    grad, out, count = grad.contiguous(), grad.new_empty(grad.shape), len(grad) * grad.shape[1]
    constants = rope_tiling(grad.shape[1], grad.shape[2], cos.shape[1], weight is not None) | {
        "TILES": TILES_PER_PROGRAM
    }
    x, shares = grad if x is None else x, _shares(grad, count, constants)
    tensors = grad, x, x.stride(0), cos, sin, out, grad if weight is None else weight, shares
    _launch(rope_backward_kernel, (len(shares),), *tensors, count, eps, offset, **constants)
    return out, None if weight is None else shares.sum(0)


def _launch_gate(kernel: Any, kind: str, *tensors: Tensor, rows: int, width: int) -> None:
    constants = {"WIDTH": width, "BLOCK": GATE_BLOCK, "GELU": kind != "silu"}
    _launch(kernel, (rows, triton.cdiv(width, GATE_BLOCK)), *(tensor.contiguous() for tensor in tensors), **constants)


def gate_forward(wide: Tensor, kind: str) -> Tensor:
    out = wide.new_empty(len(wide), wide.shape[1] // 2)
    _launch_gate(gate_forward_kernel, kind, wide, out, rows=len(out), width=out.shape[1])
    return out


def gate_backward(grad: Tensor, wide: Tensor, kind: str) -> Tensor:
    out = wide.new_empty(wide.shape)
    _launch_gate(gate_backward_kernel, kind, grad, wide, out, rows=len(grad), width=grad.shape[1])
    return out
