"""LoRA (Hu et al., 2021) on one rank's share of a projection, which may be several stored ones fused."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.kernels.matmul import add_product, linear
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import Mode
from stillhouse.parallel.mesh import Group
from stillhouse.parallel.weight import Weight

# PEFT's names. An embedding's A is [rank, vocabulary].
LORA_DOWN, LORA_UP, LORA_MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
EMBEDDING_DOWN, EMBEDDING_UP = ".lora_embedding_A", ".lora_embedding_B"


@dataclass(frozen=True)
class UpProjection:
    """One stored projection's B."""

    weight: Weight  # [out, rank]
    scale: float
    ranks: slice  # its rows of the stacked A
    features: slice  # its columns of the fused output
    magnitude: Weight | None  # [out]: under DoRA, the length of each row of the adapted matrix


@dataclass(frozen=True)
class LowRank:
    """Adapters that read the same input. Each adds `scale * dropout(x) @ A.T @ B.T` to its own output features.

    Their As are stored one above the other, so one matmul goes down for all of them.
    """

    down: Weight  # [sum of ranks, in]
    ups: list[UpProjection]
    dropout: float
    site: str  # names the dropout mask

    @property
    def weights(self) -> list[Weight]:
        return [self.down, *(up.weight for up in self.ups)]

    def forward(self, x: Tensor, out: Tensor, mode: Mode) -> Tensor:
        """Adds to `out` in place. Returns the low-rank activations `[tokens, sum of ranks]`, for backward."""
        low = linear(mode.drop(x, self.dropout, self.site), self.down.read())
        for up in self.ups:
            out[:, up.features].addmm_(low[:, up.ranks], up.weight.read().T, alpha=up.scale)
        return low

    def backward(self, x: Tensor, low: Tensor, grad: Tensor, grad_x: Tensor | None, mode: Mode) -> None:
        """Adds to `grad_x` in place, and to the weights' buffers."""
        grad_low = torch.empty_like(low)
        for up in self.ups:
            grad_out = grad[:, up.features]
            grad_low[:, up.ranks].addmm_(grad_out, up.weight.read(), beta=0, alpha=up.scale)
            if up.weight.trainable:
                add_product(up.weight.grad, grad_out.T, low[:, up.ranks], alpha=up.scale)
                up.weight.after_grad()
        if grad_x is not None and self.dropout:
            grad_x.add_(mode.drop(grad_low @ self.down.read(), self.dropout, self.site))
        elif grad_x is not None:
            grad_x.addmm_(grad_low, self.down.read())
        if self.down.trainable:
            add_product(self.down.grad, grad_low.T, mode.drop(x, self.dropout, self.site))
            self.down.after_grad()

    def row_factors(self, up: UpProjection, base: Tensor, input_shards: Group) -> Tensor:
        """What DoRA (Liu et al., 2024) multiplies `up`'s features by. As in PEFT, the norms count as constants."""
        assert up.magnitude is not None
        rows = base[up.features].addmm(up.weight.read(), self.down.read()[up.ranks], alpha=up.scale)
        squares = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square()
        return up.magnitude.tracked() * all_reduce(squares, input_shards).rsqrt()
