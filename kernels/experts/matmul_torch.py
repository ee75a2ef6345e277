"""Grouped matmuls, in which each expert multiplies its own rows, in PyTorch. `matmul_triton` is their twin.

Rows are sorted by expert, and int32 `ends` `[experts]` says where each expert's rows end. The experts' matrices are
`[experts, in, out]`, and may be a transposed view. A bias is `[experts, biased outputs]`, and covers the outputs from
`bias_start` on.
"""

from itertools import pairwise

from torch import Tensor

from stillhouse.kernels.matmul import add_matmul, linear, upcast


def _rows_by_expert(ends: Tensor) -> list[tuple[int, slice]]:
    """The experts that have rows, each with its rows."""
    bounds = pairwise([0, *ends.tolist()])
    return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if start < stop]


def multiply(x: Tensor, matrices: Tensor, ends: Tensor, bias: Tensor | None = None, bias_start: int = 0) -> Tensor:
    """`x[rows of e] @ matrices[e] + bias[e]` for each expert e, from `[rows, in]` to `[rows, out]`."""
    out = x.new_empty(len(x), matrices.shape[2])
    for expert, rows in _rows_by_expert(ends):
        out[rows] = linear(x[rows], matrices[expert].T)
        if bias is not None:
            out[rows, bias_start : bias_start + bias.shape[1]].add_(bias[expert])
    return out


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
            add_matmul(matrices_grad[expert], x[rows].T, grad[rows])
        if bias_grad is not None:
            bias_grad[expert].add_(upcast(grad[rows, bias_start : bias_start + bias_grad.shape[1]]).sum(0))
