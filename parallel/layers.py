"""Tensor-parallel linear and embedding layers (Shoeybi et al., 2019, arXiv:1909.08053).

A column-parallel layer shards its output features, and a row-parallel one its input features. So what lies between
them, attention or an activation, runs on each rank's own features with no communication. "Local tokens" are this rank's
part of the residual stream: its share under sequence parallelism, and otherwise all. On a mesh of one rank, these are
the ordinary layers.

Each backward pass adds the weight's gradient straight into its fp32 buffer, as Megatron's gradient accumulation fusion
does. Autograd never sees the weight, only its anchor (see `weight.py`). A column-parallel layer's two transfers in
backward each run beside the matmul that does not need them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.matmul import add_matmul, linear
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.collectives import (
    gather_sequence,
    leave_tensor_parallel_region,
    start_gather_sequence,
    start_reduce_partials,
)
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.expert_lora import ExpertAdapter
from stillhouse.parallel.groups import Group
from stillhouse.parallel.lora import AdapterStack, column_parallel_adapters, row_parallel_adapters
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight


class _LinearFunction(torch.autograd.Function):
    """Computes `x @ W.T + bias` and any adapters, for this rank's shard of W.

    It takes `x` into the layer's region itself, unless `entered` is the result of that. Only `x` is saved: gathering it
    again is what lets sequence parallelism save memory.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        entered: Tensor | None,
        bias: Tensor | None,
        layer: "_Linear",
        mode: ForwardMode,
        *anchors: Tensor,
    ) -> Tensor:
        ctx.layer = layer
        ctx.mode = mode
        out, low_ranks = layer.forward(x, entered, bias, mode)
        if anchors or low_ranks:  # a frozen layer needs no input to pass the gradient on
            ctx.save_for_backward(x, *low_ranks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        needs_grad_x, needs_grad_entered, needs_grad_bias, *other_inputs = ctx.needs_input_grad
        saved = ctx.saved_tensors
        low_ranks = saved[1:]  # none if the adapters were switched off
        adapters = layer.adapters if low_ranks else []

        # The input's gradient does not need the input, so it is computed while that is gathered.
        entering = start_gather_sequence(saved[0], layer.input_mesh) if saved else None
        grad_low_ranks = [adapter.low_rank_grad(grad) for adapter in adapters]
        grad_entered = None
        if needs_grad_x or needs_grad_entered:
            grad_entered = layer.input_grad(grad)
            for adapter, grad_low_rank in zip(adapters, grad_low_ranks, strict=True):
                adapter.add_input_grad(grad_entered, grad_low_rank, ctx.mode)
        entered = entering.wait() if entering else None

        # The weights' gradients do not need the input's, so they are computed while that is summed over the ranks.
        summing = None
        if needs_grad_x and grad_entered is not None:
            summing = start_reduce_partials(grad_entered, layer.input_mesh)
        if entered is not None:
            layer.add_weight_grads(entered, grad)
            for adapter, low_rank, grad_low_rank in zip(adapters, low_ranks, grad_low_ranks, strict=True):
                adapter.add_weight_grads(entered, low_rank, grad, grad_low_rank, ctx.mode)
        grad_bias = grad.sum(0) if needs_grad_bias else None
        grad_x = summing.wait() if summing else None
        return grad_x, grad_entered if needs_grad_entered else None, grad_bias, *[None] * len(other_inputs)


class _Linear:
    """Runs this rank's matmuls of a linear layer. The outputs of its `weights` lie side by side.

    `input_mesh` is the mesh whose tensor-parallel region the input still has to enter: one of a single rank, if none.
    """

    def __init__(
        self, build: WeightBuilder, weights: list[Weight], adapters: list[AdapterStack], input_mesh: Mesh
    ) -> None:
        self.mesh = build.mesh
        self.input_mesh = input_mesh
        self.input_major = build.input_major
        self.weights = weights
        self.adapters = adapters
        output_axis = 1 if build.input_major else 0
        self._output_widths = [weight.shape[output_axis] for weight in weights]
        adapter_weights = [weight for adapter in adapters for weight in adapter.weights]
        self._anchors = [weight.anchor for weight in weights + adapter_weights if weight.trainable]
        self._dora_projections = [(adapter, up) for adapter in adapters for up in adapter.ups if up.magnitude]

    def _matrix(self, weight: Weight) -> Tensor:
        """Returns the weight as `[out, in]`, however it is stored."""
        return weight.read().T if self.input_major else weight.read()

    def forward(
        self, x: Tensor, entered: Tensor | None, bias: Tensor | None, mode: ForwardMode
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the result, `[tokens, out]`, and each adapter stack's low-rank activations, outside autograd."""
        if entered is None:
            entered = gather_sequence(x, self.input_mesh)
        for weight in self.weights:
            weight.before_matmul(entered)
        matrices = [self._matrix(weight) if weight.prepacked is None else weight.prepacked for weight in self.weights]
        if len(matrices) == 1:
            out = linear(entered, matrices[0], bias)
        else:
            out = torch.cat([linear(entered, matrix) for matrix in matrices], dim=1)
            if bias is not None:
                out.add_(bias)
        if not mode.adapters:
            return out, []
        return out, [adapter.forward(entered, out, mode) for adapter in self.adapters]

    def input_grad(self, grad: Tensor) -> Tensor:
        """Returns the gradient of the matmuls' input, `[tokens, in]`, through this rank's `weights`."""
        first_grad, *other_grads = grad.split(self._output_widths, dim=1)
        grad_input = linear(first_grad, self._matrix(self.weights[0]).T)
        for weight, grad_out in zip(self.weights[1:], other_grads, strict=True):
            grad_input.addmm_(grad_out, self._matrix(weight))
        return grad_input

    def add_weight_grads(self, entered: Tensor, grad: Tensor) -> None:
        for weight, grad_out in zip(self.weights, grad.split(self._output_widths, dim=1), strict=True):
            if not weight.trainable:
                continue
            if self.input_major:
                add_matmul(weight.grad, entered.T, grad_out)
            else:
                add_matmul(weight.grad, grad_out.T, entered)
            weight.after_grad()

    def _matmul(self, x: Tensor, entered: Tensor | None, bias: Tensor | None, mode: ForwardMode) -> Tensor:
        if not torch.is_grad_enabled():  # autograd's bookkeeping would be much of a decode step
            out, _ = self.forward(x, entered, bias, mode)
            return out
        if entered is not None:
            x = x.detach()  # its gradient goes through `entered`
        return _LinearFunction.apply(x, entered, bias, self, mode, *self._anchors)

    def _project(
        self, x: Tensor, entered: Tensor | None, bias: Tensor | None, mode: ForwardMode, input_shards: Group
    ) -> Tensor:
        """Returns the differentiable result. `input_shards` are the ranks that the input features are split over."""
        if not (self._dora_projections and mode.adapters):
            return self._matmul(x, entered, bias, mode)
        # DoRA rescales each output feature, but not its bias.
        base = torch.cat([self._matrix(weight) for weight in self.weights])  # [out, in]
        scales = base.new_ones(len(base))
        for adapter, up in self._dora_projections:
            scales[up.features] = adapter.dora_scales(up, base, input_shards)
        out = self._matmul(x, entered, None, mode) * scales
        return out if bias is None else out + bias


class ColumnParallelLinear(_Linear):
    """Maps the residual stream, `[local tokens, in]`, to this rank's output features, `[tokens, local out]`.

    `parts` are this rank's slices of one or several stored projections, such as q, k and v, which run as one matmul.
    Each rank holds its own rows of the `[out, in]` matrix, and the same entries of the bias.
    """

    def __init__(self, build: WeightBuilder, parts: Sequence[WeightSlice], inputs: int, bias: bool) -> None:
        output_axis = 1 if build.input_major else 0
        weights = build.projection(parts, axis=output_axis, other=inputs)
        super().__init__(build, weights, column_parallel_adapters(build, parts, inputs), input_mesh=build.mesh)
        self.biases = build.fused(parts, ".bias", axis=0, other=()) if bias else []

    def _fused_bias(self) -> Tensor | None:
        if not self.biases:
            return None
        if len(self.biases) == 1:
            return self.biases[0].tracked()
        return torch.cat([bias.tracked() for bias in self.biases])

    def __call__(self, x: Tensor, mode: ForwardMode, entered: Tensor | None = None) -> Tensor:
        """Applies the layer. `entered` is `enter_tensor_parallel_region(x)`, if the caller has it already."""
        return self._project(x, entered, bias=self._fused_bias(), mode=mode, input_shards=Group())


class RowParallelLinear(_Linear):
    """Maps this rank's input features, `[tokens, local in]`, to the residual stream, `[local tokens, out]`.

    Each rank holds its own columns of the `[out, in]` matrix, and so computes one term of the result. All hold the
    whole bias, which is added once, after the sum.
    """

    def __init__(self, build: WeightBuilder, part: WeightSlice, outputs: int, bias: bool) -> None:
        input_axis = 0 if build.input_major else 1
        weights = build.projection([part], axis=input_axis, other=outputs)
        super().__init__(build, weights, row_parallel_adapters(build, part, outputs), input_mesh=Mesh())
        self.bias = build.replicated(f"{part.module}.bias", (outputs,)) if bias else None

    def partial(self, x: Tensor, mode: ForwardMode) -> Tensor:
        """Returns this rank's term of the sum, `[tokens, out]`, without the bias."""
        return self._project(x, entered=None, bias=None, mode=mode, input_shards=self.mesh.tp)

    def __call__(self, x: Tensor, mode: ForwardMode) -> Tensor:
        out = leave_tensor_parallel_region(self.partial(x, mode), self.mesh)
        return out if self.bias is None else out + self.bias.tracked()


class _EmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weight: Weight, ids: Tensor, padding_id: int | None) -> Tensor:
        shard = weight.boxes[0]
        vocab_start = shard.offset[0]
        local_ids = (ids - vocab_start).clamp(0, shard.size[0] - 1)
        is_elsewhere = (local_ids + vocab_start != ids)[:, None]  # [tokens, 1]
        ctx.weight = weight
        ctx.local_ids = local_ids
        ctx.gets_no_grad = is_elsewhere
        if padding_id is not None:
            ctx.gets_no_grad = is_elsewhere | (ids == padding_id)[:, None]
        return F.embedding(local_ids, weight.read()).masked_fill_(is_elsewhere, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        weight = ctx.weight
        local_grad = grad.masked_fill(ctx.gets_no_grad, 0).to(weight.grad.dtype)
        # Each of these adds in a fixed order on its device. With atomics, a step would not repeat bit for bit.
        if local_grad.is_cpu:
            weight.grad.index_add_(0, ctx.local_ids, local_grad)
        else:
            weight.grad.index_put_((ctx.local_ids,), local_grad, accumulate=True)
        weight.after_grad()
        return None, None, None, None


def vocab_parallel_embedding(weight: Weight, ids: Tensor, padding_id: int | None = None) -> Tensor:
    """Returns this rank's term, `[tokens, hidden]`, of Megatron's `VocabParallelEmbedding`, before the sum.

    The rank holds a range of the vocabulary, and gives zeros for other ids. As in `nn.Embedding`, padding gets no
    gradient.
    """
    return _EmbeddingFunction.apply(weight.anchor, weight, ids, padding_id)


@dataclass(frozen=True)
class GroupedLinear:
    """Applies each of this rank's experts to its own rows, in one grouped matmul.

    `weight` holds a matrix for each local expert: one above the other, or along a first dimension of their own.
    """

    weight: Weight
    bias: Weight | None = None  # [local experts, biased outputs]
    bias_start: int = 0  # the first of the outputs that this rank adds a bias to
    adapter: ExpertAdapter | None = None

    def __call__(self, rows: Tensor, ends: Tensor, mode: ForwardMode, *, is_first_use: bool = True) -> Tensor:
        """Maps `[rows, in]` to `[rows, out]`. Rows are sorted by expert, and `ends` bounds each one's.

        A pass may use the layer several times. Backward reaches the first use last, and then its gradients are whole.
        """
        self.weight.before_matmul(rows, ends)
        layer = self if mode.adapters else replace(self, adapter=None)
        anchors = [weight.anchor for weight in layer.trained_weights]
        return _GroupedLinearFunction.apply(rows, ends, layer, is_first_use, *anchors)

    @property
    def trained_weights(self) -> list[Weight]:
        weights = (self.weight, self.bias, *(self.adapter.weights if self.adapter else ()))
        return [weight for weight in weights if weight is not None and weight.trainable]

    def matrices(self, stacked: Tensor, experts: int) -> Tensor:
        """Returns the weight's values or its gradient as `[experts, in, out]`."""
        by_expert = stacked.reshape(experts, -1, stacked.shape[-1])
        return by_expert if self.weight.input_major else by_expert.mT


class _GroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, ends: Tensor, layer: GroupedLinear, is_first_use: bool, *anchors: Tensor | None
    ) -> Tensor:
        ctx.layer = layer
        ctx.ends = ends
        ctx.is_first_use = is_first_use
        ctx.kernels = select_twin("experts.matmul", "auto", rows.device)
        matrices = layer.matrices(layer.weight.read(), len(ends))
        bias = None if layer.bias is None else layer.bias.read()
        out = ctx.kernels.multiply(rows, matrices, ends, bias, layer.bias_start)
        low_rank = layer.adapter.forward(ctx.kernels, rows, ends, out) if layer.adapter else None
        ctx.save_for_backward(rows if layer.weight.trainable or layer.adapter else None, low_rank)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        ends = ctx.ends
        rows, low_rank = ctx.saved_tensors
        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = ctx.kernels.multiply(grad, layer.matrices(layer.weight.read(), len(ends)).mT, ends)
        trained = layer.trained_weights
        if layer.weight in trained or layer.bias in trained:
            matrices_grad = layer.matrices(layer.weight.grad, len(ends)) if layer.weight in trained else None
            bias_grad = layer.bias.grad if layer.bias in trained else None
            ctx.kernels.add_grads(rows, grad, ends, matrices_grad, bias_grad, layer.bias_start)
        if layer.adapter:
            layer.adapter.backward(ctx.kernels, rows, low_rank, ends, grad, grad_rows)
        if ctx.is_first_use:
            for weight in trained:
                weight.after_grad()
        return grad_rows, *[None] * (len(ctx.needs_input_grad) - 1)
