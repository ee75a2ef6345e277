"""A weight: one rank's share of one or more named tensors, with its fp32 gradient buffer.

Weights are not `nn.Parameter`s, and autograd does not accumulate their gradients. Each backward function adds to
`Weight.grad` itself (Megatron's `main_grad`), and then calls `after_grad`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

# Autograd records a function only if some input needs a gradient. Weights bypass autograd, so this
# stands in for a trainable one; below the lowest of those, nothing is recorded and backward stops.
_ANCHOR = torch.empty(0, requires_grad=True)


def no_hook(*arguments: object) -> None:
    pass


class Shard(Protocol):
    """Holds the part of a weight that ZeRO-3 keeps on this rank."""

    @property
    def is_empty(self) -> bool:
        """Says whether all of the weight lies with other ranks."""

    def gathered(self) -> Tensor:
        """Returns the whole weight, as it is stored."""

    def grad(self) -> Tensor:
        """Returns the buffer in which this backward pass adds up the whole weight's gradient."""

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields the boxes that this rank keeps, if any, with their views. The weight must not be packed."""

    def keep_part(self, stored: Tensor) -> None:
        """Keeps this rank's part of the whole weight."""


@dataclass(eq=False)
class Weight:
    """Describes a local tensor, even before it has storage, so that layouts and freezing are checked first."""

    shape: Shape  # on this rank
    boxes: tuple[Box, ...]  # the blocks of named global tensors that it consists of
    trainable: bool
    replicas: Group = field(default_factory=Group)  # the tensor-parallel ranks or stages that hold the same values
    partial_grad: bool = False  # each of `replicas` sees only a part of the gradient, so theirs must be summed
    reused: bool = False  # a backward pass adds to its gradient more than once, as to a tied embedding's
    is_expert: bool = False  # held by the mesh's expert_dp ranks, not by all of dp_cp
    quantizable: bool = False  # a decoder layer's projection
    input_major: bool = False  # a projection whose matrices are stored [in, out], and not [out, in]
    is_rounded: bool = False  # its values lie on the four-bit grid, and training goes straight through the rounding
    is_buffer: bool = False  # small, in fp32, whole on every rank, and never changed by the optimizer
    is_zero_centered: bool = False  # a norm's, which scales by 1 + its values

    data: Tensor = field(init=False, repr=False)  # a weight has either this or a `shard`
    shard: Shard | None = field(default=None, repr=False)  # under ZeRO-3
    _grad: Tensor = field(init=False, repr=False)
    packed_bytes: int = 0  # above 0, the weight is stored quantized, in that many bytes
    unpack: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)  # from those bytes to the values
    prepacked: Tensor | None = field(default=None, repr=False)  # a copy as [out, in], while the CPU samples
    stand_in: Tensor | None = field(default=None, repr=False)  # earlier values, which a pass reads in its place
    before_read: Callable[[], None] = field(default=no_hook, repr=False)  # waits for ZeRO-1's all-gather
    # Sees a projection's input, and for experts where each one's rows end. Calibration listens here.
    before_matmul: Callable[..., None] = field(default=no_hook, repr=False)
    after_grad: Callable[[], None] = field(default=no_hook, repr=False)  # may start ZeRO-1's reduce-scatter

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def whole_inputs(self) -> int:
        """Returns the input features of a projection, over all ranks."""
        return self.boxes[0].global_shape[-2 if self.input_major else -1]

    @property
    def stored_numel(self) -> int:
        return self.packed_bytes or self.numel

    @property
    def grad(self) -> Tensor:
        """Returns the fp32 gradient. Only a weight that trains has one, and under ZeRO-3 only in a backward pass."""
        return self._grad if self.shard is None else self.shard.grad()

    @grad.setter
    def grad(self, buffer: Tensor) -> None:
        self._grad = buffer

    @property
    def anchor(self) -> Tensor | None:
        """Returns the weight's stand-in among the inputs of an autograd function that adds to `grad` itself."""
        return _ANCHOR if self.trainable else None

    def dp_group(self, mesh: Mesh) -> Group:
        """Returns the data- and context-parallel ranks that use this weight. ZeRO shards it over them."""
        return mesh.expert_dp if self.is_expert else mesh.dp_cp

    def read(self) -> Tensor:
        """Returns the values, outside autograd, once any update that is still in flight has arrived.

        Under ZeRO-3 this may be a collective, so whether it is called must not depend on a rank's data.
        """
        if self.stand_in is not None:
            return self.stand_in
        self.before_read()
        stored = self.data if self.shard is None else self.shard.gathered()
        return stored if self.unpack is None else self.unpack(stored)

    def _read_for_autograd(self) -> Tensor:
        """Returns a copy under ZeRO-3, since a view would keep the whole gathered bucket until backward."""
        return self.read() if self.shard is None else self.read().clone()

    def tracked(self) -> Tensor:
        """Returns the values for ordinary differentiable PyTorch operations. Their gradient goes to the fp32 buffer."""
        if not torch.is_grad_enabled():
            return self.read()
        if self.trainable:
            return _AccumulateIntoBuffer.apply(self.anchor, self)
        return self._read_for_autograd()

    def views(self, local: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """Yields each box with its view of `local`, a tensor of this weight's shape."""
        return ((box, box.of(local)) for box in self.boxes)


@dataclass(eq=False)
class Unit:
    """Lists the weights of one stretch of a pass, such as a layer. ZeRO-3 gathers and frees them together."""

    weights: list[Weight] = field(default_factory=list)
    borrowed: list[Weight] = field(default_factory=list)  # another unit's that it uses too, as a tied head does
    is_read_in_backward: bool = True  # a lookup's gradient needs no weights
    on_enter: Callable[["Unit", Sequence[Tensor | None]], None] | None = field(default=None, repr=False)

    def enter(self, *inputs: Tensor | None) -> None:
        """Says that a forward pass has come to this unit, with these activations of the unit before."""
        if self.on_enter is not None:
            self.on_enter(self, inputs)


class _AccumulateIntoBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return weight._read_for_autograd().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.weight.grad.add_(grad)
        ctx.weight.after_grad()
        return None, None
