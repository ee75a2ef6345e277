import torch

from stillhouse.kernels.int4 import grid_triton
from stillhouse.kernels.layer import ops
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.optim import update_triton
from stillhouse.kernels.optim.update_torch import AdamStep
from tests.kernels.launches import empty


def launch(model, tokens, softcap):
    dtype, kernels, settings = model.dtype, ops.select_kernels("triton", torch.device("meta")), NormSettings(1e-6, 0.0)
    x, weight = empty(tokens, model.hidden, dtype=dtype, grad=True), empty(model.hidden, dtype=dtype, grad=model.norms)
    qkv = empty(tokens, (model.heads + 2 * model.kv) * model.dim, dtype=dtype, grad=True).unflatten(1, (-1, model.dim))
    qk_weight = empty(model.dim, dtype=dtype, grad=True) if model.norms else None
    rotation = empty(tokens, 2, model.pairs, dtype=torch.float32)
    outs = [
        *ops.add_rms_norm(x, x, weight, settings, kernels),
        *ops.rope(qkv, model.kv, rotation, qk_weight, qk_weight, settings, kernels),
        ops.gated(empty(tokens, 2 * model.mlp, dtype=dtype, grad=True), "gelu_tanh" if softcap else "silu", kernels),
        ops.clamped_gate(empty(tokens, 2 * 2880, dtype=torch.bfloat16, grad=True), 1.702, 7.0, kernels),
    ]
    torch.autograd.backward(outs, [out.new_empty(out.shape) for out in outs])
    state = [empty(model.hidden * model.mlp, dtype=torch.float32)] * 4
    update_triton.adamw_update(*state, state[0].to(dtype), AdamStep(tokens, 1e-3, 0.1, 0.9, 0.95, 1e-8, 1.0))
    grid_triton.round_to_grid(state[0], state[0].bfloat16(), state[0].to(dtype))
