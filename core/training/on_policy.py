"""Steps made of the student's own samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.model.batch import MicroBatch, joined, place
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.rollout.answering import score_groups
from stillhouse.core.rollout.groups import PromptGroup, Rollouts
from stillhouse.core.rollout.rewards import group_advantages, mean_of_known, total_rewards
from stillhouse.core.teacher.live import LiveTeacher
from stillhouse.core.training.job import Job
from stillhouse.core.training.metrics import Row
from stillhouse.core.training.objective import Counts
from stillhouse.core.training.sources import Source, Step
from stillhouse.core.training.stages import Stage
from stillhouse.kernels.head.policy import Policy, PolicyOptions
from stillhouse.kernels.head.sparse import TopK, score_rows
from stillhouse.kernels.head.vocabulary import select_passes
from stillhouse.parallel.dropout import Mode


def roll_out(decoder: Decoder, stage: Stage, positions: range, step: int) -> list[PromptGroup]:
    """Samples and rewards the prompts at these places of the stream. Every rank gets all groups."""
    inputs, config, samples = stage.inputs, stage.inputs.config, stage.order.at(positions)
    dataset, answerer = inputs.datasets["train"], inputs.answerer
    prompts = list(map(dataset.prompt, samples))
    seeds = [(config.run.seed, stage.order.steps_before, position) for position in positions]
    completions, decode_steps = answerer.complete(decoder, prompts, seeds, config.rollout.samples_per_prompt)
    pairs = list(zip(prompts, completions, strict=True))
    answers = [[answerer.answer(prompt, done.ids) for done in own] for prompt, own in pairs]
    scores = np.split(score_groups(inputs.scoring.rewards, answers, step - 1, decoder.model.mesh), len(prompts))
    groups = [PromptGroup(prompt.ids, own, rewards) for (prompt, own), rewards in zip(pairs, scores, strict=True)]
    for group, prompt, sample in zip(groups, prompts, samples, strict=True):
        group.images, group.decode_steps = prompt.images, decode_steps / len(groups)
        if config.loss.gold_ce_weight and dataset.target_counts[sample]:
            group.gold, group.gold_images = (dataset.ids(sample), dataset.labels(sample)), dataset.images(sample)
    return groups


class OnPolicySource(Source):
    """Samples with the weights that are being trained. `reference` is None if no KL term needs one."""

    def __init__(self, job: Job, stage: Stage, reference: Transformer | None) -> None:
        super().__init__(job, stage)
        self.config, self._reference = job.inputs.config, reference
        grpo = self.config.loss.grpo
        self._options = PolicyOptions(
            self.config.rollout.temperature or 1.0, grpo.kl_weight, grpo.clip, grpo.importance_cap
        )

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step | None:
        assert self.job.decoder is not None
        groups = roll_out(self.job.decoder, self.stage, self.stage.order.positions(step), step)
        self.job.stopwatch.lap("rollout")
        return self.step_of(groups, {})

    def _reference_logprobs(self, batches: list[MicroBatch]) -> list[Tensor | None]:
        model, found = self._reference, list[Tensor | None]()
        if model is None:
            return [None] * len(batches)

        def keep(batch: MicroBatch, hidden: Tensor) -> None:
            settings = 1, self._options.temperature, select_passes("auto", hidden)
            found.append(score_rows(hidden, model.vocab(), *settings, batch.labels)[1])

        forward_only(model, [replace(b, pack=replace(b.pack, mode=Mode(adapters=False))) for b in batches], keep)
        self.job.stopwatch.lap("reference")
        return found

    def _reward_metrics(self, groups: Sequence[PromptGroup], totals: np.ndarray) -> Row:
        scores, rewards = np.concatenate([group.rewards for group in groups]), self.job.inputs.scoring.rewards
        row = {"reward": mean_of_known(totals), "missing_rewards": int(np.isnan(totals).sum())} if rewards else {}
        return row | {f"reward/{reward.name}": mean_of_known(scores[:, index]) for index, reward in enumerate(rewards)}

    def step_of(self, groups: Sequence[PromptGroup], metrics: Row) -> Step:
        job, loss, mesh, rollouts = self.job, self.config.loss, self.job.model.mesh, Rollouts(groups)
        lengths = rollouts.target_counts[rollouts.sampled]
        truncated = np.array([c.truncated for c in rollouts.completions])
        totals = [total_rewards(g.rewards, [reward.weight for reward in job.inputs.scoring.rewards]) for g in groups]
        advantages = np.concatenate(list(map(group_advantages, totals)))
        counted = ~np.isnan(advantages) & ~(truncated & loss.grpo.mask_truncated)
        batches, gold = (job.planner.micro_batches(rollouts, part) for part in (rollouts.sampled, rollouts.gold))
        job.stopwatch.lap("data")
        if isinstance(job.teacher, LiveTeacher):
            job.teacher.score(rollouts, rollouts.sampled, batches)
            job.stopwatch.lap("teacher")
        references = self._reference_logprobs(batches)

        # A row for each sampled token of the step.
        columns = {name: np.concatenate([group.teacher[name] for group in groups]) for name in groups[0].teacher}
        columns |= {"sampler": np.concatenate([completion.logprobs for completion in rollouts.completions])}
        columns |= {"advantages": np.nan_to_num(advantages).repeat(lengths), "counted": counted.repeat(lengths)}
        ends, unbiased = lengths.cumsum(), (loss.divergence, loss.tail) == ("reverse_kl", "bucket")
        for batch, reference in zip(batches, references, strict=True) if mesh.is_last_stage else ():
            rows = joined(np.arange(ends[sample] - lengths[sample], ends[sample]) for sample in batch.samples)
            own = {n: place(v[rows], mesh, torch.long if n == "ids" else torch.float32) for n, v in columns.items()}
            if "ids" in own:
                batch.teacher_top = TopK(own["ids"], own["logprobs"], own["tail_logprob"])
            teacher = own.get("label_logprobs", batch.teacher_logprobs) if unbiased else None
            batch.policy = Policy(self._options, own["sampler"], own["advantages"], own["counted"], reference, teacher)

        metrics = metrics | self._reward_metrics(groups, np.concatenate(totals))
        metrics |= {"answer_length": float(lengths.mean()), "truncated_share": float(truncated.mean())}
        metrics |= {"rollout_tokens_per_pass": int(ends[-1]) / max(sum(group.decode_steps for group in groups), 1e-9)}
        counts = Counts(int(ends[-1]), int(lengths[counted].sum()), int(rollouts.target_counts[len(lengths) :].sum()))
        flops = job.flops(rollouts, rollouts.sampled) + job.flops(rollouts, rollouts.gold, with_teacher=False)
        return Step(batches + gold, int(rollouts.lengths.sum()), flops, counts, metrics)
