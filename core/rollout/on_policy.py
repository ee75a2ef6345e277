"""Steps made of the student's own samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from stillhouse.core.data.order import SampleOrder
from stillhouse.core.inference.groups import PromptGroup, Rollouts
from stillhouse.core.model.batch import place
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.preparation import Preparer, training_modes
from stillhouse.core.rewards.functions import Reward, group_advantages, logged_metrics, mean_of_known, total_rewards
from stillhouse.core.rollout.collector import RolloutCollector
from stillhouse.core.training.batch_source import BatchSource, Step, StepFlops
from stillhouse.core.utils.device import Stopwatch
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class RolloutSteps:
    """Turns prompt groups into a step, whoever sampled them."""

    preparer: Preparer  # for the completions
    gold_preparer: Preparer  # for the rows' own answers, which no teacher or reference scores
    rewards: Sequence[Reward]
    mask_truncated: bool
    count_metrics: dict[str, str]  # for each term in use: the metric that reports its tokens, and the field of `Counts`
    flops: StepFlops
    mesh: Mesh
    seed: int

    def build(self, groups: Sequence[PromptGroup], step: int, metrics: Metrics) -> Step:
        """Every rank gives all the groups. `metrics` are the source's own."""
        rollouts = Rollouts(groups)
        lengths = rollouts.target_counts[rollouts.sampled]  # [completions], like the next four
        truncated = np.array([completion.truncated for completion in rollouts.completions])
        weights = [reward.weight for reward in self.rewards]
        group_totals = [total_rewards(group.rewards, weights) for group in groups]
        advantages = np.concatenate([group_advantages(totals) for totals in group_totals])  # NaN: no reward
        in_policy_loss = ~np.isnan(advantages)
        if self.mask_truncated:
            in_policy_loss &= ~truncated

        modes = training_modes(self.seed, step, self.mesh.dp.index)
        sampled = self.preparer.prepare(rollouts, rollouts.sampled, modes)
        gold_modes = training_modes(self.seed, step, self.mesh.dp.index, first=len(sampled.batches))
        gold = self.gold_preparer.prepare(rollouts, rollouts.gold, gold_modes)
        columns = {  # a row for each sampled token of the step
            "sampler_logprobs": np.concatenate([completion.logprobs for completion in rollouts.completions]),
            "advantages": np.nan_to_num(advantages).repeat(lengths),
            "policy_mask": in_policy_loss.repeat(lengths),
        }
        batches = [self._with_columns(batch, rollouts, columns) for batch in sampled.batches]
        batches += [replace(batch, is_gold=True) for batch in gold.batches]
        counts = Counts(
            targets=sampled.counts.targets,
            policy_tokens=int(lengths[in_policy_loss].sum()),
            gold_tokens=gold.counts.targets,
        )

        decode_steps = sum(group.decode_steps for group in groups)
        metrics = {name: getattr(counts, count) for name, count in self.count_metrics.items()} | metrics
        metrics |= self._reward_metrics(groups, np.concatenate(group_totals))
        metrics["answer_length"] = float(lengths.mean())
        metrics["truncated_share"] = float(truncated.mean())
        metrics["rollout_tokens_per_pass"] = counts.targets / max(decode_steps, 1e-9)
        flops = self.flops.count(rollouts, rollouts.sampled)
        flops += self.flops.count(rollouts, rollouts.gold, with_teacher=False)
        return Step(batches, counts, int(rollouts.lengths.sum()), flops, metrics)

    def _with_columns(self, batch: LossBatch, rollouts: Rollouts, columns: dict[str, np.ndarray]) -> LossBatch:
        if not self.mesh.is_last_stage:
            return batch
        rows = rollouts.token_rows(batch.batch.samples)
        tensors = {name: place(column[rows], self.mesh, torch.float32) for name, column in columns.items()}
        return batch.with_tensors(**tensors)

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
        return self.steps.build(groups, step, logged_metrics(self.collector.rewards))
