# mypy: allow-untyped-defs
"""Rounding to the four-bit grid in one pass. `grid_torch` is its twin and documents it."""

import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.int4 import grid_torch
from stillhouse.kernels.launch import launch
from stillhouse.kernels.triton_math import load_fp32, store_rounded

ELEMENTS = 1024  # of one program
LOWEST_CODE = tl.constexpr(float(grid_torch.LOWEST_CODE))
HIGHEST_CODE = tl.constexpr(float(grid_torch.HIGHEST_CODE))
PINNED = tl.constexpr(grid_torch.PINNED)
# fp32 has no fraction at this size, so a sum with it is rounded to a whole number, with ties to even as in PyTorch.
NO_FRACTION = tl.constexpr(1.5 * 2**23)


@triton.jit
def round_to_grid_kernel(master, scales, rounded, numel, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = load_fp32(scales + offsets, offsets < numel)
    is_free = (offsets < numel) & (scale != PINNED)
    # Triton's `/` is approximate on a GPU, and could move a value across the edge between two codes.
    steps = tl.div_rn(load_fp32(master + offsets, is_free), tl.where(is_free, scale, 1.0))
    code = (tl.minimum(tl.maximum(steps, LOWEST_CODE), HIGHEST_CODE) + NO_FRACTION) - NO_FRACTION
    store_rounded(rounded + offsets, code * scale, is_free)


def round_to_grid(master: Tensor, scales: Tensor, rounded: Tensor) -> None:
    numel = len(master)
    launch(round_to_grid_kernel, (triton.cdiv(numel, ELEMENTS),), master, scales, rounded, numel, BLOCK=ELEMENTS)
