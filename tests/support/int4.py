"""Tiny models whose widths the four-bit blocks divide, and checks of the grid by llama.cpp's own Python package."""

import gguf
import numpy as np
import torch

from tests.support.families import cases

WIDTHS = {
    **dict.fromkeys(["hidden_size", "n_embd", "block_dim", "conv_dim"], 96),
    **dict.fromkeys(["intermediate_size", "n_inner", "block_ff_dim", "block_multiple_of"], 64),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim"], 32),
    **dict.fromkeys(["head_dim", "linear_value_head_dim"], 16),
}


def fitting(zoo, family="llama", seed=0, **changes):
    """The folder of a model in which every projection can be rounded."""
    config = cases()[family].config
    sizes = {key: size for key, size in WIDTHS.items() if key in config}
    if family == "qwen2_5_vl":
        sizes["num_attention_heads"] = 12
    if family == "phi3":  # its rope has a factor for each pair of a head's features
        sizes |= {"num_attention_heads": 2 * config["num_attention_heads"]}
    return zoo(family, seed, **sizes | changes)


def through_q4_0(matrix):
    """`[..., out, in]`, as llama.cpp rounds it."""
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(np.ascontiguousarray(matrix.float().numpy()), kind), kind))


def is_on_grid(matrix):
    exact_in_16_bits = all(torch.equal(matrix.to(dtype).to(matrix), matrix) for dtype in (torch.half, torch.bfloat16))
    return exact_in_16_bits and torch.equal(through_q4_0(matrix), matrix.float())
