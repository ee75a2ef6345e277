"""Exact distillation: both models' logits over the whole vocabulary, a chunk of rows at a time."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from stillhouse.kernels.head.chunks import ChunkResult
from stillhouse.kernels.head.divergence import LossOptions
from stillhouse.kernels.head.policy import Policy
from stillhouse.kernels.head.vocabulary import LogitBuffer, VocabShard


@dataclass
class DenseLoss:
    """Scores chunks of logits against a teacher whose head is cut at the same rows as `vocab`."""

    vocab: VocabShard
    options: LossOptions
    passes: ModuleType
    labels: Tensor | None
    teacher_hidden: Tensor
    teacher_vocab: VocabShard
    policy: Policy | None = None

    def __post_init__(self) -> None:
        self.teacher_buffer = LogitBuffer(self.teacher_vocab, len(self.teacher_hidden))

    def __call__(self, logits: Tensor, padded: Tensor, rows: slice, gain: float | None) -> ChunkResult:
        vocab, options, passes, policy = self.vocab, self.options, self.passes, self.policy
        teacher_logits, _ = self.teacher_buffer.project(self.teacher_hidden[rows])
        scale = 1 / options.temperature
        scales = tuple(dict.fromkeys([scale, *[1.0] * (self.labels is not None), policy.scale if policy else scale]))
        softcaps = vocab.softcap, self.teacher_vocab.softcap
        ours = vocab.merge_sums(passes.row_sums(logits, scales, softcaps[0]), scales)
        theirs = vocab.merge_sums(passes.row_sums(teacher_logits, scales[:1], softcaps[1]), scales[:1])
        norms = torch.stack([ours[0], ours[1].log(), theirs[0], theirs[1].log()])
        settings = scale, softcaps, options.divergence, options.jsd_beta
        divergence, pull, entropy, shared_peaks = vocab.sum(passes.dense_sums(logits, teacher_logits, norms, *settings))
        kd, totals = divergence * options.temperature**2, dict(zip(scales, ours[1:], strict=True))
        zero = torch.zeros_like(kd)
        figures = torch.stack([kd, zero, entropy, zero + 1, shared_peaks.clamp_max(1), zero])

        labels = torch.full_like(pull, -1, dtype=torch.long) if self.labels is None else self.labels[rows]
        slopes: dict[float, Tensor] = {}  # of the loss in the label's log-probability, by inverse temperature
        if self.labels is not None:
            below_peak, has_label = vocab.pick(padded, labels[:, None])[:, 0] - ours[0], (labels >= 0).to(pull.dtype)
            figures[1], figures[5] = (totals[1.0].log() - below_peak) * has_label, (below_peak >= 0) * has_label
            if options.ce_weight:
                slopes[1.0] = -options.ce_weight * has_label
            if policy is not None:
                more, slope = policy.terms(below_peak * policy.scale - totals[policy.scale].log(), rows)
                figures = torch.cat([figures, more])
                if options.policy_weight:
                    slopes[policy.scale] = slopes.get(policy.scale, 0) + options.policy_weight * slope

        if gain is not None:
            kd_factor = torch.full_like(pull, options.kd_weight * options.temperature)
            at_label = sum((slope * s for s, slope in slopes.items()), torch.zeros_like(pull))
            spread = (-slope * s / totals[s] for s, slope in slopes.items())
            factors = gain * torch.stack([kd_factor, -kd_factor * pull, at_label, *spread])
            passes.dense_gradient(logits, teacher_logits, norms, factors, vocab.columns(labels), *settings, (*slopes,))
        return ChunkResult(figures, None)
