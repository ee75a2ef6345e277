"""Reads the config keys that Llama and its descendants share.

`config` is always transformers' config object of a language model.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from stillhouse.core.model.blocks.mlp import ACTIVATIONS
from stillhouse.core.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    ModelSpec,
    NormKind,
    NormSpec,
    Rope,
)
from stillhouse.core.model.weight_names import WeightNames

# Not `dynamic`, whose frequencies change with every token of a long sequence, and with the sequences before it.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")

DECODER_NAMES = WeightNames()


class Unsupported(Exception):
    """Names a config value that the model cannot honour. `read_spec` reports it to the user."""

    def __init__(self, key: str, value: Any, supported: str) -> None:
        super().__init__(f"{key}={value!r} is not supported. Supported: {supported}")


def require(config: Any, key: str, *allowed: Any) -> Any:
    """Returns the config's value for `key`, which must be one of `allowed`. A missing key counts as the first."""
    value = getattr(config, key, allowed[0])
    if value not in allowed:
        raise Unsupported(key, value, ", ".join(map(str, allowed)))
    return value


def read_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def check_rope_type(parameters: dict[str, Any]) -> str:
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    # transformers reads mrope as the default type, with an mrope_section, and su as longrope.
    if rope_type not in (*ROPE_TYPES, "mrope", "su"):
        raise Unsupported("rope_type", rope_type, ", ".join(ROPE_TYPES))
    return rope_type


def rope_frequencies(theta: float, features: int) -> tuple[float, ...]:
    """Returns theta^(-2i / features) for each pair i, in radians per position (Su et al., 2021, arXiv:2104.09864)."""
    exponents = torch.arange(0, features, 2, dtype=torch.float32) / features
    return tuple((1.0 / theta**exponents).tolist())


def read_rope(config: Any, layer_type: str | None = None, *, may_be_partial: bool = False) -> Rope:
    """Returns the config's rope. Give `layer_type` if the config has one for each type of layer.

    `may_be_partial` says that the family honours `partial_rotary_factor`, the share of each head that is turned.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
    require(config, "rope_interleaved", False, None)
    rope_type = check_rope_type(parameters)
    turned_share = parameters.get("partial_rotary_factor") or 1
    # A proportional rope spans the whole head, and gives the pairs beyond that share a frequency of zero.
    if turned_share != 1 and not may_be_partial and rope_type != "proportional":
        raise Unsupported("partial_rotary_factor", turned_share, "1.0")
    if rope_type == "default":
        return Rope(rope_frequencies(parameters["rope_theta"], int(read_head_dim(config) * turned_share)))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    rope = Rope(tuple(frequencies.tolist()), magnitude)
    if rope_type != "longrope":
        return rope
    short_length = parameters["original_max_position_embeddings"]
    long_frequencies, _ = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=short_length + 1, layer_type=layer_type)
    return replace(rope, short_length=short_length, long_frequencies=tuple(long_frequencies.tolist()))


def read_layer_types(config: Any, *allowed: str) -> list[str]:
    """Returns the config's `layer_types`, each of which must be one of `allowed`."""
    for layer_type in config.layer_types:
        if layer_type not in allowed:
            raise Unsupported("layer_types", layer_type, ", ".join(allowed))
    return config.layer_types


def read_windows(config: Any) -> list[int | None]:
    """Returns each layer's sliding window, from `layer_types`. None is full attention."""
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    return [windows[layer_type] for layer_type in read_layer_types(config, *windows)]


def plain_attention(heads: int, head_dim: int, rope: Rope | None, *, bias: bool) -> AttentionSpec:
    """Returns full multi-head attention with the usual scale. `bias` is for all four projections."""
    return AttentionSpec(
        heads=heads, kv_heads=heads, head_dim=head_dim, scale=head_dim**-0.5, rope=rope, qkv_bias=bias, out_bias=bias
    )


def read_attention(config: Any, rope: Rope | None, *, bias: bool = False, **fields: Any) -> AttentionSpec:
    """Returns `plain_attention` with the config's query and KV heads, and with any further `fields` of its spec."""
    heads = config.num_attention_heads
    if heads % config.num_key_value_heads:
        raise Unsupported("num_key_value_heads", config.num_key_value_heads, f"divisors of the {heads} heads")
    attention = plain_attention(heads, read_head_dim(config), rope, bias=bias)
    return replace(attention, kv_heads=config.num_key_value_heads, **fields)


def read_norm(config: Any, kind: NormKind = "rms") -> NormSpec:
    return NormSpec(kind, config.rms_norm_eps)


def read_activation(config: Any, key: str = "hidden_act") -> str:
    return require(config, key, *ACTIVATIONS)


def read_mlp(config: Any, *, activation_key: str = "hidden_act", bias: bool = False) -> MLPSpec:
    """Returns the config's gated MLP."""
    width = getattr(config, "intermediate_size", None) or config.moe_intermediate_size
    return MLPSpec(width=width, activation=read_activation(config, activation_key), bias=bias)


def read_experts(config: Any, *, count: int, **fields: Any) -> ExpertsSpec | MLPSpec:
    """Returns a mixture of `count` experts with these `fields` of its spec, or the dense MLP if that is 0."""
    if not count:
        return read_mlp(config)
    return ExpertsSpec(count=count, per_token=config.num_experts_per_tok, activation=read_activation(config), **fields)


def pre_norm_layer(mixer: MixerSpec, feed_forward: MLPSpec | ExpertsSpec, norm: NormSpec) -> LayerSpec:
    """Returns the usual layer, with a norm before each block and none after."""
    return LayerSpec(mixer=mixer, feed_forward=feed_forward, mixer_pre_norm=norm, feed_forward_pre_norm=norm)


def sandwich_layer(mixer: AttentionSpec, feed_forward: MLPSpec, norm: NormSpec) -> LayerSpec:
    """Returns a layer with a norm before each block, and another after it."""
    return replace(pre_norm_layer(mixer, feed_forward, norm), mixer_post_norm=norm, feed_forward_post_norm=norm)


def read_decoder(
    config: Any, layers: Iterable[LayerSpec], final_norm: NormSpec, names: WeightNames = DECODER_NAMES, **fields: Any
) -> ModelSpec:
    """Returns the model around `layers`, with any further `fields` of its spec."""
    # A negative id counts from the end, as in nn.Embedding.
    padding_id = None if config.pad_token_id is None else config.pad_token_id % config.vocab_size
    return ModelSpec(
        family=config.model_type,
        names=names,
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        max_positions=config.max_position_embeddings,
        layer_specs=tuple(layers),
        final_norm=final_norm,
        tied=getattr(config, "tie_word_embeddings", False),  # a multimodal model keeps it in its outer config
        padding_id=padding_id,
        **fields,
    )


def with_body(names: WeightNames, body: str) -> WeightNames:
    """Returns `names` for a checkpoint that has the embedding, the layers and the final norm under `body`."""
    return replace(
        names, body=body, embedding=f"{body}.embed_tokens", layers=f"{body}.layers", final_norm=f"{body}.norm"
    )


def under_language_model(text: ModelSpec, *, tied: bool) -> ModelSpec:
    """Returns `text` as part of a multimodal checkpoint that stores it, with its head, under `language_model`."""
    names = replace(
        with_body(text.names, "language_model.model"),
        head="language_model.lm_head",
        renames=((r"^language_model\.model\.", "model.language_model."), (r"^language_model\.lm_head", "lm_head")),
    )
    return replace(text, names=names, tied=tied, carries_others=True)
