"""A prompt with its sampled completions, and a step's groups as samples to train on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.inference.sampler import Completion
from stillhouse.core.model.pack import Image


@dataclass
class PromptGroup:
    prompt: list[int]
    completions: list[Completion]
    rewards: np.ndarray  # [completions, functions]; NaN where one had no opinion
    gold: tuple[np.ndarray, np.ndarray] | None = None  # the ids and labels of the row with its own answer
    teacher: dict[str, np.ndarray] = field(default_factory=dict)  # a row per sampled token, if an actor scored them
    images: Sequence[Image] = ()  # the prompt's
    gold_images: Sequence[Image] = ()
    version: int = 0
    decode_steps: float = math.nan  # its share of those that its batch took


class Rollouts:
    """The completions, each after its prompt, and then the gold samples."""

    def __init__(self, groups: Sequence[PromptGroup]) -> None:
        self.completions = [completion for group in groups for completion in group.completions]
        self._samples = [
            (np.array(group.prompt + done.ids), np.array([NO_TARGET] * len(group.prompt) + done.ids))
            for group in groups
            for done in group.completions
        ]
        self._samples += [group.gold for group in groups if group.gold is not None]
        self._images = [group.images for group in groups for _ in group.completions]
        self._images += [group.gold_images for group in groups if group.gold is not None]
        self.sampled, self.gold = range(len(self.completions)), range(len(self.completions), len(self._samples))
        self.lengths = np.array([len(ids) for ids, _ in self._samples])
        self.target_counts = np.array([np.count_nonzero(labels != NO_TARGET) for _, labels in self._samples])

    def ids(self, index: int) -> np.ndarray:
        return self._samples[index][0]

    def labels(self, index: int) -> np.ndarray:
        return self._samples[index][1]

    def images(self, index: int) -> Sequence[Image]:
        return self._images[index]
