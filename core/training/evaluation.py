"""The held-out loss, and how far the student is from a live teacher."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import Planner
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_only
from stillhouse.core.teacher.cached import CachedTeacher
from stillhouse.core.teacher.live import LiveTeacher
from stillhouse.core.training.objective import Objective
from stillhouse.kernels.head.chunks import FIGURES, run_head
from stillhouse.kernels.head.divergence import LossOptions
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import Mode


def groups_of(dataset: Dataset) -> dict[str, list[int]]:
    """The parts that each figure is given for, by its suffix: all together and, if there are several, each alone."""
    named = {f"/{part.source.name}": [index] for index, part in enumerate(dataset.parts)}
    return {"": list(range(len(dataset.parts)))} | (named if len(named) > 1 else {})


@dataclass(frozen=True)
class Evaluator:
    objective: Objective
    teacher: LiveTeacher | CachedTeacher | None
    planner: Planner

    def run(self, split: str, dataset: Dataset) -> dict[str, float]:
        """Means over the split's target tokens. Prompts without answers have none."""
        mesh, objective, row = self.planner.mesh, self.objective, dict[str, float]()
        if self.teacher is None and objective.config.rollout.mode != "none":  # no other term applies to fixed answers
            objective = replace(objective, options=LossOptions(), distilling=False)
        own = torch.stack([self._sums(dataset, span) for span in dataset.spans])
        sums = all_reduce(own * (mesh.tp.index == 0), mesh.world)  # tensor-parallel ranks hold the same sums
        for suffix, parts in groups_of(dataset).items():
            *totals, kl, overlap = sums[parts].sum(0).tolist()
            if targets := sum(int(dataset.target_counts[dataset.spans[part]].sum()) for part in parts):
                metrics = objective.token_metrics(totals, targets)
                metrics["perplexity"] = math.exp(min(metrics["ce_loss"], 700))
                if isinstance(self.teacher, LiveTeacher):
                    metrics |= {"kl": kl / targets, "topk_overlap": overlap / targets}
                row |= {f"{split}_{name}{suffix}": value for name, value in metrics.items()}
        return row

    def _sums(self, dataset: Dataset, span: range) -> Tensor:
        """This rank's: the head's figures, the exact forward KL at temperature 1, and the overlap."""
        objective, config = self.objective, self.objective.config
        sums = objective.empty_sums()[: len(FIGURES) + 2]

        def measure(batch: MicroBatch, hidden: Tensor) -> None:
            sums[:-2] += run_head(hidden, objective.chunk_loss(batch))
            if batch.teacher_states is not None:
                exact = objective.chunk_loss(replace(batch, teacher_top=None, labels=None), LossOptions(1.0, 0.0))
                sums[-2] += run_head(hidden, exact)[0]
                sums[-1] += objective.overlap(batch, hidden)

        scored = [sample for sample in span if dataset.target_counts[sample]]
        for start in range(0, len(scored), config.train.batch_size):
            samples = scored[start : start + config.train.batch_size]
            batches = self.planner.micro_batches(dataset, samples)
            if self.teacher is not None:
                self.teacher.score(dataset, samples, batches, exact=True)
            for batch in batches:
                batch.pack.mode = Mode(adapters=config.eval.adapters)
            forward_only(objective.model, batches, measure)
        return sums
