"""A pruned model's weights: lazy slices of the original's, so that no process has to hold either model.

No list says which axis of which tensor a cut shortens. An axis is cut if it is shorter in the pruned spec's shapes, and
the module that the tensor is in says what lies along it. What stays keeps its order and its values.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.pruning.configs import PrunedShape
from stillhouse.core.pruning.importance import Importance
from stillhouse.parallel.boxes import Shape

PIECE_ELEMENTS = 2**22
EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def most_useful(scores: Tensor, count: int, groups: int = 1) -> Tensor:
    """Returns the indices of the `count` best, in order, and equally many from each group of neighbours."""
    by_group = scores.view(groups, -1)
    best = by_group.argsort(dim=1, descending=True, stable=True)[:, : count // groups]
    return (best + torch.arange(groups)[:, None] * by_group.shape[1]).flatten().sort().values


def _spread(units: Tensor, size: int) -> Tensor:
    """Returns the features of `units`, which have `size` consecutive ones each."""
    return (units[:, None] * size + torch.arange(size)).flatten()


def _in_each_part(features: Tensor, part_size: int, parts: int) -> Tensor:
    """Returns the same features of each part of an axis, such as a gate and an up projection."""
    return torch.cat([features + part * part_size for part in range(parts)])


def _parent(module: str) -> str:
    return module.rpartition(".")[0] + "."


def _read_kept(source: StoredTensor, kept: Callable[[range], list[Tensor]], rows: range) -> Tensor:
    kept_rows, *kept_in_row = kept(rows)
    first = int(kept_rows[0])
    values = torch.empty(int(kept_rows[-1]) + 1 - first, *source.shape[1:], dtype=source.dtype)
    source.read_into(values, (first,) + (0,) * len(kept_in_row))
    for axis, indices in enumerate([kept_rows - first, *kept_in_row]):
        if len(indices) < values.shape[axis]:
            values = values.index_select(axis, indices)
    return values


def carried_tensors(original: Pretrained, is_cut: bool) -> Tensors:
    """Returns the tensors that pass through. A cut drops the multi-token prediction layers, which no longer fit."""

    def fits_any_shape(name: str) -> bool:
        return original.spec.names.layer_of(name) is None and "mtp" not in name.split(".")

    return {
        name: tensor
        for name, tensor in original.weights().items()
        if name.startswith(CARRIED) and (not is_cut or fits_any_shape(name.removeprefix(CARRIED)))
    }


class WeightCutter:
    """Chooses what stays of `original` in a model of `shape`: the parts of the highest `importance`."""

    def __init__(self, original: Pretrained, importance: Importance, shape: PrunedShape) -> None:
        self._original = original
        self._importance = importance
        self._shape = shape
        self._is_cut = shape.config != original.config
        self._names = original.spec.names
        self.kept_hidden = most_useful(importance.hidden, shape.spec.hidden)

    def pruned(self) -> Pretrained:
        pruned = replace(self._original, config=self._shape.config, spec=self._shape.spec, weights=cache(self._tensors))
        return replace(pruned, prediction_entries={}) if self._is_cut else pruned

    def _tensors(self) -> Tensors:
        tensors = {name: self._cut(name, shape) for name, shape in weight_shapes(self._shape.spec).items()}
        return tensors | carried_tensors(self._original, self._is_cut)

    @cached_property
    def _shapes_if_wider(self) -> dict[str, Shape]:
        """The shapes with one more hidden channel. An axis holds hidden channels if it grows with them."""
        spec = self._shape.spec
        return weight_shapes(replace(spec, hidden=spec.hidden + 1))

    def _kept_experts(self, layer: int) -> Tensor:
        """Returns the experts that stay. `layer`, here and below, is an index in the pruned model."""
        mixture = self._shape.spec.expert_specs[layer]
        scores = self._importance.experts[self._shape.kept_layers[layer]]
        return most_useful(scores, mixture.count, mixture.router.groups)

    def _source_name(self, name: str) -> str:
        layer = self._names.layer_of(name)
        if layer is None:
            return name
        in_layer = name.removeprefix(self._names.layer(layer))
        in_layer = EXPERT_INDEX.sub(lambda index: str(int(self._kept_experts(layer)[int(index[0])])), in_layer)
        return self._names.layer(self._shape.kept_layers[layer]) + in_layer

    def _cut(self, name: str, shape: Shape) -> StoredTensor:
        source_name = self._source_name(name)
        source = self._original.weights()[source_name]
        if source.shape == shape:
            return source
        # Each expert keeps neurons of its own, so a tensor that stacks them is cut an expert at a time.
        is_stack = self._names.is_expert(name) and not EXPERT_INDEX.search(name)
        layer = self._names.layer_of(name)

        def kept_along(axis: int, first_row: int) -> Tensor:
            before = source.shape[axis]
            after = shape[axis]
            if before == after:
                return torch.arange(before)
            if self._shapes_if_wider[name][axis] != after:
                return self.kept_hidden
            if layer is None:  # a table with a part for each layer
                return _spread(torch.tensor(self._shape.kept_layers), before // self._original.spec.layers)
            if is_stack and axis > 0:
                return self._kept_expert_neurons(layer, int(self._kept_experts(layer)[first_row]), before)
            return self._kept_in_layer(layer, source_name, before, after)

        def kept(rows: range) -> list[Tensor]:
            kept_rows, *kept_in_row = (kept_along(axis, rows.start) for axis in range(len(shape)))
            return [kept_rows[rows.start : rows.stop], *kept_in_row]

        rows_per_piece = 1 if is_stack else max(1, PIECE_ELEMENTS // math.prod(source.shape[1:]))
        return StoredTensor.computed(shape, source.dtype, partial(_read_kept, source, kept), rows_per_piece)

    def _kept_in_layer(self, layer: int, source_name: str, before: int, after: int) -> Tensor:
        """Returns the indices that stay of an axis other than the hidden one, cut from `before` to `after`."""
        names = self._names
        old_layer = self._shape.kept_layers[layer]
        if source_name.startswith(_parent(names.in_layer(old_layer, names.attention_out))):
            return self._kept_head_features(layer, source_name, before, after)
        if expert := EXPERT_INDEX.search(source_name):
            return self._kept_expert_neurons(layer, int(expert[0]), before)
        for down, scores in self._importance.neurons.items():
            if source_name.startswith(_parent(down)):
                parts = before // len(scores)
                return _in_each_part(most_useful(scores, after // parts), len(scores), parts)
        return self._kept_experts(layer)  # of the router, or of a stack

    def _kept_expert_neurons(self, layer: int, old_expert: int, before: int) -> Tensor:
        mixture = self._shape.spec.expert_specs[layer]
        scores = self._importance.expert_neurons[self._shape.kept_layers[layer]][old_expert]
        neurons = most_useful(scores, mixture.width)
        parts = before // len(scores)
        if mixture.storage == "interleaved":
            return _spread(neurons, parts)
        return _in_each_part(neurons, len(scores), parts)

    def _kept_head_features(self, layer: int, source_name: str, before: int, after: int) -> Tensor:
        """Returns the kept heads' features. A head takes its own KV head along, and shared KV heads all stay."""
        names = self._names
        old_layer = self._shape.kept_layers[layer]
        old = self._original.spec.attention_of(old_layer)
        new = self._shape.spec.attention_of(layer)
        keeps_kv = new.kv_heads == old.kv_heads
        heads = most_useful(self._importance.heads[old_layer], new.heads, groups=old.kv_heads if keeps_kv else 1)

        holds_qkv = len(names.qkv) == 1 and source_name.startswith(f"{names.in_layer(old_layer, names.qkv[0])}.")
        parts = 3 if holds_qkv and not keeps_kv else 1
        head_size = (before - after) // (old.heads - new.heads) // parts
        part_size = old.heads * head_size
        kept = _in_each_part(_spread(heads, head_size), part_size, parts)
        return torch.cat([kept, torch.arange(parts * part_size, before)])  # with k and v, where those follow uncut
