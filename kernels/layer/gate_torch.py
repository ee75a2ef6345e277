"""The gated activation `act(gate) * up` (Shazeer, 2020, arXiv:2002.05202), in PyTorch. `gate_triton` is its twin.

`gate_up` is `[tokens, 2 * features]`: the gate projection's features, then the up projection's. `kind` is silu, which
gives SwiGLU, or gelu_tanh, which gives GeGLU.
"""

import math

import torch
from torch import Tensor

from stillhouse.kernels.matmul import upcast

aten = torch.ops.aten
BLOCK_ELEMENTS = 600_000  # a few rows at a time, so that all passes but the first find them in the cache
# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x^3). On the CPU, torch's own takes three times as long.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _quadratic(gate: Tensor, coefficient: float) -> Tensor:
    """Returns `GELU_LINEAR + coefficient * gate^2`."""
    return torch.addcmul(gate.new_full((), GELU_LINEAR), gate, gate, value=coefficient)


def _gelu_sigmoid(gate: Tensor) -> Tensor:
    return _quadratic(gate, GELU_CUBIC).mul_(gate).sigmoid_()


def _activation(gate: Tensor, kind: str) -> Tensor:
    return aten.silu(gate) if kind == "silu" else _gelu_sigmoid(gate).mul_(gate)


def _gated(gate_up: Tensor, kind: str) -> Tensor:
    gate, up = upcast(gate_up).chunk(2, dim=1)
    return _activation(gate, kind).mul_(up).to(gate_up.dtype)


def _write_derivatives(gate: Tensor, up: Tensor, kind: str, dout_dgate: Tensor, dout_dup: Tensor) -> None:
    """Writes `up * act'(gate)` and `act(gate)`."""
    if kind == "silu":
        aten.silu_backward(up, gate, grad_input=dout_dgate)
        aten.silu(gate, out=dout_dup)
        return
    gate = upcast(gate)
    sigmoid = _gelu_sigmoid(gate)
    torch.mul(gate, sigmoid, out=dout_dup)
    # With u as the sigmoid's argument, the derivative is sigmoid + (1 - sigmoid) * sigmoid * gate * u'.
    slope = _quadratic(gate, 3 * GELU_CUBIC).mul_(gate).mul_(sigmoid)
    torch.mul(slope.lerp_(gate.new_ones(()), sigmoid), up, out=dout_dgate)


def _times_derivative(factor: Tensor, gate: Tensor, kind: str) -> Tensor:
    """Returns `factor * act'(gate)`, for the compiler."""
    if kind == "silu":
        return aten.silu_backward(factor, gate)
    return aten.gelu_backward(factor, gate, approximate="tanh")


def forward(gate_up: Tensor, kind: str, needs_grad: bool) -> tuple[Tensor, Tensor]:
    """Returns the result `[tokens, features]`, and what `backward` needs.

    That is the result's two partial derivatives, which take as much room as `gate_up`. Backward is
    then one multiplication, and no exponential is taken twice. Compiled, taking it twice costs nothing.
    """
    if not needs_grad or torch.compiler.is_compiling():
        return _gated(gate_up, kind), gate_up
    derivatives = gate_up.new_empty(gate_up.shape)
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    block_rows = max(1, BLOCK_ELEMENTS // gate_up.shape[1])
    for start in range(0, len(gate_up), block_rows):
        rows = slice(start, start + block_rows)
        gate, up = gate_up[rows].chunk(2, dim=1)
        dout_dgate, dout_dup = derivatives[rows].chunk(2, dim=1)
        _write_derivatives(gate, up, kind, dout_dgate, dout_dup)
        if gate_up.dtype.itemsize > 2:
            torch.mul(dout_dup, up, out=out[rows])
        else:  # `dout_dup` is rounded, so its product would differ from that of a pass without a gradient
            out[rows] = _gated(gate_up[rows], kind)
    return out, derivatives


def backward(grad: Tensor, saved: Tensor, kind: str) -> Tensor:
    """Returns the gradient of `gate_up`. May overwrite `saved`."""
    if torch.compiler.is_compiling():
        gate, up = upcast(saved).chunk(2, dim=1)
        grad_gate = _times_derivative(grad * up, gate, kind)
        grad_up = grad * _activation(gate, kind)
        return torch.cat([grad_gate, grad_up], dim=1).to(saved.dtype)
    derivatives = saved.unflatten(1, (2, -1))  # [tokens, 2, features]
    return derivatives.mul_(grad[:, None]).flatten(1)
