import torch

from stillhouse.kernels.layer import expert_grad_triton
from tests.kernels.launches import empty


def launch(model, tokens, softcap):
    weight_grad = empty(4, model.mlp, model.hidden, dtype=torch.float32)
    grad = empty(tokens, model.mlp, dtype=model.dtype)
    expert_grad_triton.add_weight_grad(
        weight_grad, grad, empty(tokens, model.hidden, dtype=model.dtype), empty(4, dtype=torch.int32)
    )
