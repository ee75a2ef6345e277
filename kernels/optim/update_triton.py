# mypy: allow-untyped-defs
"""The AdamW update in one pass: unscale, clip, decay, step and round. `update_torch` is its twin."""

import math

import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.optim.update_torch import AdamStep

# By the number of elements. Norms and biases come in short runs, which small blocks spread over more of the GPU.
LAUNCH: dict[float, dict[str, int]] = {
    2**17: {"BLOCK": 256, "num_warps": 2},
    math.inf: {"BLOCK": 1024, "num_warps": 4},
}


@triton.jit
def adamw_kernel(
    master, grad, mean, square, rounded, count,
    grad_factor, rate1, rate2, kept, step_size, correction, eps,
    BLOCK: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    slope = tl.load(grad + at, mask=mask) * grad_factor
    first, second = tl.load(mean + at, mask=mask), tl.load(square + at, mask=mask)
    first += rate1 * (slope - first)
    second += rate2 * (slope * slope - second)
    weight = tl.load(master + at, mask=mask) * kept - step_size * first / (tl.sqrt(second) * correction + eps)
    tl.store(mean + at, first, mask=mask)
    tl.store(square + at, second, mask=mask)
    tl.store(master + at, weight, mask=mask)
    if ROUNDS:
        tl.store(rounded + at, weight.to(rounded.dtype.element_ty), mask=mask)


def adamw_update(
    master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, rounded: Tensor | None, step: AdamStep
) -> None:
    tensors = master, grad, mean, square, master if rounded is None else rounded
    rates = step.grad_factor, 1 - step.beta1, 1 - step.beta2, 1 - step.lr * step.weight_decay
    sizes = step.lr / (1 - step.beta1**step.number), (1 - step.beta2**step.number) ** -0.5, step.eps
    settings = settings_for(LAUNCH, len(master))
    grid = (triton.cdiv(len(master), settings["BLOCK"]),)
    launch(
        adamw_kernel, grid, *tensors, len(master), *map(float, rates + sizes), ROUNDS=rounded is not None, **settings
    )
