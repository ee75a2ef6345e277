"""The AdamW update (Loshchilov and Hutter, 2017, arXiv:1711.05101), in PyTorch. `update_triton` is its twin.

With g = grad * grad_scale, at step t:

    exp_avg    = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g^2
    master     = master * (1 - lr * weight_decay)
                 - lr * (exp_avg / (1 - beta1^t)) / (sqrt(exp_avg_sq / (1 - beta2^t)) + eps)
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class AdamStep(NamedTuple):
    """Holds the scalars of one update."""

    number: int  # t, from 1
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    grad_scale: float  # undoes the loss scale, and clips


def adamw_update(
    master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, rounded: Tensor | None, step: AdamStep
) -> None:
    """Updates the master weights and both moments in place, and may change `grad`. All four are flat and fp32.

    `rounded` gets the new weights in the training precision.
    """
    steps_so_far = torch.full((), step.number - 1.0, device=master.device)  # torch adds the 1
    grad_divisor = None
    if step.grad_scale != 1:
        grad_divisor = torch.full((), 1 / step.grad_scale, device=master.device)
    adamw(
        params=[master],
        grads=[grad],
        exp_avgs=[exp_avg],
        exp_avg_sqs=[exp_avg_sq],
        max_exp_avg_sqs=[],
        state_steps=[steps_so_far],
        fused=True,
        grad_scale=grad_divisor,
        amsgrad=False,
        beta1=step.beta1,
        beta2=step.beta2,
        lr=step.lr,
        weight_decay=step.weight_decay,
        eps=step.eps,
        maximize=False,
    )
    if rounded is not None:
        rounded.copy_(master)
