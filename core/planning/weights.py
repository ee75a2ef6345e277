"""The bytes of one rank's weights, counted on the real shards, and what ZeRO leaves of them."""

import math
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import torch

from stillhouse.core.model.layout import split_layers
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.planning.layout import ParallelDims
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight

FP32_BYTES = 4
NF4_BYTES = 0.5 + FP32_BYTES / 64  # four bits, and a scale for each block of 64


def count_parameters(spec: ModelSpec) -> int:
    return sum(map(math.prod, weight_shapes(spec).values()))


class HeldWeights(NamedTuple):
    """The size of some weights on the first tensor-parallel rank, which has the largest shares."""

    weight_bytes: float = 0.0
    expert_bytes: float = 0.0  # those of them that are in experts
    trained: float = 0.0  # elements
    trained_in_experts: float = 0.0

    @property
    def gradient_bytes(self) -> float:
        return FP32_BYTES * self.trained

    def scaled(self, *, dense: float, experts: float) -> "HeldWeights":
        return HeldWeights(
            weight_bytes=dense * (self.weight_bytes - self.expert_bytes) + experts * self.expert_bytes,
            expert_bytes=experts * self.expert_bytes,
            trained=dense * (self.trained - self.trained_in_experts) + experts * self.trained_in_experts,
            trained_in_experts=experts * self.trained_in_experts,
        )

    def zero_slice(self, dims: ParallelDims) -> "HeldWeights":
        """Returns what a rank updates. An expert is cut only among the ranks that hold that expert."""
        return self.scaled(dense=1 / dims.dp_cp, experts=dims.ep / dims.dp_cp)


def _total(parts: list[HeldWeights]) -> HeldWeights:
    return HeldWeights(*map(sum, zip(*parts, strict=True)))


class GatheredUnits(NamedTuple):
    """What ZeRO-3 gathers on one pipeline stage. A unit that the stage lacks is empty, and so are all under ZeRO-1."""

    embedding: HeldWeights
    layer: HeldWeights  # the largest
    head: HeldWeights


class _Parts(NamedTuple):
    """A model's weights, in the parts that a pipeline shares out."""

    embedding: HeldWeights  # with the vision encoder
    token_embedding: HeldWeights  # without it
    layers: list[HeldWeights]
    head: HeldWeights  # with the final norm. A tied head is counted here too, as the copy that the last stage holds


class ModelWeights:
    """Counts one model's weights on a rank of any layout.

    Args:
        spec: The model.
        dtype: That of its weights.
        trainable: The names of those that are trained.
        quantized: Whether its frozen matrices are in NF4.
    """

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, trainable: Collection[str] = (), quantized: bool = False
    ) -> None:
        self.spec = spec
        self.dtype = dtype
        self.trainable = set(trainable)
        self.quantized = quantized
        # A search asks for the same few of these thousands of times.
        self._parts = cache(self._count_parts)
        self.chunk_layers = cache(self._split_layers)
        self.on_stage = cache(self._count_on_stage)

    def _size_of(self, weight: Weight) -> HeldWeights:
        size = weight.numel * (NF4_BYTES if self.quantized and weight.quantizable else self.dtype.itemsize)
        trained = weight.numel * weight.trainable
        return HeldWeights(size, size * weight.is_expert, trained, trained * weight.is_expert)

    def _count_parts(self, tp: int, ep: int) -> _Parts:
        def held(weights: list[Weight]) -> HeldWeights:
            return _total([self._size_of(weight) for weight in weights])

        # Rank 0's model, without storage and with a chunk for each part.
        spec = self.spec
        mesh = Mesh(world=Group(tuple(range(tp * ep)))).regrouped(tp, ep, False)
        chunk_layers = [range(0), *(range(layer, layer + 1) for layer in range(spec.layers)), range(0)]
        model = Transformer(spec, mesh, self.dtype, is_trainable=self.trainable.__contains__, chunk_layers=chunk_layers)
        embedding, *layers, head = (chunk.weights for chunk in model.chunks.values())
        if spec.tied:
            head = [*head, model.head]
        return _Parts(held(embedding), held(model.embedding_unit.weights), list(map(held, layers)), held(head))

    def _split_layers(self, dims: ParallelDims) -> list[range]:
        return split_layers(self.spec, dims.pp * dims.virtual_stages, dims.first_stage_layers, dims.last_stage_layers)

    def layers_on(self, dims: ParallelDims, stage: int) -> list[int]:
        return [layer for chunk in self.chunk_layers(dims)[stage :: dims.pp] for layer in chunk]

    def _count_on_stage(self, dims: ParallelDims, stage: int) -> HeldWeights:
        """Returns the weights of a rank of the stage, before ZeRO cuts them."""
        parts = self._parts(dims.tp, dims.ep)
        held = [parts.layers[layer] for layer in self.layers_on(dims, stage)]
        if stage == 0:
            held.append(parts.embedding)
        head_is_embedding = self.spec.tied and dims.pp == 1
        if stage == dims.pp - 1 and not head_is_embedding:
            held.append(parts.head)
        return _total(held)

    def resident(self, dims: ParallelDims, stage: int) -> HeldWeights:
        held = self.on_stage(dims, stage)
        return held.zero_slice(dims) if dims.shards_weights else held

    def gathered_units(self, dims: ParallelDims, stage: int) -> GatheredUnits:
        """Returns what a pass holds of each unit, while it runs that, on top of the resident weights."""
        if not dims.shards_weights:
            return GatheredUnits(HeldWeights(), HeldWeights(), HeldWeights())
        parts = self._parts(dims.tp, dims.ep)
        largest_layer = max(parts.layers, key=lambda layer: layer.weight_bytes + layer.gradient_bytes)
        return GatheredUnits(
            embedding=parts.token_embedding if stage == 0 else HeldWeights(),
            layer=largest_layer.scaled(dense=1, experts=1 if dims.dp_cp > dims.ep else 0),
            head=parts.head if stage == dims.pp - 1 else HeldWeights(),
        )

    def lowest_backward_layer(self, dims: ParallelDims) -> int:
        """Returns the lowest layer that backward goes through, or the number of layers if only the head trains."""
        parts = self._parts(dims.tp, dims.ep)
        if parts.embedding.trained:
            return 0
        return next((index for index, layer in enumerate(parts.layers) if layer.trained), self.spec.layers)
