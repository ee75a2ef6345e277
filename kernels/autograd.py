"""Starts a backward pass from a given gradient."""

from typing import Any

import torch
from torch import Tensor


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return output.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


@torch.enable_grad()
def with_gradient(output: Tensor, grad: Tensor) -> Tensor:
    """Returns a scalar of no value, whose backward pass gives `output` the gradient `grad`.

    `output.backward(grad)` would import SymPy to compare the two shapes, which delays step 1 by half a second.
    """
    return _WithGradient.apply(output, grad)
