"""The sizes that pruning can cut, and the `config.json` of a pruned model.

The keys are edited by their usual meanings. The result is then read back as a spec, which must say that every layer
that stays still computes what it did. So a setting that is not known here gets a cut refused, and never a wrong model.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal

from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.model.families import read_config, read_spec
from stillhouse.core.model.families.named_sizes import dependent_entries, short_names
from stillhouse.core.model.spec import AttentionSpec, ModelSpec
from stillhouse.core.utils.errors import UserError

Dimension = Literal["layers", "hidden", "heads", "mlp_width", "experts", "expert_width"]
ModelSizes = Mapping[Dimension, int]

# Keys that set something for each layer.
LISTS_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")
COUNTS_OF_FIRST_LAYERS = ("first_k_dense_replace", "max_window_layers", "num_dense_layers")
COUNTS_OF_LAST_LAYERS = ("num_kv_shared_layers",)

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# They count the layers for multi-token prediction, which a pruned model leaves out.
DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
# The fields of a spec that a cut may change. Families that scale their embeddings do it by the root of `hidden`.
SIZE_FIELDS = {"hidden", "embedding_scale", "heads", "kv_heads", "width", "shared_width", "count"}


def sizes_of(spec: ModelSpec) -> dict[Dimension, int]:
    """Returns the sizes of the dimensions that the model has. Where layers differ, the config states the smallest."""
    experts = spec.expert_specs.values()
    in_layers: dict[Dimension, list[int]] = {
        "layers": [spec.layers],
        "hidden": [spec.hidden],
        "heads": [attention.heads for attention in spec.attention_specs],
        "mlp_width": [mlp.width for layer in spec.layer_specs for mlp in layer.mlps],
        "experts": [mixture.count for mixture in experts],
        "expert_width": [mixture.width for mixture in experts],
    }
    return {dimension: min(values) for dimension, values in in_layers.items() if values}


def flag_of(dimension: Dimension) -> str:
    return f"--{dimension.replace('_', '-')}"


def as_flags(sizes: ModelSizes) -> str:
    """Returns the sizes as the command line gives them."""
    return " ".join(f"{flag_of(dimension)} {size}" for dimension, size in sizes.items())


class UnsupportedCutError(Exception):
    """The family's config cannot describe a cut. The message says why."""


@dataclass(frozen=True)
class PrunedShape:
    """A model that a cut would give, without its weights."""

    kept_layers: tuple[int, ...]  # the original's indices
    config: dict[str, Any]
    spec: ModelSpec


def _changed_fields(before: Any, after: Any, name: str) -> Iterator[str]:
    """Yields the names of the innermost fields in which two specs differ."""
    if before == after:
        return
    if is_dataclass(before) and type(before) is type(after):
        for field in fields(before):
            yield from _changed_fields(getattr(before, field.name), getattr(after, field.name), field.name)
    elif name == "layer_specs" and len(before) == len(after):
        for layer_before, layer_after in zip(before, after, strict=True):
            yield from _changed_fields(layer_before, layer_after, "layer")
    else:
        yield name


def _with_layers(spec: ModelSpec, kept_layers: Sequence[int]) -> ModelSpec:
    """Returns the spec with only these layers. One that reads another's keys and values still reads the same."""
    layers = []
    for old_index in kept_layers:
        layer = spec.layer_specs[old_index]
        if isinstance(layer.mixer, AttentionSpec) and (source := layer.mixer.kv_source) is not None:
            if source not in kept_layers:
                raise UnsupportedCutError(f"layer {old_index} reads the keys and values of layer {source}")
            layer = replace(layer, mixer=replace(layer.mixer, kv_source=kept_layers.index(source)))
        layers.append(layer)
    return replace(spec, layer_specs=tuple(layers))


class ConfigCutter:
    """Makes the configs of the cuts of `model`."""

    def __init__(self, model: Pretrained) -> None:
        self.config = model.config
        self._family = model.spec.user_family
        self._has_vision = model.spec.vision is not None
        self.spec = self._spec_of(model.config, model.name)
        self.sizes = sizes_of(self.spec)
        self._keys = short_names(self.spec.family)

    def _spec_of(self, config: dict[str, Any], origin: str) -> ModelSpec:
        spec = read_spec(config, origin, self._family)
        return spec.with_vision() if self._has_vision else spec

    @cached_property
    def _resolved(self) -> dict[str, Any]:
        """The language model's settings, with those that transformers fills in or derives."""
        return read_config(self.config).get_text_config().to_dict()

    def cut(self, sizes: ModelSizes, kept_layers: Sequence[int] | None = None) -> PrunedShape:
        """Returns the shape with these sizes and layers, by default all layers. Raises `UnsupportedCutError`."""
        kept_layers = tuple(range(self.spec.layers) if kept_layers is None else kept_layers)
        asked: ModelSizes = {**sizes, "layers": len(kept_layers)}
        cuts = {dimension: size for dimension, size in asked.items() if size != self.sizes[dimension]}
        if not cuts:
            return PrunedShape(kept_layers, self.config, self.spec)
        if "hidden" in cuts and self.spec.carries_others:
            raise UnsupportedCutError(
                "its other modules, such as a vision encoder, write into the hidden channels as they are"
            )

        config = copy.deepcopy(self.config)
        text_config = config.get("text_config") or config
        text_config |= self._size_entries(cuts, text_config)
        if "layers" in cuts:
            text_config |= self._layer_entries(kept_layers, text_config)
        text_config |= {key: 0 for key in DRAFT_LAYER_KEYS if key in text_config}
        text_config |= dependent_entries(text_config, self.config.get("text_config") or self.config)
        if "hidden" in cuts and self.spec.vision is not None:
            config["vision_config"]["out_hidden_size"] = cuts["hidden"]

        spec = self._read(config)
        self._check(_with_layers(self.spec, kept_layers), spec, cuts)
        return PrunedShape(kept_layers, config, spec)

    def expresses(self, sizes: ModelSizes, kept_layers: Sequence[int] | None = None) -> bool:
        try:
            self.cut(sizes, kept_layers)
        except UnsupportedCutError:
            return False
        return True

    def _size_entries(self, cuts: ModelSizes, text_config: dict[str, Any]) -> dict[str, Any]:
        keys = self._keys
        entries: dict[str, Any] = {}
        if "hidden" in cuts:
            entries[keys["width"]] = cuts["hidden"]
            if self._resolved.get(keys["mlp_width"], 0) is None:  # it would follow the hidden size
                entries[keys["mlp_width"]] = self.sizes["mlp_width"]
        if "heads" in cuts:
            entries[keys["heads"]] = cuts["heads"]
            has_own_kv = all(
                attention.kv_heads == attention.heads and attention.kv_source is None
                for attention in self.spec.attention_specs
            )
            if has_own_kv and "kv_heads" in keys:
                entries[keys["kv_heads"]] = cuts["heads"]
        if "hidden" in cuts or "heads" in cuts:
            entries |= self._head_size_entry(cuts, text_config)
        if "mlp_width" in cuts:
            entries[keys["mlp_width"]] = cuts["mlp_width"]
        if "experts" in cuts:
            spellings = [key for key in EXPERT_COUNT_KEYS if key in text_config or key in self._resolved]
            entries |= dict.fromkeys(spellings, cuts["experts"])
        if "expert_width" in cuts:
            key = "moe_intermediate_size" if "moe_intermediate_size" in self._resolved else "intermediate_size"
            entries[key] = cuts["expert_width"]
        return entries

    def _head_size_entry(self, cuts: ModelSizes, text_config: dict[str, Any]) -> dict[str, int]:
        """Returns `head_dim` if the config left it out, to mean hidden / heads, and the cut makes that untrue."""
        if text_config.get("head_dim") or "heads" not in self.sizes:
            return {}
        head_dim = self.spec.attention_specs[0].head_dim
        after = self.sizes | dict(cuts)
        was_implied = head_dim == self.sizes["hidden"] // self.sizes["heads"]
        is_implied = head_dim * after["heads"] == after["hidden"]
        return {"head_dim": head_dim} if was_implied and not is_implied else {}

    def _layer_entries(self, kept_layers: Sequence[int], text_config: dict[str, Any]) -> dict[str, Any]:
        resolved = self._resolved
        entries: dict[str, Any] = {self._keys["depth"]: len(kept_layers)}
        for key in LISTS_BY_LAYER:
            if resolved.get(key):
                entries[key] = [resolved[key][layer] for layer in kept_layers]
        for key in COUNTS_OF_FIRST_LAYERS:
            if resolved.get(key):
                entries[key] = sum(layer < resolved[key] for layer in kept_layers)
        for key in COUNTS_OF_LAST_LAYERS:
            if resolved.get(key):
                entries[key] = sum(layer >= self.spec.layers - resolved[key] for layer in kept_layers)
        if "mlp_only_layers" in resolved:
            with_experts = self.spec.expert_specs
            entries["mlp_only_layers"] = [new for new, old in enumerate(kept_layers) if old not in with_experts]
            entries["decoder_sparse_step"] = 1
        if text_config.get("per_layer_config"):
            by_layer = {int(layer): settings for layer, settings in text_config["per_layer_config"].items()}
            entries["per_layer_config"] = {
                str(new): by_layer[old] for new, old in enumerate(kept_layers) if old in by_layer
            }
        return entries

    def _read(self, config: dict[str, Any]) -> ModelSpec:
        from transformers.utils import logging

        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # it warns when it amends a config, and most that are tried here are never used
        try:
            return self._spec_of(config, "the result")
        except UserError as error:
            raise UnsupportedCutError(str(error).rstrip(".")) from None
        finally:
            logging.set_verbosity(verbosity)

    def _check(self, wanted: ModelSpec, spec: ModelSpec, cuts: ModelSizes) -> None:
        """Refuses a `spec` that differs by more than `cuts` from `wanted`, the kept layers at their old sizes."""
        side_effects = [name for name in _changed_fields(wanted, spec, "model") if name not in SIZE_FIELDS]
        if side_effects:
            raise UnsupportedCutError(f"it would also change {', '.join(dict.fromkeys(side_effects))}")
        if self.spec.attention_specs and not spec.attention_specs:
            raise UnsupportedCutError("transformers cannot run a model without an attention layer")
        before = sizes_of(wanted)
        for dimension, size in sizes_of(spec).items():
            if size != cuts.get(dimension, before[dimension]):
                raise UnsupportedCutError(f"it would give {flag_of(dimension)} {size}")
