"""From the fused QKV projection to attention's inputs: QK norm, then rope (Su et al., 2021).

In PyTorch. `rope_triton` is its twin.

- `qkv` is `[tokens, query heads + 2 * KV heads, head_dim]`. It may be a slice of more heads.
- `rotation` is fp32 `[tokens, 2, pairs]`: cosines, then sines. Feature i is paired with feature i + pairs,
  and features beyond `2 * pairs` are not turned.
- `q_weight` and `k_weight` are `[head_dim]`, or both None for a model without QK norm.
"""

import torch
from torch import Tensor

from stillhouse.kernels.layer.norm_torch import NormSettings, normalize, normalize_backward
from stillhouse.kernels.matmul import widened


def _rotate_in_place(heads: Tensor, rotation: Tensor, direction: int) -> None:
    pairs = rotation.shape[2]
    cos, sin = rotation.split(1, 1)  # [tokens, 1, pairs]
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
    """With QK norm, the turned q and k. Without it, also a copy of v, so that `qkv` need not be kept."""
    q_heads = qkv.shape[1] - 2 * kv_heads
    if q_weight is None or k_weight is None:
        out = widened(qkv).clone(memory_format=torch.contiguous_format)
    else:
        q, k, _ = qkv.split([q_heads, kv_heads, kv_heads], 1)
        out = torch.cat([normalize(q, q_weight, settings), normalize(k, k_weight, settings)], 1)
    _rotate_in_place(out[:, : q_heads + kv_heads], rotation, 1)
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
    """The gradient of `qkv`, and those of both weights as `[2, head_dim]`. Only QK norm needs `qkv` itself."""
    q_heads = grad_q.shape[1]
    turned_heads = q_heads + grad_k.shape[1]
    grad = widened(torch.cat([grad_q, grad_k, grad_v], 1))
    _rotate_in_place(grad[:, :turned_heads], rotation, -1)
    grad_weights = []
    if qkv is not None and q_weight is not None and k_weight is not None:
        for heads, weight in ((slice(0, q_heads), q_weight), (slice(q_heads, turned_heads), k_weight)):
            grad[:, heads], grad_weight = normalize_backward(
                grad[:, heads], qkv[:, heads], weight, settings, trains_weights
            )
            if grad_weight is not None:
                grad_weights.append(grad_weight)
    return grad.to(grad_q.dtype), torch.stack(grad_weights) if grad_weights else None
