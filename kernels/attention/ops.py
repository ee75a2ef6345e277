"""Attention over a pack as a differentiable function. `flash_torch` describes the arguments."""

import math
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.documents import Documents


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        documents: Documents,
        scores: ScoreSettings,
        kernel: ModuleType,
    ) -> Tensor:
        out, log_sums = kernel.forward(q, k, v, documents, scores)
        ctx.save_for_backward(q, k, v, out, log_sums, sinks)
        ctx.documents = documents
        ctx.scores = replace(scores, sinks=None)
        ctx.kernel = kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, sinks = ctx.saved_tensors
        grad_q, grad_k, grad_v, deltas = ctx.kernel.backward(grad, q, k, v, out, log_sums, ctx.documents, ctx.scores)
        _, _, _, trains_sinks, *_ = ctx.needs_input_grad
        grad_sinks = None
        if trains_sinks:
            # A sink is a key whose value is 0, so its weight's gradient is 0 too, and only the softmax's mean is left.
            weights = torch.exp2(sinks.to(log_sums.dtype)[:, None] * math.log2(math.e) - log_sums)  # [heads, tokens]
            grad_sinks = -(weights * deltas).sum(1)
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scores: ScoreSettings, backend: str) -> Tensor:
    """Returns `[tokens, heads, value_dim]`. `backend` is triton or torch."""
    assert not scores.dropout, "these kernels have no dropout"
    kernel = select_twin("attention.flash", backend, q.device)
    return _Attention.apply(q, k, v, scores.sinks, documents, scores, kernel)
