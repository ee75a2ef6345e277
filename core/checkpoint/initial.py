"""Initial weights. Each block has its own seed, so the values do not depend on the layout."""

import hashlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor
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
