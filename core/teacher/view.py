"""How a teacher sees a sample, where that is not token for token: with its own prompt, or its own tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from stillhouse.core.model.batch import Image
from stillhouse.core.teacher.sequences import SequenceScores, TeacherSequence


@dataclass(frozen=True)
class StudentSample:
    """A sample of fixed data, or a prompt with a sampled completion, in the student's vocabulary."""

    ids: np.ndarray  # [length]
    labels: np.ndarray  # [length], unshifted
    images: Sequence[Image] = ()
    row: Any = None  # `Dataset.row` of the sample or, for a rollout, of its prompt
    is_rollout: bool = False  # if so, `ids` are the row's prompt and then the targets, which are not the row's answer


class Reading(NamedTuple):
    sequence: TeacherSequence
    # From the scores of `sequence` to a row for each of the student's targets, in the student's vocabulary, with the
    # same `top_k`. A row that cannot be mapped has only empty slots, and a tail of log 1.
    to_student: Callable[[SequenceScores], SequenceScores]


class View(Protocol):
    """It keeps no state between samples, and gives the same on every rank. Any thread may call it."""

    @property
    def keeps_targets(self) -> bool:
        """Whether the teacher scores the student's own targets, one for one. Hidden states then need no mapping."""

    @property
    def metric_names(self) -> Sequence[str]:
        """The keys of `SequenceScores.metrics` in all that `to_student` gives."""

    def read(self, sample: StudentSample) -> Reading:
        """`sample` has a target. Raises `RowError` for one that the teacher cannot be shown."""


class PlainView:
    """The teacher reads what the student does."""

    keeps_targets = True
    metric_names: Sequence[str] = ()

    def read(self, sample: StudentSample) -> Reading:
        return Reading(TeacherSequence(sample.ids, sample.labels, sample.images), to_student=lambda scores: scores)
