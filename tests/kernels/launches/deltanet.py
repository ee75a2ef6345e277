from unittest.mock import patch

import torch
import triton

from stillhouse.kernels.deltanet import decode_triton, ops, rule_triton
from stillhouse.kernels.deltanet.rule_torch import RuleInputs
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.layer.norm_torch import NormSettings
from tests.kernels.launches import empty

KEY_HEADS, SIZE = 16, 128  # as in every published model


def launch(model, tokens, softcap):
    if model.hidden != 2048:  # no setting here depends on a size, and these kernels are slow to compile
        return
    dtype, heads = model.dtype, 32
    widths = [KEY_HEADS * SIZE, KEY_HEADS * SIZE, heads * SIZE, heads * SIZE, heads, heads]
    qkv_width = sum(widths[:3])
    projected, weight = empty(tokens, sum(widths), dtype=dtype, grad=True), empty(qkv_width, 4, dtype=dtype, grad=True)
    positions = empty(tokens, dtype=torch.long)
    documents = Documents([tokens], positions, empty(2, dtype=torch.int32))
    *qkv, gate, beta, step = ops.split_and_convolve(projected, weight, widths, documents, "triton")
    inputs = RuleInputs(*(x.unflatten(1, (-1, SIZE)) for x in qkv), step.float(), beta.float())
    out = ops.delta_rule(inputs, documents, "triton")
    out = ops.gated_norm(out, gate, empty(SIZE, dtype=dtype, grad=True), NormSettings(1e-6, 0.0), "triton")
    is_hopper = triton.runtime.driver.active.get_current_target().arch == 90
    with patch.object(rule_triton, "is_hopper", lambda device: is_hopper):
        out.backward(torch.empty_like(out))
    ops.delta_rule_with_states(inputs, documents, "triton")

    slots, by_head = empty(2 * tokens, dtype=torch.long)[tokens:], empty(heads, dtype=dtype)
    conv_state, state = empty(9, 3, qkv_width, dtype=dtype), empty(9, heads, SIZE, SIZE, dtype=torch.float32)
    convolved = decode_triton.conv_step(conv_state, slots, positions, projected[:, :qkv_width], weight)
    decode_triton.rule_step(state, slots, positions, convolved, beta, step, by_head, by_head)

    # LFM2's convolution has three taps, and no activation.
    x, weight = empty(tokens, model.hidden, dtype=dtype, grad=True), empty(model.hidden, 3, dtype=dtype, grad=True)
    (convolved,) = ops.split_and_convolve(x, weight, [model.hidden], documents, "triton", silu=False)
    convolved.backward(torch.empty_like(convolved))
    decode_triton.conv_step(empty(9, 2, model.hidden, dtype=dtype), slots, positions, x, weight, silu=False)
