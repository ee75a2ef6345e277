"""Each module's `launch(model, tokens, softcap)` calls one area's kernels on meta tensors, for `compile_kernels.py`."""

import torch


def empty(*shape, dtype, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)
