"""GPT-2 and gpt-oss."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import AttentionSpec, ClampedGate, ExpertsSpec, MLPSpec, ModelSpec, NormSpec, RouterSpec
from stillhouse.core.model.weight_names import WeightNames

GPT2_NAMES = WeightNames(
    body="transformer",
    embedding="transformer.wte",
    positions="transformer.wpe",
    layers="transformer.h",
    final_norm="transformer.ln_f",
    mixer_pre_norm="ln_1",
    feed_forward_pre_norm="ln_2",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_up="mlp.c_fc",
    mlp_down="mlp.c_proj",
    input_major=True,
)


def _gpt2_attention(config: Any, layer: int) -> AttentionSpec:
    # reorder_and_upcast_attn asks for attention scores in fp32, which every attention path gives.
    attention = common.plain_attention(config.n_head, config.n_embd // config.n_head, rope=None, bias=True)
    scale = attention.scale if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= layer + 1
    return replace(attention, scale=scale)


def read_gpt2(config: Any) -> ModelSpec:
    """Reads GPT-2: learned positions, LayerNorm, biases everywhere, and an MLP without a gate."""
    common.require(config, "add_cross_attention", False)
    norm = NormSpec("layer", config.layer_norm_epsilon)
    mlp = MLPSpec(
        width=config.n_inner or 4 * config.n_embd,
        activation=common.read_activation(config, "activation_function"),
        gated=False,
        bias=True,
    )
    layers = [common.pre_norm_layer(_gpt2_attention(config, layer), mlp, norm) for layer in range(config.n_layer)]
    return ModelSpec(
        family=config.model_type,
        names=GPT2_NAMES,
        vocab=config.vocab_size,
        hidden=config.n_embd,
        max_positions=config.n_positions,
        layer_specs=tuple(layers),
        final_norm=norm,
        tied=config.tie_word_embeddings,
        depth_scaled_init=True,
    )


def read_gpt_oss(config: Any) -> ModelSpec:
    """Reads gpt-oss: sinks, a short window in every other layer, and experts with biases and a clamped gate."""
    common.require(config, "hidden_act", "silu")
    norm = common.read_norm(config)
    attention = common.read_attention(config, common.read_rope(config), bias=config.attention_bias, sinks=True)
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
    layers = [
        common.pre_norm_layer(replace(attention, window=window), experts, norm)
        for window in common.read_windows(config)
    ]
    return common.read_decoder(config, layers, norm, WeightNames(router="router"))
