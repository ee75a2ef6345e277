"""Counts a model's FLOPs, for MFU and for the planner."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import dropwhile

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


def _matmul_flops(spec: ModelSpec, trainable: set[str], lowest_backward: int) -> dict[str, float]:
    """Returns one token's FLOPs in each matrix of the layers, in order of use. Backward ends at `lowest_backward`."""
    expert_specs = spec.expert_specs
    flops = {}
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
        flops[name] = 2 * math.prod(shape) * share_of_tokens * matmuls
    return flops


def _after_last_mixer(spec: ModelSpec, by_matrix: dict[str, float]) -> float:
    """Returns the FLOPs of the last layer's matrices, from its mixer's output projection on."""
    names = spec.names
    modules = (names.attention_out, names.delta_net.out, names.short_conv.out)
    outs = {f"{names.in_layer(spec.layers - 1, module)}.weight" for module in modules}
    return sum(by_matrix[name] for name in dropwhile(lambda name: name not in outs, by_matrix))


def _pairs(lengths: np.ndarray, window: int | None) -> float:
    """Returns how many keys the tokens of sequences of these lengths see, in all."""
    lengths = lengths.astype(np.float64)
    # A sequence's first tokens see 1, 2, ..., `reach` tokens, and each later one sees `reach`.
    reach = lengths if window is None else np.minimum(lengths, window)
    return float((reach * (reach + 1) / 2 + (lengths - reach) * reach).sum())


@dataclass(frozen=True)
class Flops:
    """Holds the FLOPs of a step, as rates that `count` applies to the step's documents."""

    per_token: float
    per_target: float
    per_pair: dict[int | None, float]  # of a token and one that it attends to, by attention window
    # The parts of `per_token` and `per_pair` that the last layer needs only for the tokens that predict a target.
    per_output: float
    per_output_pair: dict[int | None, float]

    @staticmethod
    def of(spec: ModelSpec, trainable: Collection[str] = ()) -> "Flops":
        """Returns the rates of training the named tensors, or of a forward pass if there are none."""
        trainable = set(trainable)
        trains_below_layers = any(_is_below_layers(spec, name) for name in trainable)
        trained_layers = [layer for layer in map(spec.names.layer_of, trainable) if layer is not None]
        lowest_backward = 0 if trains_below_layers else min(trained_layers, default=spec.layers)

        by_matrix = _matmul_flops(spec, trainable, lowest_backward)
        per_token = sum(by_matrix.values()) + _layer_embedding_flops(spec, trainable)
        per_pair: dict[int | None, float] = defaultdict(int)
        per_output_pair = {}
        for index, layer in enumerate(spec.layer_specs):
            passes = 3 if index >= lowest_backward else 1  # backward costs two forward passes
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetSpec):
                per_token += passes * 6 * mixer.value_heads * mixer.key_dim * mixer.value_dim
            elif isinstance(mixer, AttentionSpec):
                flops = passes * 2 * mixer.heads * (mixer.head_dim + mixer.value_dim)
                per_pair[mixer.window] += flops
                if index == spec.layers - 1:
                    per_output_pair[mixer.window] = float(flops)

        head_matmuls = 1
        if trains_below_layers or trainable - {spec.head_name}:
            head_matmuls += 1
        if spec.head_name in trainable:
            head_matmuls += 1
        per_target = 2 * spec.vocab * spec.hidden * head_matmuls
        return Flops(per_token, per_target, dict(per_pair), _after_last_mixer(spec, by_matrix), per_output_pair)

    def count(
        self,
        lengths: np.ndarray,
        targets: float,
        shared: np.ndarray | None = None,
        first_queries: np.ndarray | None = None,
    ) -> float:
        """Returns the FLOPs of samples of these lengths, which have `targets` target tokens in all.

        The first `shared` tokens of each are not computed. With `first_queries`, the last layer attends only from
        those positions on, and goes on only with the tokens that predict a target.
        """
        shared = np.zeros_like(lengths) if shared is None else shared
        tokens = float((lengths - shared).sum())
        total = self.per_token * tokens + self.per_target * targets
        for window, flops in self.per_pair.items():
            total += flops * (_pairs(lengths, window) - _pairs(shared, window))
        if first_queries is None:
            return total
        for window, flops in self.per_output_pair.items():
            total -= flops * (_pairs(np.maximum(first_queries, shared), window) - _pairs(shared, window))
        return total - self.per_output * (tokens - targets)
