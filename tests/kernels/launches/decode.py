import torch

from stillhouse.core.planning.layout import GPU_MAX_ROWS
from stillhouse.kernels.decode import attention_triton, draw_triton
from stillhouse.kernels.decode.attention_torch import DecodeRows
from stillhouse.kernels.decode.draw_torch import SamplingParams
from tests.kernels.launches import empty


def launch(model, tokens, softcap):
    rows = min(tokens, GPU_MAX_ROWS)
    qkv = empty(rows, model.heads + 2 * model.kv, model.dim, dtype=model.dtype).split([model.heads, *[model.kv] * 2], 1)
    cache = [empty(100, model.kv, model.dim, dtype=model.dtype)] * 2
    for count in (rows, 1):
        slots = empty(count, dtype=torch.long)
        step = DecodeRows(empty(9, 1000 + rows, dtype=torch.int32), slots, slots, 1000)
        window = 512 if softcap else None
        sinks = empty(model.heads, dtype=model.dtype) if softcap else None
        attention_triton.attend(*(x[:count] for x in qkv), *cache, step, 0.1, window, softcap, sinks)
        latents = empty(count, 576, dtype=torch.bfloat16)
        attention_triton.attend_latent(latents[:, None].expand(-1, 128, -1), latents, latents, step, 512, 0.1)
    logits, uniforms = empty(rows, model.vocab, dtype=model.dtype), empty(rows, dtype=torch.float64)
    for params in (SamplingParams(0), SamplingParams(0.7, 0.9, 50)) if softcap else (SamplingParams(top_p=0.9),):
        draw_triton.draw(logits, uniforms, params, softcap)
