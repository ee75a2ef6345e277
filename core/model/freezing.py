"""Decides which weights train, from LoRA and `model.freeze`."""

from collections.abc import Iterable

import torch

from stillhouse.core.config.schema import FreezeConfig
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.model.weight_names import without_expert_index
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.names import matching_names
from stillhouse.parallel.mesh import Mesh


def _is_within(module: str, name: str) -> bool:
    """Returns whether a tensor is in `module`. An adapter's name for the tensor may have further modules in front."""
    return f".{module}." in f".{name}"


def is_visual(spec: ModelSpec, name: str) -> bool:
    """Returns whether a tensor belongs to the vision encoder or to its aligner."""
    return spec.vision is not None and _is_within(spec.vision.tower.names.body, name)


def _in_modules(spec: ModelSpec, names: list[str], modules: Iterable[str]) -> set[str]:
    prefixes = tuple(prefix for module in modules for prefix in spec.names.prefixes(module))
    return {name for name in names if name.startswith(prefixes)}


def _is_frozen_visual(spec: ModelSpec, name: str, freeze: FreezeConfig) -> bool:
    if spec.vision is None or not is_visual(spec, name):
        return False
    in_aligner = any(_is_within(aligner.module, name) for aligner in spec.vision.aligners)
    return freeze.visual_aligner if in_aligner else freeze.visual_encoder


def _check_experts_agree(names: list[str], frozen: set[str]) -> None:
    """Refuses to freeze only some of a layer's experts, since they are stacked in one tensor."""
    stack_is_frozen: dict[str, bool] = {}
    for name in names:
        is_frozen = name in frozen
        if stack_is_frozen.setdefault(without_expert_index(name), is_frozen) != is_frozen:
            raise UserError(
                f"model.freeze treats {name} unlike that layer's other experts. Freeze all of them, or none"
            )


def frozen_names(spec: ModelSpec, freeze: FreezeConfig) -> set[str]:
    """Returns the tensors that LoRA or `model.freeze` freezes."""
    names = list(weight_shapes(spec))
    frozen = {name for name in names if _is_frozen_visual(spec, name, freeze)}
    if spec.adapters:  # LoRA freezes the base model, and what the adapter only stores
        frozen |= {name for name in names if not spec.in_adapter(name)} | spec.replaced_frozen
    if freeze.vocab:
        frozen |= _in_modules(spec, names, spec.vocabulary_modules)
    if (trained := freeze.all_but_last_n_layers) is not None:
        if trained > spec.layers:
            raise UserError(f"model.freeze.all_but_last_n_layers is {trained}, but the model has {spec.layers} layers")
        frozen |= _in_modules(spec, names, map(spec.names.layer, range(spec.layers - trained)))
    for pattern in freeze.patterns:
        frozen |= matching_names(pattern, names, spec.aliases, "model.freeze.patterns")
    _check_experts_agree(names, frozen)
    return frozen


def trainable_names(spec: ModelSpec, freeze: FreezeConfig) -> list[str]:
    """Returns the tensors that get gradients, in order of use."""
    frozen = frozen_names(spec, freeze)
    weights = [weight for weight in Transformer(spec, Mesh(), torch.float32).weights if not weight.is_buffer]
    names = dict.fromkeys(box.name for weight in weights for box in weight.boxes if box.name not in frozen)
    if not names:
        raise UserError("model.freeze leaves no weight to train. Freeze less")
    return list(names)
