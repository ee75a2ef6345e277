"""Differentiable layer operations, on the Triton kernels, their twins, or the twins under `torch.compile`."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.layer import layer_torch

Kernels = Any  # a namespace with the functions of `layer_torch`
Norming = tuple[float, float]  # eps, and what is added to the weight


@cache
def _compiled() -> Kernels:
    # Every size is symbolic from the first call, so packs of new lengths compile nothing.
    names = (f"{name}_{way}" for name in ("norm", "rope", "gate") for way in ("forward", "backward"))

    def compiled(name: str) -> Any:
        function = torch.compile(getattr(layer_torch, name), dynamic=True, fullgraph=True)
        # Whether an input has a gradient or is a view would each be one more variant.
        return lambda *arguments: function(*(a.detach() if isinstance(a, Tensor) else a for a in arguments))

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return SimpleNamespace(**{name: compiled(name) for name in names})


def select_kernels(backend: str, device: torch.device) -> Kernels:
    return _compiled() if backend == "compile" else select_twin("layer.layer", backend, device)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor | None, weight: Tensor, norming: Norming, kernels: Kernels) -> Any:
        total, out = kernels.norm_forward(x, added, weight, *norming)
        ctx.save_for_backward(total, weight)
        ctx.norming, ctx.kernels = norming, kernels
        ctx.set_materialize_grads(False)
        return out if added is None else (total, out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_total, grad = grads if len(grads) == 2 else (None, grads[0])
        grad_x, grad_weight = ctx.kernels.norm_backward(grad_total, grad, *ctx.saved_tensors, *ctx.norming)
        return grad_x, grad_x if len(grads) == 2 else None, grad_weight, None, None


def rms_norm(x: Tensor, weight: Tensor, norming: Norming, kernels: Kernels) -> Tensor:
    return _Norm.apply(x, None, weight, norming, kernels)


def add_rms_norm(x: Tensor, added: Tensor, weight: Tensor, norming: Norming, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    return _Norm.apply(x, added, weight, norming, kernels)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, rotation: Tensor, norming: Norming, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(None if weight is None else x, weight)
        ctx.rotation, ctx.norming, ctx.kernels = rotation, norming, kernels
        return kernels.rope_forward(x, *rotation, weight, *norming)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *ctx.kernels.rope_backward(grad, x, *ctx.rotation, weight, *ctx.norming), None, None, None


def rope(x: Tensor, rotation: Tensor, weight: Tensor | None, norming: Norming, kernels: Kernels) -> Tensor:
    """`x` is `[tokens, heads, size]`, and may be a slice of more heads. `rotation` is fp32 `[2, tokens, pairs]`."""
    return _Rope.apply(x, weight, rotation, norming, kernels)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, kind: str, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(wide)
        ctx.kind, ctx.kernels = kind, kernels
        return kernels.gate_forward(wide, kind)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.kernels.gate_backward(grad, *ctx.saved_tensors, ctx.kind), None, None


def gated(wide: Tensor, kind: str, kernels: Kernels) -> Tensor:
    """`kind` is one of `layer_torch.GATES`."""
    return _Gate.apply(wide, kind, kernels)
