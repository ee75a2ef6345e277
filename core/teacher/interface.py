"""What the trainer asks of a teacher, and which of a run's teachers it asks for a sample.

    BaseTeacher               gives the scores of the student's micro-batches
      CachedTeacher           reads them from a teacher cache (cache/)
      RecordedTeacher         reads them from the rollouts that actors have scored (in core/rollout/)
      LiveTeacher             computes them on a layout of its own, and sends them to the student's ranks (live.py)
        NativeTeacher         runs Stillhouse's layers, which may be the student's or their moving average (native.py)
        DataParallelScorer    has each rank ask a transformers model, or a server (data_parallel.py)

`build/teacher_kinds.py` chooses among them, and says how to add a kind.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import StepWork
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.utils.errors import UserError
from stillhouse.kernels.head.topk import TopK
from stillhouse.kernels.head.vocabulary import VocabShard


@dataclass(frozen=True)
class TeacherStates:
    """The last hidden states and the head, from which the exact loss rebuilds the teacher's logits."""

    hidden: Tensor  # [targets, teacher hidden]; like the student's, only those of the micro-batch's `target_share`
    vocab: VocabShard  # the teacher's head, cut at the same rows as the student's


@dataclass(frozen=True)
class TeacherScores:
    """A row for each target token of a student's micro-batch. Log-probabilities are at `loss.temperature`."""

    top: TopK | None = None
    label_logprobs: Tensor | None = None  # [targets]; only for the student's own samples
    states: TeacherStates | None = None
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # each [targets]; those of the teacher's view


class BaseTeacher(ABC):
    """Scores the student's target tokens. All ranks must call each method together."""

    probe: list[float] | None = None  # a server's scores of a fixed text, which stand for its weights
    last_work: StepWork | None = None  # what it computed when it was last asked, if it runs in Stillhouse's layers

    @property
    def gives_states(self) -> bool:
        """Whether `score` can give `TeacherScores.states`."""
        return False

    @abstractmethod
    def score(
        self, dataset: Any, samples: Sequence[int], batches: Sequence[MicroBatch], with_states: bool = False
    ) -> list[TeacherScores]:
        """Returns the scores of each of `batches` on the last pipeline stage, and an empty list on the others.

        Args:
            dataset: The `Samples` that `samples` index.
            samples: All the samples of the step that go to this teacher.
            batches: The student's micro-batches of those samples on this rank.
            with_states: Whether to give hidden states beside a top-k. Without a top-k they are always given.
        """

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:  # noqa: B027
        """May start, on another thread, on the samples that `score` will be asked for next."""

    def close(self) -> None:  # noqa: B027
        """Ends any work that `prefetch` has started."""


def route(dataset: Samples, samples: Sequence[int], teachers: Collection[str]) -> dict[str, list[int]]:
    """Returns the places in `samples` that go to each teacher. A run's only teacher gets them all."""
    if len(teachers) == 1:
        return {name: list(range(len(samples))) for name in teachers}
    names = dataset.teacher_names[np.asarray(samples, np.int64)]
    routes = {name: np.flatnonzero(names == name).tolist() for name in teachers}
    return {name: places for name, places in routes.items() if places}


def check_routes(dataset: Dataset, teachers: Collection[str]) -> None:
    """Refuses a dataset in which a sample names none of `teachers`."""
    allowed = [*teachers, ""] if len(teachers) == 1 else list(teachers)
    strays = np.flatnonzero(~np.isin(dataset.teacher_names, allowed))
    if not len(strays):
        return
    first = int(strays[0])
    name = str(dataset.teacher_names[first])
    fault = f"names the teacher {name!r}" if name else "names no teacher"
    raise UserError(
        f"{dataset.describe(first)} {fault}, and teachers has {', '.join(teachers)}. "
        f"Name one of them in the row's teacher column, or as its source's teacher ({len(strays):,} samples lack that)"
    )
