"""The functions that score a run's generated answers, and whether they fit its data."""

from dataclasses import dataclass, replace

import numpy as np

from stillhouse.core.config.schema import Config, RewardConfig
from stillhouse.core.config.validation import rewards_of
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.evaluation.text_metrics import TEXT_METRICS, TextMetric
from stillhouse.core.rewards.answering import Answerer
from stillhouse.core.rewards.functions import Answer, Reward, load_rewards
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

PROBED_SAMPLES = 50  # of each source, to see whether a metric fits the data
HELD_OUT_METRICS = ("loss", "ce_loss", "kd_loss", "token_accuracy", "perplexity", "kl")
REFERENCE_CURE = "Give the rows a response or, for plain text, set data.prompt_tokens"


@dataclass(frozen=True)
class Scoring:
    rewards: list[Reward]  # the rollouts'
    metrics: list[Reward]  # those, and then the other reward functions that evaluation reports
    text_metrics: list[TextMetric]

    @staticmethod
    def of(config: Config) -> "Scoring":
        reward_settings = rewards_of(config)
        rewards = load_rewards(reward_settings, "rollout.rewards")
        names = dict.fromkeys(config.eval.metrics)
        known = {*TEXT_METRICS, *(setting.name for setting in reward_settings)}
        other_settings = [RewardConfig(name) for name in names if name not in known]
        others = load_rewards(other_settings, "eval.metrics", list(TEXT_METRICS))
        text_metrics = [TEXT_METRICS[name](config.eval) for name in names if name in TEXT_METRICS]
        scoring = Scoring(rewards, rewards + others, text_metrics)
        for metric in others:
            if scoring.names.count(metric.name) > 1 or metric.name in HELD_OUT_METRICS:
                log.warning("eval.metrics: two metrics are called %s, and only one is reported. Rename it", metric.name)
        return scoring

    @property
    def names(self) -> list[str]:
        """Of the metrics that an evaluation reports."""
        names = ["reward"] if self.rewards else []
        names += [metric.name for metric in self.metrics]
        names += [name for metric in self.text_metrics for name in metric.names]
        return names

    def set_run_length(self, steps: int) -> None:
        """The functions read it as `trainer_state.max_steps`."""
        for metric in self.metrics:
            metric.state.max_steps = steps

    def check_fit(self, split: str, dataset: Dataset, answerer: Answerer, with_metrics: bool) -> None:
        """Scores some rows' own answers. In a mixture, a function need fit only one source."""
        answers = []
        for span in dataset.spans:
            for sample in span[:: dataset.samples_per_row][:PROBED_SAMPLES]:
                answer = answerer.answer(dataset.prompt(sample), [])
                reference = answer.columns["reference"]
                text = "" if reference is None else str(reference)
                answers.append(replace(answer, text=text, tagged_text=answer.tagged_reference or text))
        if with_metrics and self.text_metrics and not any(answer.text for answer in answers):
            raise UserError(f"eval.metrics: data.{split} has no answers to compare with. {REFERENCE_CURE}")
        for reward in self.metrics if with_metrics else self.rewards:
            for name in reward.needed_columns:
                if all(answer.columns.get(name) is None for answer in answers):
                    cure = REFERENCE_CURE if name == "reference" else f"It has {', '.join(answers[0].columns)}"
                    raise UserError(f"{reward.name} needs the column {name}, which data.{split} lacks. {cure}")
            if reward.built_in:
                _check_references(reward, split, answers)


def _check_references(reward: Reward, split: str, answers: list[Answer]) -> None:
    unscored = np.isnan(reward.score(answers, 0))
    if unscored.all() and reward.name != "exact_match":
        raise UserError(f"{reward.name} does not fit data.{split}: it finds nothing in {answers[0].text[:80]!r}")
    empty_count = sum(
        bool(is_unscored) and answer.columns["reference"] is not None
        for answer, is_unscored in zip(answers, unscored, strict=True)
    )
    if empty_count and reward.name == "exact_match":
        log.warning(
            "exact_match leaves out rows whose answer is empty: %d of the first %d of data.%s. Give them an answer",
            empty_count,
            len(answers),
            split,
        )
