"""The short causal convolution, with or without a SiLU after it, over packed documents, in PyTorch.

Each feature is convolved on its own, along the tokens. The last tap of `weight` `[features, taps]` reads the token
itself, the one before it the token before, and so on. Sums are in fp32, and are rounded once. `conv_triton` is its
twin.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.documents import Documents
from stillhouse.kernels.matmul import upcast


def _by_lag(weight: Tensor) -> Tensor:
    """Returns `[taps, features]`, in fp32. Row `lag` multiplies the token that lies `lag` before."""
    return upcast(weight).T.flip(0).contiguous()


def _convolve(x: Tensor, by_lag: Tensor) -> Tensor:
    """Returns the convolution of one document, before the activation."""
    total = x * by_lag[0]
    for lag in range(1, len(by_lag)):
        total[lag:].addcmul_(x[:-lag], by_lag[lag])
    return total


def forward(x: Tensor, weight: Tensor, documents: Documents, silu: bool) -> Tensor:
    """Convolves `[tokens, features]`, which may be some columns of a wider tensor. The result is contiguous."""
    by_lag = _by_lag(weight)
    out = x.new_empty(x.shape)
    for x_rows, out_rows in zip(x.split(documents.lengths), out.split(documents.lengths), strict=True):
        total = _convolve(upcast(x_rows), by_lag)
        out_rows.copy_(F.silu(total, inplace=True) if silu else total)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, documents: Documents, silu: bool, grad_x: Tensor, trains_weight: bool
) -> Tensor | None:
    """Writes the gradient of `x` to `grad_x`, which has the same strides. Returns the weight's, in fp32."""
    by_lag = _by_lag(weight)
    grad_by_lag = torch.zeros_like(by_lag)
    by_document = (tensor.split(documents.lengths) for tensor in (grad, x, grad_x))
    for grad_rows, x_rows, grad_x_rows in zip(*by_document, strict=True):
        x_rows = upcast(x_rows)
        grad_total = upcast(grad_rows)
        if silu:
            grad_total = torch.ops.aten.silu_backward(grad_total, _convolve(x_rows, by_lag))
        result = grad_total * by_lag[0]
        for lag in range(1, len(by_lag)):
            result[:-lag].addcmul_(grad_total[lag:], by_lag[lag])
        grad_x_rows.copy_(result)
        if trains_weight:
            for lag in range(min(len(by_lag), len(x_rows))):
                grad_by_lag[lag] += torch.linalg.vecdot(grad_total[lag:], x_rows[: len(x_rows) - lag], dim=0)
    return grad_by_lag.flip(0).T if trains_weight else None
