"""All that a decoder layer does between its products, in PyTorch. `layer_triton` is its twin.

The maths is fp32. A norm scales by `offset + weight`, because some families store that scale less one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.matmul import wide_dtype

GATES = ("silu", "gelu_tanh")


def _wide(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    return (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / wide.shape[-1] + eps).rsqrt()


def _normalize(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return (_wide(x) * _inverse_rms(_wide(x), eps)).mul_(_wide(weight) + offset)


def _normalize_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    inverse = _inverse_rms(_wide(x), eps)
    unit, scaled = _wide(x) * inverse, _wide(grad) * (_wide(weight) + offset)
    along = (scaled * unit).mean(-1, keepdim=True)
    return scaled.addcmul_(unit, -along).mul_(inverse), unit.mul_(grad).flatten(0, -2).sum(0)


def norm_forward(x: Tensor, added: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """`x + added`, and its RMS norm. Both are `[tokens, hidden]`."""
    total = x if added is None else x + added
    return total, _normalize(total, weight, eps, offset).to(x.dtype)


def norm_backward(
    grad_total: Tensor | None, grad: Tensor, total: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The gradient of the sum, which is that of each of its terms, and the weight's."""
    grad_x, grad_weight = _normalize_backward(grad, total, weight, eps, offset)
    return (grad_x if grad_total is None else grad_x.add_(grad_total)).to(total.dtype), grad_weight


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([(first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin), rest], -1)


def rope_forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """Norms each head of `[tokens, heads, size]` if there is a weight, then turns its first `2 * cos.shape[1]`."""
    return _turn(_wide(x) if weight is None else _normalize(x, weight, eps, offset), cos, sin).to(x.dtype)


def rope_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor | None]:
    """`x` is needed only with a weight."""
    turned = _turn(_wide(grad), cos, -sin)
    if x is None or weight is None:
        return turned.to(grad.dtype), None
    grad_x, grad_weight = _normalize_backward(turned, x, weight, eps, offset)
    return grad_x.to(grad.dtype), grad_weight


def _activate(gate: Tensor, kind: str) -> Tensor:
    return F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh")


def gate_forward(wide: Tensor, kind: str) -> Tensor:
    """`wide` is `[tokens, 2 * features]`: the gate's, then the others."""
    gate, up = _wide(wide).chunk(2, 1)
    return _activate(gate, kind).mul_(up).to(wide.dtype)


def gate_backward(grad: Tensor, wide: Tensor, kind: str) -> Tensor:
    (gate, up), grad, aten = _wide(wide).chunk(2, 1), _wide(grad), torch.ops.aten
    inner = aten.silu_backward(grad, gate) if kind == "silu" else aten.gelu_backward(grad, gate, approximate="tanh")
    return torch.cat([inner.mul_(up), _activate(gate, kind).mul_(grad)], 1).to(wide.dtype)
