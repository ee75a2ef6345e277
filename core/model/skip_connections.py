"""Long skip connections: tensors that the embedding or a layer makes, and that later layers read.

A forward pass keeps them in the dict `skips`, by name. They are explicit inputs and results of each layer, so recompute
and offload treat them as they treat the residual stream. Between pipeline stages they travel as further columns of the
stream's message, and their gradients come back the same way. To add one, list it in `skip_tensors`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.core.model.layout import share_heads
from stillhouse.core.model.spec import AttentionSpec, ModelSpec
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

EMBEDDING = -1  # stands for a layer's index, for what is made before the first layer


@dataclass(frozen=True, kw_only=True)
class SkipTensor:
    """Describes one such tensor: `[local tokens, features]`, or `[tokens, features]` with `all_tokens`."""

    name: str
    made_in: int
    read_in: tuple[int, ...]
    features: int  # on this rank
    all_tokens: bool = False  # it was made inside a tensor-parallel region, from this rank's heads


def keys_and_values_of(layer: int) -> str:
    return f"keys and values of {layer}"


def input_of(layer: int) -> str:
    return f"input of {layer}"


def deep_stack_features(level: int) -> str:
    return f"image features of level {level}"


def skip_tensors(spec: ModelSpec, tp: Group) -> list[SkipTensor]:
    """Returns all of the model's skip tensors, with their widths on this tensor-parallel rank."""
    values = []
    readers: dict[int, list[int]] = {}  # by the layer whose keys and values they read
    for index, layer in enumerate(spec.layer_specs):
        if layer.input_block is not None:
            features = layer.input_block.width
            values.append(SkipTensor(name=input_of(index), made_in=EMBEDDING, read_in=(index,), features=features))
        if layer.deep_stack_level is not None:
            name = deep_stack_features(layer.deep_stack_level)
            values.append(SkipTensor(name=name, made_in=EMBEDDING, read_in=(index,), features=spec.hidden))
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source is not None:
            readers.setdefault(layer.mixer.kv_source, []).append(index)
    for source, read_in in readers.items():
        attention = spec.layer_specs[source].mixer
        assert isinstance(attention, AttentionSpec)
        features = 2 * len(share_heads(attention, tp).kv) * attention.head_dim
        name = keys_and_values_of(source)
        values.append(SkipTensor(name=name, made_in=source, read_in=tuple(read_in), features=features, all_tokens=True))
    return values


class StageBoundary:
    """Joins and splits the message, `[local tokens, width]`, into the chunk that begins with `first_layer`.

    The message holds the residual stream, and each skip tensor that is made before that layer and read from there on.
    """

    def __init__(self, spec: ModelSpec, mesh: Mesh, first_layer: int) -> None:
        skips = skip_tensors(spec, mesh.tp)
        self._crossing = [value for value in skips if value.made_in < first_layer <= max(value.read_in)]
        # A tensor of all tokens is folded into as many rows as the stream has on this rank.
        fold = mesh.tp.size if mesh.sequence_parallel else 1
        self._widths = [spec.hidden, *(value.features * (fold if value.all_tokens else 1) for value in self._crossing)]
        self.width = sum(self._widths)

    def join(self, x: Tensor, skips: Mapping[str, Tensor]) -> Tensor:
        if not self._crossing:
            return x
        return torch.cat([x, *(skips[value.name].reshape(len(x), -1) for value in self._crossing)], 1)

    def split(self, message: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if not self._crossing:
            return message, {}
        x, *parts = (part.contiguous() for part in message.split(self._widths, 1))
        return x, {value.name: part.view(-1, value.features) for value, part in zip(self._crossing, parts, strict=True)}
