"""Qwen3.5: layers of Gated DeltaNet and of gated attention, with a dense MLP or with experts, and a vision encoder."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families.common import (
    DECODER_NAMES,
    Unsupported,
    pre_norm_layer,
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
    read_norm,
    read_rope,
    require,
    with_body,
)
from stillhouse.core.model.families.qwen3_vl import interleave_axes, read_vision
from stillhouse.core.model.spec import DeltaNetSpec, ExpertsSpec, MLPSpec, ModelSpec
from stillhouse.core.model.weight_names import DeltaNetNames

LAYER_TYPES = ("linear_attention", "full_attention")

TEXT_NAMES = replace(
    DECODER_NAMES,
    delta_net=DeltaNetNames(
        qkv="linear_attn.in_proj_qkv",
        gate="linear_attn.in_proj_z",
        beta="linear_attn.in_proj_b",
        step="linear_attn.in_proj_a",
        conv="linear_attn.conv1d",
        out_norm="linear_attn.norm",
        out="linear_attn.out_proj",
        log_rate="linear_attn.A_log",
        step_bias="linear_attn.dt_bias",
    ),
)
MULTIMODAL_NAMES = with_body(TEXT_NAMES, "model.language_model")


def _read_feed_forward(config: Any) -> ExpertsSpec | MLPSpec:
    if not hasattr(config, "num_experts"):
        return read_mlp(config)
    return read_experts(
        config,
        count=config.num_experts,
        width=config.moe_intermediate_size,
        normalized=True,
        shared_width=getattr(config, "shared_expert_intermediate_size", 0),
    )


def read_text(config: Any) -> ModelSpec:
    """A checkpoint of the language model alone."""
    for layer_type in config.layer_types:
        if layer_type not in LAYER_TYPES:
            raise Unsupported("layer_types", layer_type, ", ".join(LAYER_TYPES))
    require(config, "hidden_act", "silu", "swish")
    require(config, "attn_output_gate", True)

    norm = read_norm(config, "rms_plus_one")
    rope = interleave_axes(read_rope(config, may_be_partial=True), config, default_sections=[11, 11, 10])
    attention = read_attention(config, rope, bias=config.attention_bias)
    attention = replace(attention, qk_norm=norm, gated=True)
    delta_net = DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        out_norm=read_norm(config, "rms"),
    )
    feed_forward = _read_feed_forward(config)
    layers = [
        pre_norm_layer(delta_net if layer_type == "linear_attention" else attention, feed_forward, norm)
        for layer_type in config.layer_types
    ]
    return read_decoder(config, layers, norm, TEXT_NAMES)


def read(config: Any) -> ModelSpec:
    """A multimodal checkpoint. It also holds layers for multi-token prediction, which are carried."""
    text = read_text(config.text_config)
    whole_class = "Qwen3_5MoeForConditionalGeneration" if text.experts else "Qwen3_5ForConditionalGeneration"
    names = replace(MULTIMODAL_NAMES, class_with_two_namings=whole_class)
    vision = read_vision(config, text, deep_stack_layers=[])
    return replace(text, names=names, tied=config.tie_word_embeddings, optional_vision=vision, carries_others=True)
