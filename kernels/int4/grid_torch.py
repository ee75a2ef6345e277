"""The four-bit grid, and rounding to it, in PyTorch. `grid_triton` is its twin.

A matrix is cut into blocks of 32 values along its inputs. Each value is a code from -8 to 7, times its block's scale.
That is both llama.cpp's Q4_0 and a symmetric int4 group of compressed-tensors. Two rules make the rounded values alone
enough to find the codes and the scales again, in any float format:

- One value of each block is pinned to the code -8. Q4_0 takes the value of largest magnitude, over -8, as the scale.
- A scale has five significant bits. A code has at most three, so their product is exact in bf16 and in fp16.
"""

import torch
from torch import Tensor

BLOCK = 32
LOWEST_CODE = -8
HIGHEST_CODE = 7
SCALE_BITS = 5
SMALLEST_SCALE = 2.0**-24  # the least that fp16 holds, and so the step of all its smallest values
PINNED = 0.0  # stands in for the scale of an element that keeps its value
CACHED_ELEMENTS = 2**16  # so many go through all passes of the rounding while they are in the CPU's cache


def nearest_scale(scale: Tensor) -> Tensor:
    """Returns the nearest values that a scale may have. They keep their signs, and none is zero."""
    magnitude = scale.abs().clamp_min(SMALLEST_SCALE)
    exponent = torch.frexp(magnitude).exponent
    step = torch.ldexp(torch.ones_like(scale), exponent - SCALE_BITS).clamp_min(SMALLEST_SCALE)
    return ((magnitude / step).round() * step).copysign(scale)


def nearest_codes(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).round_().clamp_(LOWEST_CODE, HIGHEST_CODE)


def scales_of(blocks: Tensor) -> Tensor:
    """Returns the scales, `[..., 1]`, of blocks that lie on the grid, `[..., BLOCK]`."""
    return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / LOWEST_CODE


def round_to_grid(master: Tensor, scales: Tensor, rounded: Tensor) -> None:
    """Writes the grid's value that is nearest to each fp32 master weight to `rounded`, but for the pinned ones.

    All three are flat. `scales` has an entry for each element, since ZeRO and tensor parallelism cut through blocks.
    """
    for part, stored_scales, out in zip(*(x.split(CACHED_ELEMENTS) for x in (master, scales, rounded)), strict=True):
        part_scales = stored_scales.float()
        nearest = nearest_codes(part, part_scales).mul_(part_scales)
        torch.where(part_scales == PINNED, out, nearest.to(out.dtype), out=out)
