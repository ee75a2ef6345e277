"""Applies `model.config` to the config of a model that starts from random weights."""

import copy
from typing import Any

from stillhouse.core.model.families.named_sizes import short_names
from stillhouse.core.utils.errors import UserError


def _repeat_layer_patterns(text_config: dict[str, Any], depth: int) -> None:
    """What a config says layer by layer repeats, or is cut, to fit `depth`."""
    if overrides := text_config.get("per_layer_config"):
        by_layer = {int(layer): settings for layer, settings in overrides.items()}
        period = text_config["num_hidden_layers"]
        text_config["per_layer_config"] = {
            str(layer): by_layer[layer % period] for layer in range(depth) if layer % period in by_layer
        }
    for key in ("layer_types", "no_rope_layers"):
        if text_config.get(key):
            text_config[key] = (text_config[key] * depth)[:depth]
    if shared := text_config.get("num_kv_shared_layers"):
        own_kv_layers = text_config["num_hidden_layers"] - shared
        text_config["num_kv_shared_layers"] = max(0, depth - own_kv_layers)


def changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config.json with `changes`, whose keys are those of its language model, or their short names."""
    from transformers import AutoConfig

    config = copy.deepcopy(config)
    text_config = config.get("text_config") or config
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
    return config
