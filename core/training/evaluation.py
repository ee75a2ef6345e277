"""The held-out loss, and how far the student is from a live teacher."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import Planner
from stillhouse.core.model.batch import MicroBatch, TeacherStates
from stillhouse.core.model.passes import forward_only
from stillhouse.core.teacher.cached import CachedTeacher
from stillhouse.core.teacher.live import LiveTeacher
from stillhouse.core.training.objective import Objective
from stillhouse.kernels.dense import DenseLoss
from stillhouse.kernels.divergence import LossOptions
from stillhouse.kernels.head import run_head
from stillhouse.kernels.sparse import find_topk
from stillhouse.kernels.vocabulary import VocabShard, select_passes
from stillhouse.parallel.collectives import all_reduce


def _distance(hidden: Tensor, vocab: VocabShard, teacher: TeacherStates, k: int) -> Tensor:
    """Summed over rows: the exact forward KL at temperature 1, and the share of ids in both top-k sets."""
    passes = select_passes("auto", vocab.weight)
    kl = run_head(hidden, DenseLoss(vocab, LossOptions(1.0, 0.0), passes, None, teacher.hidden, teacher.vocab))[0]
    ours, theirs = find_topk(hidden, vocab, k, 1.0, passes), find_topk(teacher.hidden, teacher.vocab, k, 1.0, passes)
    both = torch.cat([ours.ids, theirs.ids], 1).sort(1).values
    return torch.stack([kl.double(), (both[:, 1:] == both[:, :-1]).sum().double() / k])


@dataclass(frozen=True)
class Evaluator:
    objective: Objective
    teacher: LiveTeacher | CachedTeacher | None
    planner: Planner
    batch_size: int
    overlap_k: int

    def run(self, split: str, dataset: Dataset) -> dict[str, float]:
        """Means over the split's target tokens and, if it has several sources, over each one's."""
        mesh = self.planner.mesh
        own = torch.stack([self._sums(dataset, span) for span in dataset.spans])
        sums = all_reduce(own * (mesh.tp.index == 0), mesh.world)  # tensor-parallel ranks hold the same sums
        groups = {"": (sums.sum(0), range(len(dataset)))}
        if len(dataset.parts) > 1:
            groups |= {f"/{part.source.name}": (sums[i], dataset.spans[i]) for i, part in enumerate(dataset.parts)}
        row: dict[str, float] = {}
        for suffix, (group_sums, span) in groups.items():
            *totals, kl, overlap = group_sums.tolist()
            targets = int(dataset.target_counts[span.start : span.stop].sum())
            metrics = self.objective.metrics(totals, targets)
            if isinstance(self.teacher, LiveTeacher):
                metrics |= {"kl": kl / targets, "topk_overlap": overlap / targets}
            row |= {f"{split}_{name}{suffix}": value for name, value in metrics.items()}
        return row

    def _sums(self, dataset: Dataset, span: range) -> Tensor:
        """This rank's. Each sample goes to exactly one data-parallel rank."""
        model = self.objective.model
        sums, distance = self.objective.empty_sums(), self.objective.empty_sums()[:2]

        def measure(batch: MicroBatch, hidden: Tensor) -> None:
            sums.add_(run_head(hidden, self.objective.chunk_loss(batch)))
            if batch.teacher_states is not None:
                distance.add_(_distance(hidden, model.vocab(), batch.teacher_states, self.overlap_k))

        for start in range(0, len(span), self.batch_size):
            samples = span[start : start + self.batch_size]
            batches = self.planner.micro_batches(dataset, samples)
            if self.teacher is not None:
                self.teacher.score(dataset, samples, batches, exact=True)
            forward_only(model, batches, measure)
        return torch.cat([sums, distance])
