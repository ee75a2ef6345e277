"""Fused linear losses for any model's last hidden states. None of them builds a `[T, V]` tensor.

Every function takes `hidden` `[T, D]` and `weight` `[V, D]`, and these options:

- `bias` `[V]` and `logit_scale`: the logits are `logit_scale * (hidden @ weight.T + bias)`.
- `softcap`: those then become `softcap * tanh(logits / softcap)`.
- `group`: a process group over which the vocabulary is sharded, in rank order and possibly unevenly.
  All other inputs are the same on each rank and ids are global. Each rank gets the whole loss, the
  whole gradient of `hidden`, and the gradient of its own rows of `weight` and `bias`.
- `backend`: `triton`, `torch`, or `auto` for Triton on CUDA and PyTorch elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.kernels.head.autograd import SUMS, FusedLogprobs, FusedLoss
from stillhouse.kernels.head.dense import DenseHead
from stillhouse.kernels.head.divergence import DistillationOptions, check_temperature
from stillhouse.kernels.head.inputs import NO_LABEL, Rows, check_ids, check_shape, prepare_projection, prepare_rows
from stillhouse.kernels.head.interface import Head, RowLosses, RowTensors
from stillhouse.kernels.head.sparse import SparseHead
from stillhouse.kernels.head.terms import cross_entropy, exact_distillation, topk_distillation
from stillhouse.kernels.head.topk import TopK, as_outcomes, find_topk
from stillhouse.kernels.head.vocabulary import select_passes

__all__ = [
    "LossOutput",
    "TopK",
    "linear_cross_entropy",
    "linear_kd",
    "linear_logprobs",
    "linear_topk",
    "linear_topk_kd",
]

MIN_DERIVED_TAIL = 1e-7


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
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> TopK:
    """Returns the k most likely tokens per row, in falling order, and the log-probability of all others.

    Slots beyond the vocabulary's size are empty. The result has no gradient.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    check_temperature(temperature)
    hidden, vocab = prepare_projection(hidden, weight, bias=bias, logit_scale=logit_scale, softcap=softcap, group=group)
    with torch.autocast(hidden.device.type, enabled=False):
        return find_topk(hidden, vocab, k, temperature, select_passes(backend, vocab.weight))


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    *,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> Tensor:
    """Returns the log-probabilities of `ids`, `[T]` or `[T, K]`, in the same shape and in fp32. They have a gradient.

    An id of -100 or -1 gives 0 and no gradient. A row may repeat an id. With `group`, every rank must go on to compute
    the same loss from the result.
    """
    check_temperature(temperature)
    hidden, vocab = prepare_projection(hidden, weight, bias=bias, logit_scale=logit_scale, softcap=softcap, group=group)
    if ids.ndim not in (1, 2) or len(ids) != len(hidden) or 0 in ids.shape[1:]:
        raise ValueError(f"ids must have shape [{len(hidden)}] or [{len(hidden)}, K], not {list(ids.shape)}")
    slots = ids[:, None] if ids.ndim == 1 else ids
    slots = check_ids("ids", slots.masked_fill(slots == NO_LABEL, -1), vocab, empty=-1)  # [T, K]
    is_empty = slots < 0
    hidden = hidden.masked_fill(is_empty.all(1, keepdim=True), 0)  # such a row may hold anything

    # The head takes each id once. A repeated one is read from the first slot that holds it.
    sorted_ids, order = slots.contiguous().sort(dim=1, stable=True)
    first_slot = order.gather(1, torch.searchsorted(sorted_ids, slots.contiguous()))
    is_repeat = first_slot != torch.arange(slots.shape[1], device=slots.device)
    head = SparseHead(vocab, select_passes(backend, vocab.weight), slots.masked_fill(is_repeat, -1), temperature)
    logprobs = FusedLogprobs.apply(hidden, vocab.weight, vocab.bias, head)
    return logprobs.gather(1, first_slot).masked_fill(is_empty, 0).view(ids.shape)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    token_weights: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> LossOutput:
    """Returns the summed cross-entropy. `labels` `[T]` are already shifted, and -100 marks a row without one."""
    hidden, vocab = prepare_projection(hidden, weight, bias=bias, logit_scale=logit_scale, softcap=softcap, group=group)
    rows = prepare_rows(hidden, vocab, labels, token_weights, ce_weight=1.0)
    head = SparseHead(vocab, select_passes(backend, vocab.weight), labels=rows.labels)
    return _evaluate(rows, head, distil=None, kd_weight=0.0, ce_weight=1.0, temperature=1.0)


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
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> LossOutput:
    """Returns the loss of distillation from a teacher's top-k, with cross-entropy in the same pass.

    `logprobs` `[T, K]` are the teacher's log-softmax over its whole vocabulary at `temperature`,
    for `ids` that are distinct within a row. An id of -1 or a log-probability of -inf marks an
    empty slot. Without `tail_logprob`, the tail is `max(1 - sum(p), 1e-7)`.
    """
    options = DistillationOptions(divergence, jsd_beta, temperature, tail)
    hidden, vocab = prepare_projection(hidden, weight, bias=bias, logit_scale=logit_scale, softcap=softcap, group=group)
    rows = prepare_rows(hidden, vocab, labels, token_weights, ce_weight)
    if ids.ndim != 2 or len(ids) != len(hidden) or ids.shape[1] == 0:
        raise ValueError(f"ids must have shape [{len(hidden)}, K] with K at least 1, not {list(ids.shape)}")
    check_shape("logprobs", logprobs, *ids.shape)

    unused = rows.token_weights == 0
    ids = check_ids("ids", ids.masked_fill(unused[:, None], -1), vocab, empty=-1)
    logprobs = logprobs.detach().to(rows.token_weights.dtype)
    if tail_logprob is None:
        mass = logprobs.exp().masked_fill_(ids < 0, 0).sum(1)
        tail_logprob = (1 - mass).clamp_min(MIN_DERIVED_TAIL).log()
    check_shape("tail_logprob", tail_logprob, len(hidden))
    tail_logprob = tail_logprob.detach().to(logprobs.dtype).masked_fill(unused, 0)
    teacher = as_outcomes(TopK(ids, logprobs, tail_logprob), vocab.total)

    def distil(outputs: RowTensors, chunk: slice) -> tuple[Tensor, dict[str, Tensor]]:
        teacher_topk = teacher.logprobs[chunk]
        return topk_distillation(outputs["student_topk"], teacher_topk, outputs["topk_is_argmax"], options=options)

    head = SparseHead(vocab, select_passes(backend, vocab.weight), teacher.ids, temperature, rows.labels)
    return _evaluate(rows, head, distil, kd_weight, ce_weight, temperature)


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
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str = "auto",
) -> LossOutput:
    """Returns the loss of exact distillation, over the whole vocabulary. The teacher gets no gradient.

    Heads of different sizes are both cut to the rows that they share. With `group`, cut them first:
    each rank must hold the same rows of both.
    """
    options = DistillationOptions(divergence, jsd_beta, temperature)
    if len(weight) != len(teacher_weight) and group is not None:
        raise ValueError(
            f"This rank holds {len(weight)} rows of weight and {len(teacher_weight)} of teacher_weight; "
            "with a group, both must be cut at the same boundaries"
        )
    hidden, vocab = prepare_projection(hidden, weight, bias=bias, logit_scale=logit_scale, softcap=softcap, group=group)
    teacher_hidden, teacher_vocab = prepare_projection(
        teacher_hidden.detach(),
        teacher_weight.detach(),
        bias=None if teacher_bias is None else teacher_bias.detach(),
        logit_scale=teacher_logit_scale,
        softcap=teacher_softcap,
        group=None,
        prefix="teacher_",
    )
    if vocab.width != teacher_vocab.width:
        shared_rows = min(vocab.width, teacher_vocab.width)
        vocab = vocab.first_rows(shared_rows)
        teacher_vocab = teacher_vocab.first_rows(shared_rows)
    teacher_vocab = replace(teacher_vocab, start=vocab.start, total=vocab.total, group=group)
    rows = prepare_rows(hidden, vocab, labels, token_weights, ce_weight)
    check_shape("teacher_hidden", teacher_hidden, len(hidden), teacher_hidden.shape[1])
    teacher_hidden = teacher_hidden.masked_fill(rows.token_weights[:, None] == 0, 0)

    def distil(outputs: RowTensors, chunk: slice) -> tuple[Tensor, dict[str, Tensor]]:
        return exact_distillation(
            outputs["exact_divergence"],
            outputs["exact_teacher_entropy"],
            outputs["exact_top1_agreement"],
            options=options,
        )

    head = DenseHead(vocab, select_passes(backend, vocab.weight), teacher_hidden, teacher_vocab, options, rows.labels)
    return _evaluate(rows, head, distil, kd_weight, ce_weight, temperature)


def _evaluate(
    rows: Rows,
    head: Head,
    distil: Callable[[RowTensors, slice], tuple[Tensor, dict[str, Tensor]]] | None,
    kd_weight: float,
    ce_weight: float,
    temperature: float,
) -> LossOutput:
    """Returns `kd_weight * kd + ce_weight * ce`. Without `distil` it has no `kd`, and without labels no `ce`."""

    def loss_function(outputs: RowTensors, chunk: slice) -> RowLosses:
        loss = torch.zeros_like(rows.token_weights[chunk])
        metrics: dict[str, Tensor] = {}
        if distil is not None:
            kd, metrics = distil(outputs, chunk)
            metrics["kd"] = kd.detach()
            loss = loss + kd_weight * kd
        if rows.labels is not None:
            ce, _ = cross_entropy(outputs["logprobs"], outputs["label_is_argmax"])
            metrics["ce"] = ce.detach()
            if ce_weight:  # or the exact loss's gradient would take exponentials for nothing
                loss = loss + ce_weight * ce
        return RowLosses(loss, metrics)

    usual_size = abs(kd_weight) * temperature + abs(ce_weight) or 1.0
    loss, sums = FusedLoss.apply(
        rows.hidden,
        head.vocab.weight,
        head.vocab.bias,
        head,
        loss_function,
        rows.token_weights,
        usual_size,
        torch.is_grad_enabled(),
    )
    return LossOutput(**dict(zip(SUMS, sums.unbind(), strict=True)) | {"loss": loss})
