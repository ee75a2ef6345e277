"""The mixer's output norm, `RMSNorm(x) * SiLU(gate)` for each head, in PyTorch. `gated_norm_triton` is its twin.

`x` is `[tokens, heads, size]`, and `weight` is `[size]`. `gate` is `[tokens, heads * size]`, and may be some columns of
a wider tensor. The result has the gate's shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.layer.norm_torch import NormSettings, normalize, normalize_backward
from stillhouse.kernels.matmul import upcast


def forward(x: Tensor, gate: Tensor, weight: Tensor, settings: NormSettings) -> Tensor:
    return normalize(x, weight, settings).flatten(1).mul_(F.silu(upcast(gate))).to(x.dtype)


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of `x`, the gate and the weight."""
    gate = upcast(gate)
    grad_activation = normalize(x, weight, settings).flatten(1).mul_(grad)
    grad_gate = torch.ops.aten.silu_backward(grad_activation, gate)
    grad_normed = F.silu(gate).mul_(grad).view(x.shape)
    grad_x, grad_weight = normalize_backward(grad_normed, x, weight, settings, trains_weight)
    return grad_x.to(x.dtype), grad_gate.to(x.dtype), grad_weight
