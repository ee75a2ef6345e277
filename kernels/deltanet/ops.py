"""What a Gated DeltaNet mixer does between its matmuls, as differentiable functions.

`backend` is auto, triton or torch. The module `NAME_torch` describes the arguments of each.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels import backends
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.deltanet.rule_torch import RuleInputs
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.layer.norm_torch import NormSettings


def rule_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns the backend of the delta rule over a pack. Its Triton kernels need 16 bits, so fp32 runs in PyTorch."""
    if device.type != "cpu" and dtype.itemsize > 2:
        return "torch"
    return backends.auto_backend(device) if backend == "auto" else backend


def _convolved_columns(widths: Sequence[int], weight: Tensor) -> list[slice]:
    """Returns the columns of each part that the weight covers."""
    bounds = pairwise(accumulate(widths, initial=0))
    return [slice(start, stop) for start, stop in bounds if start < len(weight)]


class _SplitAndConvolve(torch.autograd.Function):
    """Splits and convolves in one node, so that backward writes each gradient in its place and joins none."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, widths: Sequence[int], documents: Documents, silu: bool, twin: ModuleType
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        ctx.silu = silu
        ctx.widths = widths
        ctx.documents = documents
        ctx.twin = twin
        columns = _convolved_columns(widths, weight)
        convolved = [twin.forward(x[:, part], weight[part], documents, silu) for part in columns]
        return *convolved, *x.split_with_sizes(widths, 1)[len(convolved) :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, trains_weight, *_ = ctx.needs_input_grad
        grad_x = torch.empty_like(x)
        columns = _convolved_columns(ctx.widths, weight)
        grad_weights = [
            ctx.twin.backward(grad, x[:, part], weight[part], ctx.documents, ctx.silu, grad_x[:, part], trains_weight)
            for grad, part in zip(grads, columns, strict=False)
        ]
        for place, grad in list(zip(grad_x.split(ctx.widths, 1), grads, strict=True))[len(columns) :]:
            place.copy_(grad)
        return grad_x, torch.cat(grad_weights) if trains_weight else None, None, None, None, None


def split_and_convolve(
    x: Tensor, weight: Tensor, widths: Sequence[int], documents: Documents, backend: str, silu: bool = True
) -> tuple[Tensor, ...]:
    """Splits the columns of `x` `[tokens, features]` into parts of `widths`, and convolves the first parts.

    Those are as many as `weight` `[convolved features, taps]` covers. The others are returned as they are, as views.
    """
    twin = select_twin("deltanet.conv", backend, x.device)
    return _SplitAndConvolve.apply(x.contiguous(), weight.contiguous(), widths, documents, silu, twin)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, twin: ModuleType, documents: Documents, *inputs: Tensor) -> Tensor:
        result = twin.forward(RuleInputs(*inputs), documents, needs_grad=True, needs_states=False)
        ctx.save_for_backward(*result.saved)
        ctx.documents = documents
        ctx.twin = twin
        return result.out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.twin.backward(grad, ctx.saved_tensors, ctx.documents)


def _rule_twin(inputs: RuleInputs, backend: str) -> ModuleType:
    return select_twin("deltanet.rule", rule_backend(backend, inputs.v.device, inputs.v.dtype), inputs.v.device)


def delta_rule(inputs: RuleInputs, documents: Documents, backend: str) -> Tensor:
    """Returns the rule's outputs, `[tokens, heads, value size]`."""
    twin = _rule_twin(inputs, backend)
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _DeltaRule.apply(twin, documents, *inputs)
    return twin.forward(inputs, documents, needs_grad=False, needs_states=False).out


@torch.no_grad()
def delta_rule_with_states(inputs: RuleInputs, documents: Documents, backend: str) -> tuple[Tensor, Tensor]:
    """Returns the outputs and each document's last state, for a prefill. It has no gradient."""
    result = _rule_twin(inputs, backend).forward(inputs, documents, needs_grad=False, needs_states=True)
    return result.out, result.last_states


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, settings: NormSettings, twin: ModuleType) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.settings = settings
        ctx.twin = twin
        return twin.forward(x, gate, weight, settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, trains_weight, *_ = ctx.needs_input_grad
        return *ctx.twin.backward(grad, *ctx.saved_tensors, ctx.settings, trains_weight), None, None


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, settings: NormSettings, backend: str) -> Tensor:
    """Returns `RMSNorm(x) * SiLU(gate)` for each head of `[tokens, heads, size]`, as `[tokens, heads * size]`."""
    twin = select_twin("deltanet.gated_norm", backend, x.device)
    if not torch.is_grad_enabled():
        return twin.forward(x, gate, weight, settings)
    return _GatedNorm.apply(x, gate, weight, settings, twin)
