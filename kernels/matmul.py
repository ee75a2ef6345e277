"""Matmuls, each through the routine that is fastest for it, and those that accumulate in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 64  # up to here a matmul waits for its matrix to arrive from memory
# PyTorch's fp32 matmuls go to MKL, which keeps its best kernels for Intel's processors. oneDNN does not.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
ONEDNN_MIN_ELEMENTS = 2**17  # of the matrix. oneDNN generates code for each new shape, which a small one never repays
ONEDNN_MIN_SIDE = 64  # of a product that is added to a matrix. Adding it costs oneDNN a pass of its own
ONEDNN_BLOCK_ROWS = 512  # of such a product, so that the pass finds it in the cache


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that sums of `dtype` values are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(x: Tensor) -> Tensor:
    """Returns `x` in fp32. If it is fp32 or float64 already, this is `x` itself and no copy."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def onednn_linear(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns `x @ matrix.T` through oneDNN, with no bias and no fused activation."""
    return torch.ops.mkldnn._linear_pointwise.default(x, matrix, None, "none", [], "")


def can_use_onednn(x: Tensor) -> bool:
    """Returns whether oneDNN is faster for this device and dtype, once it has generated code for a shape."""
    return PREFERS_ONEDNN and x.is_cpu and x.dtype == torch.float32


def _suits_onednn(matrix: Tensor) -> bool:
    return can_use_onednn(matrix) and matrix.numel() >= ONEDNN_MIN_ELEMENTS


def prepack(matrix: Tensor, rows: int) -> Tensor | None:
    """Returns a copy of `matrix` that `linear` streams faster for about `rows` rows, or None if there is none."""
    if not _suits_onednn(matrix):
        return None
    return torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), rows)


def _cpu_linear(x: Tensor, matrix: Tensor) -> Tensor:
    multiply = onednn_linear if _suits_onednn(matrix) else F.linear
    # Both libraries repack their right operand and stream the left, so beside few rows the matrix goes on the left.
    if 1 < len(x) <= FEW_ROWS and matrix.is_contiguous():
        return multiply(matrix, x).T.contiguous()
    return multiply(x, matrix)


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ matrix.T + bias` for `x` `[rows, in]` and `matrix` `[out, in]`, or a prepacked one. No autograd."""
    if matrix.is_mkldnn:
        out = onednn_linear(x, matrix)
    elif x.is_cpu and len(x) > 0:
        out = _cpu_linear(x, matrix)
    else:
        return F.linear(x, matrix, bias)
    return out if bias is None else out.add_(bias)


def linear_into(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> None:
    """Writes `scale * (x @ matrix.T + bias)` to `out`, with no other tensor of that size."""
    if _suits_onednn(matrix) and matrix.is_contiguous():
        x = x.contiguous()
        for start in range(0, len(matrix), ONEDNN_BLOCK_ROWS):  # oneDNN cannot write into a given tensor
            block = slice(start, start + ONEDNN_BLOCK_ROWS)
            product = linear(x, matrix[block], None if bias is None else bias[block])
            torch.mul(product, scale, out=out[:, block])
    elif bias is not None:
        torch.addmm(bias, x, matrix.T, beta=scale, alpha=scale, out=out)
    elif scale != 1:
        out.addmm_(x, matrix.T, beta=0, alpha=scale)
    else:
        torch.mm(x, matrix.T, out=out)


def onednn_add_matmul(out: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> None:
    """Adds `alpha * left @ right` to `out` through oneDNN."""
    if out.stride(1) != 1:  # the product should lie in memory as `out` does
        out, left, right = out.T, right.T, left.T
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # oneDNN has only a slow reference kernel for other strides
    for out_block, left_block in zip(out.split(ONEDNN_BLOCK_ROWS), left.split(ONEDNN_BLOCK_ROWS), strict=True):
        if left_block.stride(1) != 1:
            left_block = left_block.T.contiguous().T  # PyTorch transposes in cache-sized tiles only from this form
        out_block.add_(onednn_linear(left_block, right.T), alpha=alpha)


def _sum_suits_onednn(out: Tensor, left: Tensor, right: Tensor) -> bool:
    if not all(can_use_onednn(matrix) for matrix in (out, left, right)):
        return False
    return max(out.numel(), right.numel()) >= ONEDNN_MIN_ELEMENTS and min(*left.shape, *right.shape) >= ONEDNN_MIN_SIDE


def add_matmul(out: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1.0, overwrite: bool = False) -> None:
    """Adds `alpha * left @ right` to `out`, never rounded to 16 bits. With `overwrite`, `out` may hold anything."""
    beta = 0.0 if overwrite else 1.0
    if not out.is_cpu and left.dtype != out.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    elif _sum_suits_onednn(out, left, right):
        onednn_add_matmul(out.zero_() if overwrite else out, left, right, alpha)
    else:
        # The CPU has no mixed-precision matmul, and its 16-bit ones are far slower than a cast.
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=beta, alpha=alpha)
