"""Rounds matrices to the four-bit grid so that their outputs change least, on the inputs that calibration saw.

GPTQ (Frantar et al., 2022, arXiv:2210.17323) rounds one input's column at a time, and moves the columns that are left
to make up for the error. Here each block's scale is chosen only when its turn comes, from the values that it has by
then, by rounding it with several scales. Every function takes a batch of matrices, such as a layer's experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.int4.grid_torch import BLOCK, LOWEST_CODE, PINNED, nearest_codes, nearest_scale

# A block's value of largest magnitude is tried at each of these codes, and then pinned to -8. Q4_0's own is the first.
PEAK_CODES = (-8.0, -7.0, -7.25, -7.5, -7.75, -8.3, -8.6, -9.0, -9.4)
DAMPING = 0.02  # of the Hessian's mean diagonal, added to that diagonal
SHRINKAGE = 3.0  # the diagonal grows by this share of itself, times the inputs over the tokens


class InputMoments(NamedTuple):
    """Sums over the tokens that reached some matrices, in float64.

    `x` is a token's input in the model whose earlier projections are rounded, and `x0` is that in the original model.
    """

    tokens: Tensor  # [matrices]
    hessian: Tensor  # [matrices, in, in]: the sum of x xᵀ
    drift: Tensor | None = None  # [matrices, in, in]: the sum of (x0 - x) xᵀ


class GridWeights(NamedTuple):
    """What training needs of rounded matrices. Each is `[matrices, out, in]`, in fp32."""

    rounded: Tensor
    master: Tensor  # the values just before they were rounded
    scales: Tensor  # each element's, or `PINNED`


def _damped(moments: InputMoments) -> Tensor:
    """Returns the Hessian with a heavier diagonal, so that the fit does not follow its tokens' chance correlations.

    With far fewer tokens than inputs, as for an expert that is seldom chosen, the columns are rounded independently.
    """
    hessian = moments.hessian.clone()
    diagonal = hessian.diagonal(dim1=1, dim2=2)  # [matrices, in]
    mean = diagonal.mean(1, keepdim=True)
    tokens = moments.tokens.clamp_min(1)[:, None]
    shrinkage = SHRINKAGE * diagonal.shape[1] / tokens
    # A few tokens do not even tell which inputs are large.
    diagonal += shrinkage * (diagonal + mean / tokens) + torch.where(mean > 0, DAMPING * mean, 1.0)
    return hessian


def _corrected(matrices: Tensor, drift: Tensor | None, inverse_hessian: Tensor) -> Tensor:
    """Returns the matrices that come closest to the original model's outputs, from the rounded model's inputs.

    So each projection undoes some of the error of those before it (Arai and Ichikawa, 2025, arXiv:2504.09629).
    """
    return matrices if drift is None else matrices + (matrices.double() @ drift @ inverse_hessian).float()


def _column_order(hessian: Tensor) -> Tensor:
    """Returns `[matrices, in]`: the blocks by falling activation, and within each block the columns in the same way.

    The columns that matter most come first, while many others are left to make up for them.
    """
    activation = hessian.diagonal(dim1=1, dim2=2).unflatten(1, (-1, BLOCK))  # [matrices, blocks, BLOCK]
    blocks = activation.sum(2).argsort(dim=1, descending=True, stable=True)[:, :, None]
    columns = activation.take_along_dim(blocks, 1).argsort(dim=2, descending=True, stable=True)
    return (blocks * BLOCK + columns).flatten(1)


def _round_block(block: Tensor, factor: Tensor) -> tuple[GridWeights, Tensor]:
    """Rounds a block of columns, `[matrices, BLOCK, out]`, with the best scale for each output. Returns the errors too.

    `factor` is the block's own part of the inverse Hessian's Cholesky factor, `[matrices, BLOCK, BLOCK]`.
    """
    peak_column = block.abs().argmax(1, keepdim=True)  # [matrices, 1, out]
    is_pinned = torch.zeros_like(block, dtype=torch.bool).scatter_(1, peak_column, True)
    scales = nearest_scale(
        block.gather(1, peak_column) / block.new_tensor(PEAK_CODES)[:, None]
    )  # [matrices, tries, out]

    master = block[:, :, None].repeat(1, 1, len(PEAK_CODES), 1)  # [matrices, BLOCK, tries, out]
    rounded = torch.empty_like(master)
    errors = torch.empty_like(master)
    for column in range(BLOCK):
        codes = nearest_codes(master[:, column], scales).masked_fill_(is_pinned[:, column, None], LOWEST_CODE)
        rounded[:, column] = codes * scales
        errors[:, column] = (master[:, column] - rounded[:, column]) / factor[:, column, column, None, None]
        later = slice(column + 1, None)
        master[:, later].addcmul_(factor[:, column, later, None, None], errors[:, column, None], value=-1)

    best = errors.square().sum(1, keepdim=True).argmin(2, keepdim=True)  # [matrices, 1, 1, out]
    rounded, master, errors, scales = (
        tried.take_along_dim(best, 2)[:, :, 0] for tried in (rounded, master, errors, scales[:, None])
    )
    return GridWeights(rounded, master, torch.where(is_pinned, PINNED, scales)), errors


def gptq(matrices: Tensor, moments: InputMoments) -> GridWeights:
    """Rounds fp32 `matrices`, `[matrices, out, in]`. Those that lie on the grid already stay as they are."""
    order = _column_order(moments.hessian)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(_damped(moments)))  # [matrices, in, in]
    columns = _corrected(matrices, moments.drift, inverse).mT  # [matrices, in, out]
    columns = columns.take_along_dim(order[:, :, None], 1).contiguous()
    inverse = inverse.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    factor = torch.linalg.cholesky(inverse, upper=True).float()

    blocks = []
    for start in range(0, columns.shape[1], BLOCK):
        own = slice(start, start + BLOCK)
        later = slice(start + BLOCK, None)
        block, errors = _round_block(columns[:, own], factor[:, own, own])
        columns[:, later].baddbmm_(factor[:, own, later].mT, errors, alpha=-1)
        blocks.append(block)
    places = order.argsort(1)[:, :, None]
    return GridWeights(*(torch.cat(parts, 1).take_along_dim(places, 1).mT for parts in zip(*blocks, strict=True)))
