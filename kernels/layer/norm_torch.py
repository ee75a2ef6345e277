"""The residual add and the RMS norm (Zhang and Sennrich, 2019), in PyTorch. `norm_triton` is its twin."""

from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.matmul import widened


class NormSettings(NamedTuple):
    eps: float
    offset: float  # added to the weight, because some families store the scale less one


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


def _scale(weight: Tensor, settings: NormSettings) -> Tensor:
    return widened(weight) + settings.offset if settings.offset else widened(weight)


def normalize(x: Tensor, weight: Tensor, settings: NormSettings) -> Tensor:
    """Over the last dimension. The result is a new tensor, in fp32."""
    x = widened(x)
    return (x * _inverse_rms(x, settings.eps)).mul_(_scale(weight, settings))


def normalize_backward(
    grad: Tensor, x: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the weight, in fp32."""
    x = widened(x)
    inverse_rms = _inverse_rms(x, settings.eps)
    scale = _scale(weight, settings)
    grad_times_x = grad * x
    grad_weight = inverse_rms.flatten() @ grad_times_x.flatten(0, -2) if trains_weight else None
    # Lengthening x does not change its norm, so the part of the gradient along x is taken out.
    along_x = (grad_times_x @ scale)[..., None] * inverse_rms.square() / -x.shape[-1]
    return (grad * scale).addcmul_(x, along_x).mul_(inverse_rms), grad_weight


def forward(x: Tensor, residual: Tensor | None, weight: Tensor, settings: NormSettings) -> tuple[Tensor, Tensor]:
    """`x + residual`, and its norm. Both are `[tokens, hidden]`."""
    total = x if residual is None else x + residual
    return total, normalize(total, weight, settings).to(x.dtype)


def backward(
    grad_total: Tensor | None, grad: Tensor, total: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the sum, which is that of each of its terms, and the weight's."""
    grad_x, grad_weight = normalize_backward(grad, total, weight, settings, trains_weight)
    if grad_total is not None:
        grad_x.add_(grad_total)
    return grad_x.to(total.dtype), grad_weight
