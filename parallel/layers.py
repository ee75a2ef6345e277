"""Sharded linear and embedding layers. On a mesh of one they are the ordinary ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.matmul import add_product, grouped_product, linear
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.collectives import enter_shards, leave_shards, whole_sequence
from stillhouse.parallel.dropout import Mode
from stillhouse.parallel.lora import LORA_DOWN, LORA_MAGNITUDE, LORA_UP, LowRank, UpProjection
from stillhouse.parallel.mesh import Group
from stillhouse.parallel.weight import Weight


class _Product(torch.autograd.Function):
    """`x @ W.T + bias` and any adapters, with each weight's gradient added straight into its fp32 buffer."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kept: Tensor, bias: Tensor | None, layer: "_Linear", mode: Mode, *anchors: Tensor
    ) -> Tensor:
        ctx.layer, ctx.mode = layer, mode
        out, lows = layer.forward(x, bias, mode)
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
                grad_x = linear(piece, matrix.T) if grad_x is None else grad_x.addmm_(piece, matrix)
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
        every = [*weights, *(weight for adapter in adapters for weight in adapter.weights)]
        self.anchors = [weight.anchor for weight in every if weight.trainable]

    def matrix(self, weight: Weight) -> Tensor:
        return weight.read().T if self.input_major else weight.read()  # [out, in]

    def restore_input(self, kept: Tensor) -> Tensor:
        return kept

    def forward(self, x: Tensor, bias: Tensor | None, mode: Mode) -> tuple[Tensor, list[Tensor]]:
        """Outside autograd: the result, and each adapter's low-rank activations."""
        matrices = [self.matrix(weight) if weight.prepacked is None else weight.prepacked for weight in self.weights]
        if len(matrices) == 1:
            out = linear(x, matrices[0], bias)
        else:
            out = torch.cat([linear(x, matrix) for matrix in matrices], 1)
            out = out if bias is None else out.add_(bias)
        return out, [adapter.forward(x, out, mode) for adapter in self.adapters if mode.adapters]

    def _differentiable(self, x: Tensor, kept: Tensor, bias: Tensor | None, mode: Mode) -> Tensor:
        if not torch.is_grad_enabled():  # autograd's bookkeeping would be much of a decode step
            return self.forward(x, bias, mode)[0]
        return _Product.apply(x, kept.detach(), bias, self, mode, *self.anchors)

    def product(self, x: Tensor, kept: Tensor, bias: Tensor | None, mode: Mode, input_shards: Group) -> Tensor:
        """`kept` is what backward restores `x` from."""
        rescaled = [(adapter, up) for adapter in self.adapters for up in adapter.ups if up.magnitude and mode.adapters]
        if not rescaled:
            return self._differentiable(x, kept, bias, mode)
        base = torch.cat([self.matrix(weight) for weight in self.weights])
        factors = base.new_ones(len(base))
        for adapter, up in rescaled:
            factors[up.features] = adapter.row_factors(up, base, input_shards)
        out = self._differentiable(x, kept, None, mode) * factors
        return out if bias is None else out + bias


def _column_adapters(build: Builder, parts: Sequence[Part], inputs: int) -> list[LowRank]:
    """Every tensor-parallel rank holds all of A, and its own output features of B."""
    adapted: dict[str, list[Part]] = {}
    features: dict[str, slice] = {}  # each module's columns of the fused output
    used = 0
    for module, group in groupby(parts, lambda part: build.peft_name(part.module)):
        module_parts = [replace(part, module=module) for part in group]
        build.projections[module] = module_parts[0].features, inputs
        features[module] = slice(used, used + sum(len(part.span) for part in module_parts))
        used = features[module].stop
        if module in build.adapters:
            adapted[module] = module_parts

    def stack_of(module: str) -> tuple[bool, str | None]:
        # As in PEFT, each module draws its own dropout mask, and then none shares its input with another.
        return build.trains(module + LORA_DOWN), module if build.adapters[module].dropout else None

    adapters = []
    for _, stack in groupby(adapted, stack_of):
        settings = {module: build.adapters[module] for module in stack}
        rows = [Part(module, own.rank, range(own.rank), build.mesh.tp) for module, own in settings.items()]
        (down,) = build.fused(rows, LORA_DOWN, 0, (inputs,))
        ups = []
        for (module, own), box in zip(settings.items(), down.boxes, strict=True):
            (up,) = build.fused(adapted[module], LORA_UP, 0, (own.rank,))
            magnitude = build.fused(adapted[module], LORA_MAGNITUDE, 0, ())[0] if own.dora else None
            ranks = slice(box.local_offset[0], box.local_offset[0] + own.rank)
            ups.append(UpProjection(up, own.scale, ranks, features[module], magnitude))
        first = rows[0].module
        adapters.append(LowRank(down, ups, settings[first].dropout, first))
    return adapters


class ColumnLinear(_Linear):
    """Residual stream in, this rank's output features out, for one or several fused projections."""

    def __init__(self, build: Builder, parts: Sequence[Part], inputs: int, bias: bool) -> None:
        weights = build.fused(parts, ".weight", int(build.input_major), (inputs,), quantizable=True)
        super().__init__(build, weights, _column_adapters(build, parts, inputs))
        self.biases = build.fused(parts, ".bias", 0, ()) if bias else []

    def restore_input(self, kept: Tensor) -> Tensor:
        # Only this rank's tokens were kept; gathering again is what lets sequence parallelism save memory.
        return whole_sequence(kept, self.mesh)

    def __call__(self, x: Tensor, mode: Mode, entered: Tensor | None = None) -> Tensor:
        """`entered` is `enter_shards(x)`, if the caller has it already."""
        biases = [weight.tracked() for weight in self.biases]
        bias = torch.cat(biases) if len(biases) > 1 else next(iter(biases), None)
        return self.product(enter_shards(x, self.mesh) if entered is None else entered, x, bias, mode, Group())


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
            ups = [UpProjection(up, settings.scale, slice(None), slice(None), magnitude)]
            adapters.append(LowRank(down, ups, settings.dropout, f"{module} {part.span}"))
        super().__init__(build, weights, adapters)
        self.bias = build.replicated(f"{part.module}.bias", (outputs,)) if bias else None

    def partial(self, x: Tensor, mode: Mode) -> Tensor:
        """This rank's term of the sum, without the bias."""
        return self.product(x, x, None, mode, self.mesh.tp)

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
            kernel = select_twin("layer.expert_grad", "auto", grad.device)
            kernel.add_weight_grad(weight.grad.unflatten(0, (len(ends), -1)), grad, ctx.saved_tensors[0], ends)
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
