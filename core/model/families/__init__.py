"""The supported families. Each has a file, whose `read` goes from transformers' config object to a `ModelSpec`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from stillhouse.core.model.families.common import Unsupported, check_rope_type
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError

# By the `model_type` in config.json.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "gemma2": gemma2.read,
    "gemma3": gemma3.read,
    "gemma3_text": gemma3.read_text,
    "gemma4": gemma4.read,
    "gemma4_text": gemma4.read_text,
    "gemma4_unified": gemma4.read,
    "gpt2": gpt2.read,
    "granite": granite.read,
    "ministral3": ministral3.read_text,
    "mistral3": ministral3.read,
    "olmo3": olmo3.read,
    "phi3": phi3.read,
    "smollm3": smollm3.read,
    "qwen3_moe": qwen3_moe.read,
    "mixtral": mixtral.read,
    "gpt_oss": gpt_oss.read,
    "glm4_moe": glm4_moe.read,
    "deepseek_v3": deepseek_v3.read,
    "qwen2_5_vl": qwen2_5_vl.read,
    "qwen3_vl": qwen3_vl.read,
    "qwen3_vl_moe": qwen3_vl.read,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_text": qwen3_5.read_text,
    "qwen3_5_moe": qwen3_5.read,
    "qwen3_5_moe_text": qwen3_5.read_text,
}
CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def _ways_forward() -> str:
    return (
        f"{', '.join(sorted(FAMILIES))}. Any other model can still teach: set teacher.engine=transformers, or serve it "
        "and set teacher.url. To train one, add its family: see docs/extending.md#a-family"
    )


def _check_raw(raw: dict[str, Any]) -> None:
    """Refuses what no family supports, before transformers reads the config."""
    if raw.get("model_type") not in FAMILIES:
        raise Unsupported("the architecture model_type", raw.get("model_type"), _ways_forward())
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", quantization)
        if method not in ("fp8", "mxfp4"):
            raise Unsupported("quantization_config", method, "unquantized checkpoints, fp8 and mxfp4")
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(CAUSAL_ARCHITECTURES):
            raise Unsupported("architectures", architecture, "causal language models")
    text = raw.get("text_config") or raw
    check_rope_type(text.get("rope_scaling") or text.get("rope_parameters") or {})


def read_spec(raw: dict[str, Any], origin: str) -> ModelSpec:
    """The spec for the contents of a `config.json`. Errors name `origin`.

    transformers fills in the config's defaults and reads its older spellings.
    """
    from transformers import AutoConfig

    try:
        _check_raw(raw)
        config = AutoConfig.for_model(**copy.deepcopy(raw))
        config.stated_keys = frozenset(raw)  # for a family whose published models contradict one of those defaults
        spec = FAMILIES[raw["model_type"]](config)
        initial_std = getattr(config.get_text_config(), "initializer_range", 0.02)
        return replace(spec, family=raw["model_type"], initial_std=initial_std)
    except Unsupported as error:
        raise UserError(f"{origin}: {error}") from None
    except Exception as error:  # transformers' validators raise types of their own
        raise UserError(f"{origin} is not a valid model config: {' '.join(str(error).split())}") from error
