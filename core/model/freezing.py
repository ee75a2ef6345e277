"""Which weights train."""

import re

from stillhouse.core.config.schema import FreezeConfig
from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.names import matching_names


def is_visual(spec: ModelSpec, name: str) -> bool:
    return spec.vision is not None and f".{spec.vision.tower.names.body}." in f".{name}"


def trainable_names(spec: ModelSpec, freeze: FreezeConfig) -> list[str]:
    names = list(weight_shapes(spec))
    frozen = {name for name in names if not spec.in_adapter(name)} | spec.replaced_frozen if spec.adapters else set()
    if freeze.vocab:
        modules = f"{spec.names.embedding}.", f"{spec.names.head}."
        frozen |= {name for name in names if name.startswith((*modules, *map(spec.names.module_name, modules)))}
    if (kept := freeze.all_but_last_n_layers) is not None:
        if kept > spec.layers:
            raise UserError(f"model.freeze.all_but_last_n_layers is {kept}, but the model has {spec.layers} layers")
        stored = [f"{spec.names.layers}.{layer}." for layer in range(spec.layers - kept)]
        prefixes = (*stored, *map(spec.names.module_name, stored))
        frozen |= {name for name in names if name.startswith(prefixes)}
    for pattern in freeze.patterns:
        frozen |= matching_names(pattern, names, spec.aliases, "model.freeze.patterns")
    if spec.vision is not None:
        wanted = {True: freeze.visual_aligner, False: freeze.visual_encoder}
        frozen |= {name for name in names if is_visual(spec, name) and wanted[".merger." in name]}
    kinds: dict[str, bool] = {}
    for name in names:  # a layer's experts are one tensor
        if kinds.setdefault(re.sub(r"\.experts\.\d+\.", ".experts.", name), name in frozen) != (name in frozen):
            raise UserError(
                f"model.freeze treats {name} unlike that layer's other experts. Freeze all of them, or none"
            )
    if len(frozen) == len(names):
        raise UserError("model.freeze leaves no weight to train. Freeze less")
    return [name for name in names if name not in frozen]
