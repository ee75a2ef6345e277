"""Samples answers to the training prompts, and rewards them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.inference.groups import PromptGroup
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.rewards.answering import Answerer, score_groups
from stillhouse.core.rewards.functions import Reward
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class RolloutCollector:
    engine: RolloutEngine
    answerer: Answerer
    rewards: Sequence[Reward]
    dataset: Dataset
    order: SampleOrder
    mesh: Mesh
    seed: int
    samples_per_prompt: int
    keeps_gold: bool  # whether a group comes with its row's own answer

    def collect(
        self, positions: Sequence[int], steps_done: int, report: Callable[[str], None] = lambda activity: None
    ) -> list[PromptGroup]:
        """A group for each of these places in the stream of prompts. Every rank gets them all.

        `report` is told of each part of the work as it begins.
        """
        report("sampling")
        samples = [sample for position in positions for sample in self.order.at(range(position, position + 1))]
        prompts = [self.dataset.prompt(sample) for sample in samples]
        seeds = [(self.seed, self.order.steps_before, position) for position in positions]
        generations = self.answerer.complete(self.engine, prompts, seeds, self.samples_per_prompt)
        answers = [
            [self.answerer.answer(prompt, completion.ids) for completion in completions]
            for prompt, completions in zip(prompts, generations.completions, strict=True)
        ]
        report("computing rewards")
        scores = np.split(score_groups(self.rewards, answers, steps_done, self.mesh), len(prompts))

        groups = []
        for index, sample in enumerate(samples):
            group = PromptGroup(
                prompts[index].ids,
                generations.completions[index],
                scores[index],
                images=prompts[index].images,
                decode_steps=generations.decode_steps / len(samples),
            )
            if self.keeps_gold and self.dataset.target_counts[sample]:
                group.gold = self.dataset.ids(sample), self.dataset.labels(sample)
                group.gold_images = self.dataset.images(sample)
            groups.append(group.with_row(self.dataset, sample))
        return groups
