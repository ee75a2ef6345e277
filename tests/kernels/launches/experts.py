from unittest.mock import patch

import torch
import triton

from stillhouse.kernels.experts import matmul_triton, permute_triton
from tests.kernels.launches import empty

EXPERTS = 24
PER_TOKEN = 6
RANK = 16


def launch(model, tokens, softcap):
    x = empty(tokens, model.hidden, dtype=model.dtype)
    weights = empty(tokens, PER_TOKEN, dtype=torch.float32)
    row_of_choice, ends = permute_triton.sort(empty(tokens, PER_TOKEN, dtype=torch.int64), EXPERTS)
    rows = permute_triton.permute(x, row_of_choice, tokens * PER_TOKEN)
    permute_triton.unpermute(rows, row_of_choice, weights)
    permute_triton.unpermute_backward(x, rows, row_of_choice, weights)

    matrices = empty(EXPERTS, model.hidden, model.mlp, dtype=model.dtype)
    bias = empty(EXPERTS, model.mlp, dtype=model.dtype)
    is_hopper = triton.runtime.driver.active.get_current_target().arch == 90
    with patch.object(matmul_triton, "is_hopper", lambda device: is_hopper):
        out = matmul_triton.multiply(rows, matrices, ends, bias)
        matmul_triton.multiply(out, matrices.mT, ends)
        matmul_triton.add_product(out, empty(len(rows), RANK, dtype=model.dtype), matrices[:, :RANK].contiguous(), ends)
        matmul_triton.add_grads(rows, out, ends, matrices.float(), bias.float())
