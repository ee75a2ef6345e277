"""Losses that need a few picked logits per token and the log-sum-exp of the rest.

Cross-entropy is the case with no teacher slots.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.head.chunks import ChunkResult
from stillhouse.kernels.head.divergence import LOG_ZERO, LossOptions, divergence_terms
from stillhouse.kernels.head.passes_torch import apply_cap, cap_slope
from stillhouse.kernels.head.policy import Policy
from stillhouse.kernels.head.vocabulary import LogitBuffer, VocabShard

# Replaces a teacher's tail of exactly zero where the student has one. It is zero in fp32 as a
# probability, yet keeps reverse KL and its slopes within fp16's range.
NO_TAIL_LOGPROB = -120.0
TOPK_BLOCK = 32


class TopK(NamedTuple):
    """A teacher's most likely tokens, as log-probabilities over its whole vocabulary."""

    ids: Tensor  # [T, K]; -1 marks an empty slot
    logprobs: Tensor  # [T, K]
    tail_logprob: Tensor  # [T]: everything else


@dataclass
class SparseLoss:
    """Scores chunks of logits against labels, a teacher's top-k, or both."""

    vocab: VocabShard
    options: LossOptions
    passes: ModuleType
    labels: Tensor | None
    top: TopK | None
    policy: Policy | None = None

    def __call__(self, logits: Tensor, padded: Tensor, rows: slice, gain: float | None) -> ChunkResult:
        vocab, options, policy = self.vocab, self.options, self.policy
        slots, is_label = self._slots(rows)  # [rows, S]
        columns = vocab.columns(slots)
        picked = vocab.pick(padded, slots).masked_fill(slots < 0, LOG_ZERO)
        padded.scatter_(1, columns, -torch.inf)

        # The distinct inverse temperatures. Distillation's comes first.
        wanted = [1 / options.temperature] * (self.top is not None) + [1.0] * (self.labels is not None)
        scales = tuple(dict.fromkeys(wanted + ([] if policy is None else [policy.scale])))
        own = self.passes.row_sums(logits, scales, vocab.softcap, consume=True)
        rest = vocab.merge_sums(own, scales)
        # From here on logits are relative to the row's largest, which keeps fp32 precise.
        peak = torch.maximum(picked.amax(1), rest[0])
        shifted = picked - peak[:, None]
        rest_lse = [((rest[0] - peak) * s + rest[i].log()).clamp_min(LOG_ZERO) for i, s in enumerate(scales, 1)]

        figures = picked.new_zeros(6, len(picked))
        picked_slopes = torch.zeros_like(picked)
        rest_slopes = picked.new_zeros(len(scales), len(picked))

        def add_slopes(scale: float, slopes: Tensor) -> None:
            picked_slopes.add_(slopes[:, :-1])
            rest_slopes[scales.index(scale)] += slopes[:, -1]

        def label_at(scale: float) -> tuple[Tensor, Tensor, Tensor]:
            """Log-probabilities `[rows, S + 1]` with the remainder last, the label's, and that one's slopes."""
            assert is_label is not None
            log_q = torch.cat([shifted * scale, rest_lse[scales.index(scale)][:, None]], 1).log_softmax(1)
            chosen = F.pad(is_label, (0, 1)).to(log_q.dtype)
            return log_q, (log_q * chosen).sum(1), scale * (chosen - log_q.exp() * chosen.sum(1, keepdim=True))

        if self.top is not None:
            log_p = self._teacher_log_probs(self.top, rows, slots).to(picked.dtype)
            slopes = _distil(shifted * scales[0], rest_lse[0], log_p, options, figures)
            add_slopes(scales[0], slopes * (options.kd_weight * options.temperature))
            if policy is not None and policy.teacher_logprobs is not None:
                log_q, label, slopes = label_at(scales[0])
                # Reverse KL within the tail, estimated from a sampled token that fell there. The ratio
                # to the sampler keeps it unbiased when that had other weights or another temperature.
                within = (label - log_q[:, -2:].logsumexp(1)) - (policy.teacher_logprobs[rows] - log_p[:, -1])
                term = within * (label - policy.sampler_logprobs[rows]).exp() * options.temperature**2
                term = term.masked_fill(slots[:, -1] < 0, 0)
                figures[0] += term
                add_slopes(scales[0], slopes * (options.kd_weight * term)[:, None])
        if is_label is not None:
            _, label, slopes = label_at(1.0)
            figures[1], figures[5] = -label, (is_label & (shifted >= 0)).any(1)
            add_slopes(1.0, slopes * -options.ce_weight)
        if policy is not None:
            _, label, slopes = label_at(policy.scale)
            more, slope = policy.terms(label, rows)
            figures = torch.cat([figures, more])
            add_slopes(policy.scale, slopes * (options.policy_weight * slope)[:, None])

        row_factors = None
        if gain is not None:
            # A remainder's slope is shared among its columns by their softmax. Its sum is 0 or at least 1.
            shares = torch.stack([((own[0] - rest[0]) * s).exp() for s in scales]) / rest[1:].clamp_min(1)
            row_factors = self.passes.sparse_gradient(
                logits, own[0], gain * rest_slopes * shares, scales, vocab.softcap
            )
            if vocab.softcap is not None:
                picked_slopes *= cap_slope(picked, vocab.softcap)
            if row_factors is not None:
                row_factors, picked_slopes = _factor_out(row_factors, picked_slopes)
            padded.scatter_(1, columns, (gain * picked_slopes).to(padded.dtype))
        return ChunkResult(figures, row_factors)

    def _slots(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """The ids to pick: the teacher's, then the label unless it is among them. Also, which slot is the label."""
        ids = None
        if self.top is not None:
            ids = self.top.ids[rows].masked_fill(self.top.logprobs[rows].isneginf(), -1)
        if self.labels is None:
            assert ids is not None
            return ids, None
        label = self.labels[rows, None]
        slots = label
        if ids is not None:
            slots = torch.cat([ids, label.masked_fill((ids == label).any(1, keepdim=True), -1)], 1)
        return slots, (slots == label) & (label >= 0)

    def _teacher_log_probs(self, top: TopK, rows: slice, slots: Tensor) -> Tensor:
        """`[rows, K + 1]`, the tail last."""
        filled = slots[:, : top.ids.shape[1]] >= 0
        tail = top.tail_logprob[rows]
        tail = tail.masked_fill(tail <= LOG_ZERO, NO_TAIL_LOGPROB)
        tail = tail.masked_fill(filled.sum(1) == self.vocab.total, LOG_ZERO)
        return torch.cat([top.logprobs[rows].masked_fill(~filled, LOG_ZERO), tail[:, None]], 1)


def _factor_out(row_factors: Tensor, picked_slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The factors, and the slopes divided by them.

    A factor is raised where that division could overflow. What it then adds is far below the slopes' rounding.
    """
    least = picked_slopes.abs().amax(1) * torch.finfo(row_factors.dtype).eps ** 2
    row_factors = torch.maximum(row_factors.abs(), least).copysign(row_factors)
    return row_factors, picked_slopes / row_factors.masked_fill(row_factors == 0, 1)[:, None]


def _distil(picked: Tensor, rest_lse: Tensor, log_p: Tensor, options: LossOptions, figures: Tensor) -> Tensor:
    """Fills the teacher's rows of `figures`; returns the divergence's slopes `[rows, S + 1]`, the remainder last."""
    k = log_p.shape[1] - 1
    outside = torch.cat([picked[:, k:], rest_lse[:, None]], 1)  # a label with its own slot is part of the tail
    best, best_slot = log_p[:, :k].max(1, keepdim=True)
    figures[3] = log_p[:, :k].exp().sum(1)
    figures[4] = ((picked.gather(1, best_slot) >= 0) & (best > LOG_ZERO))[:, 0]

    if options.tail == "bucket":
        log_q = torch.cat([picked[:, :k], outside.logsumexp(1, keepdim=True)], 1).log_softmax(1)
    else:
        log_q, log_p = picked[:, :k].log_softmax(1), log_p[:, :k].log_softmax(1)
    terms, pull = divergence_terms(log_p, log_q, options.divergence, options.jsd_beta)
    figures[0] = terms.sum(1) * options.temperature**2
    figures[2] = -(log_p.exp() * log_p).sum(1) * (best[:, 0] > LOG_ZERO)

    slopes = pull - log_q.exp() * pull.sum(1, keepdim=True)
    if options.tail == "bucket":
        return torch.cat([slopes[:, :k], slopes[:, k:] * outside.softmax(1)], 1)
    return F.pad(slopes, (0, outside.shape[1]))


def largest(logits: Tensor, k: int, passes: ModuleType) -> tuple[Tensor, Tensor]:
    """`logits.topk(k)`, unsorted. Only the k blocks with the highest peaks can hold the k largest."""
    width = logits.shape[1]
    if width < 4 * k * TOPK_BLOCK:
        return logits.topk(k, sorted=False)
    blocks = passes.block_peaks(logits, TOPK_BLOCK).topk(k, sorted=False).indices
    columns = (blocks[:, :, None] * TOPK_BLOCK + torch.arange(TOPK_BLOCK, device=logits.device)).flatten(1)
    inside = columns.clamp_max(width - 1)
    values, picks = logits.gather(1, inside).masked_fill_(columns >= width, -torch.inf).topk(k, sorted=False)
    return values, inside.gather(1, picks)


@torch.no_grad()
def score_rows(
    hidden: Tensor, vocab: VocabShard, k: int, temperature: float, passes: ModuleType, labels: Tensor | None
) -> tuple[TopK, Tensor | None]:
    """The k most likely tokens of each row, and each label's log-probability. Ranks exchange k candidates each."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    tokens, scales, own_k = len(hidden), (1 / temperature,), min(k, vocab.width)
    top = TopK(
        hidden.new_empty(tokens, k, dtype=torch.long),
        hidden.new_empty(tokens, k, dtype=wide),
        hidden.new_empty(tokens, dtype=wide),
    )
    label_logprobs, buffer = torch.empty_like(top.tail_logprob), LogitBuffer(vocab, tokens)
    for rows in buffer.chunks():
        logits, padded = buffer.project(hidden[rows])
        if labels is not None:
            label_logprobs[rows] = vocab.pick(padded, labels[rows, None])[:, 0]
        values, columns = largest(logits, own_k, passes)
        logits.scatter_(1, columns, -torch.inf)
        rest = vocab.merge_sums(passes.row_sums(logits, scales, vocab.softcap, consume=True), scales)

        values = F.pad(apply_cap(values, vocab.softcap), (0, k - own_k), value=-torch.inf)
        ids = F.pad(columns + vocab.start, (0, k - own_k), value=-1)
        values, order = vocab.gather(values).transpose(0, 1).flatten(1).sort(dim=1, descending=True, stable=True)
        top.ids[rows] = vocab.gather(ids).transpose(0, 1).flatten(1).gather(1, order[:, :k])

        # The tail is summed from its own logits: 1 - sum(p) is often zero or negative after rounding.
        peak = values[:, :1]
        rest_lse = (rest[0, :, None] - peak) * scales[0] + rest[1, :, None].log()
        log_probs = torch.cat([(values - peak) * scales[0], rest_lse], 1).log_softmax(1)
        top.logprobs[rows] = log_probs[:, :k]
        top.tail_logprob[rows] = log_probs[:, k:].logsumexp(1).clamp_min(LOG_ZERO)
        if labels is not None:
            label_logprobs[rows] = (label_logprobs[rows] - peak[:, 0]) * scales[0] + log_probs[:, 0]
    return top, None if labels is None else label_logprobs


def find_topk(hidden: Tensor, vocab: VocabShard, k: int, temperature: float, passes: ModuleType) -> TopK:
    """Most likely first."""
    return score_rows(hidden, vocab, k, temperature, passes, None)[0]
