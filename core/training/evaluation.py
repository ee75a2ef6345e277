"""The held-out loss, and how far the student is from a live teacher."""

import torch
from torch import Tensor

from stillhouse.core.config.validation import DEFAULT_TOP_K
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import Planner
from stillhouse.core.model.batch import MicroBatch, TeacherStates
from stillhouse.core.model.passes import forward_only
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


def evaluate_split(
    split: str, dataset: Dataset, objective: Objective, teacher: LiveTeacher | None, planner: Planner, batch_size: int
) -> dict[str, float]:
    """Means over the split's target tokens. Each sample is counted on exactly one rank."""
    model = objective.model
    sums, distance = objective.empty_sums(), objective.empty_sums()[:2]

    def measure(batch: MicroBatch, hidden: Tensor) -> None:
        sums.add_(run_head(hidden, objective.chunk_loss(batch)))
        if teacher is not None and batch.teacher_states is not None:
            k = teacher.top_k or min(DEFAULT_TOP_K, model.scored_rows)
            distance.add_(_distance(hidden, model.vocab(), batch.teacher_states, k))

    for start in range(0, len(dataset), batch_size):
        batches = planner.micro_batches(dataset, range(start, min(start + batch_size, len(dataset))))
        if teacher is not None:
            teacher.score(batches, keep_states=True)
        forward_only(model, batches, measure)

    own = torch.cat([sums, distance]) * (model.mesh.tp.index == 0)  # tensor-parallel ranks hold the same sums
    *totals, kl, overlap = all_reduce(own, model.mesh.world).tolist()
    targets = int(dataset.target_counts.sum())
    metrics = objective.metrics(totals, targets)
    if teacher is not None:
        metrics |= {"kl": kl / targets, "topk_overlap": overlap / targets}
    return {f"{split}_{name}": value for name, value in metrics.items()}
