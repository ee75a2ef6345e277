"""The experts' linear layer: each of this rank's experts applied to its own rows, in one grouped matmul."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.parallel.weight import Weight


@dataclass(frozen=True)
class GroupedLinear:
    """`weight` holds a matrix for each local expert: one above the other, or along a first dimension of their own."""

    weight: Weight
    input_major: bool = False  # the matrices are [in, out], not [out, in]
    bias: Weight | None = None  # [local experts, biased outputs]
    bias_start: int = 0  # the first of the outputs that this rank adds a bias to

    def __call__(self, rows: Tensor, ends: Tensor, *, is_first_use: bool = True) -> Tensor:
        """`[rows, in]` to `[rows, out]`. Rows are sorted by expert, and `ends` bounds each one's.

        A pass may use the layer several times. Backward reaches the first use last, and then its gradients are whole.
        """
        bias_anchor = None if self.bias is None else self.bias.anchor
        return _GroupedLinearFunction.apply(rows, ends, self, is_first_use, self.weight.anchor, bias_anchor)

    def matrices(self, stacked: Tensor, experts: int) -> Tensor:
        """The weight's values or its gradient as `[experts, in, out]`."""
        by_expert = stacked.reshape(experts, -1, stacked.shape[-1])
        return by_expert if self.input_major else by_expert.mT


class _GroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, ends: Tensor, layer: GroupedLinear, is_first_use: bool, *anchors: Tensor | None
    ) -> Tensor:
        ctx.layer = layer
        ctx.ends = ends
        ctx.is_first_use = is_first_use
        ctx.kernels = select_twin("experts.matmul", "auto", rows.device)
        ctx.save_for_backward(rows if layer.weight.trainable else None)
        matrices = layer.matrices(layer.weight.read(), len(ends))
        bias = None if layer.bias is None else layer.bias.read()
        return ctx.kernels.multiply(rows, matrices, ends, bias, layer.bias_start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        ends = ctx.ends
        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = ctx.kernels.multiply(grad, layer.matrices(layer.weight.read(), len(ends)).mT, ends)

        trained = [weight for weight in (layer.weight, layer.bias) if weight is not None and weight.trainable]
        if trained:
            (rows,) = ctx.saved_tensors
            matrices_grad = layer.matrices(layer.weight.grad, len(ends)) if layer.weight in trained else None
            bias_grad = layer.bias.grad if layer.bias in trained else None
            ctx.kernels.add_grads(rows, grad, ends, matrices_grad, bias_grad, layer.bias_start)
        if ctx.is_first_use:
            for weight in trained:
                weight.after_grad()
        return grad_rows, None, None, None, None, None
