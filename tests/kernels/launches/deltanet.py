import torch

from stillhouse.kernels.deltanet import decode_triton, ops
from stillhouse.kernels.deltanet.documents import Documents
from stillhouse.kernels.deltanet.rule_torch import RuleInputs
from stillhouse.kernels.layer.norm_torch import NormSettings
from tests.kernels.launches import empty

SIZE = 128  # of the heads of every published model
# Value heads, by the width of the model that stands for them: Qwen3.5-2B, and two to each key head as in the 9B.
HEADS = {2048: 16, 8192: 32}
KEY_HEADS = 16


def launch(model, tokens, softcap):
    if model.hidden not in HEADS:
        return
    dtype, heads = model.dtype, HEADS[model.hidden]
    widths = [KEY_HEADS * SIZE, KEY_HEADS * SIZE, heads * SIZE, heads * SIZE, heads, heads]
    qkv_width = sum(widths[:3])
    projected, weight = empty(tokens, sum(widths), dtype=dtype, grad=True), empty(qkv_width, 4, dtype=dtype, grad=True)
    positions = empty(tokens, dtype=torch.long)
    documents = Documents([tokens], positions, empty(2, dtype=torch.int32))
    *qkv, gate, beta, step = ops.split_and_convolve(projected, weight, widths, documents, "triton")
    inputs = RuleInputs(*(x.unflatten(1, (-1, SIZE)) for x in qkv), step.float(), beta.float())
    out = ops.delta_rule(inputs, documents, "triton")
    out = ops.gated_norm(out, gate, empty(SIZE, dtype=dtype, grad=True), NormSettings(1e-6, 0.0), "triton")
    out.backward(torch.empty_like(out))
    if heads == KEY_HEADS:
        ops.delta_rule_with_states(inputs, documents, "triton")

    slots, by_head = empty(2 * tokens, dtype=torch.long)[tokens:], empty(heads, dtype=dtype)
    conv_state, state = empty(9, 3, qkv_width, dtype=dtype), empty(9, heads, SIZE, SIZE, dtype=torch.float32)
    convolved = decode_triton.conv_step(conv_state, slots, positions, projected[:, :qkv_width], weight)
    decode_triton.rule_step(state, slots, positions, convolved, beta, step, by_head, by_head)
