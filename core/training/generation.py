"""Evaluation by generating: one answer for each prompt, which every metric then scores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillhouse.core.config.schema import Config, RewardConfig
from stillhouse.core.config.validation import rewards_of
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows import text_of
from stillhouse.core.errors import UserError, on_main_rank
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.rollout.answering import Answerer, score_groups
from stillhouse.core.rollout.rewards import Answer, Reward, load_rewards, mean_of_known, total_rewards
from stillhouse.core.training.evaluation import groups_of
from stillhouse.core.training.text_metrics import TEXT_METRICS, TextMetric

SHOWN_SAMPLES = 2
PROBED_SAMPLES = 50  # of each source, to see whether a metric fits the data


@dataclass(frozen=True)
class Scoring:
    rewards: list[Reward]  # the rollouts'
    metrics: list[Reward]  # those, and the other reward functions that evaluation reports
    text_metrics: list[TextMetric]

    @staticmethod
    def of(config: Config) -> "Scoring":
        settings, names = rewards_of(config), dict.fromkeys(config.eval.metrics)
        rewards, known = load_rewards(settings, "rollout.rewards"), {*TEXT_METRICS, *(s.name for s in settings)}
        more = load_rewards(
            [RewardConfig(name) for name in names if name not in known], "eval.metrics", [*TEXT_METRICS]
        )
        return Scoring(rewards, rewards + more, [TEXT_METRICS[n](config.eval) for n in names if n in TEXT_METRICS])

    @property
    def names(self) -> list[str]:
        texts = (name for metric in self.text_metrics for name in metric.names)
        return [*["reward"] * bool(self.rewards), *(metric.name for metric in self.metrics), *texts]

    def check_fit(self, split: str, dataset: Dataset, answerer: Answerer, with_metrics: bool) -> None:
        """Scores some rows' own answers. In a mixture, a function need fit only one source."""
        prompts = (dataset.prompt(index) for span in dataset.spans for index in span[:PROBED_SAMPLES])
        rows = [answerer.answer(prompt, []) for prompt in prompts]
        rows = [replace(row, text=str(row.columns["reference"] or "")) for row in rows]
        if with_metrics and self.text_metrics and not any(row.text for row in rows):
            raise UserError(f"eval.metrics: data.{split} has no answers to compare with. {REFERENCE_CURE}")
        for reward in self.metrics if with_metrics else self.rewards:
            for name in reward.needed_columns:
                if all(row.columns.get(name) is None for row in rows):
                    cure = REFERENCE_CURE if name == "reference" else f"It has {', '.join(rows[0].columns)}"
                    raise UserError(f"{reward.name} needs the column {name}, which data.{split} lacks. {cure}")
            if reward.built_in and np.isnan(reward.score(rows, 0)).all():
                raise UserError(f"{reward.name} does not fit data.{split}: it finds nothing in {rows[0].text[:80]!r}")


REFERENCE_CURE = "Give the rows a response or, for plain text, set data.prompt_tokens"


def _text_figures(metrics: list[TextMetric], answers: list[Answer]) -> dict[str, float]:
    known = [answer for answer in answers if answer.columns["reference"] is not None]
    sides = [answer.text for answer in known], [str(answer.columns["reference"]) for answer in known]
    return {name: value for m in metrics if known for name, value in zip(m.names, m.score(*sides), strict=True)}


def _shown_samples(config: Config) -> int:
    return SHOWN_SAMPLES if config.eval.show_samples is None else config.eval.show_samples


def samples_to_answer(dataset: Dataset, config: Config, scoring: Scoring) -> list[list[int]]:
    """By source. With nothing to score them, only those that are shown."""
    most = config.eval.max_samples if scoring.names else _shown_samples(config)
    return [[i for i in span if dataset.prompt_lengths[i] < config.model.max_seq_len][:most] for span in dataset.spans]


def evaluate_answers(
    decoder: Decoder, split: str, dataset: Dataset, config: Config, answerer: Answerer, scoring: Scoring, step: int
) -> dict[str, Any]:
    settings = config.eval
    mesh = decoder.model.mesh
    sampling = answerer.sampling
    sampling = replace(
        sampling, params=replace(sampling.params, temperature=settings.temperature), adapters=settings.adapters
    )
    answerer = replace(answerer, sampling=sampling, max_new_tokens=settings.max_new_tokens or answerer.max_new_tokens)
    shown = _shown_samples(config)
    fitting = samples_to_answer(dataset, config, scoring)
    samples, owners = [i for own in fitting for i in own], np.repeat(range(len(fitting)), list(map(len, fitting)))
    prompts = list(map(dataset.prompt, samples))
    completions, _ = answerer.complete(decoder, prompts, [(config.run.seed, sample) for sample in samples], 1)
    answers = [answerer.answer(prompt, own[0].ids) for prompt, own in zip(prompts, completions, strict=True)]
    scores = score_groups(scoring.metrics, [[answer] for answer in answers], step, mesh)

    def summarize() -> dict[str, Any]:
        row: dict[str, Any] = {}
        for suffix, parts in groups_of(dataset).items():
            own = np.flatnonzero(np.isin(owners, parts))
            figures = {metric.name: mean_of_known(scores[own, i]) for i, metric in enumerate(scoring.metrics)}
            if weights := [reward.weight for reward in scoring.rewards]:
                figures["reward"] = mean_of_known(total_rewards(scores[own, : len(weights)], weights))
            figures |= _text_figures(scoring.text_metrics, [answers[index] for index in own])
            row |= {f"{split}_{name}{suffix}": value for name, value in figures.items()}
        picks = [answers[index] for part in range(len(fitting)) for index in np.flatnonzero(owners == part)[:shown]]
        examples = [
            {"prompt": a.prompt if isinstance(a.prompt, str) else text_of(a.prompt[-1]), "answer": a.text}
            | {"reference": a.columns["reference"]}
            for a in picks
        ]
        return row | ({f"{split}_samples": examples} if examples else {})

    return on_main_rank(mesh.host, summarize)
