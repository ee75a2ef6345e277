"""Cross-entropy and distillation, as plain functions of a head's outputs. The trainer and `kernels.losses` share them.

Each has the form of a user's loss term: it takes tensors by name, and returns a loss `[T]` and metrics `[T]`.
"""

import torch
from torch import Tensor

from stillhouse.kernels.head.divergence import EMPTY_LOGPROB, DistillationOptions, divergence_terms


def cross_entropy(logprobs: Tensor, label_is_argmax: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    return -logprobs, {"token_accuracy": label_is_argmax}


def topk_distillation(
    student_topk: Tensor, teacher_topk: Tensor, topk_is_argmax: Tensor, *, options: DistillationOptions
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the divergence over the teacher's K ids and the tail, both sides being `[T, K + 1]`.

    The factor of temperature**2 keeps the gradient's size as the temperature changes (Hinton et al. 2015,
    arXiv 1503.02531).
    """
    log_q = student_topk
    log_p = teacher_topk
    if options.tail == "renormalize":
        log_q = log_q[:, :-1].log_softmax(1)
        log_p = log_p[:, :-1].log_softmax(1)
    divergence = divergence_terms(log_p, log_q, options.divergence, options.jsd_beta).loss.sum(1)

    best_logprob, best_slot = teacher_topk[:, :-1].max(1)
    has_ids = best_logprob > EMPTY_LOGPROB
    metrics = {
        "teacher_entropy": -(log_p.exp() * log_p).sum(1) * has_ids,
        "teacher_mass": teacher_topk[:, :-1].exp().sum(1),
        "top1_agreement": topk_is_argmax.gather(1, best_slot[:, None])[:, 0] & has_ids,
    }
    return divergence * options.temperature**2, metrics


def exact_distillation(
    exact_divergence: Tensor,
    exact_teacher_entropy: Tensor,
    exact_top1_agreement: Tensor,
    *,
    options: DistillationOptions,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the divergence over the whole vocabulary, where `DenseHead` has taken the sums."""
    metrics = {
        "teacher_entropy": exact_teacher_entropy,
        "teacher_mass": torch.ones_like(exact_teacher_entropy),
        "top1_agreement": exact_top1_agreement,
    }
    return exact_divergence * options.temperature**2, metrics
