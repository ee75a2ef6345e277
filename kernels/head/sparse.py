"""The head for losses that need a few picked log-probabilities per token, and the mass of all the rest.

The picked ids of a row are its *slots*: the teacher's K ids, and then the label. Cross-entropy has only the label's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor

from stillhouse.kernels.head.divergence import EMPTY_LOGPROB, LOG_ZERO
from stillhouse.kernels.head.interface import RowTensors
from stillhouse.kernels.head.passes_torch import cap_derivative
from stillhouse.kernels.head.vocabulary import LogitChunk, VocabShard


@dataclass(frozen=True)
class SparseHead:
    """Reads a few ids of each row. Its outputs are:

    - with `ids`: `student_topk` `[rows, K + 1]`, the log-probabilities of the ids and then of everything else, at
      `temperature`; and `topk_is_argmax` `[rows, K]`.
    - with `labels`: the label's log-probability `[rows]` under each name of `label_temperatures`, or 0 where the
      label is negative; and `label_is_argmax` `[rows]`.

    At most three temperatures may differ.
    """

    vocab: VocabShard
    passes: ModuleType
    ids: Tensor | None = None  # [T, K], distinct within a row; -1 marks an empty slot
    temperature: float = 1.0
    labels: Tensor | None = None  # [T]
    label_temperatures: Mapping[str, float] = field(default_factory=lambda: {"logprobs": 1.0})

    @property
    def temperatures(self) -> list[float]:
        """The distinct temperatures of its outputs."""
        wanted = []
        if self.ids is not None:
            wanted.append(self.temperature)
        if self.labels is not None:
            wanted.extend(self.label_temperatures.values())
        return list(dict.fromkeys(wanted))

    def slots(self, rows: slice) -> Tensor:
        """Returns `[rows, slots]`. A label that is among the ids leaves its slot empty, so that none counts twice."""
        if self.labels is None:
            assert self.ids is not None
            return self.ids[rows]
        labels = self.labels[rows, None]
        if self.ids is None:
            return labels
        ids = self.ids[rows]
        is_among_ids = (ids == labels).any(1, keepdim=True)
        return torch.cat([ids, labels.masked_fill(is_among_ids, -1)], 1)

    def read(self, chunk: LogitChunk, rows: slice, for_gradient: bool) -> "_SparseReading":
        return _SparseReading(self, chunk, rows, for_gradient)


class _SparseReading:
    def __init__(self, head: SparseHead, chunk: LogitChunk, rows: slice, for_gradient: bool) -> None:
        vocab = head.vocab
        self.head = head
        self.chunk = chunk
        self.rows = rows
        self.scales = tuple(1 / temperature for temperature in head.temperatures)

        self.slots = head.slots(rows)
        self.columns = vocab.columns(self.slots)
        self.picked = vocab.pick(chunk, self.slots, head.passes).masked_fill(self.slots < 0, LOG_ZERO)  # [rows, slots]

        # The rest is summed with the picked columns blanked, so that its mass never comes from 1 - sum(q).
        chunk.padded.scatter_(1, self.columns, -torch.inf)
        self.local_rest = head.passes.row_sums(chunk.logits, self.scales, vocab.softcap, consume=for_gradient)
        self.rest = vocab.merge_sums(self.local_rest, self.scales)

        # Both leaves are relative to the row's largest logit, which keeps fp32 precise.
        row_max = torch.maximum(self.picked.amax(1), self.rest.row_max)
        self.shifted = self.picked - row_max[:, None]
        rest_offset = torch.stack([(self.rest.row_max - row_max) * scale for scale in self.scales], 1)
        self.rest_lse = (rest_offset + self.rest.exp_sums.T.log()).clamp_min(LOG_ZERO)  # [rows, scales]
        self.leaves: Sequence[Tensor] = self.shifted, self.rest_lse

    def outputs(self) -> RowTensors:
        head = self.head
        logprobs = {}  # by temperature: [rows, slots + 1], the rest last
        for index, temperature in enumerate(head.temperatures):
            logits = torch.cat([self.shifted * self.scales[index], self.rest_lse[:, index, None]], 1)
            logprobs[temperature] = logits.log_softmax(1)
        is_argmax = self.shifted >= 0

        outputs = {}
        if head.ids is not None:
            k = head.ids.shape[1]
            log_q = logprobs[head.temperature]
            tail = log_q[:, k:].logsumexp(1, keepdim=True)  # a label with a slot of its own is part of it
            outputs["student_topk"] = torch.cat([log_q[:, :k], tail], 1).clamp_min(EMPTY_LOGPROB)
            outputs["topk_is_argmax"] = is_argmax[:, :k]
        if head.labels is not None:
            is_label = (self.slots == head.labels[self.rows, None]) & (self.slots >= 0)
            for name, temperature in head.label_temperatures.items():
                outputs[name] = logprobs[temperature][:, :-1].masked_fill(~is_label, 0).sum(1)
            outputs["label_is_argmax"] = (is_label & is_argmax).any(1)
        return outputs

    def write_gradient(self, leaf_grads: Sequence[Tensor | None]) -> Tensor | None:
        grad_picked, grad_rest_lse = leaf_grads
        assert grad_picked is not None and grad_rest_lse is not None  # every output depends on both
        softcap = self.head.vocab.softcap

        # A log-sum-exp shares its gradient among its columns by their softmax. This rank's exponentials are relative to
        # its own maximum. A sum is at least 1, unless no column is left.
        local_offset = self.local_rest.row_max - self.rest.row_max
        rescale = torch.stack([(local_offset * scale).exp() * scale for scale in self.scales])  # [scales, rows]
        factors = grad_rest_lse.T * rescale / self.rest.exp_sums.clamp_min(1)

        if softcap is not None:
            grad_picked = grad_picked * cap_derivative(self.picked, softcap)
        row_factors = None
        if self.local_rest.kept_scale is None:
            self.head.passes.sparse_gradient(self.chunk.logits, self.local_rest.row_max, factors, self.scales, softcap)
        else:
            row_factors, grad_picked = _factor_out(factors[0] * self.local_rest.kept_scale, grad_picked)
        self.chunk.padded.scatter_(1, self.columns, grad_picked.to(self.chunk.padded.dtype))
        return row_factors


def _factor_out(row_factors: Tensor, grad_picked: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the factors, and the picked columns' gradient divided by them.

    A factor is raised where that division could overflow. What it then adds is below the gradient's rounding, as long
    as no kept exponential exceeds 1 / eps.
    """
    least = grad_picked.abs().amax(1) * torch.finfo(row_factors.dtype).eps ** 2
    row_factors = torch.maximum(row_factors.abs(), least).copysign(row_factors)
    divisors = row_factors.masked_fill(row_factors == 0, 1)
    return row_factors, grad_picked / divisors[:, None]
