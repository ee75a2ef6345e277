"""Matrix products whose result is wider than their operands."""

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` values are kept in."""
    return torch.promote_types(dtype, torch.float32)


def add_product(out: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1.0, overwrite: bool = False) -> None:
    """`out += alpha * left @ right`, never rounded to 16 bits. With `overwrite`, `out` may hold anything."""
    beta = 0.0 if overwrite else 1.0
    if out.is_cuda and left.dtype != out.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    else:
        # The CPU has no mixed-precision product, and its 16-bit ones are far slower than a cast.
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=beta, alpha=alpha)
