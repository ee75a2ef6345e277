"""The built-in terms: cross-entropy, distillation and GRPO.

The first two have their formulas in `kernels/head/terms.py`, since `kernels.losses` shares them.

In GRPO, `policy_logprobs` are the student's, of the sampled tokens, at the sampler's temperature. `policy_mask` is 0
for the tokens of a completion that is left out: one without a reward or, on request, one that was truncated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stillhouse.core.config.schema import GrpoConfig
from stillhouse.core.objectives.interface import Term, TermResult
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.terms import cross_entropy, exact_distillation, topk_distillation


def cross_entropy_term(weight: float) -> Term:
    return Term("ce_loss", cross_entropy, weight, metrics=("token_accuracy",), needs_every_sample=bool(weight))


def chosen_cross_entropy_term(weight: float) -> Term:
    """Returns cross-entropy for preference pairs, where the rejected answer is nothing to imitate."""

    def on_chosen(logprobs: Tensor, label_is_argmax: Tensor, is_chosen: Tensor) -> TermResult:
        loss, metrics = cross_entropy(logprobs, label_is_argmax)
        return loss * is_chosen, {name: values * is_chosen for name, values in metrics.items()}

    return Term("ce_loss", on_chosen, weight, metrics=("token_accuracy",), count="chosen_tokens")


def gold_cross_entropy_term(weight: float) -> Term:
    """Returns cross-entropy on the rows' own answers, beside rollouts."""

    def on_gold(logprobs: Tensor, label_is_argmax: Tensor) -> TermResult:
        loss, _ = cross_entropy(logprobs, label_is_argmax)
        return loss, {}

    return Term("gold_ce_loss", on_gold, weight, count="gold_tokens")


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
    """Returns the top-k reverse KL on the student's own samples, made unbiased.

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
    """Returns the distillation term with the metrics of each teacher's view and, for named teachers, its own for each.

    Those are `METRIC/NAME`, with `infix` before the name, and are means over that teacher's targets.
    """

    def own_name(metric: str, teacher: str) -> str:
        return f"{metric}/{infix}{teacher}"

    def function(**tensors: Tensor) -> TermResult:
        loss, metrics = term(tensors, tensors)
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


def clipped_surrogate(
    policy_logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    policy_mask: Tensor,
    *,
    clip: float,
    importance_cap: float,
) -> TermResult:
    """Returns PPO's objective (Schulman et al. 2017, arXiv 1707.06347), with the sampler as the old policy."""
    ratio = (policy_logprobs - sampler_logprobs).detach().exp().clamp_max(importance_cap)
    # The cap truncates the ratio's size but, unlike the clip, leaves the token a gradient.
    ratio = ratio * (policy_logprobs - policy_logprobs.detach()).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip, 1 + clip) * advantages
    is_clipped = clipped < unclipped
    loss = -torch.where(is_clipped, clipped, unclipped)
    return loss * policy_mask, {"clipped_share": is_clipped * policy_mask}


def reference_kl(policy_logprobs: Tensor, reference_logprobs: Tensor, policy_mask: Tensor) -> TermResult:
    """Returns the estimate r - 1 - log r, with r = reference / policy. It is unbiased and never negative."""
    log_ratio = (reference_logprobs - policy_logprobs) * policy_mask
    return log_ratio.expm1() - log_ratio, {}


def logprob_gap(policy_logprobs: Tensor, sampler_logprobs: Tensor) -> TermResult:
    """Returns how far the sampler is from the weights that are being trained."""
    return (policy_logprobs - sampler_logprobs).abs(), {}


def logprob_gap_term() -> Term:
    return Term("logprob_gap", logprob_gap, weight=0.0, needs_every_sample=False)


def grpo_terms(weight: float, settings: GrpoConfig) -> list[Term]:
    """Returns GRPO (Shao et al. 2024, arXiv 2402.03300): a clipped policy gradient, and a KL towards a reference."""
    surrogate = partial(clipped_surrogate, clip=settings.clip, importance_cap=settings.importance_cap)
    terms = [Term("policy_loss", surrogate, weight, ("clipped_share",), "policy_tokens", needs_every_sample=False)]
    if settings.kl_weight:
        terms.append(Term("reference_kl", reference_kl, weight * settings.kl_weight, count="policy_tokens"))
    return terms
