"""A teacher's forward pass in Stillhouse's own layers, over its own micro-batches and on a layout of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from stillhouse.core.data.packing import MicroBatcher, Prefetcher
from stillhouse.core.data.sample import Sequences
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.readings import Reader, Readings
from stillhouse.core.teacher.step_scorer import SampleScores, ScoreColumns, StepScores
from stillhouse.kernels.head.topk import find_topk_with_labels
from stillhouse.kernels.head.vocabulary import select_passes
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.mesh import Mesh

Watcher = Callable[[Sequences, MicroBatch], MicroBatch]  # gives the micro-batch an observer


@dataclass(frozen=True)
class Scorer:
    """It reads the samples as they are."""

    model: Transformer
    batcher: MicroBatcher
    columns: ScoreColumns
    temperature: float
    mode: ForwardMode = field(default_factory=ForwardMode)  # without its adapters, a student is its own base
    _watchers: list[Watcher] = field(default_factory=list)

    @property
    def mesh(self) -> Mesh:
        return self.model.mesh

    def prefetch(self, dataset: Sequences, samples: Sequence[int]) -> None:
        """Only its micro-batches can be made ahead: the teacher needs the devices that the student is using."""
        self.batcher.prefetch(dataset, samples)

    @contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        """Within the block, each micro-batch passes `watcher` before the model."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.pop()

    def run(self, dataset: Sequences, samples: Sequence[int], with_states: bool = False) -> StepScores:
        batches = self.batcher.micro_batches(dataset, samples)
        for watcher in self._watchers:
            batches = [watcher(dataset, batch) for batch in batches]
        batches = [replace(batch, pack=replace(batch.pack, mode=self.mode)) for batch in batches]
        results: dict[int, SampleScores] = {}

        def keep(index: int, hidden: Tensor) -> None:
            batch = batches[index]
            share = batch.target_share
            assert batch.labels is not None
            columns = self._sparse_columns(hidden, batch.labels[share.rows]) if self.columns.top_k else {}
            if with_states:
                columns["hidden"] = hidden
            columns = {name: share.gather(rows) for name, rows in columns.items()}
            start = 0
            for step_index, targets in zip(batch.step_indices, batch.target_counts, strict=True):
                results[step_index] = {name: rows[start : start + targets] for name, rows in columns.items()}
                start += targets

        forward_only(self.model, batches, keep)
        return StepScores(results, self.batcher.shares(dataset, samples))

    def _sparse_columns(self, hidden: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        top, label_logprobs = find_topk_with_labels(
            hidden,
            self.model.vocab(),
            self.columns.top_k,
            self.temperature,
            select_passes("auto", hidden),
            labels if self.columns.scores_labels else None,
        )
        columns = top._asdict()
        if label_logprobs is not None:
            columns["label_logprobs"] = label_logprobs
        return columns

    def close(self) -> None:
        pass


class ViewedScorer:
    """A `Scorer` behind a view. Every rank reads all the step's samples, since the plan goes by their new lengths."""

    def __init__(self, scorer: Scorer, reader: Reader, columns: ScoreColumns) -> None:
        self.scorer = scorer
        self.mesh = scorer.mesh
        self.columns = columns  # as the student gets them
        self._reading: Prefetcher[Readings] = Prefetcher(reader.read, self.mesh.device)

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        self._reading.start(dataset, samples)

    def run(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> StepScores:
        readings = self._reading.take(dataset, samples)
        found = self.scorer.run(readings, range(len(samples)), with_states)
        local = {}
        for index, scores in found.local.items():
            mapped = readings.to_student(index, self.scorer.columns.join(scores))
            local[index] = self.columns.split(mapped, with_states)
        return StepScores(local, found.shares)

    def close(self) -> None:
        pass
