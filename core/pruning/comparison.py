"""How far a pruned model's predictions are from the original's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.builtin_terms import distillation_term
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.objective import Objective
from stillhouse.core.teacher.interface import TeacherScores, TeacherStates
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.collectives import all_reduce


class OriginalPredictions:
    """Keeps the original's last hidden states and its head, so that its layers can be freed.

    `batches` are this rank's, and `targets` counts the target tokens of all ranks.
    """

    def __init__(self, original: Transformer, batches: Sequence[MicroBatch], targets: int) -> None:
        self._batches = batches
        self._targets = targets

        @cache
        def head() -> VocabShard:
            """Under ZeRO-3 it is whole only during a pass."""
            vocab = original.vocab()
            return vocab if original.sharded is None else replace(vocab, weight=vocab.weight.clone())

        self._states = forward_only(original, batches, lambda index, hidden: TeacherStates(hidden, head()))

    def kl(self, pruned: Transformer) -> float:
        """The exact forward KL, in nats per target token: what training reports as `val_kl`. All ranks get the same."""
        options = DistillationOptions()
        objective = Objective(pruned, [distillation_term(1.0, options, is_exact=True, on_own_samples=False)], options)
        counts = Counts.of_one_sample(targets=self._targets)
        total = torch.zeros((), dtype=torch.float64, device=pruned.mesh.device)

        def measure(index: int, hidden: Tensor) -> None:
            batch = LossBatch(self._batches[index], TeacherScores(states=self._states[index]))
            if rows := objective.run(batch, hidden, counts):
                total.add_(rows["kd_loss"].double().sum())

        forward_only(pruned, self._batches, measure)
        if pruned.mesh.tp.index > 0:  # tensor-parallel ranks hold the same sums, so one speaks for them
            total.zero_()
        kl = all_reduce(total, pruned.mesh.world).item() / counts.divisor("targets")
        return max(kl, 0.0)  # rounding may leave equal models just below 0
