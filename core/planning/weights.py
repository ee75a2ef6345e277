"""The bytes of one rank's weights, counted on the real shards, and what ZeRO leaves of them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight

FP32_BYTES = 4
NF4_BYTES = 0.5 + FP32_BYTES / 64  # four bits, and a scale for each block of 64


@dataclass(frozen=True)
class HeldWeights:
    """The size of some weights on the first tensor-parallel rank, which has the largest shares."""

    weight_bytes: float = 0.0
    expert_bytes: float = 0.0  # those of them that are in experts
    trained: float = 0.0  # elements
    trained_in_experts: float = 0.0

    @property
    def gradient_bytes(self) -> float:
        return FP32_BYTES * self.trained

    @staticmethod
    def total(parts: list["HeldWeights"]) -> "HeldWeights":
        return HeldWeights(
            weight_bytes=sum(part.weight_bytes for part in parts),
            expert_bytes=sum(part.expert_bytes for part in parts),
            trained=sum(part.trained for part in parts),
            trained_in_experts=sum(part.trained_in_experts for part in parts),
        )

    def scaled(self, *, dense: float, experts: float) -> "HeldWeights":
        return HeldWeights(
            weight_bytes=dense * (self.weight_bytes - self.expert_bytes) + experts * self.expert_bytes,
            expert_bytes=experts * self.expert_bytes,
            trained=dense * (self.trained - self.trained_in_experts) + experts * self.trained_in_experts,
            trained_in_experts=experts * self.trained_in_experts,
        )


class Sharding(NamedTuple):
    """How ZeRO cuts a model's weights. An expert is cut only among the ranks that hold that expert."""

    zero: int
    ranks: int  # dp × cp
    ep: int

    @property
    def gathers(self) -> bool:
        return self.zero == 3 and self.ranks > 1

    def slice_of(self, held: HeldWeights) -> HeldWeights:
        """Returns what a rank updates, under ZeRO-1 or ZeRO-3."""
        return held.scaled(dense=1 / self.ranks, experts=self.ep / self.ranks)

    def resident(self, held: HeldWeights) -> HeldWeights:
        return self.slice_of(held) if self.gathers else held

    def gathered(self, unit: HeldWeights) -> HeldWeights:
        """Returns what a pass holds of a unit, while it runs that, on top of the resident weights."""
        if not self.gathers:
            return HeldWeights()
        return unit.scaled(dense=1, experts=1 if self.ranks > self.ep else 0)


class GatheredUnits(NamedTuple):
    """What ZeRO-3 gathers on one pipeline stage. A unit that the stage lacks is empty, and so are all under ZeRO-1."""

    embedding: HeldWeights
    layer: HeldWeights  # the largest
    head: HeldWeights


@dataclass(frozen=True)
class ModelWeights:
    """A model's weights, in the parts that a pipeline shares out."""

    embedding: HeldWeights  # with the vision encoder
    token_embedding: HeldWeights  # without it
    layers: list[HeldWeights]
    head: HeldWeights  # with the final norm. A tied head is counted here too, as the copy that the last stage holds
    tied: bool

    @staticmethod
    def of(
        spec: ModelSpec, *, tp: int, ep: int, dtype: torch.dtype, trainable: Collection[str], quantized: bool
    ) -> "ModelWeights":
        def held(weights: list[Weight]) -> HeldWeights:
            def element_bytes(weight: Weight) -> float:
                return NF4_BYTES if quantized and weight.quantizable else dtype.itemsize

            return HeldWeights(
                weight_bytes=sum(weight.numel * element_bytes(weight) for weight in weights),
                expert_bytes=sum(weight.numel * element_bytes(weight) for weight in weights if weight.is_expert),
                trained=sum(weight.numel for weight in weights if weight.trainable),
                trained_in_experts=sum(weight.numel for weight in weights if weight.trainable and weight.is_expert),
            )

        # Rank 0's model, without storage and with a chunk for each part.
        mesh = Mesh(world=Group(tuple(range(tp * ep)))).regrouped(tp, ep, False)
        chunk_layers = [range(0), *(range(layer, layer + 1) for layer in range(spec.layers)), range(0)]
        model = Transformer(spec, mesh, dtype, is_trainable=set(trainable).__contains__, chunk_layers=chunk_layers)
        embedding, *layers, head = (chunk.weights for chunk in model.chunks.values())
        if spec.tied:
            head = [*head, model.head]
        return ModelWeights(
            embedding=held(embedding),
            token_embedding=held(model.embedding_unit.weights),
            layers=[held(layer) for layer in layers],
            head=held(head),
            tied=spec.tied,
        )

    def on_stage(self, chunk_layers: list[range], stage: int, pp: int) -> HeldWeights:
        parts = [self.layers[layer] for chunk in chunk_layers[stage::pp] for layer in chunk]
        if stage == 0:
            parts.append(self.embedding)
        head_is_embedding = self.tied and pp == 1
        if stage == pp - 1 and not head_is_embedding:
            parts.append(self.head)
        return HeldWeights.total(parts)

    def gathered_units(self, sharding: Sharding, stage: int, pp: int) -> GatheredUnits:
        largest_layer = max(self.layers, key=lambda layer: layer.weight_bytes + layer.gradient_bytes)
        return GatheredUnits(
            embedding=sharding.gathered(self.token_embedding if stage == 0 else HeldWeights()),
            layer=sharding.gathered(largest_layer),
            head=sharding.gathered(self.head if stage == pp - 1 else HeldWeights()),
        )

    @property
    def lowest_backward_layer(self) -> int:
        """The lowest layer that backward goes through, or the number of layers if only the head trains."""
        if self.embedding.trained:
            return 0
        return next((index for index, layer in enumerate(self.layers) if layer.trained), len(self.layers))
