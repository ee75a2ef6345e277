"""A rank's share of one or more named tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.mesh import Group, Mesh

# Autograd records a function only if some input needs a gradient. Weights bypass autograd, so this
# stands in for a trainable one; below the lowest of those, nothing is recorded and backward stops.
_TRAINABLE = torch.empty(0, requires_grad=True)


def _nothing() -> None:
    pass


@dataclass(eq=False)
class Weight:
    """A local tensor, described before it has storage so that layouts and freezing are checked first."""

    shape: Shape
    boxes: tuple[Box, ...]
    trainable: bool
    replicas: Group = field(default_factory=Group)  # the ranks of this model replica that hold the same values
    partial_grad: bool = False  # each replica sees only a part of the gradient
    reused: bool = False  # a backward pass adds to its gradient more than once
    is_expert: bool = False  # held by the mesh's expert_dp ranks, not by all of dp
    quantizable: bool = False  # a decoder layer's projection

    data: Tensor = field(init=False, repr=False)
    grad: Tensor = field(init=False, repr=False)  # fp32; only a weight that is being trained has one
    unpack: Callable[[], Tensor] | None = field(default=None, repr=False)  # if `data` is quantized
    prepacked: Tensor | None = field(default=None, repr=False)  # a copy as [out, in], while the CPU samples
    before_read: Callable[[], None] = field(default=_nothing, repr=False)
    after_grad: Callable[[], None] = field(default=_nothing, repr=False)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def anchor(self) -> Tensor | None:
        """Pass this to an autograd function that adds to `grad` itself."""
        return _TRAINABLE if self.trainable else None

    def data_ranks(self, mesh: Mesh) -> Group:
        return mesh.expert_dp if self.is_expert else mesh.dp

    def read(self) -> Tensor:
        """The values, once any update that is still in flight has arrived."""
        self.before_read()
        return self.data if self.unpack is None else self.unpack()

    def tracked(self) -> Tensor:
        """The values for ordinary PyTorch operations; their gradient goes to the fp32 buffer."""
        return _IntoBuffer.apply(self.anchor, self) if self.trainable and torch.is_grad_enabled() else self.read()

    def views(self, local: Tensor) -> Iterator[tuple[Box, Tensor]]:
        return ((box, box.of(local)) for box in self.boxes)


class _IntoBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return weight.read().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.weight.grad.add_(grad)
        ctx.weight.after_grad()
        return None, None
