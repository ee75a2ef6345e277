"""The fused head as autograd functions, for `kernels.losses`. The trainer calls `run_head` itself."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from stillhouse.kernels.head.chunks import HeadGradients, linear_loss, read_head, run_head
from stillhouse.kernels.head.interface import Head, LossFunction, RowLosses, RowTensors
from stillhouse.kernels.head.memory import large_empty
from stillhouse.kernels.head.sparse import SparseHead
from stillhouse.kernels.matmul import accumulation_dtype

SUMS = ("loss", "kd", "ce", "teacher_entropy", "teacher_mass", "top1_agreement")


def _fp16_magnitude(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Weights such as 1 / tokens would underflow in fp16, so their size is set aside until the gradients are fp32."""
    if dtype == torch.float16 and weights.numel():
        return weights.abs().amax().clamp_min(1e-30)
    return weights.new_ones(())


def _run_with_gradients(
    hidden: Tensor, head: Head, loss_function: LossFunction, needed: Sequence[bool], usual_size: float
) -> tuple[dict[str, Tensor], list[Tensor | None]]:
    """Returns the sums, and those fp32 gradients of the hidden states, the weight and the bias that are `needed`."""
    vocab = head.vocab
    dtype = accumulation_dtype(hidden.dtype)
    needs_hidden, needs_weight, needs_bias = needed
    gradients = HeadGradients(
        hidden=large_empty(hidden.shape, hidden, dtype) if needs_hidden else None,
        weight=large_empty(vocab.weight.shape, vocab.weight, dtype) if needs_weight else None,
        bias=vocab.weight.new_zeros(vocab.width, dtype=dtype) if needs_bias else None,
        overwrite_weight=True,
        usual_size=usual_size,
    )
    # The hooks keep the head's own small graphs away from the caller's, such as those of activation checkpointing.
    with torch.autocast(hidden.device.type, enabled=False), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        by_row = run_head(hidden, head, loss_function, gradients if any(needed) else None)
    sums = {name: values.sum() for name, values in by_row.items()}
    # Each rank has the part of the hidden states' gradient that comes through its own rows of the vocabulary.
    grad_hidden = None if gradients.hidden is None else vocab.all_reduce(gradients.hidden)
    return sums, [grad_hidden, gradients.weight, gradients.bias]


def _scaled(
    gradients: Sequence[Tensor | None], scale: Tensor, dtype: torch.dtype, passes: ModuleType
) -> list[Tensor | None]:
    return [None if gradient is None else passes.scale_and_round(gradient, scale, dtype) for gradient in gradients]


class FusedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits exist. Backward only scales them.

    Returns the weighted sum of the loss, and without a gradient all of `SUMS`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,  # this and the bias are the head's: autograd sees only the arguments
        bias: Tensor | None,
        head: Head,
        loss_function: LossFunction,
        token_weights: Tensor,
        usual_size: float,
        grad_enabled: bool,  # the caller's mode; in here it is always off
    ) -> tuple[Tensor, Tensor]:
        magnitude = _fp16_magnitude(token_weights, hidden.dtype)
        weights = token_weights / magnitude

        def weighted(outputs: RowTensors, rows: slice) -> RowLosses:
            loss, metrics = loss_function(outputs, rows)
            return RowLosses(loss * weights[rows], {name: values * weights[rows] for name, values in metrics.items()})

        needed = [grad_enabled and needs_grad for needs_grad in ctx.needs_input_grad[:3]]
        found, gradients = _run_with_gradients(hidden, head, weighted, needed, usual_size)
        zero = torch.zeros_like(magnitude)
        sums = torch.stack([found.get(name, zero) for name in SUMS]) * magnitude
        ctx.save_for_backward(magnitude, *gradients)
        ctx.dtype = hidden.dtype
        ctx.passes = head.passes
        ctx.mark_non_differentiable(sums)
        return sums[SUMS.index("loss")].clone(), sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        magnitude, *gradients = ctx.saved_tensors
        scaled = _scaled(gradients, grad_loss * magnitude, ctx.dtype, ctx.passes)
        return *scaled, None, None, None, None, None


class FusedLogprobs(torch.autograd.Function):
    """A `SparseHead`'s `student_topk` without its tail. Backward computes the logits again, since none were kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: SparseHead) -> Tensor:
        assert head.ids is not None
        ctx.save_for_backward(hidden, weight, bias)
        ctx.head = head
        if len(hidden) == 0:
            return hidden.new_empty(head.ids.shape, dtype=accumulation_dtype(hidden.dtype))
        with torch.autocast(hidden.device.type, enabled=False):
            return read_head(hidden, head)["student_topk"][:, :-1].contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        head = replace(ctx.head, vocab=replace(ctx.head.vocab, weight=weight, bias=bias))
        magnitude = _fp16_magnitude(grad_logprobs, hidden.dtype)
        grad_topk = torch.nn.functional.pad(grad_logprobs / magnitude, (0, 1))  # the tail has none
        loss_function = linear_loss({"student_topk": grad_topk})
        _, gradients = _run_with_gradients(hidden, head, loss_function, ctx.needs_input_grad[:3], 1 / head.temperature)
        return *_scaled(gradients, magnitude, hidden.dtype, head.passes), None
