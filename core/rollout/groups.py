"""A prompt with its completions, as the sampling side hands it to the training side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import NO_TARGET, Message
from stillhouse.core.data.sample import Rollout, Sample
from stillhouse.core.data.tokens.prompts import SourceRow
from stillhouse.core.episodes.episode import rollouts_of
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.model.batch import Image


@dataclass
class PromptGroup:
    """Holds the completions or episodes of one prompt, among which GRPO compares."""

    prompt: list[int]
    completions: list[Completion]
    rewards: np.ndarray  # [completions, functions]; NaN where one had no opinion
    gold: Sample | None = None  # the row with its own answer
    teacher: dict[str, np.ndarray] = field(default_factory=dict)  # a row per sampled token, if an actor scored them
    images: Sequence[Image] = ()  # the prompt's
    version: int = 0  # of the weights that sampled it, if an actor did
    identity: Any = None  # its record's `id`, which tells equal groups apart
    decode_steps: float = math.nan  # its share of those that its batch took
    # A record holds none of these, so a learner looks them up. The row and its teacher are set if teachers need them.
    given: str | list[Message] | None = None  # the prompt, as its row has it
    row: SourceRow | None = None
    teacher_name: str = ""

    def with_row(self, dataset: Dataset, sample: int) -> "PromptGroup":
        """Returns the group with the dataset's row of `sample`, which is its prompt."""
        group = replace(self, given=dataset.prompt(sample).given)
        if not dataset.keeps_rows:
            return group
        return replace(group, row=dataset.row(sample), teacher_name=dataset.teacher_names[sample])

    def rollouts_of(self, completion: Completion, temperature: float) -> list[Rollout]:
        return rollouts_of(
            self.prompt, completion, self.images, self.row, teacher=self.teacher_name, temperature=temperature
        )

    def rollouts(self, temperature: float) -> list[Rollout]:
        """Returns the samples of all completions in turn. Their `number` says which completion each is of."""
        rollouts = []
        first_row = 0  # of the rollout's sampled tokens, in `teacher`
        for number, completion in enumerate(self.completions):
            for rollout in self.rollouts_of(completion, temperature):
                rows = slice(first_row, first_row + int((rollout.labels != NO_TARGET).sum()))
                first_row = rows.stop
                scores = {name: scores[rows] for name, scores in self.teacher.items()}
                rollouts.append(replace(rollout, number=number, teacher_scores=scores))
        return rollouts
