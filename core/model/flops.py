"""Counts a model's FLOPs, for MFU and for the planner."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.moe.experts import is_stacked_bias
from stillhouse.core.model.spec import AttentionSpec, DeltaNetSpec, ModelSpec
from stillhouse.core.model.transformer import weight_shapes


def _is_below_layers(spec: ModelSpec, name: str) -> bool:
    """Returns whether a tensor is in an embedding or in the vision encoder."""
    names = spec.names
    inputs = names.layer_inputs
    modules = filter(None, (names.embedding, names.positions, inputs.table, inputs.projection, inputs.projection_norm))
    return any(name.startswith(names.prefixes(module)) for module in modules) or is_visual(spec, name)


def _layer_embedding_flops(spec: ModelSpec, trainable: set[str]) -> float:
    """Returns the FLOPs of projecting one token's embedding to all layers' inputs."""
    if spec.layer_embedding is None:
        return 0.0
    matmuls = 1 + len({spec.embedding_name, f"{spec.names.layer_inputs.projection}.weight"} & trainable)
    return 2 * spec.hidden * spec.layers * spec.layer_embedding.width * matmuls


def _matmul_flops(spec: ModelSpec, trainable: set[str], lowest_backward: int) -> float:
    """Returns the FLOPs of the layers' matrices for one token. Backward reaches down to layer `lowest_backward`."""
    expert_specs = spec.expert_specs
    flops = 0.0
    for name, shape in weight_shapes(spec).items():
        layer = spec.names.layer_of(name)
        if layer is None or len(shape) == 1 or is_stacked_bias(name):
            continue
        matmuls = 1
        if layer >= lowest_backward:
            matmuls += 1  # for the gradient of its input
        if name in trainable:
            matmuls += 1  # for its own gradient
        share_of_tokens = 1.0
        if spec.names.is_expert(name):
            share_of_tokens = expert_specs[layer].per_token / expert_specs[layer].count
        flops += 2 * math.prod(shape) * share_of_tokens * matmuls
    return flops


@dataclass(frozen=True)
class Flops:
    """Holds the FLOPs of a step, as rates that `count` applies to the step's documents."""

    per_token: float
    per_target: float
    per_pair: dict[int | None, float]  # of a token and one that it attends to, by attention window

    @staticmethod
    def of(spec: ModelSpec, trainable: Collection[str] = ()) -> "Flops":
        """Returns the rates of training the named tensors, or of a forward pass if there are none."""
        trainable = set(trainable)
        trains_below_layers = any(_is_below_layers(spec, name) for name in trainable)
        trained_layers = [layer for layer in map(spec.names.layer_of, trainable) if layer is not None]
        lowest_backward = 0 if trains_below_layers else min(trained_layers, default=spec.layers)

        per_token = _matmul_flops(spec, trainable, lowest_backward) + _layer_embedding_flops(spec, trainable)
        per_pair: dict[int | None, float] = defaultdict(int)
        for index, layer in enumerate(spec.layer_specs):
            passes = 3 if index >= lowest_backward else 1  # backward costs two forward passes
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetSpec):
                per_token += passes * 6 * mixer.value_heads * mixer.key_dim * mixer.value_dim
            elif isinstance(mixer, AttentionSpec):
                per_pair[mixer.window] += passes * 2 * mixer.heads * (mixer.head_dim + mixer.value_dim)

        head_matmuls = 1
        if trains_below_layers or trainable - {spec.head_name}:
            head_matmuls += 1
        if spec.head_name in trainable:
            head_matmuls += 1
        per_target = 2 * spec.vocab * spec.hidden * head_matmuls
        return Flops(per_token=per_token, per_target=per_target, per_pair=dict(per_pair))

    def count(self, lengths: np.ndarray, targets: float) -> float:
        """Returns the FLOPs of documents of these lengths, which have `targets` target tokens in all."""
        total = self.per_token * float(lengths.sum()) + self.per_target * targets
        lengths = lengths.astype(np.float64)
        for window, flops in self.per_pair.items():
            # A document's first tokens see 1, 2, ..., `reach` tokens, and each later one sees `reach`.
            reach = lengths if window is None else np.minimum(lengths, window)
            pairs = reach * (reach + 1) / 2 + (lengths - reach) * reach
            total += flops * float(pairs.sum())
        return total
