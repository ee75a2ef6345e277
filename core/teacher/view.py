"""How a teacher sees the student's samples: token for token, after its own prompt, or in its own tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sample, SampleList
from stillhouse.core.model.batch import Image
from stillhouse.kernels.head.topk import TopK


@dataclass(frozen=True)
class StudentSample:
    """A sample of fixed data, or a prompt with a sampled completion, in the student's vocabulary."""

    ids: np.ndarray  # [length]
    labels: np.ndarray  # [length], unshifted
    images: Sequence[Image] = ()
    row: Any = None  # `Dataset.row` of the sample or, for a rollout, of its prompt
    is_rollout: bool = False  # if so, `ids` are the row's prompt and then the targets, which are not the row's answer

    @property
    def follows_chat(self) -> bool:
        """Whether its targets are one sampled answer that the row's chat lacks. An episode's chat has its turns."""
        return self.is_rollout and self.row.episode_start is None


@dataclass(frozen=True)
class TeacherSequence:
    """What a teacher reads, in its own vocabulary."""

    ids: np.ndarray  # [length]
    labels: np.ndarray  # [length], unshifted: the token to score at each position, or NO_TARGET. Never the first
    images: Sequence[Image] = ()

    @property
    def targets(self) -> np.ndarray:
        """[targets] the positions to score. Each is predicted from the tokens before it."""
        return np.flatnonzero(self.labels != NO_TARGET)


@dataclass(frozen=True)
class SequenceScores:
    """A row for each target of one sequence, in fp32 and on any device. Log-probabilities are at the temperature."""

    top: TopK | None  # [targets, top_k], most likely first; an empty slot has id -1 and -inf. None if `top_k` is 0
    label_logprobs: Tensor | None = None  # [targets], whether or not the label is in the top k
    hidden: Tensor | None = None  # [targets, hidden] in the model's dtype: what its head reads
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # each [targets]; a step reports their means

    def by_name(self) -> dict[str, Tensor]:
        """Returns all its tensors. Those of `top` go by the names of its fields."""
        tensors = {"label_logprobs": self.label_logprobs, "hidden": self.hidden, **self.metrics}
        if self.top is not None:
            tensors |= self.top._asdict()
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @staticmethod
    def of(by_name: Mapping[str, Tensor]) -> "SequenceScores":
        """Undoes `by_name`."""
        rest = dict(by_name)
        top = TopK(*map(rest.pop, TopK._fields)) if "ids" in rest else None
        return SequenceScores(top, rest.pop("label_logprobs", None), rest.pop("hidden", None), metrics=rest)


def as_fp32(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32, copy=False))


class ViewedSample(NamedTuple):
    """What a teacher reads for one of the student's samples, and the way back from its scores."""

    sequence: TeacherSequence
    # Maps the scores of `sequence` to a row for each of the student's targets, in the student's vocabulary, with the
    # same `top_k`. A row that cannot be mapped has only empty slots, and a tail of log 1.
    to_student: Callable[[SequenceScores], SequenceScores] = lambda scores: scores


class View:
    """Shows a teacher the student's tokens as they are. `PromptView` and `ByteView` show it others.

    A view keeps no state between samples, and gives the same on every rank. Any thread may call it.
    """

    needs_label_logprobs = False  # whether `to_student` reads them
    metric_names: Sequence[str] = ()  # the keys of `SequenceScores.metrics` in all that `to_student` gives

    def read(self, sample: StudentSample) -> ViewedSample:
        """Returns what the teacher reads for a sample with targets. Raises `RowError` if it cannot be shown."""
        return ViewedSample(TeacherSequence(sample.ids, sample.labels, sample.images))


# This stands in for a sample without targets, which no view is asked about.
NOTHING_TO_SCORE = ViewedSample(TeacherSequence(np.zeros(1, np.int64), np.full(1, NO_TARGET)))


class ViewedSamples(SampleList):
    """A step's samples as a teacher reads them, which `viewed` gives. They are numbered as they were given."""

    def __init__(self, viewed: Sequence[ViewedSample]) -> None:
        self._viewed = viewed
        self.sequences = [sample.sequence for sample in viewed]
        super().__init__([Sample(each.ids, each.labels, images=each.images) for each in self.sequences])

    def to_student(self, index: int, scores: SequenceScores) -> SequenceScores | None:
        """Returns the scores of the student's targets, or None for a sample without any."""
        viewed = self._viewed[index]
        return None if viewed is NOTHING_TO_SCORE else viewed.to_student(scores)
