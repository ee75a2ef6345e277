"""Which weights train."""

from stillhouse.core.config.schema import FreezeConfig
from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.names import matching_names
from stillhouse.parallel.layers import LORA_DOWN, LORA_UP


def trainable_names(spec: ModelSpec, freeze: FreezeConfig) -> list[str]:
    names = list(weight_shapes(spec))
    frozen = {spec.embedding_name, spec.head_name} if freeze.vocab else set()
    if spec.adapters:
        frozen |= {name for name in names if not name.endswith((LORA_DOWN, LORA_UP))}
    if (kept := freeze.all_but_last_n_layers) is not None:
        if kept > spec.layers:
            raise UserError(f"model.freeze.all_but_last_n_layers is {kept}, but the model has {spec.layers} layers")
        prefixes = tuple(f"{spec.names.layers}.{layer}." for layer in range(spec.layers - kept))
        frozen |= {name for name in names if name.startswith(prefixes)}
    for pattern in freeze.patterns:
        frozen |= matching_names(pattern, names, spec.aliases, "model.freeze.patterns")
    if len(frozen) == len(names):
        raise UserError("model.freeze leaves no weight to train. Freeze less")
    return [name for name in names if name not in frozen]
