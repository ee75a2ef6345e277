"""A teacher's forward pass in Stillhouse's own layers, over its own micro-batches and on a layout of its own."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from stillhouse.core.checkpoint.starting_adapter import StartingAdapter
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.observer import NO_OBSERVER, Observer
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.average import MovingAverage
from stillhouse.core.teacher.interface import TeacherScores
from stillhouse.core.teacher.live import LiveTeacher, SampleScores, StepScores, split_rows
from stillhouse.core.teacher.view import SequenceScores
from stillhouse.kernels.head.topk import find_topk_with_labels
from stillhouse.kernels.head.vocabulary import select_passes
from stillhouse.parallel.dropout import ForwardMode


@dataclass(kw_only=True, eq=False)
class NativeTeacher(LiveTeacher):
    """Runs a `Transformer`, which may be the student's own."""

    model: Transformer  # with its weights loaded
    batcher: MicroBatcher  # packs the teacher's micro-batches
    temperature: float  # that of the top-k's log-probabilities
    starting_adapter: StartingAdapter | None = None  # with it, a LoRA student is what it was at its start
    average: MovingAverage | None = None  # it takes the weights' place in each pass, so `head` must return a copy
    # The hidden-state loss sets this, to look into the pass over each micro-batch.
    observer_of: Callable[[Samples, MicroBatch], Observer] | None = None

    @property
    def _scores_labels(self) -> bool:
        view = self.reader.view
        return self.columns.scores_labels or (view is not None and view.needs_label_logprobs)

    def score(
        self, dataset: Samples, samples: Sequence[int], batches: Sequence[MicroBatch], with_states: bool = False
    ) -> list[TeacherScores]:
        earlier = self.average or self.starting_adapter
        with earlier.in_place_of_weights() if earlier else nullcontext():
            return super().score(dataset, samples, batches, with_states)

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        """Prepares the inputs. The pass itself needs the devices that the student is using."""
        if not self.reader.changes_tokens:
            self.batcher.prefetch(dataset, samples)
        else:
            self._viewing.start(dataset, samples)

    def score_samples(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> StepScores:
        if not self.reader.changes_tokens:
            return self._forward(dataset, samples, with_states)
        # Every rank reads all the step's samples, since they are shared out by their new lengths.
        viewed = self._viewing.take(dataset, samples)
        found = self._forward(viewed, range(len(samples)), with_states)
        local = {}
        for index, scores in found.local.items():
            mapped = viewed.to_student(index, SequenceScores.of(scores))
            local[index] = self.columns.select(mapped, with_states)
        return StepScores(local, found.shares)

    def _forward(self, dataset: Samples, samples: Sequence[int], with_states: bool) -> StepScores:
        mode = ForwardMode(adapters=self.starting_adapter is None or self.starting_adapter.applies)
        batches = []
        for batch in self.batcher.micro_batches(dataset, samples):
            observer = self.observer_of(dataset, batch) if self.observer_of else NO_OBSERVER
            batches.append(replace(batch, pack=replace(batch.pack, mode=mode, observer=observer)))
        results: dict[int, SampleScores] = {}

        def keep(index: int, hidden: Tensor) -> None:
            batch = batches[index]
            share = batch.target_share
            assert batch.labels is not None
            columns = self._top_k(hidden, batch.labels[share.rows]) if self.columns.top_k else {}
            if with_states:
                columns["hidden"] = hidden
            columns = {name: share.gather(rows) for name, rows in columns.items()}
            results.update(zip(batch.step_indices, split_rows(columns, batch.target_counts), strict=True))

        forward_only(self.model, batches, keep)
        self.last_work = self.batcher.work(dataset, samples)
        return StepScores(results, self.last_work.plan.shares)

    def _top_k(self, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        passes = select_passes("auto", hidden)
        scored = labels if self._scores_labels else None
        found = find_topk_with_labels(hidden, self.model.vocab(), self.columns.top_k, self.temperature, passes, scored)
        return SequenceScores(*found).by_name()
