"""What a decoder layer does between its matmuls, as differentiable functions.

Without a gradient they call their kernel directly: autograd's bookkeeping would be much of a decode step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.layer import clamped_gate_torch, gate_torch, norm_torch, rope_torch
from stillhouse.kernels.layer.norm_torch import NormSettings


@dataclass(frozen=True)
class Kernels:
    """Holds one back end's layer operations: the Triton kernels, their twins, or the twins under `torch.compile`.

    Each has a `forward` and a `backward`.
    """

    norm: Any
    rope: Any
    gate: Any
    clamped_gate: Any
    backend: str = "auto"  # for the kernels that only some models have, which are never compiled


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Every size is symbolic from the first call, so packs of new lengths compile nothing.
    compiled = torch.compile(function, dynamic=True, fullgraph=True)

    def call(*arguments: Any, **flags: bool) -> Any:
        # Whether an input has a gradient or is a view would each be one more variant.
        detached = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
        return compiled(*detached, **flags)

    return call


def _compile_twin(twin: ModuleType) -> SimpleNamespace:
    return SimpleNamespace(forward=_compile(twin.forward), backward=_compile(twin.backward))


@cache
def _compiled() -> Kernels:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return Kernels(
        norm=_compile_twin(norm_torch),
        rope=_compile_twin(rope_torch),
        gate=_compile_twin(gate_torch),
        clamped_gate=_compile_twin(clamped_gate_torch),
    )


def select_kernels(backend: str, device: torch.device) -> Kernels:
    """Returns the operations of a `backend`: auto, triton, torch or compile."""
    if backend == "compile":
        return _compiled()
    return Kernels(
        norm=select_twin("layer.norm", backend, device),
        rope=select_twin("layer.rope", backend, device),
        gate=select_twin("layer.gate", backend, device),
        clamped_gate=select_twin("layer.clamped_gate", backend, device),
        backend=backend,
    )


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
        grad_out = grads[-1]
        total, weight = ctx.saved_tensors
        _, _, trains_weight, *_ = ctx.needs_input_grad
        grad_x, grad_weight = ctx.kernels.norm.backward(
            grad_total, grad_out, total, weight, ctx.settings, trains_weight
        )
        grad_residual = grad_x if has_residual else None
        return grad_x, grad_residual, grad_weight, None, None


def rms_norm(x: Tensor, weight: Tensor, settings: NormSettings, kernels: Kernels) -> Tensor:
    """Returns RMSNorm of `x` `[tokens, width]`."""
    if not torch.is_grad_enabled():
        _, out = kernels.norm.forward(x, None, weight, settings)
        return out
    return _Norm.apply(x, None, weight, settings, kernels)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, settings: NormSettings, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """Returns `x + residual`, and the RMSNorm of that, in one pass. All are `[tokens, hidden]`."""
    if not torch.is_grad_enabled():
        return kernels.norm.forward(x, residual, weight, settings)
    return _Norm.apply(x, residual, weight, settings, kernels)


def _split_heads(rotated: Tensor, qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v, as views. The kernel's result `rotated` holds a copy of v only if there is no QK norm."""
    q_heads = qkv.shape[1] - 2 * kv_heads
    v_source = rotated if rotated.shape[1] == qkv.shape[1] else qkv
    q = rotated.narrow(1, 0, q_heads)
    k = rotated.narrow(1, q_heads, kv_heads)
    v = v_source.narrow(1, q_heads + kv_heads, kv_heads)
    return q, k, v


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
        has_qk_norm = q_weight is not None
        ctx.save_for_backward(qkv if has_qk_norm else None, q_weight, k_weight)
        ctx.rotation = rotation
        ctx.settings = settings
        ctx.kernels = kernels
        rotated = kernels.rope.forward(qkv, kv_heads, rotation, q_weight, k_weight, settings)
        return _split_heads(rotated, qkv, kv_heads)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_weight, k_weight = ctx.saved_tensors
        _, _, _, trains_q_weight, trains_k_weight, *_ = ctx.needs_input_grad
        trains_weights = trains_q_weight or trains_k_weight
        grad_qkv, grad_weights = ctx.kernels.rope.backward(
            grad_q, grad_k, grad_v, qkv, ctx.rotation, q_weight, k_weight, ctx.settings, trains_weights
        )
        grad_q_weight = grad_k_weight = None
        if grad_weights is not None:
            grad_q_weight, grad_k_weight = grad_weights.unbind()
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
    """Returns q, k and v after QK norm and RoPE: `[tokens, heads, head_dim]`. See `rope_torch` for the arguments."""
    if not torch.is_grad_enabled():
        rotated = kernels.rope.forward(qkv, kv_heads, rotation, q_weight, k_weight, settings)
        return _split_heads(rotated, qkv, kv_heads)
    return _Rope.apply(qkv, kv_heads, rotation, q_weight, k_weight, settings, kernels)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, kind: str, kernels: Kernels) -> Tensor:
        out, saved = kernels.gate.forward(gate_up, kind, needs_grad=True)
        ctx.save_for_backward(saved)
        ctx.kind = kind
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (saved,) = ctx.saved_tensors
        return ctx.kernels.gate.backward(grad, saved, ctx.kind), None, None


def gated(gate_up: Tensor, kind: str, kernels: Kernels) -> Tensor:
    """Returns `act(gate) * up`, as in SwiGLU: `[tokens, features]`. `gate_torch` describes the arguments."""
    if not (torch.is_grad_enabled() and gate_up.requires_grad):
        out, _ = kernels.gate.forward(gate_up, kind, needs_grad=False)
        return out
    return _Gate.apply(gate_up, kind, kernels)


class _ClampedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, gain: float, limit: float, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.gain = gain
        ctx.limit = limit
        ctx.kernels = kernels
        return kernels.clamped_gate.forward(gate_up, gain, limit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (gate_up,) = ctx.saved_tensors
        return ctx.kernels.clamped_gate.backward(grad, gate_up, ctx.gain, ctx.limit), None, None, None


def clamped_gate(gate_up: Tensor, gain: float, limit: float, kernels: Kernels) -> Tensor:
    """Returns the clamped SwiGLU: `[rows, features]`. `clamped_gate_torch` describes the arguments."""
    if not torch.is_grad_enabled():
        return kernels.clamped_gate.forward(gate_up, gain, limit)
    return _ClampedGate.apply(gate_up, gain, limit, kernels)
