"""Moves between tokens and rows that are sorted by expert, in PyTorch. `permute_triton` is its twin.

Each token has k choices of an expert, and each choice has a row. `row_of_choice` is int32 `[tokens, k]`. Only the first
rows need exist: a choice whose row lies beyond them is left out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.matmul import upcast


def _inverse(permutation: Tensor) -> Tensor:
    positions = torch.arange(len(permutation), dtype=torch.int32, device=permutation.device)
    return torch.empty_like(positions).index_put_((permutation,), positions)


def sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns `row_of_choice`, and int32 `[experts]` that says where each expert's rows end. The sort is stable.

    `chosen` is `[tokens, k]`, with values from 0 to `experts`. That last value stands for no expert, and sorts last.
    """
    expert_of_row, choice_of_row = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(expert_of_row, torch.arange(experts, device=chosen.device), right=True, out_int32=True)
    return _inverse(choice_of_row).view(chosen.shape), ends


def permute(x: Tensor, row_of_choice: Tensor, row_count: int) -> Tensor:
    """Maps `[tokens, width]` to `[row_count, width]`, where each row is a copy of its token."""
    choice_of_row = _inverse(row_of_choice.flatten())[:row_count]
    return x.index_select(0, choice_of_row // row_of_choice.shape[1])


def unpermute(rows: Tensor, row_of_choice: Tensor, weights: Tensor | None) -> Tensor:
    """Maps `[rows, width]` to `[tokens, width]`: the sum of each token's rows, taken in fp32.

    If there are `weights`, fp32 `[tokens, k]`, each row is first multiplied by its choice's.
    """
    if len(rows) == row_of_choice.numel():
        return F.embedding_bag(row_of_choice, upcast(rows), mode="sum", per_sample_weights=weights).to(rows.dtype)
    has_row = row_of_choice < len(rows)
    counts = has_row.sum(1, dtype=torch.int32)
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    weights = None if weights is None else weights[has_row]
    sums = F.embedding_bag(row_of_choice[has_row], upcast(rows), starts, mode="sum", per_sample_weights=weights)
    return sums.to(rows.dtype)


def unpermute_backward(grad: Tensor, rows: Tensor, row_of_choice: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `unpermute`'s `rows` and `weights`."""
    choice_of_row = _inverse(row_of_choice.flatten())[: len(rows)]
    token_grads = upcast(grad).index_select(0, choice_of_row // row_of_choice.shape[1])  # [rows, width]
    grad_weights = weights.new_zeros(weights.numel())
    grad_weights[choice_of_row] = torch.linalg.vecdot(token_grads, upcast(rows))
    grad_rows = token_grads.mul_(weights.flatten()[choice_of_row, None])
    return grad_rows.to(rows.dtype), grad_weights.view(weights.shape)
