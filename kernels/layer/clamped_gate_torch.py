"""The clamped SwiGLU (OpenAI, 2025, arXiv:2508.10925), in PyTorch. `clamped_gate_triton` is its twin.

`gate_up` is `[rows, 2 * features]`, where gate and up features alternate. The result is `g * sigmoid(gain * g) *
(u + 1)`, where g is the gate capped at `limit`, and u is up clamped to ±`limit`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.matmul import upcast

aten = torch.ops.aten
BLOCK_ELEMENTS = 2**17  # on the CPU, a few rows at a time, so that all passes but the first find them in the cache


def _row_blocks(gate_up: Tensor) -> list[slice]:
    if torch.compiler.is_compiling() or not gate_up.is_cpu:
        return [slice(None)]
    block_rows = max(1, BLOCK_ELEMENTS // gate_up.shape[1])
    return [slice(start, start + block_rows) for start in range(0, len(gate_up), block_rows)]


def _gate_and_up(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return gate_up[:, 0::2], gate_up[:, 1::2]


def forward(gate_up: Tensor, gain: float, limit: float) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    for rows in _row_blocks(gate_up):
        gate, up = _gate_and_up(upcast(gate_up[rows]))
        activation = F.silu(gate.clamp(max=limit).mul_(gain)).div_(gain)
        out[rows] = activation.mul_(up.clamp(-limit, limit).add_(1))
    return out


def backward(grad: Tensor, gate_up: Tensor, gain: float, limit: float) -> Tensor:
    grad_gate_up = gate_up.new_empty(gate_up.shape)
    for rows in _row_blocks(gate_up):
        raw_gate, raw_up = _gate_and_up(upcast(gate_up[rows]))
        gate = raw_gate.clamp(max=limit)
        up = raw_up.clamp(-limit, limit)
        scaled_gate = gain * gate
        grad_gate = aten.silu_backward((up + 1).mul_(grad[rows]), scaled_gate)
        grad_up = F.silu(scaled_gate).div_(gain).mul_(grad[rows])
        # No gradient passes a value that was clamped. Each comparison leaves ones and zeros in its own tensor.
        grad_gate_up[rows, 0::2] = grad_gate.mul_(gate.eq_(raw_gate))
        grad_gate_up[rows, 1::2] = grad_up.mul_(up.eq_(raw_up))
    return grad_gate_up
