"""Leaves out the multi-token-prediction layers that some checkpoints store after their last layer.

They only draft tokens for speculative decoding, and have no part in the model's own logits. Once the model has been
trained they no longer fit it, so exports go without them, and their config says so.
"""

from typing import Any

from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.logging import log

COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")  # the makers' name, and transformers'


def pop_prediction_layers(config: dict[str, Any], spec: ModelSpec) -> list[str]:
    """Sets their number in `config` to 0, and returns the modules that they had."""
    count = 0
    for key in COUNT_KEYS:
        if isinstance(config.get(key), int) and not spec.carries_others:
            count = max(count, config[key])
            config[key] = 0
    return [spec.names.layer(spec.layers + index) for index in range(min(count, spec.layers))]


def without_prediction_layers(stored: Tensors, modules: list[str], owner: str) -> Tensors:
    prefixes = tuple(f"{module}." for module in modules)
    kept = {name: tensor for name, tensor in stored.items() if not name.startswith(prefixes)}
    if len(kept) < len(stored):
        log.warning(
            "%s holds multi-token-prediction layers (%s). They are not trained, and exports leave them out",
            owner,
            ", ".join(modules),
        )
    return kept
