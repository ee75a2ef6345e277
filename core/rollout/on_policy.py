"""Steps made of the student's own samples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.sample import Sample, Selection
from stillhouse.core.inference.groups import PromptGroup
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.rewards.functions import Reward, group_advantages, logged_metrics, mean_of_known, total_rewards
from stillhouse.core.rollout.collector import RolloutCollector
from stillhouse.core.training.batch_source import BatchSource, Step
from stillhouse.core.utils.device import Stopwatch
from stillhouse.core.utils.errors import UserError


@dataclass(frozen=True)
class RolloutSteps:
    """Turns prompt groups into a step, whoever sampled them."""

    rewards: Sequence[Reward]
    temperature: float
    mask_truncated: bool
    terms: Collection[str]  # the names of the loss's terms
    needs_rows: bool  # whether the teachers here need each prompt's row

    def build(self, groups: Sequence[PromptGroup], metrics: Metrics) -> Step:
        """Returns the completions, and then the gold samples. `metrics` are the source's own."""
        if self.needs_rows and any(group.row is None for group in groups):
            raise UserError(
                "The teachers need each prompt's row, and a rollout record's id does not say which that is. "
                "Write the prompt's position as the id, as `stillhouse actor` does"
            )
        rollouts = [rollout for group in groups for rollout in group.rollouts(self.temperature)]
        gold = [Sample(*group.gold, is_gold=True, images=group.gold_images) for group in groups if group.gold]
        samples = Selection.of([*rollouts, *gold])

        lengths = samples.target_counts[: len(rollouts)]  # [completions], like the next four
        truncated = np.array([rollout.truncated for rollout in rollouts])
        weights = [reward.weight for reward in self.rewards]
        group_totals = [total_rewards(group.rewards, weights) for group in groups]
        advantages = np.concatenate([group_advantages(totals) for totals in group_totals])  # NaN: no reward
        in_policy_loss = ~np.isnan(advantages)
        if self.mask_truncated:
            in_policy_loss &= ~truncated
        for rollout, advantage, counts in zip(rollouts, np.nan_to_num(advantages), in_policy_loss, strict=True):
            ones = np.ones(len(rollout.input_ids), np.float32)
            rollout.tensors = {**rollout.tensors, "advantages": ones * float(advantage), "policy_mask": ones * counts}

        # The terms differ in the tokens that they count.
        tokens = {"ce": lengths, "kd": lengths, "policy": lengths[in_policy_loss]}
        tokens["gold_ce"] = samples.target_counts[len(rollouts) :]
        metrics = {
            f"{term}_tokens": int(tokens[term].sum()) for term in tokens if f"{term}_loss" in self.terms
        } | metrics
        metrics |= self._reward_metrics(groups, np.concatenate(group_totals))
        metrics["answer_length"] = float(lengths.mean())
        metrics["truncated_share"] = float(truncated.mean())
        metrics["rollout_tokens_per_pass"] = int(lengths.sum()) / max(sum(group.decode_steps for group in groups), 1e-9)
        return Step(samples, metrics)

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
    order: SampleOrder
    steps: RolloutSteps
    stopwatch: Stopwatch

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step:
        groups = self.collector.collect(self.order.positions(step), steps_done=step - 1)
        self.stopwatch.lap("rollout")
        return self.steps.build(groups, logged_metrics(self.collector.rewards))
