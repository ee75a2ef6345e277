"""Sharded linear and embedding layers. On a mesh of one they are the ordinary ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.matmul import add_product
from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.collectives import enter_shards, leave_shards, whole_sequence
from stillhouse.parallel.mesh import Group, Mesh
from stillhouse.parallel.weight import Weight


@dataclass(frozen=True)
class Part:
    """The features of a stored projection that this rank computes."""

    module: str  # the stored name, without .weight or .bias
    features: int  # how many the stored tensor has
    span: range
    replicas: Group = field(default_factory=Group)  # ranks that compute the same ones


@dataclass
class Builder:
    """Describes a model's weights on a mesh, and keeps the list of them in order of use."""

    mesh: Mesh
    is_trainable: Callable[[str], bool]
    input_major: bool = False  # matrices are stored [in, out], as GPT-2's are
    weights: list[Weight] = field(default_factory=list)

    def add(self, shape: Shape, boxes: Sequence[Box], **sharing: Any) -> Weight:
        self.weights.append(Weight(shape, tuple(boxes), self.is_trainable(boxes[0].name), **sharing))
        return self.weights[-1]

    def replicated(self, name: str, shape: Shape, *, inside_shards: bool = False) -> Weight:
        """A weight that each tensor-parallel rank holds whole, and applies to its own heads or tokens."""
        partial = inside_shards or self.mesh.sequence_parallel
        return self.add(shape, [Box.whole(name, shape)], replicas=self.mesh.tp, partial_grad=partial)

    def fused(self, parts: Sequence[Part], suffix: str, axis: int, other: Shape) -> list[Weight]:
        """`parts` side by side along `axis`: one weight, unless they differ in being frozen or replicated."""

        def shape(along: int, across: Shape = other) -> Shape:
            return (*across[:axis], along, *across[axis:])

        weights, zeros = [], (0,) * len(other)
        for (_, replicas), run in groupby(parts, lambda part: (self.is_trainable(part.module + suffix), part.replicas)):
            boxes, used = [], 0
            for part in run:
                offset, size = shape(part.span.start, zeros), shape(len(part.span))
                boxes.append(Box(part.module + suffix, shape(part.features), offset, size, shape(used, zeros)))
                used += len(part.span)
            weights.append(self.add(shape(used), boxes, replicas=replicas, partial_grad=True))
        return weights


class _Product(torch.autograd.Function):
    """`x @ W.T + bias`, with W's gradient added straight into its fp32 buffer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, bias: Tensor | None, layer: "_Linear", *anchors: Tensor) -> Tensor:
        ctx.layer = layer
        if anchors:
            ctx.save_for_backward(kept)
        matrices = [layer.oriented(weight.read()) for weight in layer.weights]
        if len(matrices) == 1:
            return F.linear(x, matrices[0], bias)
        out = torch.cat([F.linear(x, matrix) for matrix in matrices], 1)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, grad_x, saved = ctx.layer, None, ctx.saved_tensors
        x = layer.restore_input(saved[0]) if saved else None
        pieces = grad.split([len(layer.oriented(weight.data)) for weight in layer.weights], 1)
        for weight, piece in zip(layer.weights, pieces, strict=True):
            if ctx.needs_input_grad[0]:
                matrix = layer.oriented(weight.data)
                grad_x = piece @ matrix if grad_x is None else grad_x.addmm_(piece, matrix)
            if x is not None and weight.trainable:
                add_product(weight.grad, *((x.T, piece) if layer.input_major else (piece.T, x)))
                weight.after_grad()
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, None, grad_bias, *(None,) * (len(ctx.needs_input_grad) - 3)


class _Linear:
    def __init__(self, build: Builder, weights: list[Weight]) -> None:
        self.mesh, self.input_major, self.weights = build.mesh, build.input_major, weights
        self.anchors = [weight.anchor for weight in weights if weight.trainable]

    def oriented(self, matrix: Tensor) -> Tensor:
        return matrix.T if self.input_major else matrix  # [out, in]

    def restore_input(self, kept: Tensor) -> Tensor:
        return kept


class ColumnLinear(_Linear):
    """Residual stream in, this rank's output features out, for one or several fused projections."""

    def __init__(self, build: Builder, parts: Sequence[Part], inputs: int, bias: bool) -> None:
        super().__init__(build, build.fused(parts, ".weight", int(build.input_major), (inputs,)))
        self.biases = build.fused(parts, ".bias", 0, ()) if bias else []

    def restore_input(self, kept: Tensor) -> Tensor:
        # Only this rank's tokens were kept; gathering again is what lets sequence parallelism save memory.
        return whole_sequence(kept, self.mesh)

    def __call__(self, x: Tensor) -> Tensor:
        bias = torch.cat([weight.tracked() for weight in self.biases]) if self.biases else None
        return _Product.apply(enter_shards(x, self.mesh), x.detach(), bias, self, *self.anchors)


class RowLinear(_Linear):
    """This rank's input features in, residual stream out."""

    def __init__(self, build: Builder, part: Part, outputs: int, bias: bool) -> None:
        super().__init__(build, build.fused([part], ".weight", int(not build.input_major), (outputs,)))
        self.bias = build.replicated(f"{part.module}.bias", (outputs,)) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        out = leave_shards(_Product.apply(x, x.detach(), None, self, *self.anchors), self.mesh)
        return out if self.bias is None else out + self.bias.tracked()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weight: Weight, ids: Tensor, padding_id: int | None) -> Tensor:
        box = weight.boxes[0]
        rows = (ids - box.offset[0]).clamp(0, box.size[0] - 1)
        elsewhere = (rows + box.offset[0] != ids)[:, None]
        ctx.weight, ctx.rows = weight, rows
        ctx.silent = elsewhere if padding_id is None else elsewhere | (ids == padding_id)[:, None]
        return F.embedding(rows, weight.read()).masked_fill_(elsewhere, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.weight.grad.index_add_(0, ctx.rows, grad.masked_fill(ctx.silent, 0).to(ctx.weight.grad.dtype))
        ctx.weight.after_grad()
        return None, None, None, None


def look_up(weight: Weight, ids: Tensor, padding_id: int | None = None) -> Tensor:
    """This rank's rows of an embedding, and zeros for other ids. As in `nn.Embedding`, padding gets no gradient."""
    return _Lookup.apply(weight.anchor, weight, ids, padding_id)
