"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families.common import (
    DECODER_NAMES,
    pre_norm_layer,
    read_attention,
    read_decoder,
    read_norm,
    read_rope,
    read_windows,
    require,
)
from stillhouse.core.model.spec import ClampedGate, ExpertsSpec, ModelSpec, RouterSpec

NAMES = replace(DECODER_NAMES, router="router")


def read(config: Any) -> ModelSpec:
    require(config, "hidden_act", "silu")
    norm = read_norm(config)
    attention = replace(read_attention(config, read_rope(config), bias=config.attention_bias), sinks=True)
    experts = ExpertsSpec(
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        width=config.intermediate_size,
        activation=ClampedGate(gain=getattr(config, "swiglu_alpha", 1.702), limit=getattr(config, "swiglu_limit", 7.0)),
        normalized=True,  # which equals a softmax over the chosen logits alone
        router=RouterSpec(logit_bias=True),
        storage="interleaved",
        bias=True,
    )
    layers = [pre_norm_layer(replace(attention, window=window), experts, norm) for window in read_windows(config)]
    return read_decoder(config, layers, norm, NAMES)
