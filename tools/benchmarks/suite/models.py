"""Random checkpoints with each kind of layer, written by transformers."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from stillhouse.tools.benchmarks.suite.sizes import Size

HEAD_SIZE = 64
EXPERTS_PER_TOKEN = 4
LORA_RANK = 16
LAYER_KINDS = ("llama", "gpt2", "qwen3-moe", "gpt-oss", "deltanet", "gemma2", "gemma4", "latent-attention")


def _layer_types(size: Size, usual: str, period: int) -> list[str]:
    """Returns the kinds of a hybrid's layers. The last of each period has full attention, and so has the very last."""
    return [usual if (layer + 1) % period else "full_attention" for layer in range(size.layers - 1)] + [
        "full_attention"
    ]


def _gpt2_settings(size: Size) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": size.width,
        "n_layer": size.layers,
        "n_head": size.width // HEAD_SIZE,
        "n_positions": 2 * size.length,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    }


def _settings(kind: str, size: Size) -> dict[str, Any]:
    """Returns a config with the proportions of the family's published models."""
    if kind == "gpt2":
        return _gpt2_settings(size)
    width = size.width
    heads = width // HEAD_SIZE
    window = size.length // 4
    decoder = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2 if heads % 2 == 0 else 1,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 131_072,
    }
    by_kind: dict[str, dict[str, Any]] = {
        "llama": {"model_type": "llama"},
        "qwen3": {"model_type": "qwen3"},
        "qwen3-moe": {
            "model_type": "qwen3_moe",
            "num_experts": size.experts,
            "num_experts_per_tok": EXPERTS_PER_TOKEN,
            "moe_intermediate_size": width // 2,
            "norm_topk_prob": True,
        },
        "gpt-oss": {
            "model_type": "gpt_oss",
            "num_local_experts": size.experts,
            "num_experts_per_tok": EXPERTS_PER_TOKEN,
            "intermediate_size": width // 2,
            "sliding_window": window,
        },
        "deltanet": {
            "model_type": "qwen3_5_text",
            "layer_types": _layer_types(size, "linear_attention", period=4),
            "linear_num_key_heads": heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": HEAD_SIZE,
            "linear_value_head_dim": HEAD_SIZE,
        },
        "gemma2": {"model_type": "gemma2", "sliding_window": window, "query_pre_attn_scalar": HEAD_SIZE},
        "gemma4": {
            "model_type": "gemma4_text",
            "layer_types": _layer_types(size, "sliding_attention", period=4),
            "sliding_window": window,
            "global_head_dim": 2 * HEAD_SIZE,
            "hidden_size_per_layer_input": width // 8,
            "vocab_size_per_layer_input": size.vocab,
            "final_logit_softcapping": 30.0,
        },
        "latent-attention": {
            "model_type": "deepseek_v3",
            "first_k_dense_replace": size.layers,  # no experts, which have cases of their own
            "num_key_value_heads": heads,
            "q_lora_rank": width // 2,
            "kv_lora_rank": width // 4,
            "qk_nope_head_dim": HEAD_SIZE,
            "qk_rope_head_dim": HEAD_SIZE // 2,
            "head_dim": HEAD_SIZE // 2,  # in this family, the part that rope turns
            "v_head_dim": HEAD_SIZE,
        },
    }
    return decoder | by_kind[kind]


def write_model(folder: Path, kind: str, size: Size, tokenizer: Any, device: torch.device) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**_settings(kind, size), **tokens, bos_token_id=None, pad_token_id=None)
    torch.manual_seed(size.width)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.to(torch.bfloat16 if device.type == "cuda" else torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_adapter(folder: Path, base: str) -> None:
    """Writes a random LoRA adapter for all of a model's projections, in PEFT's format."""
    torch.manual_seed(0)
    tensors = {}
    targets = set()
    for name, weight in load_file(Path(base, "model.safetensors")).items():
        if name.endswith("_proj.weight"):
            module = name.removesuffix(".weight")
            targets.add(module.rpartition(".")[2])
            tensors[f"base_model.model.{module}.lora_A.weight"] = 0.02 * torch.randn(LORA_RANK, weight.shape[1])
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.02 * torch.randn(weight.shape[0], LORA_RANK)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "target_modules": sorted(targets),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
