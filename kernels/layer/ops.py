"""What a decoder layer does between its matmuls, as differentiable functions.

Without a gradient they call their kernel directly: autograd's bookkeeping would be much of a decode step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.layer import gate_torch, norm_torch, rope_torch
from stillhouse.kernels.layer.norm_torch import NormSettings


@dataclass(frozen=True)
class Kernels:
    """Each has a `forward` and a `backward`: the Triton kernels, their twins, or the twins under `torch.compile`."""

    norm: Any
    rope: Any
    gate: Any


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Every size is symbolic from the first call, so packs of new lengths compile nothing.
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    # Whether an input has a gradient or is a view would each be one more variant.
    return lambda *arguments: compiled(*(a.detach() if isinstance(a, Tensor) else a for a in arguments))


@cache
def _compiled() -> Kernels:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    twins = norm_torch, rope_torch, gate_torch
    return Kernels(*(SimpleNamespace(forward=_compile(t.forward), backward=_compile(t.backward)) for t in twins))


def select_kernels(backend: str, device: torch.device) -> Kernels:
    if backend == "compile":
        return _compiled()
    return Kernels(*(select_twin(f"layer.{name}", backend, device) for name in ("norm", "rope", "gate")))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, settings: NormSettings, kernels: Kernels
    ) -> Any:
        total, out = kernels.norm.forward(x, residual, weight, settings)
        ctx.save_for_backward(total, weight)
        ctx.settings = settings
        ctx.kernels = kernels
        ctx.set_materialize_grads(False)
        return out if residual is None else (total, out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        has_residual = len(grads) == 2
        grad_total = grads[0] if has_residual else None
        total, weight = ctx.saved_tensors
        trains_weight = ctx.needs_input_grad[2]
        grad_x, grad_weight = ctx.kernels.norm.backward(
            grad_total, grads[-1], total, weight, ctx.settings, trains_weight
        )
        return grad_x, grad_x if has_residual else None, grad_weight, None, None


def rms_norm(x: Tensor, weight: Tensor, settings: NormSettings, kernels: Kernels) -> Tensor:
    if not torch.is_grad_enabled():
        return kernels.norm.forward(x, None, weight, settings)[1]
    return _Norm.apply(x, None, weight, settings, kernels)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, settings: NormSettings, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    if not torch.is_grad_enabled():
        return kernels.norm.forward(x, residual, weight, settings)
    return _Norm.apply(x, residual, weight, settings, kernels)


def _split_heads(turned: Tensor, qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q_heads = qkv.shape[1] - 2 * kv_heads
    holds_v = turned.shape[1] == qkv.shape[1]
    v = (turned if holds_v else qkv).narrow(1, q_heads + kv_heads, kv_heads)
    return turned.narrow(1, 0, q_heads), turned.narrow(1, q_heads, kv_heads), v


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        kv_heads: int,
        rotation: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        settings: NormSettings,
        kernels: Kernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(None if q_weight is None else qkv, q_weight, k_weight)
        ctx.rotation = rotation
        ctx.settings = settings
        ctx.kernels = kernels
        return _split_heads(kernels.rope.forward(qkv, kv_heads, rotation, q_weight, k_weight, settings), qkv, kv_heads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_weight, k_weight = ctx.saved_tensors
        trains_weights = any(ctx.needs_input_grad[3:5])
        grad_qkv, grad_weights = ctx.kernels.rope.backward(
            *grads, qkv, ctx.rotation, q_weight, k_weight, ctx.settings, trains_weights
        )
        grad_q_weight, grad_k_weight = (None, None) if grad_weights is None else grad_weights.unbind()
        return grad_qkv, None, None, grad_q_weight, grad_k_weight, None, None


def rope(
    qkv: Tensor,
    kv_heads: int,
    rotation: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    settings: NormSettings,
    kernels: Kernels,
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each `[tokens, heads, head_dim]`. `rope_torch` describes the arguments."""
    if not torch.is_grad_enabled():
        return _split_heads(kernels.rope.forward(qkv, kv_heads, rotation, q_weight, k_weight, settings), qkv, kv_heads)
    return _Rope.apply(qkv, kv_heads, rotation, q_weight, k_weight, settings, kernels)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, kind: str, kernels: Kernels) -> Tensor:
        out, saved = kernels.gate.forward(gate_up, kind, True)
        ctx.save_for_backward(saved)
        ctx.kind = kind
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.kernels.gate.backward(grad, *ctx.saved_tensors, ctx.kind), None, None


def gated(gate_up: Tensor, kind: str, kernels: Kernels) -> Tensor:
    """`gate_torch` describes the arguments."""
    if not (torch.is_grad_enabled() and gate_up.requires_grad):
        return kernels.gate.forward(gate_up, kind, False)[0]
    return _Gate.apply(gate_up, kind, kernels)
