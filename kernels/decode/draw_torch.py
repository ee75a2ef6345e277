"""From logits to sampled tokens, in PyTorch. `draw_triton` is its twin.

This is inverse-CDF sampling. A row's one uniform number picks from its distribution in the order of the vocabulary, so
other rows and the layout have no say. It first picks a block of tokens by the blocks' sums, then a token in that block.
Only those two short cumulative sums are in float64, and a rare token is never added to a sum so large that it would
vanish.

Top-k (Fan et al., 2018, arXiv:1805.04833) and top-p (Holtzman et al., 2019, arXiv:1904.09751) each give a cutoff, found
without sorting. Tokens that tie with the last one kept are kept too.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.head.passes_torch import apply_cap

BLOCK = 1024
DIGIT_BITS = 10  # three digits hold the bits of any fp32 number from 0 to 1


@dataclass(frozen=True)
class SamplingParams:
    """Says how a token is drawn from the logits."""

    temperature: float = 1.0  # 0: greedy
    top_p: float = 1.0  # of the mass that top-k leaves
    top_k: int = 0  # 0: all


def _top_p_cutoff(weights: Tensor, top_p: float) -> Tensor:
    """Returns `[rows, 1]`: the largest weight such that those at least as large have `top_p` of the mass.

    A radix select: numbers that are not negative are ordered as their bits are, so the cutoff is found
    a digit at a time, each from one histogram.
    """
    bits = weights.view(torch.int32)
    digits = 2**DIGIT_BITS
    goal = top_p * weights.sum(1, keepdim=True)
    cutoff = bits.new_zeros(len(bits), 1)
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        # From the largest digit down. The first bin also takes all that is above, and the extra one all below.
        bins = ((cutoff >> shift) + (digits - 1) - (bits >> shift)).clamp_(0, digits)
        mass = weights.new_zeros(len(bits), digits + 1).scatter_add_(1, bins.long(), weights)
        bins_reaching_goal = (mass[:, :digits].cumsum(1) >= goal).sum(1, keepdim=True, dtype=torch.int32)
        cutoff = cutoff + ((bins_reaching_goal - 1).clamp_min(0) << shift)
    return cutoff.view(torch.float32)


def _pick(weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first entry at which the running sum reaches `fraction` of the whole, and how far into it."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    level = fraction * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, level).clamp_max(weights.shape[1] - 1)  # NaN sorts past the end
    beyond = (cumulative.gather(1, index) - level) / weights.gather(1, index)
    return index, (1 - beyond).clamp(1e-30, 1)


def draw(logits: Tensor, uniforms: Tensor, params: SamplingParams, softcap: float | None) -> tuple[Tensor, Tensor]:
    """Returns each row's token, and its log-probability at the temperature (1 if greedy), before top-k and top-p.

    `logits` are raw, `[rows, V]`. `uniforms` are float64 `[rows]`, at least 0 and below 1.
    """
    rows, width = logits.shape
    capped = apply_cap(logits, softcap)
    shifted = capped - capped.amax(1, keepdim=True)
    if params.temperature not in (0, 1):
        shifted /= params.temperature
    weights = shifted.exp()  # [rows, V]: probabilities, not normalized
    log_sum = weights.sum(1).log()
    if params.temperature == 0:
        return shifted.argmax(1), -log_sum

    if 0 < params.top_k < width:
        kth_logit = logits.topk(params.top_k).values[:, -1:]
        weights.masked_fill_(logits < kth_logit, 0)
    if params.top_p < 1:
        weights.masked_fill_(weights < _top_p_cutoff(weights, params.top_p), 0)
    blocks = F.pad(weights, (0, -width % BLOCK)).view(rows, -1, BLOCK)  # [rows, blocks, BLOCK]
    block, fraction = _pick(blocks.sum(2), 1 - uniforms[:, None])
    block_weights = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0]  # [rows, BLOCK]
    offset, _ = _pick(block_weights, fraction)
    tokens = (block * BLOCK + offset).clamp_max(width - 1)  # [rows, 1]
    logprobs = shifted.gather(1, tokens)[:, 0] - log_sum
    return tokens[:, 0], logprobs
