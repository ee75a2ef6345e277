"""Chooses the samples that rank a model's parts, and measures a pruned model's KL from the original on others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.builtin_terms import distillation_term
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.objective import Objective
from stillhouse.core.teacher.interface import TeacherScores, TeacherStates
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.collectives import all_reduce

DEFAULT_SAMPLES = 256
DEFAULT_HELD_OUT = 32
LEAST_HELD_OUT_SHARE = 1 / 4  # of a file that is too short for the defaults


class CalibrationSamples(NamedTuple):
    """The samples that rank the parts, and those on which the KL is measured."""

    ranking: list[int]  # of the training split
    measured_on: Dataset
    measured: list[int]  # of `measured_on`
    is_held_out: bool


def _with_targets(dataset: Dataset, start: int, most: int) -> list[int]:
    return (dataset.target_counts[start:].nonzero()[0][:most] + start).tolist()


def choose_samples(datasets: Mapping[str, Dataset], samples: int | None, held_out: int) -> CalibrationSamples:
    """Takes the data's first `samples` to rank. The KL is on `data.val`, or else on the samples that follow."""
    train = datasets["train"]
    if samples is None:
        spared = 0 if "val" in datasets else min(held_out, int(len(train) * LEAST_HELD_OUT_SHARE))
        samples = min(DEFAULT_SAMPLES, len(train) - spared)
    elif samples > len(train):
        log.warning("--samples is %d, but the data has only %d", samples, len(train))
    ranking = list(range(min(samples, len(train))))

    if (val := datasets.get("val")) is not None:
        return CalibrationSamples(ranking, val, _with_targets(val, 0, held_out), is_held_out=True)
    if following := _with_targets(train, len(ranking), held_out):
        return CalibrationSamples(ranking, train, following, is_held_out=True)
    log.warning(
        "No sample is left to hold out, so the KL is on those that ranked, and will be too low. "
        "Lower --samples, or pass data.val=FILE"
    )
    return CalibrationSamples(ranking, train, _with_targets(train, 0, held_out), is_held_out=False)


class OriginalPredictions:
    """Keeps the last hidden states and the head of `original`, so that its layers can be freed.

    `batches` are this rank's, and `targets` counts the target tokens of all ranks.
    """

    def __init__(self, original: Transformer, batches: Sequence[MicroBatch], targets: int) -> None:
        self._batches = batches
        self._targets = targets

        @cache
        def head() -> VocabShard:
            """Returns the head or, under ZeRO-3, a copy, since there it is whole only during a pass."""
            vocab = original.vocab()
            return vocab if original.sharded is None else replace(vocab, weight=vocab.weight.clone())

        self._states = forward_only(original, batches, lambda index, hidden: TeacherStates(hidden, head()))

    def kl(self, pruned: Transformer) -> float:
        """Returns the exact forward KL in nats per target token, as training reports `val_kl`, on every rank."""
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
