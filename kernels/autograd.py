"""Two ways into a backward pass: from a given gradient, and from a loss that is taken inside the model."""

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


class _AlsoMinimize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)


def also_minimize(carrier: Tensor, loss: Tensor) -> Tensor:
    """Returns `carrier`, and starts the fp32 scalar `loss`'s gradient when backward reaches it, on any stage."""
    return _AlsoMinimize.apply(carrier, loss)
