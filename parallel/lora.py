"""A LoRA adapter on one rank's share of a projection."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.matmul import add_product
from stillhouse.parallel.builder import Adapter
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import Mode
from stillhouse.parallel.mesh import Group
from stillhouse.parallel.weight import Weight

# PEFT's names. An embedding's A is [rank, vocabulary].
LORA_DOWN, LORA_UP, LORA_MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
EMBEDDING_DOWN, EMBEDDING_UP = ".lora_embedding_A", ".lora_embedding_B"


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * dropout(x) @ down.T @ up.T` to some of a layer's output features."""

    settings: Adapter
    down: Weight  # [rank, in]
    up: Weight  # [out, rank]
    magnitude: Weight | None  # [out]: under DoRA, the length of each row of the adapted matrix
    features: slice
    site: str

    def forward(self, x: Tensor, out: Tensor, mode: Mode) -> Tensor:
        low = F.linear(mode.drop(x, self.settings.dropout, self.site), self.down.read())
        out[:, self.features].addmm_(low, self.up.read().T, alpha=self.settings.scale)
        return low

    def backward(self, x: Tensor, low: Tensor, grad: Tensor, grad_x: Tensor | None, mode: Mode) -> None:
        grad, scale, rate = grad[:, self.features], self.settings.scale, self.settings.dropout
        grad_low = grad @ self.up.data
        if grad_x is not None and rate:
            grad_x.add_(mode.drop(grad_low @ self.down.data, rate, self.site), alpha=scale)
        elif grad_x is not None:
            grad_x.addmm_(grad_low, self.down.data, alpha=scale)
        for weight, left, right in ((self.up, grad, low), (self.down, grad_low, mode.drop(x, rate, self.site))):
            if weight.trainable:
                add_product(weight.grad, left.T, right, alpha=scale)
                weight.after_grad()

    def row_factors(self, base: Tensor, input_shards: Group) -> Tensor:
        """What DoRA multiplies its features by. As in PEFT, the rows' norms count as constants."""
        assert self.magnitude is not None
        rows = base[self.features].addmm(self.up.read(), self.down.read(), alpha=self.settings.scale)
        squares = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square()
        return self.magnitude.tracked() * all_reduce(squares, input_shards).rsqrt()
