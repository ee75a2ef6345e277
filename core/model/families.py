"""Each supported family: a function from its Hugging Face config to a `ModelSpec`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ACTIVATIONS, ModelSpec, Rope, WeightNames

# Types whose frequencies change with the sequence length would make a sample depend on its pack.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class _Unsupported(Exception):
    def __init__(self, key: str, value: Any, supported: str) -> None:
        super().__init__(f"{key}={value!r} is not supported. Supported: {supported}")


def _require(config: Any, key: str, *allowed: Any) -> Any:
    value = getattr(config, key, allowed[0])
    if value not in allowed:
        raise _Unsupported(key, value, ", ".join(map(str, allowed)))
    return value


def _check_rope_type(parameters: dict[str, Any]) -> str:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in ROPE_TYPES:
        raise _Unsupported("rope_type", kind, ", ".join(ROPE_TYPES))
    return kind


def _rope(config: Any, head_dim: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    _require(config, "rope_interleaved", False, None)
    if (share := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise _Unsupported("partial_rotary_factor", share, "1.0")
    kind = _check_rope_type(parameters)
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), magnitude)


def _layer_windows(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for kind in config.layer_types:
        if kind not in windows:
            raise _Unsupported("layer_types", kind, ", ".join(windows))
    return tuple(windows[kind] for kind in config.layer_types)


def _decoder(config: Any, activation_key: str = "hidden_act") -> ModelSpec:
    """What Llama and its descendants share."""
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise _Unsupported("num_key_value_heads", config.num_key_value_heads, f"divisors of the {heads} heads")
    return ModelSpec(
        family=config.model_type,
        names=WeightNames(),
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        layers=layers,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        intermediate=config.intermediate_size,
        max_positions=config.max_position_embeddings,
        activation=_require(config, activation_key, *ACTIVATIONS),
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        rope=_rope(config, head_dim),
        windows=(None,) * layers,
        attention_scales=(head_dim**-0.5,) * layers,
        padding_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
    )


def _attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "attention_out_bias": config.attention_bias}


def _llama(config: Any) -> ModelSpec:
    return replace(_decoder(config), mlp_bias=config.mlp_bias, **_attention_biases(config))


def _mistral(config: Any) -> ModelSpec:
    _require(config, "layer_types", None)
    return replace(_decoder(config), windows=(config.sliding_window,) * config.num_hidden_layers)


def _qwen2(config: Any) -> ModelSpec:
    return replace(_decoder(config), qkv_bias=True, windows=_layer_windows(config))


def _qwen3(config: Any) -> ModelSpec:
    names = WeightNames(qk_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return replace(_decoder(config), names=names, windows=_layer_windows(config), **_attention_biases(config))


def _gemma2(config: Any) -> ModelSpec:
    _require(config, "use_bidirectional_attention", False, None)
    return replace(
        _decoder(config, "hidden_activation"),
        names=WeightNames(
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        norm="rms_plus_one",
        windows=_layer_windows(config),
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        attention_softcap=config.attn_logit_softcapping,
        logit_softcap=config.final_logit_softcapping,
        embedding_scale=config.hidden_size**0.5,
        **_attention_biases(config),
    )


def _gpt2(config: Any) -> ModelSpec:
    # reorder_and_upcast_attn asks for attention scores in fp32, which every attention path gives.
    _require(config, "add_cross_attention", False)
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return ModelSpec(
        family="gpt2",
        names=WeightNames(
            body="transformer",
            embedding="transformer.wte",
            positions="transformer.wpe",
            final_norm="transformer.ln_f",
            layers="transformer.h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            input_major=True,
        ),
        vocab=config.vocab_size,
        hidden=config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        intermediate=config.n_inner or 4 * config.n_embd,
        max_positions=config.n_positions,
        activation=_require(config, "activation_function", *ACTIVATIONS),
        norm_eps=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        rope=None,
        windows=(None,) * config.n_layer,
        attention_scales=tuple(
            scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale for layer in range(config.n_layer)
        ),
        norm="layer",
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gpt2": _gpt2,
}


def _check_raw(raw: dict[str, Any]) -> None:
    if raw.get("model_type") not in FAMILIES:
        raise _Unsupported("the architecture model_type", raw.get("model_type"), ", ".join(FAMILIES))
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", quantization)
        raise _Unsupported("quantization_config", method, "unquantized checkpoints")
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise _Unsupported("architectures", architecture, "causal language models")
    _check_rope_type(raw.get("rope_scaling") or raw.get("rope_parameters") or {})


def read_spec(raw: dict[str, Any], origin: str) -> ModelSpec:
    """The spec for a `config.json`. transformers fills in its defaults and reads its older spellings."""
    from transformers import AutoConfig

    try:
        _check_raw(raw)
        return FAMILIES[raw["model_type"]](AutoConfig.for_model(**copy.deepcopy(raw)))
    except _Unsupported as error:
        raise UserError(f"{origin}: {error}") from None
    except Exception as error:  # transformers' validators raise types of their own
        raise UserError(f"{origin} is not a valid model config: {' '.join(str(error).split())}") from error
