"""The supported families. A family is a function from transformers' config object to a `ModelSpec`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from stillhouse.core.model.families import deepseek, gemma, gpt, llama, qwen
from stillhouse.core.model.families.common import Unsupported, check_rope_type
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.user_code import describe_exception, import_function

Family = Callable[[Any], ModelSpec]

# By the `model_type` in config.json.
FAMILIES: dict[str, Family] = {
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "gemma2": gemma.read_gemma2,
    "gemma3": gemma.read_gemma3,
    "gemma3_text": gemma.read_gemma3_text,
    "gemma4": gemma.read_gemma4,
    "gemma4_text": gemma.read_gemma4_text,
    "gemma4_unified": gemma.read_gemma4,
    "gpt2": gpt.read_gpt2,
    "granite": llama.read_granite,
    "ministral3": llama.read_ministral3,
    "mistral3": llama.read_mistral3,
    "olmo3": llama.read_olmo3,
    "phi3": llama.read_phi3,
    "smollm3": llama.read_smollm3,
    "qwen3_moe": qwen.read_qwen3_moe,
    "mixtral": llama.read_mixtral,
    "gpt_oss": gpt.read_gpt_oss,
    "glm4_moe": deepseek.read_glm4_moe,
    "deepseek_v3": deepseek.read_deepseek_v3,
    "qwen2_5_vl": qwen.read_qwen2_5_vl,
    "qwen3_vl": qwen.read_qwen3_vl,
    "qwen3_vl_moe": qwen.read_qwen3_vl,
    "qwen3_5": qwen.read_qwen3_5,
    "qwen3_5_text": qwen.read_qwen3_5_text,
    "qwen3_5_moe": qwen.read_qwen3_5,
    "qwen3_5_moe_text": qwen.read_qwen3_5_text,
}
CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
OTHER_WAYS = (
    "Any other model can still teach: set teacher.engine=transformers, or serve it and set teacher.url. "
    "To train one, write its family and set model.family=file.py:function, as docs/extending.md#a-family shows"
)


def _check_raw(raw: dict[str, Any]) -> None:
    """Refuses what no family supports, before transformers reads the config."""
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", quantization)
        if method not in ("fp8", "mxfp4"):
            raise Unsupported("quantization_config", method, "unquantized checkpoints, fp8 and mxfp4")
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(CAUSAL_ARCHITECTURES):
            raise Unsupported("architectures", architecture, "causal language models")
    text = raw.get("text_config") or raw
    check_rope_type(text.get("rope_scaling") or text.get("rope_parameters") or {})


def _find_family(model_type: Any, origin: str, family: str | None) -> Family:
    from transformers import CONFIG_MAPPING

    if family is None:
        if model_type not in FAMILIES:
            raise Unsupported("the architecture model_type", model_type, f"{', '.join(sorted(FAMILIES))}. {OTHER_WAYS}")
        return FAMILIES[model_type]
    read = import_function(family, f"The family of {origin}")
    if model_type not in CONFIG_MAPPING:
        raise UserError(
            f"{origin}: transformers has no config class for model_type={model_type!r}. "
            f"Call AutoConfig.register with one in the file of {family}"
        )
    return partial(_read_by_user_family, read, family)


def _read_by_user_family(read: Family, name: str, config: Any) -> ModelSpec:
    try:
        spec = read(config)
    except Unsupported:
        raise
    except Exception as error:
        raise UserError(f"The family {name} failed on a {config.model_type}: {describe_exception(error)}") from error
    if not isinstance(spec, ModelSpec):
        raise UserError(f"The family {name} must return a ModelSpec, not a {type(spec).__name__}")
    return replace(spec, user_family=name)


def read_spec(raw: dict[str, Any], origin: str, family: str | None = None) -> ModelSpec:
    """Returns the spec for the contents of a `config.json`. transformers fills in its defaults and older spellings.

    Args:
        raw: The contents of the file.
        origin: The file's name, for messages.
        family: A user's family, as `file.py:function`. It takes the place of any that `model_type` selects.
    """
    from transformers import AutoConfig

    try:
        read = _find_family(raw.get("model_type"), origin, family)
        _check_raw(raw)
        config = AutoConfig.for_model(**copy.deepcopy(raw))
        config.stated_keys = frozenset(raw)  # for a family whose published models contradict one of those defaults
        spec = read(config)
        initial_std = getattr(config.get_text_config(), "initializer_range", 0.02)
        return replace(spec, family=raw["model_type"], initial_std=initial_std)
    except Unsupported as error:
        raise UserError(f"{origin}: {error}") from None
    except UserError:
        raise
    except Exception as error:  # transformers' validators raise types of their own
        raise UserError(f"{origin} is not a valid model config: {' '.join(str(error).split())}") from error
