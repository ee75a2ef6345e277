"""Llama, and the families that differ from it in a detail: Mistral's, SmolLM3, Granite, Phi and Olmo."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import LayerSpec, ModelSpec, QueryScaling


def read_llama(config: Any) -> ModelSpec:
    """Reads Llama, and the models that are published under its type, such as SmolLM2."""
    norm = common.read_norm(config)
    attention = common.read_attention(config, common.read_rope(config), bias=config.attention_bias)
    layer = common.pre_norm_layer(attention, common.read_mlp(config, bias=config.mlp_bias), norm)
    return common.read_decoder(config, [layer] * config.num_hidden_layers, norm)


def read_mistral(config: Any) -> ModelSpec:
    """Reads Mistral: Llama with one sliding window for all layers."""
    common.require(config, "layer_types", None)
    norm = common.read_norm(config)
    attention = replace(common.read_attention(config, common.read_rope(config)), window=config.sliding_window)
    layer = common.pre_norm_layer(attention, common.read_mlp(config), norm)
    return common.read_decoder(config, [layer] * config.num_hidden_layers, norm)


MIXTRAL_NAMES = replace(
    common.DECODER_NAMES,
    moe="block_sparse_moe",
    expert=("w1", "w3", "w2"),
    renames=((r"\.block_sparse_moe\.", ".mlp."),),
)


def read_mixtral(config: Any) -> ModelSpec:
    """Reads Mixtral: Mistral with a mixture of experts in every layer."""
    # router_jitter_noise is a kind of dropout, and like the others is off whatever the config says.
    experts = common.read_experts(
        config, count=config.num_local_experts, width=config.intermediate_size, normalized=True
    )
    dense = read_mistral(config)
    layers = tuple(replace(layer, feed_forward=experts) for layer in dense.layer_specs)
    return replace(dense, names=MIXTRAL_NAMES, layer_specs=layers)


def read_ministral3(config: Any) -> ModelSpec:
    """Reads Ministral 3: Mistral whose queries grow with their position."""
    rope = config.rope_parameters
    growth = None
    if rope.get("llama_4_scaling_beta"):
        growth = QueryScaling(rate=rope["llama_4_scaling_beta"], period=rope["original_max_position_embeddings"])
    plain = read_mistral(config)
    layers = tuple(
        replace(layer, mixer=replace(attention, query_scaling=growth))
        for layer, attention in zip(plain.layer_specs, plain.attention_specs, strict=True)
    )
    return replace(plain, layer_specs=layers)


def read_mistral3(config: Any) -> ModelSpec:
    """Reads the language model of a multimodal checkpoint: Ministral 3, or in Mistral Small 3 a plain Mistral."""
    readers = {"ministral3": read_ministral3, "mistral": read_mistral}
    text_type = common.require(config.text_config, "model_type", *readers)
    text = readers[text_type](config.text_config)
    # The outer config ties by default, yet the larger models leave it at that and store a head of their own.
    tied = config.tie_word_embeddings if "tie_word_embeddings" in config.stated_keys else text.tied
    return common.under_language_model(text, tied=tied)


def read_smollm3(config: Any) -> ModelSpec:
    """Reads SmolLM3: Llama without rope in some layers."""
    norm = common.read_norm(config)
    rope = common.read_rope(config)
    mlp = common.read_mlp(config, bias=config.mlp_bias)
    layers = []
    for index, window in enumerate(common.read_windows(config)):
        has_rope = config.no_rope_layers[index]  # despite its name, this list has a 1 for each layer with rope
        attention = common.read_attention(config, rope if has_rope else None, bias=config.attention_bias)
        layers.append(common.pre_norm_layer(replace(attention, window=window), mlp, norm))
    return common.read_decoder(config, layers, norm)


def read_granite(config: Any) -> ModelSpec:
    """Reads Granite: Llama with constant multipliers on the embedding, the scores, each block and the logits."""
    norm = common.read_norm(config)
    attention = common.read_attention(config, common.read_rope(config), bias=config.attention_bias)
    attention = replace(attention, scale=float(config.attention_multiplier))
    layer = common.pre_norm_layer(attention, common.read_mlp(config, bias=config.mlp_bias), norm)
    layer = replace(layer, block_scale=config.residual_multiplier)
    return replace(
        common.read_decoder(config, [layer] * config.num_hidden_layers, norm),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


PHI3_NAMES = replace(
    common.DECODER_NAMES, qkv=("self_attn.qkv_proj",), mlp_gate="mlp.gate_up_proj", mlp_up="mlp.gate_up_proj"
)


def read_phi3(config: Any) -> ModelSpec:
    """Reads Phi-3 and Phi-4: Llama with one matrix for q, k and v, another for gate and up, and a partial rope."""
    norm = common.read_norm(config)
    attention = common.read_attention(config, common.read_rope(config, may_be_partial=True))
    layer = common.pre_norm_layer(replace(attention, window=config.sliding_window), common.read_mlp(config), norm)
    return common.read_decoder(config, [layer] * config.num_hidden_layers, norm, PHI3_NAMES)


def read_olmo3(config: Any) -> ModelSpec:
    """Reads Olmo 3: norms only after the blocks, QK norm over all heads, and a rope for each type of layer."""
    norm = common.read_norm(config)
    mlp = common.read_mlp(config)
    layers = []
    for layer_type, window in zip(config.layer_types, common.read_windows(config), strict=True):
        attention = common.read_attention(config, common.read_rope(config, layer_type), bias=config.attention_bias)
        attention = replace(attention, window=window, qk_norm=norm, qk_norm_is_wide=True)
        layers.append(LayerSpec(mixer=attention, feed_forward=mlp, mixer_post_norm=norm, feed_forward_post_norm=norm))
    return common.read_decoder(config, layers, norm)
