"""Turns a config's `loss` section into the terms that training and evaluation use."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stillhouse.core.build.opening import Models
from stillhouse.core.build.teacher import TeacherInputs
from stillhouse.core.config.teacher_rules import is_exact, largest_top_k
from stillhouse.core.config.validation import terms_of
from stillhouse.core.objectives.builtin_terms import (
    chosen_cross_entropy_term,
    cross_entropy_term,
    distillation_term,
    gold_cross_entropy_term,
    grpo_terms,
    logprob_gap_term,
    with_teacher_metrics,
)
from stillhouse.core.objectives.dpo import dpo_term
from stillhouse.core.objectives.interface import Term
from stillhouse.core.objectives.user_terms import TermContext, load_user_terms
from stillhouse.kernels.head.divergence import DistillationOptions


@dataclass(frozen=True)
class Losses:
    """The terms of a run, by the samples that they apply to."""

    training: list[Term]  # on fixed samples
    rollouts: list[Term]  # on the student's own
    evaluation: list[Term]  # those that apply to held-out rows with their own answers
    distillation: DistillationOptions
    sampler_temperature: float  # 1 for greedy rollouts


def _builtin_terms(
    models: Models, options: DistillationOptions, is_evaluation: bool = False, on_own_samples: bool = False
) -> list[Term]:
    """Returns the terms that apply whoever wrote the answer. Cross-entropy is reported even at weight 0."""
    loss = models.config.loss
    ce_weight = loss.ce_weight or 0.0
    terms = [chosen_cross_entropy_term(ce_weight) if models.kind.has_pairs else cross_entropy_term(ce_weight)]
    if models.teachers:
        term = distillation_term(loss.kd_weight or 0.0, options, is_exact(models.config), on_own_samples)
        # Neither a cache nor a rollout record keeps a view's metrics.
        view_metrics = {
            teacher.name: teacher.view.metric_names if teacher.view and teacher.kind == "live" else ()
            for teacher in models.teachers
        }
        # In an evaluation, METRIC/NAME is a source's.
        terms.append(with_teacher_metrics(term, view_metrics, infix="teacher/" if is_evaluation else ""))
    if models.kind.has_pairs:
        terms.append(dpo_term(loss.dpo_weight, loss.dpo.beta))
    return terms


def _logits_need(teachers: Sequence[TeacherInputs]) -> str | None:
    """Returns what `teacher_logits` needs that these teachers lack, or None if all can give it."""
    for teacher in teachers:
        if teacher.settings.cache is not None:
            return f"a live teacher, and the cache of the {teacher.role} holds only the top k"
        if teacher.settings.url is not None:
            return f"a teacher that runs here, and the server of the {teacher.role} sends only the top k"
        if teacher.is_aligned:
            return f"the student's vocabulary, and the {teacher.role} has another tokenizer"
        if teacher.reads_new_tokens:
            return f"the student's vocabulary, and the {teacher.role} lacks its new tokens"
        if teacher.kind == "remote":
            return "the teacher to run on the learner, since actors send only the top k. Set teacher.top_k=0"
    return None if teachers else "a teacher"


def _load_user_terms(models: Models, device: torch.device) -> list[Term]:
    config = models.config
    top_k = min(largest_top_k(config), models.scored_rows)
    is_script = models.kind.command == "engine"  # whose samples bring the tensors of rollouts themselves
    lacking: dict[str, str] = {}  # the tensors that this run cannot give a term, each with what it needs
    if not top_k:
        of_top_k = ("student_topk", "teacher_topk", "teacher_ids")
        lacking |= dict.fromkeys(of_top_k, "a teacher with teacher.top_k above 0")
    if need := _logits_need(models.teachers):
        lacking["teacher_logits"] = need
    if not is_script and not models.kind.has_rollouts:
        lacking |= dict.fromkeys(("policy_logprobs", "sampler_logprobs"), "rollouts (rollout.mode)")
    if not is_script and not (config.rollout.rewards or (models.toolbox and models.toolbox.has_hook("get_reward"))):
        lacking |= dict.fromkeys(("advantages", "policy_mask"), "rollout.rewards")
    return load_user_terms(terms_of(config), TermContext(lacking, models.scored_rows, top_k, device, is_script))


def plan_losses(models: Models, device: torch.device) -> Losses:
    """Returns the run's terms. It imports the user's, and tries them out."""
    kind = models.kind
    loss = models.config.loss
    options = DistillationOptions(loss.divergence, loss.jsd_beta, loss.temperature, loss.tail)
    user_terms = _load_user_terms(models, device) if kind.trains or kind.command == "eval" else []
    others = grpo_terms(loss.policy_weight, loss.grpo) if loss.policy_weight else []
    if loss.gold_ce_weight:
        others.append(gold_cross_entropy_term(loss.gold_ce_weight))
    others += user_terms
    fixed = _builtin_terms(models, options)
    rollouts = [*_builtin_terms(models, options, on_own_samples=True), logprob_gap_term()]
    evaluation = _builtin_terms(models, options, is_evaluation=True)
    if not kind.has_rollouts:
        evaluation += user_terms
    elif kind.evaluates_with_teacher:
        # Held-out rows have neither the sampler's tensors nor the reference model's.
        absent = {"policy_logprobs", "reference_logprobs"}
        evaluation += [term for term in user_terms if not term.sample_tensors and absent.isdisjoint(term.inputs)]
    else:
        evaluation = [cross_entropy_term(1.0)]
    return Losses(fixed + others, rollouts + others, evaluation, options, models.config.rollout.temperature or 1.0)
