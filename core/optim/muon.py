"""Muon (Jordan et al., 2024): momentum whose update is orthogonalized by Newton-Schulz iterations. It is PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MIN_WIDENED_ELEMENTS = 2**14  # of a matmul's last operand. Below this, converting costs more than it saves


class _MatmulsInFp32(TorchFunctionMode):
    """Runs bf16 matmuls as fp32 ones and rounds their results, which changes only the order of their sums.

    A bf16 matmul adds up in fp32 too. But on a CPU without bf16 instructions, PyTorch's is tens of times as slow.
    """

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        is_matmul = function in (Tensor.matmul, torch.addmm)
        if is_matmul and args[-1].dtype == torch.bfloat16 and args[-1].numel() >= MIN_WIDENED_ELEMENTS:
            return function(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


class Muon(torch.optim.Muon):
    """Scales Muon's updates to the size of AdamW's, so that it takes the same rate (arXiv:2502.16982).

    Args:
        matrices: The matrices that this rank owns, by name. The run decays them, and sets the learning rate.
    """

    def __init__(self, matrices: dict[str, nn.Parameter]) -> None:
        super().__init__(matrices.values(), weight_decay=0.0, adjust_lr_fn="match_rms_adamw")

    def step(self, closure: Any = None) -> Any:
        if not self.param_groups[0]["params"][0].is_cpu:
            return super().step(closure)
        with _MatmulsInFp32():
            return super().step(closure)
