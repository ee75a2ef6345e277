"""From the fused QKV projection to attention's inputs: QK norm, then RoPE. `rope_triton` is its twin.

QK norm is an RMSNorm of each query and key head. RoPE (Su et al., 2021, arXiv:2104.09864) rotates each pair of features
(a, b) to (a cos - b sin, b cos + a sin), by an angle that grows with the token's position.

- `qkv` is `[tokens, query heads + 2 * KV heads, head_dim]`. It may be a slice of more heads.
- `rotation` is fp32 `[tokens, 2, pairs]`: cosines, then sines. Feature i is paired with feature i + pairs,
  and features beyond `2 * pairs` are not rotated.
- `q_weight` and `k_weight` are `[head_dim]`, or both None for a model without QK norm.
"""

import torch
from torch import Tensor

from stillhouse.kernels.layer.norm_torch import NormSettings, normalize, normalize_backward
from stillhouse.kernels.matmul import upcast


def _rotate_in_place(heads: Tensor, rotation: Tensor, direction: int) -> None:
    """Rotates the heads. A `direction` of -1 rotates back, which is also the rotation's backward pass."""
    pairs = rotation.shape[2]
    cos, sin = rotation.split(1, dim=1)  # [tokens, 1, pairs]
    first = heads[..., :pairs]
    second = heads[..., pairs : 2 * pairs]
    first_times_sin = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-direction)
    second.mul_(cos).add_(first_times_sin, alpha=direction)


def forward(
    qkv: Tensor,
    kv_heads: int,
    rotation: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: NormSettings,
) -> Tensor:
    """Returns the rotated q and k. Without QK norm it also copies v, so that `qkv` need not be kept."""
    q_heads = qkv.shape[1] - 2 * kv_heads
    if q_weight is None or k_weight is None:
        out = upcast(qkv).clone(memory_format=torch.contiguous_format)
    else:
        q, k, _ = qkv.split([q_heads, kv_heads, kv_heads], dim=1)
        out = torch.cat([normalize(q, q_weight, settings), normalize(k, k_weight, settings)], dim=1)
    _rotate_in_place(out[:, : q_heads + kv_heads], rotation, direction=1)
    return out.to(qkv.dtype)


def backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    qkv: Tensor | None,
    rotation: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: NormSettings,
    trains_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of `qkv`, and those of both weights as `[2, head_dim]`. Only QK norm needs `qkv` itself."""
    q_heads = grad_q.shape[1]
    qk_heads = q_heads + grad_k.shape[1]
    grad = upcast(torch.cat([grad_q, grad_k, grad_v], dim=1))
    _rotate_in_place(grad[:, :qk_heads], rotation, direction=-1)
    grad_weights = None
    if qkv is not None and q_weight is not None and k_weight is not None:
        q = slice(0, q_heads)
        k = slice(q_heads, qk_heads)
        grad[:, q], grad_q_weight = normalize_backward(grad[:, q], qkv[:, q], q_weight, settings, trains_weights)
        grad[:, k], grad_k_weight = normalize_backward(grad[:, k], qkv[:, k], k_weight, settings, trains_weights)
        if grad_q_weight is not None and grad_k_weight is not None:
            grad_weights = torch.stack([grad_q_weight, grad_k_weight])
    return grad.to(grad_q.dtype), grad_weights
