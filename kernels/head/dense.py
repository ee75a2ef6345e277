"""The head for exact distillation: both models' logits over the whole vocabulary, a chunk of rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor

from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.interface import RowTensors
from stillhouse.kernels.head.row_statistics import DenseFactors, DenseSettings, DenseSums, Normalizers
from stillhouse.kernels.head.vocabulary import LogitBuffer, LogitChunk, VocabShard


@dataclass(frozen=True)
class DenseHead:
    """Compares whole rows with a teacher's. Its outputs, each `[rows]`, are:

    - `exact_divergence`, and with no gradient `exact_teacher_entropy`, `exact_top1_agreement` and `exact_acceptance`.
    - with `labels`: the same as `SparseHead` gives. At most two of `label_temperatures` may differ.
    """

    vocab: VocabShard
    passes: ModuleType
    teacher_hidden: Tensor  # [T, teacher D]
    teacher_vocab: VocabShard  # cut at the same rows as `vocab`
    options: DistillationOptions
    labels: Tensor | None = None  # [T]
    label_temperatures: Mapping[str, float] = field(default_factory=lambda: {"logprobs": 1.0})

    @cached_property
    def teacher_buffer(self) -> LogitBuffer:
        return LogitBuffer(self.teacher_vocab, len(self.teacher_hidden))

    def read(self, chunk: LogitChunk, rows: slice, for_gradient: bool) -> "DenseReading":
        """The gradient takes a pass of its own here, so nothing is prepared for it."""
        return DenseReading(self, chunk, rows)


class DenseReading:
    """What a `DenseHead` has taken from one chunk."""

    def __init__(self, head: DenseHead, chunk: LogitChunk, rows: slice) -> None:
        vocab = head.vocab
        passes = head.passes
        options = head.options
        self.head = head
        self.logits = chunk.logits
        self.teacher_logits = head.teacher_buffer.project(head.teacher_hidden[rows]).logits
        self.labels = None if head.labels is None else head.labels[rows]
        self.settings = DenseSettings(
            scale=1 / options.temperature,
            softcap=vocab.softcap,
            teacher_softcap=head.teacher_vocab.softcap,
            divergence=options.divergence,
            jsd_beta=options.jsd_beta,
        )

        label_temperatures = [] if self.labels is None else head.label_temperatures.values()
        temperatures = list(dict.fromkeys([options.temperature, *label_temperatures]))
        scales = tuple(1 / temperature for temperature in temperatures)
        student = vocab.merge_sums(passes.row_sums(self.logits, scales, vocab.softcap), scales)
        local_teacher = passes.row_sums(self.teacher_logits, scales[:1], self.settings.teacher_softcap)
        teacher = vocab.merge_sums(local_teacher, scales[:1])
        self.exp_sums = dict(zip(temperatures, student.exp_sums, strict=True))  # the student's, by temperature
        self.norms = Normalizers(
            student_max=student.row_max,
            student_log_sum=student.exp_sums[0].log(),
            teacher_max=teacher.row_max,
            teacher_log_sum=teacher.exp_sums[0].log(),
        )
        local_sums = passes.dense_sums(self.logits, self.teacher_logits, self.norms, self.settings)
        self.sums = DenseSums(*vocab.all_reduce(local_sums))

        self.label_logprobs: dict[float, Tensor] = {}  # by temperature
        if self.labels is not None:
            shifted_label = vocab.pick(chunk, self.labels[:, None], passes)[:, 0] - student.row_max
            self.label_is_argmax = (shifted_label >= 0) & (self.labels >= 0)
            for temperature in label_temperatures:
                self.label_logprobs[temperature] = shifted_label / temperature - self.exp_sums[temperature].log()
        self.divergence = self.sums.divergence.clone()  # a leaf cannot be one of several views
        self.leaves: Sequence[Tensor] = self.divergence, *self.label_logprobs.values()

    def outputs(self) -> RowTensors:
        outputs = {
            "exact_divergence": self.divergence,
            "exact_teacher_entropy": self.sums.teacher_entropy,
            "exact_top1_agreement": self.sums.shared_argmax > 0,
            "exact_acceptance": self.sums.acceptance,
        }
        if self.labels is not None:
            for name, temperature in self.head.label_temperatures.items():
                outputs[name] = self.label_logprobs[temperature].masked_fill(self.labels < 0, 0)
            outputs["label_is_argmax"] = self.label_is_argmax
        return outputs

    def write_gradient(self, leaf_grads: Sequence[Tensor | None]) -> None:
        grad_divergence, *label_grads = leaf_grads
        zeros = torch.zeros_like(self.divergence)
        divergence_factor = zeros if grad_divergence is None else grad_divergence * self.settings.scale

        # The gradient of log q(label) is scale * (1 at the label - q).
        label_factor = zeros
        label_scales = []
        exponential_factors = []
        for temperature, grad in zip(self.label_logprobs, label_grads, strict=True):
            if grad is not None:
                label_factor = label_factor + grad / temperature
                label_scales.append(1 / temperature)
                exponential_factors.append(-grad / temperature / self.exp_sums[temperature])

        factors = DenseFactors(
            dloss_dlogq=divergence_factor,
            probability=-divergence_factor * self.sums.dloss_dlogq,
            label=label_factor,
            exponentials=exponential_factors,
        )
        labels = torch.full_like(zeros, -1, dtype=torch.long) if self.labels is None else self.labels
        label_columns = self.head.vocab.columns(labels)
        self.head.passes.dense_gradient(
            self.logits, self.teacher_logits, self.norms, self.settings, factors, label_columns, tuple(label_scales)
        )
