"""Distillation from a teacher's top-k or its whole distribution. The formulas are in `kernels/head/terms.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stillhouse.core.objectives.interface import LossBatch, Term, TermResult
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.terms import exact_distillation, topk_distillation
from stillhouse.kernels.head.topk import find_topk
from stillhouse.kernels.head.vocabulary import VocabShard, select_passes

TEACHER_SHARE = "teacher_share"  # of the targets. A micro-batch has the tensor `teacher_share/NAME`, all ones
TEACHER_METRICS = ("teacher_entropy", "teacher_mass", "top1_agreement")


def sampled_reverse_kl(
    student_topk: Tensor,
    teacher_topk: Tensor,
    topk_is_argmax: Tensor,
    label_in_tail: Tensor,
    distillation_logprobs: Tensor,
    teacher_logprobs: Tensor,
    sampler_logprobs: Tensor,
    *,
    options: DistillationOptions,
) -> TermResult:
    """Top-k reverse KL on the student's own samples, made unbiased.

    The top-k loss sees the tail as one lump. The KL within it is estimated from the sampled token, whenever that fell
    there. The ratio to the sampler keeps the estimate unbiased if that had other weights or another temperature.
    """
    loss, metrics = topk_distillation(student_topk, teacher_topk, topk_is_argmax, options=options)
    student_within_tail = distillation_logprobs - student_topk[:, -1]
    teacher_within_tail = teacher_logprobs - teacher_topk[:, -1]
    # The gradient through this factor is zero on average, so it is left out.
    log_ratio = (student_within_tail - teacher_within_tail).detach()
    importance = (distillation_logprobs - sampler_logprobs).masked_fill(~label_in_tail, -torch.inf).exp()
    return loss + log_ratio * importance * options.temperature**2, metrics


def distillation_term(weight: float, options: DistillationOptions, is_exact: bool, on_own_samples: bool) -> Term:
    if is_exact:
        function = partial(exact_distillation, options=options)
    elif on_own_samples and options.divergence == "reverse_kl" and options.tail == "bucket":
        function = partial(sampled_reverse_kl, options=options)
    else:
        function = partial(topk_distillation, options=options)
    return Term("kd_loss", function, weight, TEACHER_METRICS, grad_size=options.temperature)


def with_teacher_metrics(term: Term, view_metrics: Mapping[str, Sequence[str]], infix: str = "") -> Term:
    """The distillation term, with the metrics of each teacher's view and, for named teachers, its own for each.

    Those are `METRIC/NAME`, with `infix` before the name, and are means over that teacher's targets.
    """

    def own_name(metric: str, teacher: str) -> str:
        return f"{metric}/{infix}{teacher}"

    def function(**tensors: Tensor) -> TermResult:
        loss, metrics = term.function(**{name: tensors[name] for name in term.inputs if name in tensors})
        teacher = next((name for name in view_metrics if f"{TEACHER_SHARE}/{name}" in tensors), "")
        of_view = {name: tensors[name] for name in view_metrics[teacher]}
        if not teacher:
            return loss, metrics | of_view
        own = {TEACHER_SHARE: tensors[f"{TEACHER_SHARE}/{teacher}"], term.name: loss.detach(), **metrics, **of_view}
        return loss, metrics | {own_name(name, teacher): values for name, values in own.items()}

    inputs = [*term.inputs]
    added = [*view_metrics.get("", ())]
    shares: dict[str, str] = {}
    for teacher, of_view in view_metrics.items():
        inputs += of_view
        if teacher:
            inputs.append(f"{TEACHER_SHARE}/{teacher}")
            means = [own_name(name, teacher) for name in (term.name, *term.metrics, *of_view)]
            added += [own_name(TEACHER_SHARE, teacher), *means]
            shares |= dict.fromkeys(means, own_name(TEACHER_SHARE, teacher))
    return replace(term, function=function, inputs=tuple(inputs), metrics=(*term.metrics, *added), shares=shares)


def topk_overlap(hidden: Tensor, vocab: VocabShard, batch: LossBatch, k: int, rows: slice = slice(None)) -> Tensor:
    """The share of ids that are in both models' top k, summed over `rows` of `hidden`. It takes its own matmuls."""
    teacher = batch.teacher
    passes = select_passes("auto", hidden)
    if teacher.top is not None:
        teacher_ids = teacher.top.ids[batch.batch.target_share.rows][rows, :k]
    else:
        assert teacher.states is not None
        teacher_ids = find_topk(teacher.states.hidden[rows], teacher.states.vocab, k, 1.0, passes).ids
    student_ids = find_topk(hidden[rows], vocab, k, 1.0, passes).ids
    ids = torch.cat([student_ids, teacher_ids], 1).sort(1).values
    is_in_both = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)
    return is_in_both.sum().double() / k
