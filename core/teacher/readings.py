"""A step's samples as a teacher reads them, through its view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stillhouse.core.data.rows.types import NO_TARGET, RowError
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import Image
from stillhouse.core.teacher.sequences import SequenceScores, TeacherSequence
from stillhouse.core.teacher.view import PlainView, Reading, StudentSample, View
from stillhouse.core.utils.errors import UserError

# Stands in for a sample without targets, which no view is asked about.
NOTHING_TO_SCORE = Reading(TeacherSequence(np.zeros(1, np.int64), np.full(1, NO_TARGET)), lambda scores: scores)


class Readings:
    """They are `Sequences` themselves, numbered as they were given."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings = readings
        self.sequences = [reading.sequence for reading in readings]
        self.lengths = np.array([len(sequence.ids) for sequence in self.sequences], np.int64)
        self.target_counts = np.array([len(sequence.targets) for sequence in self.sequences], np.int64)

    def ids(self, index: int) -> np.ndarray:
        return self.sequences[index].ids

    def labels(self, index: int) -> np.ndarray:
        return self.sequences[index].labels

    def images(self, index: int) -> Sequence[Image]:
        return self.sequences[index].images

    def to_student(self, index: int, scores: SequenceScores) -> SequenceScores | None:
        """None for a sample without targets."""
        reading = self._readings[index]
        return None if reading is NOTHING_TO_SCORE else reading.to_student(scores)


@dataclass(frozen=True)
class Reader:
    view: View
    teacher: str  # its name in messages
    max_length: int | None  # of what it can read

    def read(self, dataset: Samples, samples: Sequence[int]) -> Readings:
        return Readings([self._read_one(dataset, sample) for sample in samples])

    def _read_one(self, dataset: Samples, sample: int) -> Reading:
        if not dataset.target_counts[sample]:
            return NOTHING_TO_SCORE
        row = None if isinstance(self.view, PlainView) else dataset.row(sample)
        is_rollout = dataset.is_rollout(sample)
        seen = StudentSample(dataset.ids(sample), dataset.labels(sample), dataset.images(sample), row, is_rollout)
        try:
            reading = self.view.read(seen)
        except RowError as error:
            raise UserError(f"{self.teacher} cannot be shown {dataset.describe(sample)}: {error}") from None
        length = int(reading.sequence.targets.max(initial=0)) + 1  # nothing after the last target counts
        if self.max_length is not None and length > self.max_length:
            raise UserError(
                f"{self.teacher} reads at most {self.max_length:,} tokens, and {dataset.describe(sample)} is "
                f"{length:,} to it. Lower model.max_seq_len, or give the teacher a longer context or a shorter prompt"
            )
        return reading
