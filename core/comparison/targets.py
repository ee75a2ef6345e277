"""Compares an engine's student with its teacher at each target token. No `[targets, vocabulary]` tensor is held."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.sample import Selection
from stillhouse.core.evaluation.row_metrics import RowMetric
from stillhouse.core.model.passes import forward_only
from stillhouse.core.monitoring.console import ProgressDisplay
from stillhouse.core.objectives.auxiliary_terms import compare_exactly
from stillhouse.core.training.engine import BaseEngine
from stillhouse.kernels.head.topk import find_topk
from stillhouse.kernels.head.vocabulary import select_passes
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.dropout import ForwardMode

TARGET_METRICS = ("kl", "top1_agreement", "acceptance")
CALL_SAMPLES = 32  # for each data-parallel rank. The teacher's hidden states are kept for so many at a time

# One sample's `TARGET_METRICS`, each [targets]. With a top k it also has `teacher_ids`, `teacher_logprobs`,
# `model_ids` and `model_logprobs`, each [targets, k].
ByTarget = dict[str, np.ndarray]


def _compare_call(engine: BaseEngine, selection: Selection, top_k: int) -> list[ByTarget]:
    model = engine.model
    batches = engine.parts.batches.build(selection, engine.parts.fixed_loss, lambda index: ForwardMode()).batches
    local: dict[int, ByTarget] = {}  # by the sample's place in the call

    def compare(index: int, hidden: Tensor) -> None:
        batch = batches[index].batch
        teacher = batches[index].teacher.states
        assert teacher is not None
        columns = compare_exactly(model, batches[index], hidden)
        sides = {"teacher": (teacher.hidden, teacher.vocab), "model": (hidden, model.vocab())} if top_k else {}
        for side, (states, vocab) in sides.items():
            top = find_topk(states, vocab, top_k, 1.0, select_passes("auto", states))
            columns |= {f"{side}_ids": top.ids, f"{side}_logprobs": top.logprobs}
        columns["top1_agreement"] = columns["top1_agreement"].float()
        for name, rows in columns.items():
            by_sample = np.split(batch.target_share.gather(rows).cpu().numpy(), np.cumsum(batch.target_counts))
            for place, values in zip(batch.step_indices, by_sample, strict=False):
                local.setdefault(place, {})[name] = values

    forward_only(model, [batch.batch for batch in batches], compare)
    by_rank = gather_objects(local if model.mesh.speaks_for_replica else {}, model.mesh.host)
    found = {place: columns for of_rank in by_rank for place, columns in of_rank.items()}
    return [found[place] for place in range(len(selection.indices))]


def compare_targets(engine: BaseEngine, dataset: Dataset, samples: Sequence[int], top_k: int = 0) -> list[ByTarget]:
    """Returns each sample's figures, on every rank. Each sample must have targets."""
    return engine.parts.memory_retry.run(partial(_compare_call, engine, Selection(dataset, samples), top_k))


def compare_rows(engine: BaseEngine, dataset: Dataset) -> dict[str, RowMetric]:
    """Returns `TARGET_METRICS` as means over the dataset's target tokens, on every rank."""
    samples = np.flatnonzero(dataset.target_counts).tolist()
    sums = {name: np.zeros(len(dataset)) for name in TARGET_METRICS}  # by sample
    size = CALL_SAMPLES * engine.mesh.dp.size
    display = ProgressDisplay("sample", 0, len(samples))
    for start in range(0, len(samples), size):
        call = samples[start : start + size]
        for sample, by_target in zip(call, compare_targets(engine, dataset, call), strict=True):
            for name, values in by_target.items():
                sums[name][sample] = values.sum(dtype=np.float64)
        display.update(start + len(call), "")
    display.close()
    sums["kl"] = sums["kl"].clip(min=0)  # rounding may leave equal models just below 0
    counts = dataset.by_row(dataset.target_counts)
    starts = dataset.row_starts[:-1]
    return {name: RowMetric(np.stack([np.add.reduceat(sums[name], starts), counts], 1)) for name in TARGET_METRICS}
