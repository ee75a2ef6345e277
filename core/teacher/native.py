"""A teacher's forward pass in Stillhouse's own layers, over its own micro-batches and on a layout of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from stillhouse.core.data.packing import MicroBatcher, Prefetcher
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.observer import NO_OBSERVER, Observer
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.live import LiveTeacher, SampleScores, ScoreColumns, StepScores
from stillhouse.core.teacher.view import ViewReader
from stillhouse.kernels.head.topk import find_topk_with_labels
from stillhouse.kernels.head.vocabulary import VocabShard, select_passes
from stillhouse.parallel.dropout import ForwardMode


class NativeTeacher(LiveTeacher):
    """Runs a `Transformer`, which may be the student's own.

    Args:
        model: The teacher, with its weights loaded.
        batcher: Packs the teacher's micro-batches.
        reader: Reads the samples through the teacher's view, if it has one.
        temperature: That of the top-k's log-probabilities.
        adapters: Whether the model's adapters apply. Without them, a LoRA student is its own base.
        columns, head, student_batcher: As `LiveTeacher` takes them.
    """

    def __init__(
        self,
        model: Transformer,
        batcher: MicroBatcher,
        reader: ViewReader,
        temperature: float,
        columns: ScoreColumns,
        head: Callable[[], VocabShard] | None,
        student_batcher: MicroBatcher | None,
        adapters: bool = True,
    ) -> None:
        super().__init__(model.mesh, columns, head, student_batcher)
        self.model = model
        self.batcher = batcher
        # The hidden-state loss sets this, to look into the pass over each micro-batch.
        self.observer_of: Callable[[Samples, MicroBatch], Observer] | None = None
        self._temperature = temperature
        self._mode = ForwardMode(adapters=adapters)
        self._viewing = None
        self._model_columns = columns  # what the model gives, before a view maps it
        if reader.view is not None:
            self._viewing = Prefetcher(reader.read, model.mesh.device)
            scores_labels = columns.scores_labels or reader.view.needs_label_logprobs
            self._model_columns = replace(columns, scores_labels=scores_labels, metrics=())

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        """Prepares the inputs. The pass itself needs the devices that the student is using."""
        if self._viewing is None:
            self.batcher.prefetch(dataset, samples)
        else:
            self._viewing.start(dataset, samples)

    def score_samples(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> StepScores:
        if self._viewing is None:
            return self._forward(dataset, samples, with_states)
        # Every rank reads all the step's samples, since they are shared out by their new lengths.
        viewed = self._viewing.take(dataset, samples)
        found = self._forward(viewed, range(len(samples)), with_states)
        local = {}
        for index, scores in found.local.items():
            mapped = viewed.to_student(index, self._model_columns.join(scores))
            local[index] = self.columns.split(mapped, with_states)
        return StepScores(local, found.shares)

    def _forward(self, dataset: Samples, samples: Sequence[int], with_states: bool) -> StepScores:
        batches = []
        for batch in self.batcher.micro_batches(dataset, samples):
            observer = self.observer_of(dataset, batch) if self.observer_of else NO_OBSERVER
            batches.append(replace(batch, pack=replace(batch.pack, mode=self._mode, observer=observer)))
        results: dict[int, SampleScores] = {}

        def keep(index: int, hidden: Tensor) -> None:
            batch = batches[index]
            share = batch.target_share
            assert batch.labels is not None
            columns = self._top_k(hidden, batch.labels[share.rows]) if self.columns.top_k else {}
            if with_states:
                columns["hidden"] = hidden
            columns = {name: share.gather(rows) for name, rows in columns.items()}
            start = 0
            for step_index, targets in zip(batch.step_indices, batch.target_counts, strict=True):
                results[step_index] = {name: rows[start : start + targets] for name, rows in columns.items()}
                start += targets

        forward_only(self.model, batches, keep)
        return StepScores(results, self.batcher.shares(dataset, samples))

    def _top_k(self, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        top, label_logprobs = find_topk_with_labels(
            hidden,
            self.model.vocab(),
            self.columns.top_k,
            self._temperature,
            select_passes("auto", hidden),
            labels if self._model_columns.scores_labels else None,
        )
        columns = top._asdict()
        if label_logprobs is not None:
            columns["label_logprobs"] = label_logprobs
        return columns
