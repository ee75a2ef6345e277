"""The residual add and RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467), in PyTorch. `norm_triton` is its twin.

The norm is `x / sqrt(mean(x^2) + eps) * (weight + offset)`, computed in fp32 and rounded once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.matmul import upcast


class NormSettings(NamedTuple):
    eps: float
    offset: float = 0.0  # added to the weight, because some families store the scale less one


NO_NORM = NormSettings(eps=0.0)  # for the rope kernel, which reads its settings only if it gets norm weights


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    """Returns `[..., 1]`: `1 / sqrt(mean(x^2) + eps)`, with no temporary of the size of `x`."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


def _scale(weight: Tensor, settings: NormSettings) -> Tensor:
    return upcast(weight) + settings.offset if settings.offset else upcast(weight)


def normalize(x: Tensor, weight: Tensor, settings: NormSettings) -> Tensor:
    """Returns RMSNorm over the last dimension. The result is a new tensor, in fp32."""
    x = upcast(x)
    return (x * _inverse_rms(x, settings.eps)).mul_(_scale(weight, settings))


def normalize_backward(
    grad: Tensor, x: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of `x` and of the weight, in fp32."""
    x = upcast(x)
    inverse_rms = _inverse_rms(x, settings.eps)
    scale = _scale(weight, settings)
    grad_times_x = grad * x
    grad_weight = None
    if trains_weight:
        grad_weight = inverse_rms.flatten() @ grad_times_x.flatten(0, -2)  # summed over all tokens
    # Scaling x does not change the result, so the part of the gradient along x is taken out.
    along_x = (grad_times_x @ scale)[..., None] * inverse_rms.square() / -x.shape[-1]
    grad_x = (grad * scale).addcmul_(x, along_x).mul_(inverse_rms)
    return grad_x, grad_weight


def forward(x: Tensor, residual: Tensor | None, weight: Tensor, settings: NormSettings) -> tuple[Tensor, Tensor]:
    """Returns `x + residual`, and its norm. Both are `[tokens, hidden]`."""
    total = x if residual is None else x + residual
    return total, normalize(total, weight, settings).to(x.dtype)


def backward(
    grad_total: Tensor | None, grad: Tensor, total: Tensor, weight: Tensor, settings: NormSettings, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of the sum, which is that of each of its terms, and the weight's.

    `grad` is that of the norm's result, and `grad_total` what reaches the sum along the residual stream.
    """
    grad_x, grad_weight = normalize_backward(grad, total, weight, settings, trains_weight)
    if grad_total is not None:
        grad_x.add_(grad_total)
    return grad_x.to(total.dtype), grad_weight
