"""What a loss adds for tokens that the student sampled itself: GRPO's terms, from each label's log-probability."""

from dataclasses import dataclass

import torch
from torch import Tensor

POLICY_FIGURES = ("policy_loss", "reference_kl", "clipped_share", "logprob_gap")


@dataclass(frozen=True)
class PolicyOptions:
    temperature: float = 1.0  # the sampler's
    kl_weight: float = 0.0
    clip: float = 0.2
    importance_cap: float = 2.0


@dataclass(frozen=True)
class Policy:
    """Tensors are `[T]`. Log-probabilities are those of the sampled token."""

    options: PolicyOptions
    sampler_logprobs: Tensor
    advantages: Tensor
    counted: Tensor  # 1, or 0 for a token that is left out of the policy loss
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None  # at the distillation temperature; makes sparse reverse KL unbiased

    @property
    def scale(self) -> float:
        return 1 / self.options.temperature

    def terms(self, log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """`POLICY_FIGURES` per row, and the slope of `policy_loss + kl_weight * reference_kl` in `log_q`."""
        options, advantages, counted = self.options, self.advantages[rows], self.counted[rows]
        gap = log_q - self.sampler_logprobs[rows]
        # The cap truncates the ratio's size but, unlike the clip, leaves the token a gradient.
        ratio = gap.exp().clamp_max(options.importance_cap)
        free, held = ratio * advantages, ratio.clamp(1 - options.clip, 1 + options.clip) * advantages
        clipped = held < free
        slope, kl = -free.masked_fill(clipped, 0), torch.zeros_like(gap)
        if self.reference_logprobs is not None:
            behind = (self.reference_logprobs[rows] - log_q) * counted
            kl = behind.expm1() - behind
            slope -= options.kl_weight * behind.expm1()
        return torch.stack([-torch.minimum(free, held) * counted, kl, clipped * counted, gap.abs()]), slope * counted
