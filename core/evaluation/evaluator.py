"""Evaluates a split by its held-out loss and by generated answers, and says which evaluation is a run's best."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stillhouse.core.config.schema import Config, EvalConfig
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import text_of
from stillhouse.core.data.sample import Selection
from stillhouse.core.episodes.episode import episode_metrics
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.rollout_engine import Completion, RolloutEngine
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.objectives.interface import LossSums, Term
from stillhouse.core.objectives.objective import metric_names
from stillhouse.core.objectives.step_loss import Loss, StepLoss
from stillhouse.core.rewards.completions import CompletionGenerator, score_groups
from stillhouse.core.rewards.functions import Answer, logged_metrics, mean_of_known
from stillhouse.core.utils.errors import on_main_rank
from stillhouse.core.utils.logging import log
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.mesh import Mesh

COMPARISON_METRICS = ("kl", "acceptance", "topk_overlap")
MAX_EXPONENT = 700  # math.exp overflows soon after
SHOWN_SAMPLES = 2
FALLING_METRICS = re.compile(
    r"val_(\w*loss|kl|perplexity|truncated_share|episode_failed_calls|episode_end/(?!answer)\w+)(/|$)"
)


def parts_by_suffix(dataset: Dataset) -> dict[str, list[int]]:
    """Returns the parts that a metric covers, by its name's suffix: all together and, if several, each alone."""
    suffixes = {"": list(range(len(dataset.parts)))}
    if len(dataset.parts) > 1:
        suffixes |= {f"/{part.source.name}": [index] for index, part in enumerate(dataset.parts)}
    return suffixes


def held_out_metric_names(terms: Sequence[Term], compares_with_teacher: bool) -> list[str]:
    names = ["loss", "ce_loss", "perplexity", *metric_names(terms)]
    if compares_with_teacher:
        names.extend(COMPARISON_METRICS)
    return list(dict.fromkeys(names))


def held_out_metrics(
    dataset: Dataset, loss: Loss, measure: Callable[[Selection, Loss], StepLoss], batch_size: int
) -> Metrics:
    """Returns the means of `loss` over a split's target tokens. `measure` is the engine's forward pass."""
    sums_by_part: list[list[LossSums]] = []
    for span in dataset.spans:
        scored = [sample for sample in span if dataset.target_counts[sample]]  # prompts without answers are not
        batches = (scored[start : start + batch_size] for start in range(0, len(scored), batch_size))
        sums_by_part.append([measure(Selection(dataset, batch), loss).reduce() for batch in batches])

    by_teacher = {name for term in loss.objective.terms for pair in term.shares.items() for name in pair}
    row: Metrics = {}
    for suffix, parts in parts_by_suffix(dataset).items():
        sums = [batch for part in parts for batch in sums_by_part[part]]
        if not sums:
            continue
        metrics = loss.metrics(LossSums.joined(sums))
        if "kd_loss" not in metric_names(loss.objective.terms):  # a step reports 0, which here would pass for a score
            del metrics["kd_loss"]
        metrics["perplexity"] = math.exp(min(metrics["ce_loss"], MAX_EXPONENT))
        if suffix:  # a teacher's own metrics are not divided again by source
            metrics = {name: value for name, value in metrics.items() if name not in by_teacher}
        row |= {name + suffix: value for name, value in metrics.items()}
    return row


def _shown_samples(settings: EvalConfig) -> int:
    return SHOWN_SAMPLES if settings.show_samples is None else settings.show_samples


def samples_to_answer(dataset: Dataset, settings: EvalConfig, scoring: Scoring, max_length: int) -> list[list[int]]:
    """Returns the samples to generate for, by source. Without a metric, those are only the ones that are shown."""
    most = settings.max_samples if scoring.names else _shown_samples(settings)
    by_source = []
    for span in dataset.spans:
        fitting = [sample for sample in dataset.first_samples(span) if dataset.prompt_lengths[sample] < max_length]
        by_source.append(fitting[:most])
    return by_source


class ScoredAnswers(NamedTuple):
    """An answer to each of a split's prompts. Every rank has the same."""

    by_source: list[list[int]]  # the samples that were answered
    completions: list[Completion]
    answers: list[Answer]
    scores: np.ndarray  # [answers, reward functions]


def answer_and_score(
    dataset: Dataset,
    engine: RolloutEngine,
    rollouts: CompletionGenerator,
    scoring: Scoring,
    config: Config,
    step: int,
    mesh: Mesh,
) -> ScoredAnswers:
    """Generates one answer for each prompt, and scores it. It samples as `rollouts` does, but for `eval`'s own keys."""
    settings = config.eval
    params = replace(rollouts.sampling.params, temperature=settings.temperature)
    sampling = replace(rollouts.sampling, params=params, mode=ForwardMode(adapters=settings.adapters))
    generator = replace(rollouts, sampling=sampling, max_new_tokens=settings.max_new_tokens or rollouts.max_new_tokens)

    by_source = samples_to_answer(dataset, settings, scoring, generator.max_length)
    samples = [sample for source_samples in by_source for sample in source_samples]
    prompts = [dataset.prompt(sample) for sample in samples]
    seeds = [(config.run.seed, sample) for sample in samples]
    generations = generator.complete(engine, prompts, seeds, samples=1)
    completions = [completion for (completion,) in generations.completions]
    if scoring.names and completions and all(completion.truncated for completion in completions):
        log.warning(
            "Every answer of this evaluation was cut before its end, so the metrics score unfinished answers. "
            "Raise eval.max_new_tokens (%d) or model.max_seq_len",
            generator.max_new_tokens,
        )
    groups = generator.answers(prompts, generations)
    scores = score_groups(scoring.metrics, groups, step, mesh, generations.local_prompts)
    return ScoredAnswers(by_source, completions, [answer for (answer,) in groups], scores)


def generation_metrics(
    dataset: Dataset, scored: ScoredAnswers, scoring: Scoring, settings: EvalConfig, mesh: Mesh
) -> Metrics:
    """Returns the metrics of a split's answers, and those answers that are shown."""
    by_source, completions, answers, scores = scored
    sources = np.repeat(range(len(by_source)), [len(source_samples) for source_samples in by_source])
    truncated = np.array([completion.truncated for completion in completions], float)  # [answers]

    def summarize() -> Metrics:
        row: Metrics = {}
        for suffix, parts in parts_by_suffix(dataset).items():
            members = np.flatnonzero(np.isin(sources, parts))
            by_answer = scoring.by_answer([answers[index] for index in members], scores[members])
            metrics = {name: metric.value for name, metric in by_answer.items()}
            metrics["truncated_share"] = mean_of_known(truncated[members])
            metrics |= episode_metrics([completions[index] for index in members])
            row |= {name + suffix: value for name, value in metrics.items()}
        row |= logged_metrics(scoring.metrics)
        shown = _shown_samples(settings)
        picks = [index for source in range(len(by_source)) for index in np.flatnonzero(sources == source)[:shown]]
        if picks:
            row["samples"] = [_example(answers, index, scoring) for index in picks]
        return row

    # A text metric may load a model of its own, so only one rank computes them.
    return on_main_rank(mesh.host, summarize)


def question_of(answer: Answer) -> str:
    """Returns the text that an answer follows: its prompt or, of a chat, the last message."""
    return answer.prompt if isinstance(answer.prompt, str) else text_of(answer.prompt[-1])


def _example(answers: list[Answer], index: int, scoring: Scoring) -> dict[str, Any]:
    """Returns a row of the table of samples, with the columns that the functions gave `log_extra`."""
    answer = answers[index]
    example = {"prompt": question_of(answer), "answer": answer.text, "reference": answer.columns["reference"]}
    for metric in scoring.metrics:
        extras = metric.notes.extras
        for name in dict.fromkeys(name for extra in extras for name in extra):
            example[f"{metric.name}/{name}" if name in example else name] = extras[index].get(name)
    return example


@dataclass(frozen=True)
class BestMetric:
    """Names the metric that decides which evaluation is the best."""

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
