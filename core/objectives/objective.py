"""The weighted sum of a run's loss terms, taken through the fused head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch, TargetShare, to_mesh_device
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.interface import LOGITS, Counts, LossBatch, Term
from stillhouse.core.teacher.interface import TeacherScores
from stillhouse.kernels.head.chunks import (
    HeadGradients,
    cut_between_groups,
    differentiate,
    linear_loss,
    read_head,
    rows_per_chunk,
    run_head,
)
from stillhouse.kernels.head.dense import DenseHead
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.interface import Head, LossFunction, RowLosses, RowTensors
from stillhouse.kernels.head.logits import LogitsHead
from stillhouse.kernels.head.sparse import SparseHead
from stillhouse.kernels.head.topk import as_outcomes
from stillhouse.kernels.head.vocabulary import VocabShard, select_passes


def takes(terms: Sequence[Term], name: str) -> bool:
    """Returns whether any of the terms takes the input of this name."""
    return any(name in term.inputs for term in terms)


def needs_reference(terms: Sequence[Term]) -> bool:
    return takes(terms, "reference_logprobs")


def metric_names(terms: Sequence[Term]) -> list[str]:
    """Returns each term's own name, and then the names of the metrics that the terms add."""
    return [term.name for term in terms] + [name for term in terms for name in term.metrics]


@dataclass(frozen=True)
class Objective:
    """Takes the weighted sum of `terms`.

    Args:
        model: The student, whose head gives the logits.
        terms: The losses by token.
        distillation: The divergence and the temperature at which the head compares the student with a teacher.
        sampler_temperature: The temperature of `policy_logprobs` and `reference_logprobs`.
    """

    model: Transformer
    terms: Sequence[Term]
    distillation: DistillationOptions
    sampler_temperature: float = 1.0

    @property
    def sample_tensors(self) -> list[str]:
        """Returns the names of the tensors that each sample must bring."""
        return list(dict.fromkeys(name for term in self.terms for name in term.sample_tensors))

    def run(
        self, batch: LossBatch, hidden: Tensor, counts: Counts, gradients: HeadGradients | None = None
    ) -> dict[str, Tensor]:
        """Returns `loss`, `logprobs` and the terms' metrics, each `[targets]`, from the targets' hidden states.

        All tensor-parallel ranks get the same. Under context parallelism, the rows are this rank's `target_share`.
        """
        terms = [term for term in self.terms if term.is_gold == batch.is_gold]
        by_chunk = [term for term in terms if LOGITS.intersection(term.inputs) and "sample_indices" not in term.inputs]
        others = [term for term in terms if term not in by_chunk]
        if not by_chunk or _group_sizes(batch, others) is None:
            return self._run_terms(terms, batch, hidden, counts, gradients)

        # Another term must see whole samples. Their logits would be too many, so the head runs once more for those.
        rows = self._run_terms(others, batch, hidden, counts, gradients)
        grad_hidden = gradients.hidden if gradients else None
        grad_of_others = None if grad_hidden is None else grad_hidden.clone()
        more_rows = self._run_terms(by_chunk, batch, hidden, counts, gradients)
        if grad_hidden is not None and grad_of_others is not None:
            grad_hidden += grad_of_others
        return rows | more_rows | {"loss": rows["loss"] + more_rows["loss"]} if rows else {}

    def _run_terms(
        self, terms: Sequence[Term], batch: LossBatch, hidden: Tensor, counts: Counts, gradients: HeadGradients | None
    ) -> dict[str, Tensor]:
        share = batch.batch.target_share
        head, known = self._head_and_known_tensors(batch, {name for term in terms for name in term.inputs})
        factors = [term.weight / counts.divisor(term.count) for term in terms]
        group_sizes = _group_sizes(batch, terms)
        splits_samples = share.is_split and group_sizes is not None
        counted = slice(None) if splits_samples else share.rows  # the targets among which `rows` below are counted
        known = {name: tensor[counted] for name, tensor in known.items()}
        of_samples = {name: tensor[counted] for name, tensor in batch.sample_tensors.items()}

        def loss_function(outputs: RowTensors, rows: slice) -> RowLosses:
            tensors = {name: tensor[rows] for name, tensor in known.items()} | dict(outputs)
            sample_tensors = {name: tensor[rows] for name, tensor in of_samples.items()}
            total = hidden.new_zeros(rows.stop - rows.start, dtype=torch.float32)
            metrics = {"logprobs": outputs["logprobs"]} if "logprobs" in outputs else {}
            for term, factor in zip(terms, factors, strict=True):
                with torch.set_grad_enabled(torch.is_grad_enabled() and factor != 0):
                    loss, added = term(tensors, sample_tensors)
                if factor != 0:
                    total = torch.add(total, loss, alpha=factor)
                metrics |= {term.name: loss, **added}
            return RowLosses(total, metrics)

        if gradients is not None:
            usual_size = sum(abs(factor) * term.grad_size for term, factor in zip(terms, factors, strict=True))
            gradients = replace(gradients, usual_size=usual_size or 1.0)
        if splits_samples:
            return _run_head_on_split_samples(hidden, head, loss_function, gradients, group_sizes or [], share)
        return run_head(hidden, head, loss_function, gradients, group_sizes)

    def _head_and_known_tensors(self, loss_batch: LossBatch, wanted: set[str]) -> tuple[Head, dict[str, Tensor]]:
        """Returns the head, which has this rank's targets, and the tensors that need no head, for all targets."""
        vocab = self.model.vocab()
        passes = select_passes("auto", vocab.weight)
        batch = loss_batch.batch
        teacher = loss_batch.teacher
        assert batch.labels is not None
        rows = batch.target_share.rows
        labels = _at_least_one_row(batch.labels[rows])
        if wanted & LOGITS:  # the head that gives those stands on another, which must read something
            wanted = wanted | {"logprobs"}
        offered_temperatures = {
            "logprobs": 1.0,
            "policy_logprobs": self.sampler_temperature,
            "distillation_logprobs": self.distillation.temperature,
        }
        temperatures = {name: temperature for name, temperature in offered_temperatures.items() if name in wanted}

        known = dict(loss_batch.tensors)
        if "labels" in wanted:
            known["labels"] = batch.labels
        if "sample_indices" in wanted:
            step_indices = np.array(batch.step_indices, np.int64)
            known["sample_indices"] = to_mesh_device(step_indices.repeat(batch.target_counts), self.model.mesh)
        if teacher.label_logprobs is not None:
            known["teacher_logprobs"] = teacher.label_logprobs

        head: SparseHead | DenseHead
        if "exact_divergence" in wanted:
            wanted_labels = labels if temperatures else None
            head = DenseHead(vocab, passes, *_teacher_head(teacher), self.distillation, wanted_labels, temperatures)
        else:
            ids = None
            if teacher.top is not None:
                known["teacher_ids"], known["teacher_topk"] = as_outcomes(teacher.top, vocab.total)
                if "label_in_tail" in wanted:
                    known["label_in_tail"] = (known["teacher_ids"] != batch.labels[:, None]).all(1)
                ids = _at_least_one_row(known["teacher_ids"][rows])
            head = SparseHead(vocab, passes, ids, self.distillation.temperature, labels, temperatures)
        if "teacher_logits" in wanted:
            return LogitsHead(head, "student_logits" in wanted, *_teacher_head(teacher)), known
        return LogitsHead(head) if "student_logits" in wanted else head, known

    def metrics(self, totals: Sequence[float], counts: Counts) -> dict[str, float]:
        """Returns the means, and `loss`, from the sums over all micro-batches and ranks."""
        sums = dict(zip(metric_names(self.terms), totals, strict=True))
        means = {"loss": 0.0, "ce_loss": 0.0, "kd_loss": 0.0}  # every run reports these
        for term in self.terms:
            for name in (term.name, *term.metrics):
                means[name] = sums[name] / counts.divisor(term.count)
            for name, share in term.shares.items():
                if means[share]:
                    means[name] /= means[share]
                else:
                    del means[name]
            if term.weight:
                means["loss"] += term.weight * means[term.name]
        return means


def _teacher_head(teacher: TeacherScores) -> tuple[Tensor, VocabShard]:
    assert teacher.states is not None
    return _at_least_one_row(teacher.states.hidden), teacher.states.vocab


def _group_sizes(loss_batch: LossBatch, terms: Sequence[Term]) -> list[int] | None:
    """Returns the target counts of the samples or pairs that a term must see whole, or None if no term must."""
    batch = loss_batch.batch
    if loss_batch.has_whole_pairs and takes(terms, "opens_pair"):
        by_pair = groupby(zip(batch.step_indices, batch.target_counts, strict=True), lambda sample: sample[0] // 2)
        return [sum(targets for _, targets in pair) for _, pair in by_pair]
    return batch.target_counts if takes(terms, "sample_indices") else None


def label_logprobs(model: Transformer, batches: Sequence[MicroBatch], temperature: float) -> list[Tensor]:
    """Returns the labels' log-probabilities `[targets]` for each micro-batch, on the last pipeline stage alone."""

    def score(index: int, hidden: Tensor) -> Tensor:
        batch = batches[index]
        share = batch.target_share
        if len(hidden) == 0:
            return share.gather(hidden.new_empty(0, dtype=torch.float32))
        assert batch.labels is not None
        passes = select_passes("auto", hidden)
        labels = batch.labels[share.rows]
        head = SparseHead(model.vocab(), passes, labels=labels, label_temperatures={"logprobs": temperature})
        return share.gather(read_head(hidden, head)["logprobs"])

    return forward_only(model, batches, score)


def _at_least_one_row(values: Tensor) -> Tensor:
    """Returns a row of zeros in place of none. A rank without targets reads the head on it, to learn the shapes."""
    return values if len(values) else values.new_zeros(1, *values.shape[1:])


def _run_head_on_split_samples(
    hidden: Tensor,
    head: Head,
    loss_function: LossFunction,
    gradients: HeadGradients | None,
    group_sizes: Sequence[int],
    share: TargetShare,
) -> dict[str, Tensor]:
    """Does as `run_head`, for a loss that must see whole samples, whose targets context-parallel ranks have shared out.

    `hidden` and `head` have this rank's targets, and `loss_function` counts its rows among all.
    The ranks gather the head's outputs, and each takes the loss of the samples that it has a part of. The logits
    are gone by then, so they are computed again for the gradient: four matmuls.
    """
    if not sum(group_sizes):
        return {}
    local_outputs = read_head(_at_least_one_row(hidden), head)
    outputs = {name: share.gather(output[: len(hidden)]) for name, output in local_outputs.items()}
    if not len(hidden):
        return {}
    local_rows = share.rows
    spans = cut_between_groups(group_sizes, rows_per_chunk(head, hidden.device))
    spans = [span for span in spans if span.start < local_rows.stop and span.stop > local_rows.start]

    leaves = {name: output.requires_grad_() for name, output in outputs.items() if output.is_floating_point()}
    with torch.set_grad_enabled(gradients is not None):
        losses = [loss_function({name: output[span] for name, output in outputs.items()}, span) for span in spans]
        loss = torch.cat([part.loss for part in losses])
    if gradients is not None:
        grads = differentiate(loss, list(leaves.values()), gain=1.0)
        local_grads = {name: grad[local_rows] for name, grad in zip(leaves, grads, strict=True) if grad is not None}
        run_head(hidden, head, linear_loss(local_grads), gradients)

    within_spans = slice(local_rows.start - spans[0].start, local_rows.stop - spans[0].start)
    by_span = [{"loss": part.loss, **part.metrics} for part in losses]
    return {name: torch.cat([part[name].detach() for part in by_span])[within_spans] for name in by_span[0]}
