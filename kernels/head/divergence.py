"""The divergences between a teacher p and a student q, on log-probabilities."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "total_variation")
TAILS = ("bucket", "renormalize")

# Stands for log 0. It is finite so that 0 * LOG_ZERO is 0, where 0 * -inf would be NaN.
LOG_ZERO = -1e30
# The same, as a loss function sees it in an empty slot: small enough that its square is finite too.
EMPTY_LOGPROB = -1e9


@dataclass(frozen=True)
class DistillationOptions:
    divergence: str = "forward_kl"
    jsd_beta: float = 0.5
    temperature: float = 1.0
    tail: str = "bucket"

    def __post_init__(self) -> None:
        if self.divergence not in DIVERGENCES:
            raise ValueError(f"divergence must be one of {', '.join(DIVERGENCES)}, not {self.divergence!r}")
        if self.tail not in TAILS:
            raise ValueError(f"tail must be one of {', '.join(TAILS)}, not {self.tail!r}")
        if not 0 < self.jsd_beta < 1:
            raise ValueError(
                f"jsd_beta must lie strictly between 0 and 1, not {self.jsd_beta}: JSD is zero at both ends. "
                "Use forward_kl or reverse_kl for the limits"
            )
        check_temperature(self.temperature)


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive, not {temperature}")


class DivergenceTerms(NamedTuple):
    """A divergence and its derivative, for each outcome."""

    loss: Tensor  # its share of the divergence
    # The derivative g of the divergence in log q, for the exact loss, whose outcomes are too many for autograd.
    # The logits' gradient is `g - q * sum(g)`. Multiples of q cancel in that, so they are left out of g.
    dloss_dlogq: Tensor


def divergence_terms(log_p: Tensor, log_q: Tensor, divergence: str, beta: float) -> DivergenceTerms:
    """`jsd` is the generalized Jensen-Shannon divergence of Agarwal et al. 2023 (arXiv 2306.13649).

    That is `beta * KL(p || m) + (1 - beta) * KL(q || m)`, with the mixture `m = beta * p + (1 - beta) * q`.
    `total_variation` is half the sum of `|p - q|`: the chance that speculative decoding rejects a draft's token
    (Leviathan et al. 2023, arXiv 2211.17192).
    """
    if divergence == "forward_kl":
        p = log_p.exp()
        return DivergenceTerms(loss=p * (log_p - log_q), dloss_dlogq=-p)
    q = log_q.exp()
    if divergence == "reverse_kl":
        loss = q * (log_q - log_p)
        return DivergenceTerms(loss, dloss_dlogq=loss)
    if divergence == "total_variation":
        excess = q - log_p.exp()
        return DivergenceTerms(loss=excess.abs() / 2, dloss_dlogq=excess.sign() * q / 2)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    teacher_side = beta * log_p.exp() * (log_p - log_m)
    student_side = (1 - beta) * q * (log_q - log_m)
    return DivergenceTerms(loss=teacher_side + student_side, dloss_dlogq=student_side)
