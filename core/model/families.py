"""Each supported family: a function from its Hugging Face config to a `ModelSpec`."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ACTIVATIONS, Experts, ModelSpec, Recurrence, Rope, Vision, WeightNames

# Types whose frequencies change with the sequence length would make a sample depend on its pack.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
QK_NORMED = WeightNames(qk_norms=("self_attn.q_norm", "self_attn.k_norm"))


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
    if kind not in (*ROPE_TYPES, "mrope"):  # which transformers reads as the default, with an mrope_section
        raise _Unsupported("rope_type", kind, ", ".join(ROPE_TYPES))
    return kind


def _rope(config: Any, head_dim: int, may_be_partial: bool) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    _require(config, "rope_interleaved", False, None)
    if (share := parameters.get("partial_rotary_factor") or 1) != 1 and not may_be_partial:
        raise _Unsupported("partial_rotary_factor", share, "1.0")
    kind = _check_rope_type(parameters)
    if kind == "default":
        exponents = torch.arange(0, int(head_dim * share), 2, dtype=torch.float32) / int(head_dim * share)
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), magnitude)


def _layer_windows(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for kind in config.layer_types:
        if kind not in windows:
            raise _Unsupported("layer_types", kind, ", ".join(windows))
    return tuple(windows[kind] for kind in config.layer_types)


def _decoder(config: Any, activation_key: str = "hidden_act", partial_rope: bool = False) -> ModelSpec:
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
        intermediate=getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
        max_positions=config.max_position_embeddings,
        activation=_require(config, activation_key, *ACTIVATIONS),
        norm_eps=config.rms_norm_eps,
        tied=getattr(config, "tie_word_embeddings", False),  # a multimodal model keeps it in its outer config
        rope=_rope(config, head_dim, partial_rope),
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
    return replace(_decoder(config), names=QK_NORMED, windows=_layer_windows(config), **_attention_biases(config))


def _experts(config: Any, layers: Iterable[int], count: int, width: int, normalized: bool) -> Experts | None:
    if count and not 0 < config.num_experts_per_tok <= count:
        raise _Unsupported("num_experts_per_tok", config.num_experts_per_tok, f"1 to {count}")
    shared = getattr(config, "shared_expert_intermediate_size", 0)
    experts = Experts(frozenset(layers), count, config.num_experts_per_tok, width, normalized, shared)
    return experts if count and experts.layers else None


def _qwen3_moe(config: Any) -> ModelSpec:
    layers, step = config.num_hidden_layers, config.decoder_sparse_step
    sparse = set(range(step - 1, layers, step)) - set(config.mlp_only_layers)
    experts = _experts(config, sparse, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob)
    windows = (config.sliding_window,) * layers
    return replace(_decoder(config), names=QK_NORMED, windows=windows, experts=experts, **_attention_biases(config))


def _mixtral(config: Any) -> ModelSpec:
    # router_jitter_noise is a kind of dropout, and like the others is off whatever the config says.
    names = WeightNames(
        moe="block_sparse_moe", expert=("w1", "w3", "w2"), renames=((r"\.block_sparse_moe\.", ".mlp."),)
    )
    experts = _experts(
        config, range(config.num_hidden_layers), config.num_local_experts, config.intermediate_size, True
    )
    return replace(_mistral(config), names=names, experts=experts)


def _qwen3_5_text(config: Any, body: str = "model") -> ModelSpec:
    for kind in set(config.layer_types) - {"linear_attention", "full_attention"}:
        raise _Unsupported("layer_types", kind, "linear_attention, full_attention")
    _require(config, "hidden_act", "silu", "swish")
    _require(config, "attn_output_gate", True)
    layers = frozenset(layer for layer, kind in enumerate(config.layer_types) if kind == "linear_attention")
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    experts = None
    if hasattr(config, "num_experts"):
        experts = _experts(
            config, range(config.num_hidden_layers), config.num_experts, config.moe_intermediate_size, True
        )
    return replace(
        _decoder(config, partial_rope=True),
        names=replace(
            QK_NORMED, body=body, embedding=f"{body}.embed_tokens", layers=f"{body}.layers", final_norm=f"{body}.norm"
        ),
        norm="rms_plus_one",
        gated_attention=True,
        recurrence=Recurrence(layers, *heads, *sizes),
        experts=experts,
        **_attention_biases(config),
    )


def _qwen3_5(config: Any) -> ModelSpec:
    """Only the language model. On text, its multimodal rope is the ordinary one."""
    spec = _qwen3_5_text(config.text_config, "model.language_model")
    return replace(spec, tied=config.tie_word_embeddings, carries_others=True)


def _qwen2_5_vl(config: Any) -> ModelSpec:
    text, seen = _qwen2(config.text_config), config.vision_config
    assert text.rope is not None
    sections = config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    if len(axes) != len(text.rope.frequencies):
        raise _Unsupported("mrope_section", sections, f"sections that add up to {len(text.rope.frequencies)}")
    size = seen.hidden_size // seen.num_heads
    theta = (getattr(seen, "rope_parameters", None) or {}).get("rope_theta", 1e4)
    frequencies = (1.0 / theta ** (torch.arange(0, size // 2, 2, dtype=torch.float32) / (size // 2))).tolist()
    names = {"attention_norm": "norm1", "attention_out": "attn.proj", "mlp_norm": "norm2"}
    tower = replace(
        text,
        names=WeightNames(body="visual", layers="visual.blocks", qkv=("attn.qkv",), **names),  # type: ignore[arg-type]
        hidden=seen.hidden_size,
        layers=seen.depth,
        heads=seen.num_heads,
        kv_heads=seen.num_heads,
        head_dim=size,
        intermediate=seen.intermediate_size,
        activation=_require(seen, "hidden_act", *ACTIVATIONS),
        norm_eps=1e-6,
        rope=Rope(tuple(frequencies * 2), axes=(0,) * len(frequencies) + (1,) * len(frequencies)),
        windows=(None,) * seen.depth,
        attention_scales=(size**-0.5,) * seen.depth,
        attention_out_bias=True,
        mlp_bias=True,
    )
    patch, merge = seen.patch_size, seen.spatial_merge_size
    shape, window = (seen.in_channels, seen.temporal_patch_size, patch, patch), seen.window_size // merge // patch
    return replace(
        text,
        names=WeightNames(renames=((r"^model\.", "model.language_model."), (r"^visual\.", "model.visual."))),
        tied=config.tie_word_embeddings,
        rope=replace(text.rope, axes=axes),
        vision=Vision(tower, shape, merge, window, frozenset(seen.fullatt_block_indexes), config.image_token_id),
    )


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
    "qwen3_moe": _qwen3_moe,
    "mixtral": _mixtral,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_text": _qwen3_5_text,
    "qwen3_5_moe": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_text,
}


def _check_raw(raw: dict[str, Any]) -> None:
    if raw.get("model_type") not in FAMILIES:
        raise _Unsupported("the architecture model_type", raw.get("model_type"), ", ".join(FAMILIES))
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", quantization)
        if method != "fp8" or not quantization.get("weight_block_size"):
            raise _Unsupported("quantization_config", method, "unquantized checkpoints, and fp8 in blocks")
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            raise _Unsupported("architectures", architecture, "causal language models")
    text = raw.get("text_config") or raw
    _check_rope_type(text.get("rope_scaling") or text.get("rope_parameters") or {})


def read_spec(raw: dict[str, Any], origin: str) -> ModelSpec:
    """The spec for a `config.json`. transformers fills in its defaults and reads its older spellings."""
    from transformers import AutoConfig

    try:
        _check_raw(raw)
        config = AutoConfig.for_model(**copy.deepcopy(raw))
        scale = getattr(config.get_text_config(), "initializer_range", 0.02)
        return replace(FAMILIES[raw["model_type"]](config), family=raw["model_type"], initial_scale=scale)
    except _Unsupported as error:
        raise UserError(f"{origin}: {error}") from None
    except Exception as error:  # transformers' validators raise types of their own
        raise UserError(f"{origin} is not a valid model config: {' '.join(str(error).split())}") from error
