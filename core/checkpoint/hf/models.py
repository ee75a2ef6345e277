"""Opens whatever a config names as a model: a pretrained one, an adapter on its base, or one with random weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.hf.adapters import chosen_targets, with_new_adapter, with_stored_adapter
from stillhouse.core.checkpoint.hf.folders import Folder, find_folder
from stillhouse.core.checkpoint.hf.peft_format import adapts_experts, is_adapter, read_adapter_config
from stillhouse.core.checkpoint.hf.pretrained import Pretrained, read_generation_config, read_pretrained
from stillhouse.core.checkpoint.initial import random_weights
from stillhouse.core.config.schema import LoraConfig
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.families.named_sizes import SIZES, with_config_changes
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError

SIZES_HINT = f" (the named sizes are {', '.join(SIZES)})"  # after the key, where a name is not found


def _is_named_size(name: str) -> bool:
    """Returns whether `name` means one of the built-in configs. A folder of that name comes first."""
    return name in SIZES and not Path(name).is_dir()


def has_weights(name: str, revision: str | None, key: str) -> bool:
    """Returns whether a name stands for stored weights and not only a shape. Any hub id is taken to."""
    if _is_named_size(name):
        return False
    folder = find_folder(name, revision, key + SIZES_HINT)
    return not folder.is_local or folder.has_weights_here or is_adapter(folder)


def _open_adapter(folder: Folder, dropout: float, family: str | None) -> Pretrained:
    """Returns the adapter in `folder`, on the base that its config names."""
    peft_config = read_adapter_config(folder)
    base_name = peft_config.get("base_model_name_or_path")
    if not base_name:
        raise UserError(
            f"{folder.key}: the adapter {folder.name} names no base. "
            "Give that as model.path, and this as model.lora.path"
        )
    base_folder = find_folder(base_name, peft_config.get("revision"), key=f"the base of {folder.name}")
    base = read_pretrained(base_folder, family)
    model = replace(with_stored_adapter(base, folder, dropout), name=folder.name)

    # An adapter that brings a tokenizer is used with it. Any other is used with its base's.
    if (folder.path / "tokenizer_config.json").is_file():
        generation_config = read_generation_config(folder) or base.generation_config
        return replace(model, folder=folder, generation_config=generation_config)
    return model


def open_model(
    name: str, revision: str | None, key: str, dropout: float = 0.0, family: str | None = None
) -> Pretrained:
    """Returns the model or adapter at a path or hub id. `key` is its config key, and `dropout` is LoRA's."""
    if _is_named_size(name):
        section = key.partition(".")[0]
        raise UserError(f"{key}: {name} is a named size, which has no weights. Set {section}.init=random")
    folder = find_folder(name, revision, key)
    if is_adapter(folder):
        return _open_adapter(folder, dropout, family)
    return read_pretrained(folder, family)


def _check_settings_match_adapter(model: Pretrained, lora: LoraConfig) -> None:
    """Refuses settings that contradict the stored adapter's."""
    peft_config = model.adapter_config or {}
    has_experts = adapts_experts(peft_config)
    matches = {
        "rank": lora.rank == peft_config["r"],
        "alpha": lora.alpha == peft_config["lora_alpha"],
        "experts": lora.experts == has_experts,
        "targets": chosen_targets(model.spec, lora.targets, has_experts) == list(model.spec.adapters),
    }
    defaults = LoraConfig()
    for key, is_match in matches.items():
        value = getattr(lora, key)
        if not is_match and value != getattr(defaults, key):
            raise UserError(f"model.lora.{key} is {value}, which the stored adapter does not have. Unset it")


def with_lora(model: Pretrained, lora: LoraConfig, seed: int) -> Pretrained:
    """Returns `model` with the adapter that `model.lora` asks for: a stored one, a new one, or none."""
    if lora.path is not None:
        if model.spec.adapters:
            raise UserError("model.path is an adapter already. Give its base there, or unset model.lora.path")
        folder = find_folder(lora.path, revision=None, key="model.lora.path")
        model = with_stored_adapter(model, folder, lora.dropout)
    if model.spec.adapters:
        _check_settings_match_adapter(model, lora)
        return model
    if lora.rank:
        return with_new_adapter(model, lora, seed)
    if lora != LoraConfig():
        raise UserError("model.lora has settings, but its rank is 0, which turns it off. Set model.lora.rank")
    return model


def _check_random_start(spec: ModelSpec, name: str, key: str) -> None:
    if spec.carries_others:
        raise UserError(
            f"{key}: only the language model of {name} could start from random. Give a folder with its text_config"
        )
    for attention in spec.attention_specs:
        if spec.names.positions and spec.hidden % attention.heads:
            raise UserError(f"model.config: {attention.heads} heads do not divide a width of {spec.hidden}")
        if attention.rope and attention.head_dim % 2:
            raise UserError(
                f"model.config: rope needs heads of an even size, and these have {attention.head_dim} features"
            )


def random_model(
    name: str, revision: str | None, key: str, changes: dict[str, Any], seed: int, family: str | None = None
) -> Pretrained:
    """Returns a model with random weights. Its config is a named size's or any model's, with `changes` made to it."""
    source = None if _is_named_size(name) else read_pretrained(find_folder(name, revision, key + SIZES_HINT), family)
    config = with_config_changes(source.config if source else SIZES[name], changes)
    spec = read_spec(config, name, family)
    _check_random_start(spec, name, key)
    return Pretrained(
        name=name,
        folder=source.folder if source else None,
        config=config,
        generation_config=source.generation_config if source else {},
        spec=spec,
        weights=lambda: random_weights(spec, seed),
    )
