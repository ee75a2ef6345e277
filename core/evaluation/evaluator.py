"""Evaluates a split by its held-out loss and by generated answers, and says which evaluation is a run's best."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillhouse.core.config.schema import EvalConfig
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import text_of
from stillhouse.core.data.sample import Selection
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.objectives.interface import LossSums, Term
from stillhouse.core.objectives.objective import metric_names
from stillhouse.core.objectives.step_loss import Loss, StepLoss
from stillhouse.core.rewards.completions import CompletionGenerator, score_groups
from stillhouse.core.rewards.functions import Answer, logged_metrics, mean_of_known, total_rewards
from stillhouse.core.utils.errors import on_main_rank
from stillhouse.parallel.mesh import Mesh

COMPARISON_METRICS = ("kl", "topk_overlap")
MAX_EXPONENT = 700  # math.exp overflows soon after

SHOWN_SAMPLES = 2

FALLING_METRICS = re.compile(r"val_(\w*loss|kl|perplexity)(/|$)")


def parts_by_suffix(dataset: Dataset) -> dict[str, list[int]]:
    """Returns the parts that a metric covers, by its name's suffix: all together and, if several, each alone."""
    suffixes = {"": list(range(len(dataset.parts)))}
    if len(dataset.parts) > 1:
        suffixes |= {f"/{part.source.name}": [index] for index, part in enumerate(dataset.parts)}
    return suffixes


def held_out_metric_names(terms: Sequence[Term], compares_with_teacher: bool) -> list[str]:
    names = ["loss", "ce_loss", "kd_loss", "perplexity", *metric_names(terms)]
    if compares_with_teacher:
        names.extend(COMPARISON_METRICS)
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class HeldOutLoss:
    """Takes a loss over a whole split, through the engine's forward pass."""

    loss: Loss
    measure: Callable[[Selection, Loss], StepLoss]
    batch_size: int  # how many samples are scored together

    def run(self, split: str, dataset: Dataset) -> dict[str, float]:
        """Returns the means over the split's target tokens. Prompts without answers have none."""
        sums_by_part = [self._batch_sums(dataset, span) for span in dataset.spans]
        by_teacher = {name for term in self.loss.objective.terms for pair in term.shares.items() for name in pair}
        row: dict[str, float] = {}
        for suffix, parts in parts_by_suffix(dataset).items():
            sums = [batch for part in parts for batch in sums_by_part[part]]
            if not sums:
                continue
            metrics = self.loss.metrics(LossSums.joined(sums))
            metrics["perplexity"] = math.exp(min(metrics["ce_loss"], MAX_EXPONENT))
            if suffix:  # a teacher's own metrics are not divided again by source
                metrics = {name: value for name, value in metrics.items() if name not in by_teacher}
            row |= {f"{split}_{name}{suffix}": value for name, value in metrics.items()}
        return row

    def _batch_sums(self, dataset: Dataset, span: range) -> list[LossSums]:
        scored = [sample for sample in span if dataset.target_counts[sample]]
        batches = (scored[start : start + self.batch_size] for start in range(0, len(scored), self.batch_size))
        return [self.measure(Selection(dataset, batch), self.loss).reduce() for batch in batches]


def _shown_samples(settings: EvalConfig) -> int:
    return SHOWN_SAMPLES if settings.show_samples is None else settings.show_samples


def samples_to_answer(dataset: Dataset, settings: EvalConfig, scoring: Scoring, max_length: int) -> list[list[int]]:
    """Returns the samples to generate for, by source. Without a metric, those are only the ones that are shown."""
    most = settings.max_samples if scoring.names else _shown_samples(settings)
    by_source = []
    for span in dataset.spans:
        fitting = [sample for sample in span[:: dataset.samples_per_row] if dataset.prompt_lengths[sample] < max_length]
        by_source.append(fitting[:most])
    return by_source


def evaluation_generator(rollouts: CompletionGenerator, settings: EvalConfig) -> CompletionGenerator:
    """Returns the rollouts' generator, with the sampling keys that `eval` overrides."""
    params = replace(rollouts.sampling.params, temperature=settings.temperature)
    sampling = replace(rollouts.sampling, params=params, adapters=settings.adapters)
    return replace(rollouts, sampling=sampling, max_new_tokens=settings.max_new_tokens or rollouts.max_new_tokens)


@dataclass(frozen=True)
class GenerationMetrics:
    """Generates one answer for each prompt, which every metric then scores."""

    engine: RolloutEngine
    generator: CompletionGenerator
    scoring: Scoring
    settings: EvalConfig
    mesh: Mesh
    seed: int

    def run(self, split: str, dataset: Dataset, step: int) -> Metrics:
        by_source = samples_to_answer(dataset, self.settings, self.scoring, self.generator.max_length)
        samples = [sample for source_samples in by_source for sample in source_samples]
        sources = np.repeat(range(len(by_source)), [len(source_samples) for source_samples in by_source])
        prompts = [dataset.prompt(sample) for sample in samples]
        seeds = [(self.seed, sample) for sample in samples]
        generations = self.generator.complete(self.engine, prompts, seeds, samples=1)
        answers = [
            self.generator.answer(prompt, completion.ids)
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
        """Returns a row of the table of samples, with the columns that the functions gave `log_extra`."""
        answer = answers[index]
        prompt = answer.prompt if isinstance(answer.prompt, str) else text_of(answer.prompt[-1])
        example = {"prompt": prompt, "answer": answer.text, "reference": answer.columns["reference"]}
        for metric in self.scoring.metrics:
            extras = metric.notes.extras
            for name in dict.fromkeys(name for extra in extras for name in extra):
                example[f"{metric.name}/{name}" if name in example else name] = extras[index].get(name)
        return example

    def _metrics(self, answers: list[Answer], scores: np.ndarray) -> dict[str, float]:
        """Returns the means of `scores`, `[answers, metrics]`, and the text metrics."""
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


@dataclass(frozen=True)
class Evaluator:
    datasets: Mapping[str, Dataset]  # `val` and `test`, where the run has them
    held_out: HeldOutLoss
    generation: GenerationMetrics | None
    generated_splits: Collection[str]

    def run(self, split: str, step: int = 0) -> Metrics:
        """Returns a split's metrics. All ranks must call it together, and all get the same."""
        dataset = self.datasets[split]
        metrics: Metrics = self.held_out.run(split, dataset)
        if self.generation is not None and split in self.generated_splits:
            metrics |= self.generation.run(split, dataset, step)
        return metrics


@dataclass(frozen=True)
class BestMetric:
    name: str
    lower_is_better: bool

    @staticmethod
    def of(settings: EvalConfig) -> "BestMetric | None":
        if settings.best_metric is None:
            return None
        if settings.best_mode == "auto":
            return BestMetric(settings.best_metric, bool(FALLING_METRICS.match(settings.best_metric)))
        return BestMetric(settings.best_metric, settings.best_mode == "min")

    def improves(self, metrics: Metrics, best_value: float | None) -> bool:
        value = metrics.get(self.name, math.nan)
        if not math.isfinite(value):
            return False
        if best_value is None:
            return True
        return value < best_value if self.lower_is_better else value > best_value
