"""Evaluation by generating: one answer for each prompt, which every metric then scores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillhouse.core.config.schema import EvalConfig
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.kinds import text_of
from stillhouse.core.evaluation.held_out import parts_by_suffix
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.rewards.answering import Answerer, score_groups
from stillhouse.core.rewards.functions import Answer, logged_metrics, mean_of_known, total_rewards
from stillhouse.core.utils.errors import on_main_rank
from stillhouse.parallel.mesh import Mesh

SHOWN_SAMPLES = 2


def _shown_samples(settings: EvalConfig) -> int:
    return SHOWN_SAMPLES if settings.show_samples is None else settings.show_samples


def samples_to_answer(dataset: Dataset, settings: EvalConfig, scoring: Scoring, max_length: int) -> list[list[int]]:
    """By source. With nothing to score them, only those that are shown."""
    most = settings.max_samples if scoring.names else _shown_samples(settings)
    by_source = []
    for span in dataset.spans:
        fitting = [sample for sample in span[:: dataset.samples_per_row] if dataset.prompt_lengths[sample] < max_length]
        by_source.append(fitting[:most])
    return by_source


def evaluation_answerer(rollouts: Answerer, settings: EvalConfig) -> Answerer:
    """The rollouts' own, but for the keys that `eval` has too."""
    params = replace(rollouts.sampling.params, temperature=settings.temperature)
    sampling = replace(rollouts.sampling, params=params, adapters=settings.adapters)
    return replace(rollouts, sampling=sampling, max_new_tokens=settings.max_new_tokens or rollouts.max_new_tokens)


@dataclass(frozen=True)
class GenerationMetrics:
    engine: RolloutEngine
    answerer: Answerer
    scoring: Scoring
    settings: EvalConfig
    mesh: Mesh
    seed: int

    def run(self, split: str, dataset: Dataset, step: int) -> Metrics:
        by_source = samples_to_answer(dataset, self.settings, self.scoring, self.answerer.max_length)
        samples = [sample for source_samples in by_source for sample in source_samples]
        sources = np.repeat(range(len(by_source)), [len(source_samples) for source_samples in by_source])
        prompts = [dataset.prompt(sample) for sample in samples]
        seeds = [(self.seed, sample) for sample in samples]
        generations = self.answerer.complete(self.engine, prompts, seeds, samples=1)
        answers = [
            self.answerer.answer(prompt, completion.ids)
            for prompt, (completion,) in zip(prompts, generations.completions, strict=True)
        ]
        scores = score_groups(self.scoring.metrics, [[answer] for answer in answers], step, self.mesh)

        def summarize() -> Metrics:
            row: Metrics = {}
            for suffix, parts in parts_by_suffix(dataset).items():
                members = np.flatnonzero(np.isin(sources, parts))
                metrics = self._metrics([answers[index] for index in members], scores[members])
                row |= {f"{split}_{name}{suffix}": value for name, value in metrics.items()}
            row |= {f"{split}_{name}": value for name, value in logged_metrics(self.scoring.metrics).items()}
            shown = _shown_samples(self.settings)
            picks = [index for source in range(len(by_source)) for index in np.flatnonzero(sources == source)[:shown]]
            if picks:
                row[f"{split}_samples"] = [self._example(answers, index) for index in picks]
            return row

        # A text metric may load a model of its own, so only one rank computes them.
        return on_main_rank(self.mesh.host, summarize)

    def _example(self, answers: list[Answer], index: int) -> dict[str, Any]:
        """A row of the table of samples, with the columns that the functions gave `log_extra`."""
        answer = answers[index]
        prompt = answer.prompt if isinstance(answer.prompt, str) else text_of(answer.prompt[-1])
        example = {"prompt": prompt, "answer": answer.text, "reference": answer.columns["reference"]}
        for metric in self.scoring.metrics:
            for name, values in metric.notes.columns.items():
                example[f"{metric.name}/{name}" if name in example else name] = values[index]
        return example

    def _metrics(self, answers: list[Answer], scores: np.ndarray) -> dict[str, float]:
        """`scores` is `[answers, metrics]`."""
        scoring = self.scoring
        metrics = {metric.name: mean_of_known(scores[:, index]) for index, metric in enumerate(scoring.metrics)}
        if scoring.rewards:
            weights = [reward.weight for reward in scoring.rewards]
            metrics["reward"] = mean_of_known(total_rewards(scores[:, : len(weights)], weights))
        with_reference = [answer for answer in answers if answer.columns["reference"] is not None]
        if with_reference:
            texts = [answer.text for answer in with_reference]
            references = [str(answer.columns["reference"]) for answer in with_reference]
            for metric in scoring.text_metrics:
                metrics.update(zip(metric.names, metric.score(texts, references), strict=True))
        return metrics
