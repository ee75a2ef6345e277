"""Sharded linear and embedding layers. On a mesh of one they are the ordinary ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.matmul import add_grouped_outer, add_product, grouped_product, linear
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.collectives import enter_shards, leave_shards, whole_sequence
from stillhouse.parallel.dropout import Mode
from stillhouse.parallel.lora import LORA_DOWN, LORA_MAGNITUDE, LORA_UP, LowRank
from stillhouse.parallel.mesh import Group
from stillhouse.parallel.weight import Weight


class _Product(torch.autograd.Function):
    """`x @ W.T + bias` and any adapters, with each weight's gradient added straight into its fp32 buffer."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kept: Tensor, bias: Tensor | None, layer: "_Linear", mode: Mode, *anchors: Tensor
    ) -> Tensor:
        ctx.layer, ctx.mode = layer, mode
        matrices = [layer.matrix(weight) for weight in layer.weights]
        if len(matrices) == 1:
            out = linear(x, matrices[0], bias)
        else:
            out = torch.cat([linear(x, matrix) for matrix in matrices], 1)
            out = out if bias is None else out.add_(bias)
        lows = [adapter.forward(x, out, mode) for adapter in layer.adapters if mode.adapters]
        if anchors or lows:
            ctx.save_for_backward(kept, *lows)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, grad_x, saved = ctx.layer, None, ctx.saved_tensors
        x = layer.restore_input(saved[0]) if saved else None
        pieces = grad.split([weight.shape[layer.input_major] for weight in layer.weights], 1)
        for weight, piece in zip(layer.weights, pieces, strict=True):
            if ctx.needs_input_grad[0]:
                matrix = layer.matrix(weight)
                grad_x = piece @ matrix if grad_x is None else grad_x.addmm_(piece, matrix)
            if x is not None and weight.trainable:
                add_product(weight.grad, *((x.T, piece) if layer.input_major else (piece.T, x)))
                weight.after_grad()
        for adapter, low in zip(layer.adapters, saved[1:], strict=False):
            adapter.backward(x, low, grad, grad_x, ctx.mode)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, None, grad_bias, *(None,) * (len(ctx.needs_input_grad) - 3)


class _Linear:
    def __init__(self, build: Builder, weights: list[Weight], adapters: list[LowRank]) -> None:
        self.mesh, self.input_major, self.weights, self.adapters = build.mesh, build.input_major, weights, adapters
        every = [*weights, *(weight for adapter in adapters for weight in (adapter.down, adapter.up))]
        self.anchors = [weight.anchor for weight in every if weight.trainable]

    def matrix(self, weight: Weight) -> Tensor:
        return weight.read().T if self.input_major else weight.read()  # [out, in]

    def restore_input(self, kept: Tensor) -> Tensor:
        return kept

    def product(self, x: Tensor, kept: Tensor, bias: Tensor | None, mode: Mode, input_shards: Group) -> Tensor:
        rescaled = [adapter for adapter in self.adapters if adapter.magnitude and mode.adapters]
        if not rescaled:
            return _Product.apply(x, kept, bias, self, mode, *self.anchors)
        base = torch.cat([self.matrix(weight) for weight in self.weights])
        factors = base.new_ones(len(base))
        for adapter in rescaled:
            factors[adapter.features] = adapter.row_factors(base, input_shards)
        out = _Product.apply(x, kept, None, self, mode, *self.anchors) * factors
        return out if bias is None else out + bias


class ColumnLinear(_Linear):
    """Residual stream in, this rank's output features out, for one or several fused projections."""

    def __init__(self, build: Builder, parts: Sequence[Part], inputs: int, bias: bool) -> None:
        weights = build.fused(parts, ".weight", int(build.input_major), (inputs,), quantizable=True)
        adapters, used = [], 0
        for module, group in groupby(parts, lambda part: build.peft_name(part.module)):
            own = [replace(part, module=module) for part in group]
            features = slice(used, used := used + sum(len(part.span) for part in own))
            build.projections[module] = own[0].features, inputs
            if settings := build.adapters.get(module):
                down = build.replicated(module + LORA_DOWN, (settings.rank, inputs), inside_shards=True)
                (up,) = build.fused(own, LORA_UP, 0, (settings.rank,))
                magnitude = build.fused(own, LORA_MAGNITUDE, 0, ())[0] if settings.dora else None
                adapters.append(LowRank(settings, down, up, magnitude, features, module))
        super().__init__(build, weights, adapters)
        self.biases = build.fused(parts, ".bias", 0, ()) if bias else []

    def restore_input(self, kept: Tensor) -> Tensor:
        # Only this rank's tokens were kept; gathering again is what lets sequence parallelism save memory.
        return whole_sequence(kept, self.mesh)

    def __call__(self, x: Tensor, mode: Mode, entered: Tensor | None = None) -> Tensor:
        """`entered` is `enter_shards(x)`, if the caller has it already."""
        bias = torch.cat([weight.tracked() for weight in self.biases]) if self.biases else None
        return self.product(enter_shards(x, self.mesh) if entered is None else entered, x.detach(), bias, mode, Group())


class RowLinear(_Linear):
    """This rank's input features in, residual stream out."""

    def __init__(self, build: Builder, part: Part, outputs: int, bias: bool) -> None:
        weights = build.fused([part], ".weight", int(not build.input_major), (outputs,), quantizable=True)
        adapters, module = [], build.peft_name(part.module)
        build.projections[module] = outputs, part.features
        if settings := build.adapters.get(module):
            down = build.fused([replace(part, module=module)], LORA_DOWN, 1, (settings.rank,))[0]
            up = build.replicated(module + LORA_UP, (outputs, settings.rank), inside_shards=True)
            name = module + LORA_MAGNITUDE
            magnitude = build.replicated(name, (outputs,), inside_shards=True) if settings.dora else None
            adapters.append(LowRank(settings, down, up, magnitude, slice(None), f"{module} {part.span}"))
        super().__init__(build, weights, adapters)
        self.bias = build.replicated(f"{part.module}.bias", (outputs,)) if bias else None

    def partial(self, x: Tensor, mode: Mode) -> Tensor:
        """This rank's term of the sum, without the bias."""
        return self.product(x, x.detach(), None, mode, self.mesh.tp)

    def __call__(self, x: Tensor, mode: Mode) -> Tensor:
        out = leave_shards(self.partial(x, mode), self.mesh)
        return out if self.bias is None else out + self.bias.tracked()


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, weight: Weight, anchor: Tensor | None) -> Tensor:
        ctx.weight, ctx.ends = weight, ends
        if weight.trainable:
            ctx.save_for_backward(rows)
        return grouped_product(rows, weight.read().unflatten(0, (len(ends), -1)), ends, transposed=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, ends, grad_rows = ctx.weight, ctx.ends, None
        if ctx.needs_input_grad[0]:
            grad_rows = grouped_product(grad, weight.read().unflatten(0, (len(ends), -1)), ends, transposed=False)
        if weight.trainable:
            add_grouped_outer(weight.grad.unflatten(0, (len(ends), -1)), grad, ctx.saved_tensors[0], ends)
            weight.after_grad()
        return grad_rows, None, None, None


def grouped_linear(rows: Tensor, ends: Tensor, weight: Weight) -> Tensor:
    """`weight` stacks an `[out, in]` matrix for each expert. Rows are sorted by expert, and `ends` bounds them."""
    return _GroupedProduct.apply(rows, ends, weight, weight.anchor)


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
