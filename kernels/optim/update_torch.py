"""The AdamW update of a run of flat buffers, in PyTorch. `update_triton` is its twin."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class AdamStep(NamedTuple):
    number: int  # from 1
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    grad_factor: float  # undoes the loss scale, and clips


def adamw_update(
    master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, rounded: Tensor | None, step: AdamStep
) -> None:
    """All are flat and fp32 but `rounded`, which gets the new weights in the training precision. May change `grad`."""
    device = master.device
    adamw(
        [master], [grad], [mean], [square], [], [torch.full((), step.number - 1.0, device=device)],  # it adds the 1
        fused=True, grad_scale=None if step.grad_factor == 1 else torch.full((), 1 / step.grad_factor, device=device),
        amsgrad=False, beta1=step.beta1, beta2=step.beta2, lr=step.lr, weight_decay=step.weight_decay, eps=step.eps,
        maximize=False,
    )  # fmt: skip
    if rounded is not None:
        rounded.copy_(master)
