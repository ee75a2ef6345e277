"""A prompt with its sampled completions, and a step's groups as samples to train on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.kinds import NO_TARGET
from stillhouse.core.data.rows.source_rows import SourceRow
from stillhouse.core.inference.sampler import Completion
from stillhouse.core.model.batch import joined
from stillhouse.core.model.pack import Image
from stillhouse.core.utils.errors import UserError


@dataclass
class PromptGroup:
    """The completions of one prompt, among which GRPO compares."""

    prompt: list[int]
    completions: list[Completion]
    rewards: np.ndarray  # [completions, functions]; NaN where one had no opinion
    gold: tuple[np.ndarray, np.ndarray] | None = None  # the ids and labels of the row with its own answer
    teacher: dict[str, np.ndarray] = field(default_factory=dict)  # a row per sampled token, if an actor scored them
    images: Sequence[Image] = ()  # the prompt's
    gold_images: Sequence[Image] = ()
    version: int = 0  # of the weights that sampled it, if an actor did
    decode_steps: float = math.nan  # its share of those that its batch took
    # Of the prompt, where the teachers need them. A record holds neither, so a learner looks them up.
    row: SourceRow | None = None
    teacher_name: str = ""

    def with_row(self, dataset: Dataset, sample: int) -> "PromptGroup":
        """`sample` is its prompt."""
        if not dataset.keeps_rows:
            return self
        return replace(self, row=dataset.row(sample), teacher_name=dataset.teacher_names[sample])


class _Sample(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    images: Sequence[Image]


def _completion_sample(group: PromptGroup, completion: Completion) -> _Sample:
    labels = [NO_TARGET] * len(group.prompt) + completion.ids
    return _Sample(np.array(group.prompt + completion.ids), np.array(labels), group.images)


class Rollouts:
    """A step's groups as `Samples`: the completions, each after its prompt, and then the gold samples."""

    def __init__(self, groups: Sequence[PromptGroup]) -> None:
        self.groups = groups
        self.completions = [completion for group in groups for completion in group.completions]
        self._samples = [_completion_sample(group, completion) for group in groups for completion in group.completions]
        self._samples += [_Sample(*group.gold, group.gold_images) for group in groups if group.gold is not None]
        self._group_of = [group for group in groups for _ in group.completions]  # by completion
        self.sampled = range(len(self.completions))
        self.gold = range(len(self.completions), len(self._samples))
        self.lengths = np.array([len(sample.ids) for sample in self._samples])
        self.target_counts = np.array([np.count_nonzero(sample.labels != NO_TARGET) for sample in self._samples])
        self._first_rows = self.target_counts.cumsum() - self.target_counts

    def ids(self, index: int) -> np.ndarray:
        return self._samples[index].ids

    def labels(self, index: int) -> np.ndarray:
        return self._samples[index].labels

    def images(self, index: int) -> Sequence[Image]:
        return self._samples[index].images

    def row(self, index: int) -> SourceRow:
        """Of a completion's prompt."""
        row = self._group_of[index].row
        if row is None:
            raise UserError(
                "The teachers need each prompt's row, and a rollout record's id does not say which that is. "
                "Write the prompt's position as the id, as `stillhouse actor` does"
            )
        return row

    @property
    def teacher_names(self) -> np.ndarray:
        """[completions]"""
        for index in self.sampled:
            self.row(index)  # without one, the name is not known
        return np.array([group.teacher_name for group in self._group_of], dtype=object)

    def describe(self, index: int) -> str:
        """A completion's name in messages."""
        prompt_length = len(self._group_of[index].prompt)
        return f"a rollout ({prompt_length:,} tokens of prompt, and {self.target_counts[index]:,} sampled)"

    def token_rows(self, samples: Sequence[int]) -> np.ndarray:
        """Where these completions' tokens are, in an array that has a row for each sampled token of the step."""
        return joined(self._first_rows[sample] + np.arange(self.target_counts[sample]) for sample in samples)
