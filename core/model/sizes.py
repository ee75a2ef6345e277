"""Named sizes, for models that start from random weights. Most have the shape of the published model of that name."""

import copy
from typing import Any

from stillhouse.core.errors import UserError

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


def _gpt2(width: int, depth: int, heads: int, **more: Any) -> dict[str, Any]:
    shape = {"n_embd": width, "n_layer": depth, "n_head": heads, "n_positions": 1024, "vocab_size": 50_257}
    return {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]} | shape | more


def _decoder(family: str, shape: tuple[int, ...], tied: bool, theta: float, **more: Any) -> dict[str, Any]:
    architecture = family.title().replace("_", "") + "ForCausalLM"
    common = {"model_type": family, "architectures": [architecture], "tie_word_embeddings": tied, "rope_theta": theta}
    return common | dict(zip(DECODER_KEYS.values(), shape, strict=True)) | more


def _qwen3(shape: tuple[int, ...], tied: bool, family: str = "qwen3", **more: Any) -> dict[str, Any]:
    return _decoder(family, (*shape, 40_960, 151_936), tied, 1e6, head_dim=128, **more)


# A vocabulary of 1 row grows to the tokenizer's.
SIZES = {
    "gpt2-tiny": _gpt2(128, 4, 4, vocab_size=1, bos_token_id=None, eos_token_id=None),
    "gpt2-small": _gpt2(768, 12, 12),
    "gpt2-medium": _gpt2(1024, 24, 16),
    "gpt2-large": _gpt2(1280, 36, 20),
    "gpt2-xl": _gpt2(1600, 48, 25),
    "llama-tiny": _decoder("llama", (128, 4, 4, 4, 384, 2048, 1), True, 1e4, bos_token_id=None, eos_token_id=None),
    "smollm2-135m": _decoder("llama", (576, 30, 9, 3, 1536, 8192, 49_152), True, 1e5),
    "smollm2-360m": _decoder("llama", (960, 32, 15, 5, 2560, 8192, 49_152), True, 1e5),
    "llama-3-1b": _decoder("llama", (2048, 16, 32, 8, 8192, 8192, 128_256), True, 5e5),
    "llama-3-8b": _decoder("llama", (4096, 32, 32, 8, 14_336, 8192, 128_256), False, 5e5),
    "llama-3-70b": _decoder("llama", (8192, 80, 64, 8, 28_672, 8192, 128_256), False, 5e5),
    "qwen3-0.6b": _qwen3((1024, 28, 16, 8, 3072), True),
    "qwen3-1.7b": _qwen3((2048, 28, 16, 8, 6144), True),
    "qwen3-8b": _qwen3((4096, 36, 32, 8, 12_288), False),
    "qwen3-30b-a3b": _qwen3(
        (2048, 48, 32, 4, 6144), False, "qwen3_moe",
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    ),
}  # fmt: skip


def changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` has keys of the language model's config, or their short names."""
    from transformers import AutoConfig

    config = copy.deepcopy(config)
    own, short = config.get("text_config") or config, GPT2_KEYS if config.get("model_type") == "gpt2" else DECODER_KEYS
    usual = AutoConfig.for_model(config["model_type"]).get_text_config()
    for name, value in changes.items():
        if name in short and not (type(value) is int and value > 0):
            raise UserError(f"model.config.{name} must be a positive whole number, not {value!r}")
        if (key := short.get(name, name)) not in own and not hasattr(usual, key):
            raise UserError(
                f"model.config: this model has no {name}. Use {', '.join(short)}, or a key of its config.json"
            )
        if key == "num_attention_heads" and own.get("num_key_value_heads") == own.get(key):
            own["num_key_value_heads"] = changes.get("kv_heads", changes.get("num_key_value_heads", value))
        if key == "num_hidden_layers" and own.get("layer_types"):
            own["layer_types"] = (own["layer_types"] * value)[:value]
        own[key] = value
    return config
