"""On-policy steps: samples answers to the training prompts, rewards them, and turns them into samples to train on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.sample import Sample, Selection
from stillhouse.core.episodes.episode import episode_metrics
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.rewards.completions import CompletionGenerator, score_groups
from stillhouse.core.rewards.functions import Reward, group_advantages, logged_metrics, mean_of_known, total_rewards
from stillhouse.core.rollout.episode_rows import EpisodeLogger
from stillhouse.core.rollout.groups import PromptGroup
from stillhouse.core.training.batch_source import BatchSource, Step
from stillhouse.core.utils.device import Stopwatch
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh

STALLED_STEPS = 10  # a few steps in a row may lack an advantage by chance


@dataclass(frozen=True)
class RolloutCollector:
    """Samples and rewards the completions of the training prompts."""

    engine: RolloutEngine
    generator: CompletionGenerator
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
        """Returns a group for each of these positions in the stream of prompts. Every rank gets them all.

        `report` gets the name of each part of the work as it begins, and again after each burst of decode steps.
        """
        dataset = self.dataset
        report("sampling")
        generator = self.generator.reporting_to(lambda ids: report("sampling"))
        samples = self.order.at(positions)
        prompts = [dataset.prompt(sample) for sample in samples]
        seeds = [(self.seed, self.order.steps_before, position) for position in positions]
        generations = generator.complete(self.engine, prompts, seeds, self.samples_per_prompt)
        answers = self.generator.answers(prompts, generations)
        report("computing rewards")
        all_scores = score_groups(self.rewards, answers, steps_done, self.mesh, generations.local_prompts)
        scores = np.split(all_scores, len(prompts))

        groups = []
        decode_steps = generations.decode_steps / len(samples)
        for sample, prompt, completions, rewards in zip(samples, prompts, generations.completions, scores, strict=True):
            group = PromptGroup(prompt.ids, completions, rewards, images=prompt.images, decode_steps=decode_steps)
            if self.keeps_gold and dataset.target_counts[sample]:
                images = dataset.images(sample)
                group.gold = Sample(dataset.ids(sample), dataset.labels(sample), is_gold=True, images=images)
            groups.append(group.with_row(dataset, sample))
        return groups


@dataclass
class RolloutSteps:
    """Turns prompt groups into a step, whoever sampled them."""

    rewards: Sequence[Reward]
    temperature: float
    mask_truncated: bool
    terms: Collection[str]  # the names of the loss's terms
    needs_rows: bool  # whether the teachers here need each prompt's row
    logger: EpisodeLogger | None = None
    _steps_without_advantage: int = field(default=0, init=False)  # in a row
    _last_built: tuple[list[PromptGroup], np.ndarray] | None = field(default=None, init=False)  # with their rewards

    def build(self, groups: Sequence[PromptGroup], metrics: Metrics) -> Step:
        """Returns the completions, and then the gold samples. `metrics` are the source's own."""
        if self.needs_rows and any(group.row is None for group in groups):
            raise UserError(
                "The teachers need each prompt's row, and a rollout record's id does not say which that is. "
                "Write the prompt's position as the id, as `stillhouse actor` does"
            )
        completions = [completion for group in groups for completion in group.completions]
        lengths = np.array([len(completion.ids) for completion in completions])  # [completions], like the next four
        truncated = np.array([completion.truncated for completion in completions])
        weights = [reward.weight for reward in self.rewards]
        group_totals = [total_rewards(group.rewards, weights) for group in groups]
        advantages = np.concatenate([group_advantages(totals) for totals in group_totals])  # NaN: no reward
        in_policy_loss = ~np.isnan(advantages)
        if self.mask_truncated:
            in_policy_loss &= ~truncated

        rollouts = []
        first = 0  # the place of the group's first completion
        for group in groups:
            for rollout in group.rollouts(self.temperature):  # all of an episode's samples get its advantage
                place = first + rollout.number
                ones = np.ones(len(rollout.input_ids), np.float32)
                advantage = float(np.nan_to_num(advantages[place]))
                tensors = {"advantages": ones * advantage, "policy_mask": ones * in_policy_loss[place]}
                rollouts.append(replace(rollout, tensors={**rollout.tensors, **tensors}))
            first += len(group.completions)
        samples = Selection.of([*rollouts, *(group.gold for group in groups if group.gold)])
        self._last_built = (list(groups), np.concatenate(group_totals))

        # The terms differ in the tokens that they count.
        tokens = {"ce": lengths, "kd": lengths, "policy": lengths[in_policy_loss]}
        tokens["gold_ce"] = samples.target_counts[len(rollouts) :]
        counts = {f"{term}_tokens": int(tokens[term].sum()) for term in tokens if f"{term}_loss" in self.terms}
        metrics = counts | metrics | self._reward_metrics(groups, np.concatenate(group_totals))
        metrics["answer_length"] = float(lengths.mean())
        metrics["truncated_share"] = float(truncated.mean())
        metrics |= episode_metrics(completions)
        metrics["rollout_tokens_per_pass"] = int(lengths.sum()) / max(sum(group.decode_steps for group in groups), 1e-9)
        if "policy_loss" in self.terms:
            has_advantage = in_policy_loss & (advantages != 0)
            metrics["zero_advantage_share"] = 1 - float(has_advantage.mean())
            self._warn_if_stalled(bool(has_advantage.any()))
        return Step(samples, metrics)

    def log_episodes(self, step: int) -> None:
        """Logs the groups that were built last. It comes after their step, since a step may be tried twice."""
        if self.logger is not None and self._last_built is not None:
            self.logger.write(step, *self._last_built)
        self._last_built = None

    def _warn_if_stalled(self, has_advantage: bool) -> None:
        self._steps_without_advantage = 0 if has_advantage else self._steps_without_advantage + 1
        if self._steps_without_advantage == STALLED_STEPS:
            log.warning(
                "All advantages have been 0 for %d steps, so the rewards teach nothing: no prompt's answers differ in "
                "their reward. Check the reward functions and truncated_share, or choose easier or harder prompts",
                STALLED_STEPS,
            )

    def _reward_metrics(self, groups: Sequence[PromptGroup], totals: np.ndarray) -> Metrics:
        if not self.rewards:
            return {}
        scores = np.concatenate([group.rewards for group in groups])  # [completions, rewards]
        metrics = {"reward": mean_of_known(totals), "missing_rewards": int(np.isnan(totals).sum())}
        for index, reward in enumerate(self.rewards):
            metrics[f"reward/{reward.name}"] = mean_of_known(scores[:, index])
        return metrics


@dataclass
class ColocatedSource(BatchSource):
    """Samples each step's answers with the very weights that the step will train."""

    collector: RolloutCollector
    steps: RolloutSteps
    stopwatch: Stopwatch

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step:
        groups = self.collector.collect(self.collector.order.positions(step), steps_done=step - 1)
        self.stopwatch.lap("rollout")
        return self.steps.build(groups, logged_metrics(self.collector.rewards))

    def after_step(self, step: int) -> None:
        self.steps.log_episodes(step)

    def close(self) -> None:
        self.collector.engine.release()
