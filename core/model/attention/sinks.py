"""Attention sinks for kernels that have none.

A sink is a learned logit for each head. It takes part in every softmax of that head, and has no value. So it only
scales a token's output, by the share of the softmax that the real keys keep: `sigmoid(log_sum_exp - sink)`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

SINK_FEATURES = 8  # one would do, but fused kernels need heads of a multiple of 8


def _kept_share(log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """`[tokens, heads, 1]` in fp32, from `log_sum_exp` `[heads, tokens]` and `sinks` `[heads]`."""
    return torch.sigmoid(log_sum_exp.T - sinks.float())[..., None]


class _ScaleFlashOutput(torch.autograd.Function):
    """Scales a FlashAttention kernel's output, and lets that kernel's own backward pass account for the sinks.

    The kernel has no gradient for its log-sum-exp. It takes a score's as `p * (grad · v - grad · out)`, where `out` is
    its saved output. With the scaled `grad` and the scaled `out`, that is exactly the gradient under sinks.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, log_sum_exp: Tensor, sinks: Tensor, kernel_saved: list[Tensor]) -> Tensor:
        scaled = torch.mul(out, _kept_share(log_sum_exp, sinks), out=torch.empty_like(out))  # with the same strides
        outputs = [
            index for index, saved in enumerate(kernel_saved) if saved.untyped_storage() is out.untyped_storage()
        ]
        assert outputs or not out.requires_grad, "the attention kernel did not save its output for backward"
        for index in outputs:
            kernel_saved[index] = scaled.as_strided(kernel_saved[index].shape, kernel_saved[index].stride())
        # Saved from here, so that they can be recomputed or offloaded like any others.
        ctx.save_for_backward(scaled, log_sum_exp, sinks, *kernel_saved)
        kernel_saved.clear()
        ctx.kernel_saved = kernel_saved
        return scaled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
        scaled, log_sum_exp, sinks, *for_kernel = ctx.saved_tensors
        ctx.kernel_saved.extend(tensor.detach() for tensor in for_kernel)
        del ctx.kernel_saved  # so that they are freed once the kernel has used them
        share = _kept_share(log_sum_exp, sinks)
        grad_dot_out = (grad * scaled).sum(2, keepdim=True, dtype=torch.float32)  # [tokens, heads, 1]
        grad_sinks = ((share - 1) * grad_dot_out).sum((0, 2))
        return torch.mul(grad, share, out=torch.empty_like(grad)), None, grad_sinks, None


def flash_with_sinks(kernel: Callable[[], Any], sinks: Tensor) -> Tensor:
    """`kernel` runs FlashAttention. Its results begin with the output and the log-sum-exp, `[heads, tokens]`."""
    kernel_saved: list[Tensor] = []

    def hold(tensor: Tensor) -> int:
        kernel_saved.append(tensor.detach())
        return len(kernel_saved) - 1

    with saved_tensors_hooks(hold, kernel_saved.__getitem__):
        out, log_sum_exp, *_ = kernel()
    return _ScaleFlashOutput.apply(out, log_sum_exp.detach(), sinks, kernel_saved)


def prepend_sink_token(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """One document, `[1, heads, length, head_dim]`, after a token that acts as the sinks if every other can see it.

    Heads grow by a feature in which each query holds its sink, and only the new token's key is not zero.
    """
    head_dim = q.shape[3]
    padding = (0, SINK_FEATURES, 1, 0)
    q = F.pad(q, padding)
    k = F.pad(k, padding)
    q[..., head_dim] = sinks[:, None]
    k[:, :, 0, head_dim] = 1 / scale
    return q, k, F.pad(v, padding)
