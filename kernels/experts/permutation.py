"""The way from tokens to rows that are sorted by expert, and back, as differentiable functions.

Each direction is the other's backward. Autograd's own backward of a gather would add rows with atomics, in 16 bits and
in no fixed order.
"""

from typing import Any

import torch
from torch import Tensor

from stillhouse.kernels.backends import select_twin


class Permutation:
    """Sorts the tokens' choices by expert, without a host sync. A row is one token's copy for one of its experts.

    `chosen` is `[tokens, k]`, with values from 0 to `experts`. A choice of that last value is left out, with no row.
    """

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self.kernels = select_twin("experts.permute", "auto", chosen.device)
        # [tokens, k], and [experts]: where each expert's rows end.
        self.row_of_choice, self.ends = self.kernels.sort(chosen, experts)

    def permute(self, x: Tensor, row_count: int | None = None) -> Tensor:
        """Maps `[tokens, width]` to `[rows, width]`. If choices were left out, `row_count` must be `ends[-1]`."""
        return _Permute.apply(x, self, self.row_of_choice.numel() if row_count is None else row_count)

    def unpermute(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Maps `[rows, width]` to `[tokens, width]`: each token's rows, summed by its fp32 `weights` `[tokens, k]`."""
        return _Unpermute.apply(rows, weights, self)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, permutation: Permutation, row_count: int) -> Tensor:
        ctx.permutation = permutation
        return permutation.kernels.permute(x, permutation.row_of_choice, row_count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        permutation = ctx.permutation
        return permutation.kernels.unpermute(grad, permutation.row_of_choice, None), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        ctx.row_count = len(rows)
        ctx.is_weighted = weights is not None
        if ctx.is_weighted:
            ctx.save_for_backward(rows, weights)
        return permutation.kernels.unpermute(rows, permutation.row_of_choice, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        kernels = ctx.permutation.kernels
        row_of_choice = ctx.permutation.row_of_choice
        if not ctx.is_weighted:
            return kernels.permute(grad, row_of_choice, ctx.row_count), None, None
        rows, weights = ctx.saved_tensors
        grad_rows, grad_weights = kernels.unpermute_backward(grad, rows, row_of_choice, weights)
        return grad_rows, grad_weights, None
