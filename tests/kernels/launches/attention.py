from unittest.mock import patch

import torch
import triton

from stillhouse.kernels.attention import ops, tiles
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.documents import Documents
from tests.kernels.launches import empty


def attend(heads, kv_heads, dim, dtype, tokens, softcap, has_sinks):
    qkv = empty(tokens, heads + 2 * kv_heads, dim, dtype=dtype, grad=True)
    documents = Documents([tokens], empty(tokens, dtype=torch.int64), empty(2, dtype=torch.int32), causal=tokens != 17)
    sinks = empty(heads, dtype=dtype) if has_sinks else None
    scores = ScoreSettings(0.1, window=tokens if tokens % 2 else None, softcap=softcap, sinks=sinks)
    out = ops.attend(*qkv.split([heads, kv_heads, kv_heads], 1), documents, scores, "triton")
    out.backward(torch.empty_like(out))


def launch(model, tokens, softcap):
    is_hopper = triton.runtime.driver.active.get_current_target().arch == 90
    with patch.object(tiles, "is_hopper", lambda device: is_hopper):
        if model.heads == 32 and model.dim == 128:  # a second model of that width reaches the tiles for a soft cap
            softcap = 50.0
        attend(model.heads, model.kv, model.dim, model.dtype, tokens, softcap, has_sinks=model.dim == 64)
        if model.kv == 8 and model.norms:  # once for each target: the widest heads
            attend(8, 1, 512, model.dtype, tokens, None, has_sinks=False)
