"""The files in which PEFT stores an adapter: its config, and its tensors under PEFT's names."""

import re
from typing import Any

from stillhouse.core.checkpoint.hf.folders import Folder
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"  # read, but never written
PEFT_PREFIX = "base_model.model."  # before each tensor's name
PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8}

# Any other value of these keys is another method than LoRA, or changes the base as PEFT loads it.
SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# So does each of these, if it is set at all.
UNSUPPORTED_KEYS = (
    "lora_bias",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "ensure_weight_tying",
    "use_qalora",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
)
UNREAD_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")  # PEFT writes them beside a resized embedding

# transformers loads a multimodal Qwen3.5 whole, or, as a causal LM, its language model alone. The same module then has
# either of these prefixes. PEFT and vLLM leave out the tensors of an adapter that has the other, so an export has both.
MULTIMODAL_BODY = "model.language_model."
TEXT_BODY = "model."


def is_adapter(folder: Folder) -> bool:
    return (folder.path / ADAPTER_CONFIG).is_file()


def _first_unsupported_key(peft_config: dict[str, Any]) -> str | None:
    for key, supported in SUPPORTED_VALUES.items():
        if key in peft_config and peft_config[key] not in supported:
            return key
    for key in UNSUPPORTED_KEYS:
        if peft_config.get(key):
            return key
    return None


def read_adapter_config(folder: Folder) -> dict[str, Any]:
    """Returns an adapter's config, with PEFT's default rank and alpha. An unsupported method is refused by name."""
    if not is_adapter(folder):
        raise UserError(f"{folder.key}: {folder.name} has no {ADAPTER_CONFIG}. Give a PEFT adapter's folder")
    peft_config = PEFT_DEFAULTS | read_json(folder.path / ADAPTER_CONFIG)
    key = _first_unsupported_key(peft_config)
    if key is not None:
        raise UserError(
            f"{folder.key}: {folder.name} has {key}={peft_config[key]!r}, which is not supported. "
            "Merge it with PEFT, and train on the result"
        )
    return peft_config


def without_body(name: str) -> str:
    """Returns the end of a module's name, by which PEFT finds it under either prefix."""
    return name.removeprefix(MULTIMODAL_BODY).removeprefix(TEXT_BODY)


def with_multimodal_names(stored: Tensors) -> Tensors:
    """Returns an adapter's tensors, each once, as the whole model calls them."""
    renamed = {}
    for name, tensor in stored.items():
        is_text_name = name.startswith((f"{TEXT_BODY}layers.", f"{TEXT_BODY}embed_tokens.", f"{TEXT_BODY}norm."))
        renamed[MULTIMODAL_BODY + without_body(name) if is_text_name else name] = tensor
    return renamed


def with_both_names(weights: Tensors, peft_config: dict[str, Any]) -> Tensors:
    """Returns an adapter's tensors as its export holds them."""
    base_class = (peft_config.get("auto_mapping") or {}).get("base_model_class", "")
    if not base_class.startswith("Qwen3_5"):
        return weights
    inner = {name: tensor for name, tensor in weights.items() if name.startswith(MULTIMODAL_BODY)}
    return weights | {TEXT_BODY + without_body(name): tensor for name, tensor in inner.items()}


def stored_weights(folder: Folder) -> Tensors:
    """Returns the tensors of a model's folder, or those of an adapter's under the names that they have in the model."""
    if not is_adapter(folder):
        return folder.tensors()
    stored = folder.tensors([ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS])
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in stored.items() if not UNREAD_COPIES.search(name)}
