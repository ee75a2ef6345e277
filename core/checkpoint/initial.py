"""Initial weights. Each block of rows has its own seed, so the values do not depend on the layout."""

import hashlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.moe.experts import is_stacked_bias
from stillhouse.core.model.spec import ModelSpec, is_selection_bias
from stillhouse.core.model.transformer import weight_shapes, zero_centered_names
from stillhouse.parallel.boxes import Shape

BLOCK_ELEMENTS = 2**20


def _drawn(name: str, shape: Shape, seed: int, fill: Callable[[Tensor, torch.Generator], Tensor]) -> StoredTensor:
    """Returns a tensor whose blocks `fill` makes when they are read."""

    def make_block(rows: range) -> Tensor:
        block_seed = int.from_bytes(hashlib.sha256(f"{seed} {name} {rows.start}".encode()).digest()[:7])
        return fill(torch.empty(len(rows), *shape[1:]), torch.Generator().manual_seed(block_seed))

    rows_per_block = max(1, BLOCK_ELEMENTS // math.prod(shape[1:]))
    return StoredTensor.computed(shape, torch.float32, make_block, rows_per_block)


def constant(shape: Shape, value: float) -> StoredTensor:
    return _drawn("", shape, 0, lambda block, _: block.fill_(value))


def uniform(name: str, shape: Shape, seed: int, bound: float) -> StoredTensor:
    return _drawn(name, shape, seed, lambda block, rng: block.uniform_(-bound, bound, generator=rng))


def _matrix_std(spec: ModelSpec, name: str) -> float:
    into_residual_stream = (f".{spec.names.attention_out}.weight", f".{spec.names.mlp_down}.weight")
    if spec.depth_scaled_init and name.endswith(into_residual_stream):
        # So that the stream's variance does not grow with its 2 * layers blocks (Radford et al., 2019).
        return spec.initial_std / math.sqrt(2 * spec.layers)
    return spec.initial_std


def random_weights(spec: ModelSpec, seed: int) -> Tensors:
    """Returns every tensor of the model, drawn from the distribution that transformers starts it with."""
    zero_centered = zero_centered_names(spec)

    def initial(name: str, shape: Shape) -> StoredTensor:
        if name.endswith(f".{spec.names.delta_net.log_rate}"):
            return _drawn(name, shape, seed, lambda block, rng: block.uniform_(0.01, 16, generator=rng).log_())
        if is_stacked_bias(name) or is_selection_bias(name):
            return constant(shape, 0.0)
        is_router_bias = name.endswith(f".{spec.names.moe}.{spec.names.router}.bias")
        if len(shape) > 1 or is_router_bias or name.endswith(f".{spec.names.sinks}"):
            std = _matrix_std(spec, name)
            return _drawn(name, shape, seed, lambda block, rng: block.normal_(0, std, generator=rng))
        if name.endswith(".bias") or name in zero_centered:
            return constant(shape, 0.0)
        return constant(shape, 1.0)

    return {name: initial(name, shape) for name, shape in weight_shapes(spec).items()}
