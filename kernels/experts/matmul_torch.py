"""Grouped matmuls, in which each expert multiplies its own rows, in PyTorch. `matmul_triton` is their twin.

Rows are sorted by expert, and int32 `ends` `[experts]` says where each expert's rows end. The experts' matrices are
`[experts, in, out]`, and may be a transposed view. A bias is `[experts, biased outputs]`, and covers the outputs from
`bias_start` on.
"""

from itertools import pairwise

import torch
from torch import Tensor

from stillhouse.kernels.matmul import (
    ONEDNN_MIN_SIDE,
    add_matmul,
    can_use_onednn,
    onednn_add_matmul,
    onednn_linear,
    upcast,
)

ONEDNN_MIN_PRODUCTS = 2**21  # in one expert's matmul. A smaller one does not repay the cost of calling oneDNN


def _rows_by_expert(ends: Tensor) -> list[tuple[int, slice]]:
    """Lists the experts that have rows, each with its rows."""
    bounds = pairwise([0, *ends.tolist()])
    return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if start < stop]


def _suits_onednn(x: Tensor, matrix: Tensor) -> bool:
    return can_use_onednn(x) and len(x) * matrix.numel() >= ONEDNN_MIN_PRODUCTS


def _padded(x: Tensor) -> Tensor:
    """Returns `x` with rows of zeros, up to one of a few lengths.

    oneDNN generates code for each new shape, which takes longer than an expert's matmul.
    """
    multiple = max(8, 2 ** len(x).bit_length() // 16)
    return torch.cat([x, x.new_zeros(-len(x) % multiple, x.shape[1])])


def multiply(x: Tensor, matrices: Tensor, ends: Tensor, bias: Tensor | None = None, bias_start: int = 0) -> Tensor:
    """Returns `x[rows of e] @ matrices[e] + bias[e]` for each expert e, from `[rows, in]` to `[rows, out]`."""
    out = x.new_empty(len(x), matrices.shape[2])
    for expert, rows in _rows_by_expert(ends):
        own_x = x[rows]
        matrix = matrices[expert]
        if _suits_onednn(own_x, matrix):
            out[rows] = onednn_linear(_padded(own_x), matrix.T)[: len(own_x)]
        else:
            torch.mm(own_x, matrix, out=out[rows])
        if bias is not None:
            out[rows, bias_start : bias_start + bias.shape[1]].add_(bias[expert])
    return out


def add_product(total: Tensor, x: Tensor, matrices: Tensor, ends: Tensor) -> None:
    """Adds the result of `multiply`, without a bias, to the contiguous `total` `[rows, out]`."""
    for expert, rows in _rows_by_expert(ends):
        total[rows].addmm_(x[rows], matrices[expert])


def _add_matrix_grad(matrix_grad: Tensor, x: Tensor, grad: Tensor) -> None:
    if _suits_onednn(x, matrix_grad) and len(x) >= ONEDNN_MIN_SIDE:
        onednn_add_matmul(matrix_grad, _padded(x).T, _padded(grad))
    else:
        add_matmul(matrix_grad, x.T, grad)


def add_grads(
    x: Tensor | None,
    grad: Tensor,
    ends: Tensor,
    matrices_grad: Tensor | None,
    bias_grad: Tensor | None,
    bias_start: int = 0,
) -> None:
    """Adds the gradients of `multiply`'s matrices and bias to their fp32 buffers. A frozen one has no buffer.

    `grad` `[rows, out]` is the result's gradient, and only the matrices need `x`. Nothing is rounded to 16 bits.
    """
    for expert, rows in _rows_by_expert(ends):
        if x is not None and matrices_grad is not None:
            _add_matrix_grad(matrices_grad[expert], x[rows], grad[rows])
        if bias_grad is not None:
            bias_grad[expert].add_(upcast(grad[rows, bias_start : bias_start + bias_grad.shape[1]]).sum(0))
