"""The three divergences and their slopes, on log-probabilities. Teacher p, student q."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")
TAILS = ("bucket", "renormalize")

# Stands for log 0. It is finite so that 0 * LOG_ZERO is 0, where 0 * -inf would be NaN.
LOG_ZERO = -1e30


@dataclass(frozen=True)
class LossOptions:
    """Per token: `kd_weight * temperature**2 * divergence + ce_weight * cross-entropy`."""

    kd_weight: float = 0.0
    ce_weight: float = 1.0
    divergence: str = "forward_kl"
    jsd_beta: float = 0.5
    temperature: float = 1.0
    tail: str = "bucket"
    policy_weight: float = 0.0  # of a `Policy`'s terms, if the loss is given one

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
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive, not {self.temperature}")


def divergence_terms(log_p: Tensor, log_q: Tensor, divergence: str, beta: float) -> tuple[Tensor, Tensor]:
    """Each outcome's share of the divergence, and its pull g.

    The slope with respect to the student's logits is `g - q * sum(g)`. Multiples of q cancel in
    that expression, so they are left out of g.
    """
    if divergence == "forward_kl":
        p = log_p.exp()
        return p * (log_p - log_q), -p
    q = log_q.exp()
    if divergence == "reverse_kl":
        terms = q * (log_q - log_p)
        return terms, terms
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    pull = (1 - beta) * q * (log_q - log_m)
    return beta * log_p.exp() * (log_p - log_m) + pull, pull
