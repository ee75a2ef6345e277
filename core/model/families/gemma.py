"""Gemma 2, 3 and 4, on text."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    InputBlockSpec,
    LayerEmbeddingSpec,
    LayerSpec,
    ModelSpec,
    NormSpec,
    Rope,
    RouterSpec,
    SideMLPSpec,
)
from stillhouse.core.model.weight_names import LayerInputNames, WeightNames

GEMMA_NAMES = WeightNames(feed_forward_pre_norm="pre_feedforward_layernorm")
GEMMA4_NAMES = replace(GEMMA_NAMES, moe="", router="router.proj")
MULTIMODAL_GEMMA4_NAMES = replace(
    common.with_body(GEMMA4_NAMES, "model.language_model"),
    layer_inputs=LayerInputNames(
        table="model.language_model.embed_tokens_per_layer",
        projection="model.language_model.per_layer_model_projection",
        projection_norm="model.language_model.per_layer_projection_norm",
    ),
)


def _read_gemma(config: Any, ropes: list[Rope], **attention_fields: Any) -> ModelSpec:
    """Reads what Gemma 2 and 3 share. `ropes` has each layer's."""
    common.require(config, "use_bidirectional_attention", False, None)
    norm = common.read_norm(config, "rms_plus_one")
    mlp = common.read_mlp(config, activation_key="hidden_activation")
    attention = common.read_attention(config, None, bias=config.attention_bias, **attention_fields)
    layers = []
    for rope, window in zip(ropes, common.read_windows(config), strict=True):
        mixer = replace(attention, rope=rope, window=window, scale=config.query_pre_attn_scalar**-0.5)
        layers.append(common.sandwich_layer(mixer, mlp, norm))
    decoder = common.read_decoder(config, layers, norm, GEMMA_NAMES)
    return replace(decoder, embedding_scale=config.hidden_size**0.5, logit_softcap=config.final_logit_softcapping)


def read_gemma2(config: Any) -> ModelSpec:
    """Reads Gemma 2: norms before and after each block, soft caps, and a sliding window in every other layer."""
    ropes = [common.read_rope(config)] * len(config.layer_types)
    return _read_gemma(config, ropes, softcap=config.attn_logit_softcapping)


def read_gemma3_text(config: Any) -> ModelSpec:
    """Reads Gemma 3: Gemma 2 with QK norm in place of a soft cap on attention, and a rope for each type of layer."""
    common.require(config, "attn_logit_softcapping", None)  # transformers reads it, and then does not apply it
    layer_types = common.read_layer_types(config, "full_attention", "sliding_attention")
    ropes = [common.read_rope(config, layer_type) for layer_type in layer_types]
    return _read_gemma(config, ropes, qk_norm=common.read_norm(config, "rms_plus_one"))


def read_gemma3(config: Any) -> ModelSpec:
    """Reads the language model of a multimodal checkpoint."""
    common.require(config.text_config, "final_logit_softcapping", None)  # transformers applies it only to text models
    return common.under_language_model(read_gemma3_text(config.text_config), tied=bool(config.tie_word_embeddings))


def _kv_source(config: Any, index: int) -> int | None:
    """Returns whose keys a layer reads. Each of the last layers reads the last one of its type before them all."""
    own_kv_layers = config.num_hidden_layers - config.num_kv_shared_layers
    if index < own_kv_layers:
        return None
    alike = [layer for layer in range(own_kv_layers) if config.layer_types[layer] == config.layer_types[index]]
    if not alike:
        reason = "a count that leaves one layer of each type its own keys"
        raise common.Unsupported("num_kv_shared_layers", config.num_kv_shared_layers, reason)
    return alike[-1]


def _gemma4_attention(config: Any, index: int, window: int | None, norm: NormSpec) -> AttentionSpec:
    layer_config = config.per_layer_config[index]
    rope = common.read_rope(layer_config, config.layer_types[index])
    return replace(
        common.read_attention(layer_config, rope, bias=config.attention_bias),
        scale=1.0,
        window=window,
        qk_norm=norm,
        value_norm_eps=norm.eps,
        values_are_keys=config.attention_k_eq_v and window is None,
        kv_source=_kv_source(config, index),
    )


def _gemma4_layer(config: Any, attention: AttentionSpec, norm: NormSpec) -> LayerSpec:
    activation = common.read_activation(config, "hidden_activation")
    mlp = common.read_mlp(config, activation_key="hidden_activation")
    if config.use_double_wide_mlp and attention.kv_source is not None:
        mlp = replace(mlp, width=2 * mlp.width)
    layer = replace(common.sandwich_layer(attention, mlp, norm), output_scale=True)
    if width := getattr(config, "hidden_size_per_layer_input", 0):
        layer = replace(layer, input_block=InputBlockSpec(width=width, activation=activation, norm=norm))
    if not getattr(config, "enable_moe_block", False):
        return layer
    if not 0 < config.top_k_experts <= config.num_experts:
        raise common.Unsupported("top_k_experts", config.top_k_experts, f"1 to {config.num_experts}")
    experts = ExpertsSpec(
        count=config.num_experts,
        per_token=config.top_k_experts,
        width=config.moe_intermediate_size,
        activation=activation,
        normalized=True,
        storage="stacked",
        router=RouterSpec(input_norm_eps=norm.eps, expert_scales=True),
    )
    return replace(layer, feed_forward=experts, side_mlp=SideMLPSpec(mlp=mlp, norm=norm))


def _read_layer_embedding(config: Any, norm: NormSpec) -> LayerEmbeddingSpec | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    rows = config.vocab_size_per_layer_input
    if rows < config.vocab_size:
        raise common.Unsupported("vocab_size_per_layer_input", rows, f"a row for each of {config.vocab_size} tokens")
    return LayerEmbeddingSpec(vocab=rows, width=config.hidden_size_per_layer_input, norm=norm)


def read_gemma4_text(config: Any) -> ModelSpec:
    """Reads Gemma 4. Its full-attention layers have larger heads, and the rest depends on the size.

    E2B and E4B have per-layer embeddings, and upper layers that read the keys and values of lower ones. The larger ones
    use keys as values in full attention, and 26B-A4B has experts beside each MLP. The config of 12B, `gemma4_unified`,
    lacks the keys for per-layer embeddings and for experts.
    """
    common.require(config, "use_bidirectional_attention", None, "vision")  # the second is causal on text
    norm = common.read_norm(config)
    layers = [
        _gemma4_layer(config, _gemma4_attention(config, index, window, norm), norm)
        for index, window in enumerate(common.read_windows(config))
    ]
    return common.read_decoder(
        config,
        layers,
        norm,
        GEMMA4_NAMES,
        embedding_scale=config.hidden_size**0.5,
        layer_embedding=_read_layer_embedding(config, norm),
        logit_softcap=config.final_logit_softcapping,
    )


def read_gemma4(config: Any) -> ModelSpec:
    """Reads the language model of a multimodal checkpoint."""
    text = read_gemma4_text(config.text_config)
    return replace(text, names=MULTIMODAL_GEMMA4_NAMES, tied=config.tie_word_embeddings, carries_others=True)
