"""Configs for models that start from random weights: the named sizes, and the changes of `model.config`.

Most named sizes have the shape of the published model of that name.
"""

import copy
from typing import Any

from stillhouse.core.utils.errors import UserError

# The short names that `model.config` takes -> the keys of config.json.
DECODER_KEYS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "vocab": "vocab_size",
}
GPT2_KEYS = {
    "width": "n_embd",
    "depth": "n_layer",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "context": "n_positions",
    "vocab": "vocab_size",
}
GRANITE4_KEYS = DECODER_KEYS | {"mlp_width": "shared_intermediate_size"}
# LFM2's makers state some sizes again, under the names that vLLM reads.
LFM2_SYNONYMS = {
    "hidden_size": ("block_dim", "conv_dim", "conv_dim_out"),
    "num_attention_heads": ("num_heads",),
    "intermediate_size": ("block_ff_dim",),
}


def short_names(model_type: str | None) -> dict[str, str]:
    return {"gpt2": GPT2_KEYS, "granitemoehybrid": GRANITE4_KEYS}.get(str(model_type), DECODER_KEYS)


def dependent_entries(config: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of a language model's config that must follow those in which it differs from `before`."""
    changed = {key: value for key, value in config.items() if value != before.get(key)}
    entries: dict[str, Any] = {}
    if config.get("model_type") in ("lfm2", "lfm2_moe"):
        for key, synonyms in LFM2_SYNONYMS.items():
            entries |= {synonym: changed[key] for synonym in synonyms if key in changed and synonym in config}
        if "intermediate_size" in changed and config["model_type"] == "lfm2":  # or it would not be the MLP's width
            entries["block_auto_adjust_ff_dim"] = changed.get("block_auto_adjust_ff_dim", False)
        if "layer_types" in changed and config.get("full_attn_idxs"):
            entries["full_attn_idxs"] = [layer for layer, kind in enumerate(config["layer_types"]) if kind != "conv"]
    if config.get("model_type") == "granitemoehybrid" and "hidden_size" in changed:
        # transformers checks these even in a model without Mamba layers.
        entries |= {"mamba_n_heads": config["hidden_size"], "mamba_d_head": config.get("mamba_expand", 2)}
    return entries


def _size(base: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """Returns a config.json from settings that may go by their short names."""
    keys = short_names(base["model_type"])
    return {keys.get(name, name): value for name, value in (base | settings).items()}


_GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "context": 1024, "vocab": 50_257}
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
_SMOLLM2 = _LLAMA | {"rope_theta": 1e5, "context": 8192, "vocab": 49_152}
_LLAMA_3 = _LLAMA | {"rope_theta": 5e5, "context": 8192, "vocab": 128_256, "kv_heads": 8}
_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "context": 40_960,
    "vocab": 151_936,
    "head_dim": 128,
    "kv_heads": 8,
}
_QWEN3_MOE = _QWEN3 | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
# transformers' defaults give these families the rest: their windows, soft caps and the pattern of their layers.
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "tie_word_embeddings": True,
    "rope_theta": 1e7,
    "context": 262_144,
    "vocab": 248_320,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "context": 131_072, "vocab": 201_088}
_GEMMA_2 = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "context": 8192, "vocab": 256_000}
_GEMMA_4 = {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "context": 131_072, "vocab": 262_144}
# A vocabulary of 1 row grows to the tokenizer's.
_NO_VOCABULARY = {"vocab": 1, "bos_token_id": None, "eos_token_id": None}

SIZES = {
    "gpt2-tiny": _size(_GPT2 | _NO_VOCABULARY, width=128, depth=4, heads=4),
    "gpt2-small": _size(_GPT2, width=768, depth=12, heads=12),
    "gpt2-medium": _size(_GPT2, width=1024, depth=24, heads=16),
    "gpt2-large": _size(_GPT2, width=1280, depth=36, heads=20),
    "gpt2-xl": _size(_GPT2, width=1600, depth=48, heads=25),
    "llama-tiny": _size(
        _LLAMA | _NO_VOCABULARY, width=128, depth=4, heads=4, kv_heads=4, mlp_width=384, context=2048, rope_theta=1e4
    ),
    "smollm2-135m": _size(_SMOLLM2, width=576, depth=30, heads=9, kv_heads=3, mlp_width=1536),
    "smollm2-360m": _size(_SMOLLM2, width=960, depth=32, heads=15, kv_heads=5, mlp_width=2560),
    "llama-3-1b": _size(_LLAMA_3, width=2048, depth=16, heads=32, mlp_width=8192),
    "llama-3-8b": _size(_LLAMA_3, width=4096, depth=32, heads=32, mlp_width=14_336, tie_word_embeddings=False),
    "llama-3-70b": _size(_LLAMA_3, width=8192, depth=80, heads=64, mlp_width=28_672, tie_word_embeddings=False),
    "qwen3-0.6b": _size(_QWEN3, width=1024, depth=28, heads=16, mlp_width=3072),
    "qwen3-1.7b": _size(_QWEN3, width=2048, depth=28, heads=16, mlp_width=6144),
    "qwen3-8b": _size(_QWEN3, width=4096, depth=36, heads=32, mlp_width=12_288, tie_word_embeddings=False),
    "qwen3-30b-a3b": _size(
        _QWEN3_MOE,
        width=2048,
        depth=48,
        heads=32,
        kv_heads=4,
        mlp_width=6144,
        tie_word_embeddings=False,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "qwen3.5-2b": _size(
        _QWEN3_5,
        width=2048,
        depth=24,
        heads=8,
        kv_heads=2,
        mlp_width=6144,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    ),
    "gpt-oss-20b": _size(
        _GPT_OSS,
        width=2880,
        depth=24,
        heads=64,
        kv_heads=8,
        head_dim=64,
        mlp_width=2880,
        num_local_experts=32,
        num_experts_per_tok=4,
    ),
    "gemma-2-2b": _size(_GEMMA_2, width=2304, depth=26, heads=8, kv_heads=4, head_dim=256, mlp_width=9216),
    "gemma-4-e2b": _size(
        _GEMMA_4,
        width=1536,
        depth=35,
        heads=8,
        kv_heads=1,
        head_dim=256,
        global_head_dim=512,
        mlp_width=6144,
        layer_types=(4 * ["sliding_attention"] + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
}


def _repeat_layer_patterns(text_config: dict[str, Any], depth: int) -> None:
    """Repeats or cuts the config's lists by layer, to fit `depth`."""
    if overrides := text_config.get("per_layer_config"):
        by_layer = {int(layer): settings for layer, settings in overrides.items()}
        period = text_config["num_hidden_layers"]
        text_config["per_layer_config"] = {
            str(layer): by_layer[layer % period] for layer in range(depth) if layer % period in by_layer
        }
    for key in ("layer_types", "mlp_layer_types", "no_rope_layers"):
        if text_config.get(key):
            text_config[key] = (text_config[key] * depth)[:depth]
    if shared := text_config.get("num_kv_shared_layers"):
        own_kv_layers = text_config["num_hidden_layers"] - shared
        text_config["num_kv_shared_layers"] = max(0, depth - own_kv_layers)


def with_config_changes(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns a config.json with `changes`, whose keys are those of its language model, or their short names."""
    from transformers import AutoConfig

    config = copy.deepcopy(config)
    text_config = config.get("text_config") or config
    before = dict(text_config)
    short = short_names(config.get("model_type"))
    defaults = AutoConfig.for_model(config["model_type"]).get_text_config()
    # The depth comes first, so that it does not undo a change to what the config says layer by layer.
    for name, value in sorted(changes.items(), key=lambda change: change[0] not in ("depth", short["depth"])):
        if name in short and not (type(value) is int and value > 0):
            raise UserError(f"model.config.{name} must be a positive whole number, not {value!r}")
        key = short.get(name, name)
        if key not in text_config and not hasattr(defaults, key):
            raise UserError(
                f"model.config: this model has no {name}. Use {', '.join(short)}, or a key of its config.json"
            )
        if key == "num_attention_heads" and text_config.get("num_key_value_heads") == text_config.get(key):
            # A model with a KV head for each query head stays one, unless the changes say otherwise.
            text_config["num_key_value_heads"] = changes.get("kv_heads", changes.get("num_key_value_heads", value))
        if key == "num_hidden_layers":
            _repeat_layer_patterns(text_config, value)
        text_config[key] = value
    text_config |= dependent_entries(text_config, before)
    return config
