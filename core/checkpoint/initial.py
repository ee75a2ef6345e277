"""Initial weights. Each block has its own seed, so the values do not depend on the layout."""

import hashlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.parallel.boxes import Shape

BLOCK_ELEMENTS = 2**20


def drawn(name: str, shape: Shape, seed: int, fill: Callable[[Tensor, torch.Generator], Tensor]) -> StoredTensor:
    def make(rows: range) -> Tensor:
        own_seed = int.from_bytes(hashlib.sha256(f"{seed} {name} {rows.start}".encode()).digest()[:7])
        return fill(torch.empty(len(rows), *shape[1:]), torch.Generator().manual_seed(own_seed))

    return StoredTensor.made(shape, torch.float32, make, max(1, BLOCK_ELEMENTS // math.prod(shape[1:])))


def constant(shape: Shape, value: float) -> StoredTensor:
    return drawn("", shape, 0, lambda block, _: block.fill_(value))


def uniform(name: str, shape: Shape, seed: int, bound: float) -> StoredTensor:
    return drawn(name, shape, seed, lambda block, generator: block.uniform_(-bound, bound, generator=generator))


def _initial(spec: ModelSpec, name: str, shape: Shape, seed: int) -> StoredTensor:
    """As transformers starts each kind of weight."""
    if name.endswith("A_log"):
        return drawn(name, shape, seed, lambda block, generator: block.uniform_(0.01, 16, generator=generator).log_())
    if len(shape) == 1:
        stored_less_one = spec.norm == "rms_plus_one" and name.endswith(".weight") and ".linear_attn." not in name
        return constant(shape, 0.0 if stored_less_one or name.endswith(".bias") else 1.0)
    scale = spec.initial_scale / (math.sqrt(2 * spec.layers) if name.endswith("c_proj.weight") else 1)
    return drawn(name, shape, seed, lambda block, generator: block.normal_(0, scale, generator=generator))


def random_weights(spec: ModelSpec, seed: int) -> Tensors:
    return {name: _initial(spec, name, shape, seed) for name, shape in weight_shapes(spec).items()}
