"""Opens whatever a config names as a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.adapters import (
    chosen_modules,
    is_adapter,
    read_adapter_config,
    with_new_adapter,
    with_stored_adapter,
)
from stillhouse.core.checkpoint.folders import find_folder
from stillhouse.core.checkpoint.initial import random_weights
from stillhouse.core.checkpoint.pretrained import Pretrained, read_generation_config, read_pretrained
from stillhouse.core.config.schema import LoraConfig
from stillhouse.core.errors import UserError
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.sizes import SIZES, changed


def open_model(name: str, revision: str | None, key: str, dropout: float = 0.0) -> Pretrained:
    """A model, or an adapter on the base that it names."""
    if name in SIZES and not Path(name).is_dir():
        raise UserError(f"{key}: {name} is a named size, which has no weights. Set {key.partition('.')[0]}.init=random")
    folder = find_folder(name, revision, key)
    if not is_adapter(folder):
        return read_pretrained(folder)
    peft = read_adapter_config(folder)
    if not peft.get("base_model_name_or_path"):
        raise UserError(
            f"{key}: the adapter {name} names no base. Give that as model.path, and this as model.lora.path"
        )
    base = read_pretrained(find_folder(peft["base_model_name_or_path"], peft.get("revision"), f"the base of {name}"))
    model = replace(with_stored_adapter(base, folder, dropout), name=name)
    if not (folder.path / "tokenizer_config.json").is_file():
        return model
    return replace(model, folder=folder, generation_config=read_generation_config(folder) or base.generation_config)


def _check_agreement(model: Pretrained, lora: LoraConfig) -> None:
    """A stored adapter brings its own shape; the config may repeat it, but not contradict it."""
    peft, default = model.adapter_config or {}, LoraConfig()
    stored = {"rank": peft["r"], "alpha": peft["lora_alpha"], "targets": list(model.spec.adapters)}
    wanted = {"rank": lora.rank, "alpha": lora.alpha, "targets": chosen_modules(model, lora.targets)}
    for key, value in stored.items():
        if getattr(lora, key) != getattr(default, key) and wanted[key] != value:
            raise UserError(
                f"model.lora.{key} is {getattr(lora, key)}, which the stored adapter does not have. Unset it"
            )


def with_lora(model: Pretrained, lora: LoraConfig, seed: int) -> Pretrained:
    if lora.path is not None:
        if model.spec.adapters:
            raise UserError("model.path is an adapter already. Give its base there, or unset model.lora.path")
        model = with_stored_adapter(model, find_folder(lora.path, None, "model.lora.path"), lora.dropout)
    if model.spec.adapters:
        _check_agreement(model, lora)
        return model
    if not lora.rank and lora != LoraConfig():
        raise UserError("model.lora has settings, but its rank is 0, which turns it off. Set model.lora.rank")
    return with_new_adapter(model, lora, seed) if lora.rank else model


def random_model(name: str, revision: str | None, key: str, changes: dict[str, Any], seed: int) -> Pretrained:
    """From a named size, or from any model's config alone."""
    if name in SIZES and not Path(name).is_dir():
        folder, config, generation = None, SIZES[name], {}
    else:
        source = read_pretrained(find_folder(name, revision, f"{key} (the named sizes are {', '.join(SIZES)})"))
        folder, config, generation = source.folder, source.config, source.generation_config
    config = changed(config, changes)
    spec = read_spec(config, name)
    if spec.carries_others:
        raise UserError(
            f"{key}: only the language model of {name} could start from random. Give a folder with its text_config"
        )
    if spec.names.positions and spec.hidden % spec.heads:
        raise UserError(f"model.config: {spec.heads} heads do not divide a width of {spec.hidden}")
    if spec.rope and spec.head_dim % 2:
        raise UserError(f"model.config: rope needs heads of an even size, and these have {spec.head_dim} features")
    return Pretrained(name, folder, config, generation, spec, lambda: random_weights(spec, seed))
