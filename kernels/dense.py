"""Exact distillation: both models' logits over the whole vocabulary, a chunk of rows at a time."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from stillhouse.kernels.divergence import LossOptions
from stillhouse.kernels.passes_torch import apply_cap
from stillhouse.kernels.vocabulary import LogitBuffer, VocabShard


@dataclass
class DenseLoss:
    """Scores chunks of logits against a teacher whose head is cut at the same rows as `vocab`."""

    vocab: VocabShard
    options: LossOptions
    passes: ModuleType
    labels: Tensor | None
    teacher_hidden: Tensor
    teacher_vocab: VocabShard

    def __post_init__(self) -> None:
        self.teacher_buffer = LogitBuffer(self.teacher_vocab, len(self.teacher_hidden))

    def __call__(self, logits: Tensor, padded: Tensor, rows: slice, gain: float | None) -> Tensor:
        vocab, options, passes = self.vocab, self.options, self.passes
        teacher_logits, _ = self.teacher_buffer.project(self.teacher_hidden[rows])
        scale = 1 / options.temperature
        scales = (scale,) if self.labels is None or scale == 1 else (scale, 1.0)
        softcaps = vocab.softcap, self.teacher_vocab.softcap
        ours = vocab.merge_sums(passes.row_sums(logits, scales, softcaps[0]), scales)
        theirs = vocab.merge_sums(passes.row_sums(teacher_logits, scales[:1], softcaps[1]), scales[:1])
        norms = torch.stack([ours[0], ours[1].log(), theirs[0], theirs[1].log()])
        settings = scale, softcaps, options.divergence, options.jsd_beta
        divergence, pull, entropy, shared_peaks = vocab.sum(passes.dense_sums(logits, teacher_logits, norms, *settings))

        labels = torch.full_like(pull, -1, dtype=torch.long) if self.labels is None else self.labels[rows]
        columns, has_label = vocab.columns(labels), (labels >= 0).to(pull.dtype)
        ce = torch.zeros_like(pull)
        if self.labels is not None:
            label_logit = vocab.sum(apply_cap(padded.gather(1, columns[:, None])[:, 0], vocab.softcap))
            ce = (ours[0] - label_logit + ours[-1].log()) * has_label

        if gain is not None:
            kd_factor = torch.full_like(pull, gain * options.kd_weight * options.temperature)
            ce_factor = gain * options.ce_weight * has_label
            factors = torch.stack([kd_factor, -kd_factor * pull, ce_factor / ours[-1], -ce_factor])
            passes.dense_gradient(logits, teacher_logits, norms, factors, columns, *settings, options.ce_weight != 0)
        kd = divergence * options.temperature**2
        return torch.stack([kd, ce, entropy, torch.ones_like(kd), shared_peaks.clamp_max(1)])
