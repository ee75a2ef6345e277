"""Fused linear losses for any model's last hidden states. None of them builds a `[T, V]` tensor.

Every function takes `hidden` `[T, D]` and `weight` `[V, D]`, and these options:

- `softcap`: logits become `softcap * tanh(logits / softcap)`.
- `group`: a process group over which the vocabulary is sharded, in rank order and possibly unevenly.
  All other inputs are the same on each rank and ids are global. Each rank gets the whole loss, the
  whole gradient of `hidden`, and the gradient of its own rows of `weight`.
- `backend`: `triton`, `torch`, or `auto` for Triton on CUDA and PyTorch elsewhere.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from stillhouse.kernels.head.chunks import ChunkLoss, run_head
from stillhouse.kernels.head.dense import DenseLoss
from stillhouse.kernels.head.divergence import LossOptions
from stillhouse.kernels.head.inputs import check_ids, check_shape, prepare_projection, prepare_rows
from stillhouse.kernels.head.memory import large_empty
from stillhouse.kernels.head.sparse import SparseLoss, TopK, find_topk
from stillhouse.kernels.head.vocabulary import select_passes
from stillhouse.kernels.matmul import wide_dtype

__all__ = ["LossOutput", "TopK", "linear_cross_entropy", "linear_kd", "linear_topk", "linear_topk_kd"]


@dataclass(frozen=True)
class LossOutput:
    """Sums over tokens, weighted by `token_weights`. Only `loss` has a gradient."""

    loss: Tensor  # kd_weight * kd + ce_weight * ce
    kd: Tensor  # temperature**2 * divergence
    ce: Tensor
    teacher_entropy: Tensor  # over the outcomes that the divergence compares
    teacher_mass: Tensor  # the probability in the teacher's K ids
    top1_agreement: Tensor  # 1 where both models' most likely token is the same


def linear_topk(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> TopK:
    """The k most likely tokens per row, in falling order, and the log-probability of all others.

    Slots beyond the vocabulary's size are empty. The result has no gradient.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    options = LossOptions(temperature=temperature)
    hidden, vocab = prepare_projection(hidden, weight, softcap, group)
    with torch.autocast(hidden.device.type, enabled=False):
        return find_topk(hidden, vocab, k, options.temperature, select_passes(backend, vocab.weight))


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    token_weights: Tensor | None = None,
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> LossOutput:
    """Summed cross-entropy. `labels` `[T]` are already shifted, and -100 marks a row without one."""
    options = LossOptions()
    hidden, vocab = prepare_projection(hidden, weight, softcap, group)
    hidden, targets, token_weights = prepare_rows(hidden, vocab, labels, token_weights, options)
    loss = SparseLoss(vocab, options, select_passes(backend, vocab.weight), targets, None)
    return _evaluate(hidden, loss, token_weights)


def linear_topk_kd(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    logprobs: Tensor,
    *,
    tail_logprob: Tensor | None = None,
    labels: Tensor | None = None,
    token_weights: Tensor | None = None,
    kd_weight: float = 1.0,
    ce_weight: float = 0.0,
    divergence: str = "forward_kl",
    jsd_beta: float = 0.5,
    temperature: float = 1.0,
    tail: str = "bucket",
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> LossOutput:
    """Distillation from a teacher's top-k, with cross-entropy in the same pass.

    `logprobs` `[T, K]` are the teacher's log-softmax over its whole vocabulary at `temperature`,
    for `ids` that are distinct within a row. An id of -1 or a log-probability of -inf marks an
    empty slot. Without `tail_logprob`, the tail is `max(1 - sum(p), 1e-7)`.
    """
    options = LossOptions(kd_weight, ce_weight, divergence, jsd_beta, temperature, tail)
    hidden, vocab = prepare_projection(hidden, weight, softcap, group)
    hidden, labels, token_weights = prepare_rows(hidden, vocab, labels, token_weights, options)
    if ids.ndim != 2 or len(ids) != len(hidden) or ids.shape[1] == 0:
        raise ValueError(f"ids must have shape [{len(hidden)}, K] with K at least 1, not {list(ids.shape)}")
    check_shape("logprobs", logprobs, *ids.shape)
    unused = token_weights == 0
    ids = check_ids("ids", ids.masked_fill(unused[:, None], -1), vocab, empty=-1)
    logprobs = logprobs.detach().to(token_weights.dtype)
    if tail_logprob is None:
        tail_logprob = (1 - logprobs.exp().masked_fill_(ids < 0, 0).sum(1)).clamp_min(1e-7).log()
    check_shape("tail_logprob", tail_logprob, len(hidden))
    top = TopK(ids, logprobs, tail_logprob.detach().to(logprobs.dtype).masked_fill(unused, 0))
    loss = SparseLoss(vocab, options, select_passes(backend, vocab.weight), labels, top)
    return _evaluate(hidden, loss, token_weights)


def linear_kd(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    labels: Tensor | None = None,
    token_weights: Tensor | None = None,
    kd_weight: float = 1.0,
    ce_weight: float = 0.0,
    divergence: str = "forward_kl",
    jsd_beta: float = 0.5,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> LossOutput:
    """Exact distillation over the whole vocabulary. The teacher gets no gradient.

    Heads of different sizes are both cut to the rows that they share. With `group`, cut them first:
    each rank must hold the same rows of both.
    """
    options = LossOptions(kd_weight, ce_weight, divergence, jsd_beta, temperature)
    if len(weight) != len(teacher_weight):
        if group is not None:
            raise ValueError(
                f"This rank holds {len(weight)} rows of weight and {len(teacher_weight)} of teacher_weight; "
                "with a group, both must be cut at the same boundaries"
            )
        shared = min(len(weight), len(teacher_weight))
        weight, teacher_weight = weight[:shared], teacher_weight[:shared]
    hidden, vocab = prepare_projection(hidden, weight, softcap, group)
    hidden, labels, token_weights = prepare_rows(hidden, vocab, labels, token_weights, options)
    teacher_hidden, teacher = prepare_projection(teacher_hidden, teacher_weight, teacher_softcap, None, "teacher_")
    check_shape("teacher_hidden", teacher_hidden, len(hidden), teacher_hidden.shape[1])
    teacher_hidden = teacher_hidden.detach().masked_fill(token_weights[:, None] == 0, 0)
    teacher = replace(vocab, weight=teacher.weight.detach(), softcap=teacher.softcap)
    loss = DenseLoss(vocab, options, select_passes(backend, vocab.weight), labels, teacher_hidden, teacher)
    return _evaluate(hidden, loss, token_weights)


def _evaluate(hidden: Tensor, loss: ChunkLoss, token_weights: Tensor) -> LossOutput:
    with torch.autocast(hidden.device.type, enabled=False):
        total, sums = _FusedLoss.apply(hidden, loss.vocab.weight, loss, token_weights, torch.is_grad_enabled())
    return LossOutput(total, *sums.unbind()[:5])


class _FusedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits exist; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, loss: ChunkLoss, token_weights: Tensor, grad_enabled: bool
    ) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight = (
            large_empty(tensor.shape, tensor, wide_dtype(tensor.dtype)) if grad_enabled and needed else None
            for tensor, needed in zip((hidden, weight), ctx.needs_input_grad, strict=False)
        )
        # Weights such as 1 / tokens would underflow in fp16, so their size is set aside until backward.
        size = token_weights.new_ones(())
        if hidden.dtype == torch.float16 and len(hidden):
            size = token_weights.abs().amax().clamp_min(1e-30)
        sums = size * run_head(
            hidden,
            loss,
            token_weights=token_weights / size,
            grad_hidden=grad_hidden,
            grad_weight=grad_weight,
            overwrite_grad_weight=True,
        )
        ctx.save_for_backward(size, None if grad_hidden is None else loss.vocab.sum(grad_hidden), grad_weight)
        ctx.dtype = hidden.dtype
        ctx.mark_non_differentiable(sums)
        return loss.options.kd_weight * sums[0] + loss.options.ce_weight * sums[1], sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        size, *gradients = ctx.saved_tensors
        scale = upstream * size

        def scaled(gradient: Tensor) -> Tensor:
            if gradient.is_cpu and gradient.dtype == ctx.dtype and scale == 1:  # looking costs no sync here
                return gradient
            return torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=ctx.dtype))

        return *(None if gradient is None else scaled(gradient) for gradient in gradients), None, None, None
