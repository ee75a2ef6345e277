"""The supported families. A family is a function from transformers' config object to a `ModelSpec`."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.core.model.families import deepseek, gemma, gpt, granite, lfm2, llama, qwen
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
    "gemma4_unified_text": gemma.read_gemma4_text,
    "gpt2": gpt.read_gpt2,
    "granite": granite.read_granite,
    "granitemoehybrid": granite.read_granite4,
    "lfm2": lfm2.read_lfm2,
    "lfm2_moe": lfm2.read_lfm2_moe,
    "ministral": llama.read_ministral,
    "ministral3": llama.read_ministral3,
    "mistral3": llama.read_mistral3,
    "olmo3": llama.read_olmo3,
    "phi3": llama.read_phi3,
    "smollm3": llama.read_smollm3,
    "qwen3_moe": qwen.read_qwen3_moe,
    "mixtral": llama.read_mixtral,
    "gpt_oss": gpt.read_gpt_oss,
    "glm4_moe": deepseek.read_glm4_moe,
    "glm4_moe_lite": deepseek.read_glm4_moe_lite,
    "deepseek_v3": deepseek.read_deepseek_v3,
    "qwen2_5_vl": qwen.read_qwen2_5_vl,
    "qwen3_vl": qwen.read_qwen3_vl,
    "qwen3_vl_moe": qwen.read_qwen3_vl,
    "qwen3_next": qwen.read_qwen3_next,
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


def read_config(raw: dict[str, Any]) -> Any:
    """Returns transformers' config object for the contents of a `config.json`.

    It goes through a file, because only that loader knows which model type a config really means.
    """
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(raw))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def causal_class(config: Any) -> Any:
    """Returns transformers' class for the whole model with its head, or None if it has none."""
    import transformers

    for classes in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    return None


def _check_raw(raw: dict[str, Any], origin: str, family: str | None) -> None:
    """Refuses what no family supports, before transformers reads the config."""
    from transformers import CONFIG_MAPPING

    model_type = raw.get("model_type")
    if family is None and model_type not in FAMILIES:
        raise Unsupported("the architecture model_type", model_type, f"{', '.join(sorted(FAMILIES))}. {OTHER_WAYS}")
    if model_type not in CONFIG_MAPPING:
        fix = f"Call AutoConfig.register with one in the file of {family}" if family else "Upgrade transformers"
        raise UserError(f"{origin}: transformers has no config class for model_type={model_type!r}. {fix}")
    for architecture in raw.get("architectures") or []:
        if "For" in architecture and not architecture.endswith(CAUSAL_ARCHITECTURES):
            raise UserError(
                f"{origin} has architectures={architecture!r}, which is no causal language model. If you want the "
                "language model inside it, and that has a head or ties one, remove `architectures` from the file"
            )
    text = raw.get("text_config") or raw
    check_rope_type(text.get("rope_scaling") or text.get("rope_parameters") or {})


def _read_by_user_family(read: Family, name: str, config: Any) -> ModelSpec:
    try:
        spec = read(config)
    except (Unsupported, UserError):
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
    try:
        users_family = None if family is None else import_function(family, f"The family of {origin}")
        _check_raw(raw, origin, family)
        config = read_config(raw)
        config.stated_keys = frozenset(raw)  # for a family whose published models contradict one of those defaults
        if users_family is None:
            spec = FAMILIES[type(config).model_type](config)
        else:
            spec = _read_by_user_family(users_family, str(family), config)
        initial_std = getattr(config.get_text_config(), "initializer_range", 0.02)
        return replace(spec, family=raw["model_type"], initial_std=initial_std)
    except Unsupported as error:
        raise UserError(f"{origin}: {error}") from None
    except UserError:
        raise
    except Exception as error:  # transformers' validators raise types of their own
        raise UserError(f"{origin} is not a valid model config: {' '.join(str(error).split())}") from error
