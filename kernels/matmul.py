"""Matrix products that accumulate in fp32, and grouped ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 64


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` values are kept in."""
    return torch.promote_types(dtype, torch.float32)


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. With a decode step's few rows, the CPU is up to twice as fast if the large operand is on the left."""
    if not (x.is_cpu and 1 < len(x) <= FEW_ROWS):
        return F.linear(x, matrix, bias)
    padded = F.pad(x, (0, 0, 0, -len(x) % 8)) if len(x) > 8 else x  # a ragged last tile costs more than a full one
    out = (matrix @ padded.T).T[: len(x)].contiguous()
    return out if bias is None else out.add_(bias)


def add_product(out: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1.0, overwrite: bool = False) -> None:
    """`out += alpha * left @ right`, never rounded to 16 bits. With `overwrite`, `out` may hold anything."""
    beta = 0.0 if overwrite else 1.0
    if out.is_cuda and left.dtype != out.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    else:
        # The CPU has no mixed-precision product, and its 16-bit ones are far slower than a cast.
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=beta, alpha=alpha)


def _aligned(x: Tensor, dims: int) -> Tensor:
    """Grouped products need strides of 16 bytes. Published models have them; an uneven split may not."""
    gaps = [-x.shape[-1 - dim] % (16 // x.itemsize) for dim in range(dims)]
    return F.pad(x, [side for gap in gaps for side in (0, gap)]) if any(gaps) else x.contiguous()


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """Each group of `rows`, up to its int32 entry of `ends`, times its own of `matrices` `[groups, m, n]`."""
    width = matrices.shape[1 if transposed else 2]
    if len(rows) == 0:
        return rows.new_empty(0, width)
    right = _aligned(matrices, 2)
    return F.grouped_mm(_aligned(rows, 1), right.mT if transposed else right, offs=ends)[:, :width].contiguous()


def add_grouped_outer(out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """`out[g] += left[group g].T @ right[group g]`. The product is rounded once, since none gives fp32 directly."""
    if len(left):
        out += F.grouped_mm(_aligned(left, 1).T, _aligned(right, 1), offs=ends)[:, : out.shape[1], : out.shape[2]]
