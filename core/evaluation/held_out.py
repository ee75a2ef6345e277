"""The held-out loss, and how far the student is from a live teacher."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.model.passes import forward_only
from stillhouse.core.objectives.distillation import distillation_term, topk_overlap
from stillhouse.core.objectives.interface import Counts, LossBatch, Term
from stillhouse.core.objectives.objective import Objective, metric_names
from stillhouse.core.objectives.preparation import Preparer
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.init import without_timeout

COMPARISON_METRICS = ("kl", "topk_overlap")
MAX_EXPONENT = 700  # math.exp overflows soon after


def parts_by_suffix(dataset: Dataset) -> dict[str, list[int]]:
    """The parts that each metric is given for, by its suffix: all together and, if there are several, each alone."""
    suffixes = {"": list(range(len(dataset.parts)))}
    if len(dataset.parts) > 1:
        suffixes |= {f"/{part.source.name}": [index] for index, part in enumerate(dataset.parts)}
    return suffixes


def held_out_metric_names(terms: Sequence[Term], compares_with_teacher: bool) -> list[str]:
    names = ["loss", "ce_loss", "kd_loss", "perplexity", *metric_names(terms)]
    if compares_with_teacher:
        names.extend(COMPARISON_METRICS)
    return list(dict.fromkeys(names))


class _PartSums(NamedTuple):
    local_sums: Tensor  # this rank's: the objective's, then those of `COMPARISON_METRICS`
    counts: np.ndarray  # the fields of `Counts`, over all ranks


@dataclass(frozen=True)
class HeldOutLoss:
    objective: Objective
    preparer: Preparer
    batch_size: int  # samples that are scored together
    adapters: bool
    comparison_k: int  # 0 without a teacher that gives its hidden states; otherwise the k of `topk_overlap`

    def run(self, split: str, dataset: Dataset) -> dict[str, float]:
        """Means over the split's target tokens. Prompts without answers have none."""
        mesh = self.objective.model.mesh
        with without_timeout(mesh.host):  # replicas meet only after the whole split, so a slow one falls far behind
            parts = [self._part_sums(dataset, span) for span in dataset.spans]
        local_sums = torch.stack([part.local_sums for part in parts])
        if mesh.tp.index > 0:  # tensor-parallel ranks hold the same sums, so one speaks for them
            local_sums.zero_()
        sums = all_reduce(local_sums, mesh.world)

        parted = {name for term in self.objective.terms for pair in term.shares.items() for name in pair}
        row: dict[str, float] = {}
        for suffix, members in parts_by_suffix(dataset).items():
            counts = Counts(*np.sum([parts[member].counts for member in members], 0).tolist())
            if not counts.targets:
                continue
            *totals, kl, overlap = sums[members].sum(0).tolist()
            metrics = self.objective.metrics(totals, counts)
            metrics["perplexity"] = math.exp(min(metrics["ce_loss"], MAX_EXPONENT))
            if self.comparison_k:
                metrics["kl"] = kl / counts.targets
                metrics["topk_overlap"] = overlap / counts.targets
            if suffix:  # a teacher's own metrics are not divided again by source
                metrics = {name: value for name, value in metrics.items() if name not in parted}
            row |= {f"{split}_{name}{suffix}": value for name, value in metrics.items()}
        return row

    def _part_sums(self, dataset: Dataset, span: range) -> _PartSums:
        empty_sums = self.objective.empty_sums()
        local_sums = empty_sums.new_zeros(len(empty_sums) + len(COMPARISON_METRICS))
        counts = np.zeros(len(fields(Counts)), np.int64)
        scored = [sample for sample in span if dataset.target_counts[sample]]
        for start in range(0, len(scored), self.batch_size):
            samples = scored[start : start + self.batch_size]
            prepared = self.preparer.prepare(dataset, samples, lambda index: ForwardMode(adapters=self.adapters))
            for batch_sums in self._forward(prepared.batches, prepared.counts):
                local_sums += batch_sums
            counts += astuple(prepared.counts)
        return _PartSums(local_sums, counts)

    def _forward(self, batches: list[LossBatch], counts: Counts) -> list[Tensor]:
        def measure(index: int, hidden: Tensor) -> Tensor:
            term_sums = self.objective.run(batches[index], hidden, counts)
            if not self.comparison_k:
                return torch.cat([term_sums, term_sums.new_zeros(len(COMPARISON_METRICS))])
            return torch.cat([term_sums, self._compare(batches[index], hidden, counts)])

        return forward_only(self.objective.model, [batch.batch for batch in batches], measure)

    def _compare(self, batch: LossBatch, hidden: Tensor, counts: Counts) -> Tensor:
        """The exact forward KL at temperature 1, whatever the run's loss is, and the overlap."""
        model = self.objective.model
        options = DistillationOptions()
        exact_kl = Objective(model, [distillation_term(1.0, options, is_exact=True, on_own_samples=False)], options)
        kl = exact_kl.run(batch, hidden, counts)[0]
        return torch.stack([kl, topk_overlap(hidden, model.vocab(), batch, self.comparison_k)])
