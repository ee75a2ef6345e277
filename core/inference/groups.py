"""A prompt with its sampled completions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.kinds import NO_TARGET
from stillhouse.core.data.rows.source_rows import SourceRow
from stillhouse.core.data.sample import Rollout
from stillhouse.core.inference.sampler import Completion
from stillhouse.core.model.batch import Image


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

    def rollouts(self, temperature: float) -> list[Rollout]:
        """Returns each completion after its prompt, as a sample."""
        rollouts = []
        first_row = 0  # of the completion's tokens, in `teacher`
        for completion in self.completions:
            rows = slice(first_row, first_row + len(completion.ids))
            first_row = rows.stop
            rollout = Rollout(
                input_ids=np.array(self.prompt + completion.ids),
                labels=np.array([NO_TARGET] * len(self.prompt) + completion.ids),
                tensors={
                    "sampler_logprobs": np.array([0.0] * len(self.prompt) + list(completion.logprobs), np.float32)
                },
                teacher=self.teacher_name,
                images=self.images,
                row=self.row,
                temperature=temperature,
                truncated=completion.truncated,
                teacher_scores={name: scores[rows] for name, scores in self.teacher.items()},
            )
            rollouts.append(rollout)
        return rollouts
