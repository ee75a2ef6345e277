"""Llama, and the families that differ from it in a detail: Mistral's, SmolLM3, Phi and Olmo."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec, QueryScaling
from stillhouse.core.model.weight_names import WeightNames

MIXTRAL_NAMES = WeightNames(
    moe="block_sparse_moe", expert=("w1", "w3", "w2"), renames=((r"\.block_sparse_moe\.", ".mlp."),)
)
PHI3_NAMES = WeightNames(qkv=("self_attn.qkv_proj",), mlp_gate="mlp.gate_up_proj", mlp_up="mlp.gate_up_proj")


def _read_uniform(
    config: Any, attention: AttentionSpec, feed_forward: MLPSpec | ExpertsSpec, **fields: Any
) -> ModelSpec:
    """Returns a model whose layers are all alike, with any further `fields` of its spec."""
    norm = common.read_norm(config)
    layer = common.pre_norm_layer(attention, feed_forward, norm)
    return common.read_decoder(config, [layer] * config.num_hidden_layers, norm, **fields)


def read_llama(config: Any) -> ModelSpec:
    """Reads Llama, and the models that are published under its type, such as SmolLM2.

    A user's family starts from this too, so a config may lack the keys for biases.
    """
    attention = common.read_attention(config, common.read_rope(config), bias=getattr(config, "attention_bias", False))
    return _read_uniform(config, attention, common.read_mlp(config, bias=getattr(config, "mlp_bias", False)))


def _mistral_attention(config: Any) -> AttentionSpec:
    common.require(config, "layer_types", None)
    return common.read_attention(config, common.read_rope(config), window=config.sliding_window)


def read_mistral(config: Any) -> ModelSpec:
    """Reads Mistral: Llama with one sliding window for all layers."""
    return _read_uniform(config, _mistral_attention(config), common.read_mlp(config))


def read_ministral(config: Any) -> ModelSpec:
    """Reads Ministral 8B: Mistral with a window in only some layers. Its config may call itself a `mistral`."""
    norm = common.read_norm(config)
    attention = common.read_attention(config, common.read_rope(config))
    mixers = [replace(attention, window=window) for window in common.read_windows(config)]
    mlp = common.read_mlp(config)
    return common.read_decoder(config, [common.pre_norm_layer(mixer, mlp, norm) for mixer in mixers], norm)


def read_mixtral(config: Any) -> ModelSpec:
    """Reads Mixtral: Mistral with a mixture of experts in every layer."""
    # router_jitter_noise is a kind of dropout, and like the others is off whatever the config says.
    experts = common.read_experts(
        config, count=config.num_local_experts, width=config.intermediate_size, normalized=True
    )
    return _read_uniform(config, _mistral_attention(config), experts, names=MIXTRAL_NAMES)


def read_ministral3(config: Any) -> ModelSpec:
    """Reads Ministral 3: Mistral whose queries grow with their position."""
    attention = _mistral_attention(config)
    rope = config.rope_parameters
    if rate := rope.get("llama_4_scaling_beta"):
        attention = replace(attention, query_scaling=QueryScaling(rate, rope["original_max_position_embeddings"]))
    return _read_uniform(config, attention, common.read_mlp(config))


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


def read_phi3(config: Any) -> ModelSpec:
    """Reads Phi-3 and Phi-4: Llama with one matrix for q, k and v, another for gate and up, and a partial rope."""
    rope = common.read_rope(config, may_be_partial=True)
    attention = common.read_attention(config, rope, window=config.sliding_window)
    return _read_uniform(config, attention, common.read_mlp(config), names=PHI3_NAMES)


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
