"""The functions that score a run's generated answers: its rewards, and ROUGE, BLEU and BERTScore."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.config.schema import Config, EvalConfig, RewardConfig
from stillhouse.core.config.validation import rewards_of
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.evaluation.row_metrics import RowMetric
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.rewards.functions import (
    ENVIRONMENTS,
    Answer,
    EnvironmentReward,
    Reward,
    load_rewards,
    total_rewards,
)
from stillhouse.core.utils.errors import UserError, import_extra
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.user_code import arguments_of

ROUGES = ("rouge1", "rouge2", "rougeL")

PROBED_SAMPLES = 50  # of each source, to see whether a metric fits the data
HELD_OUT_METRICS = ("loss", "ce_loss", "kd_loss", "token_accuracy", "perplexity", "kl", "acceptance", "truncated_share")
REFERENCE_FIX = "Give the rows a response or, for plain text, set data.prompt_tokens"


@dataclass(frozen=True)
class TextMetric:
    """Scores answers against their references."""

    names: tuple[str, ...]
    score: Callable[[list[str], list[str]], list[RowMetric]]  # from answers and references, one for each name


def _rouge(settings: EvalConfig) -> TextMetric:
    """Scores the mean F-measures of ROUGE-1, ROUGE-2 and ROUGE-L (Lin, 2004)."""
    rouge_scorer = import_extra("rouge_score.rouge_scorer", "rouge-score", "eval.metrics=rouge")
    scorer = rouge_scorer.RougeScorer(ROUGES)

    def score(answers: list[str], references: list[str]) -> list[RowMetric]:
        pairs = zip(answers, references, strict=True)
        scores = [scorer.score(target=reference, prediction=answer) for answer, reference in pairs]
        return [RowMetric.mean_of(np.array([of_pair[name].fmeasure for of_pair in scores], float)) for name in ROUGES]

    return TextMetric(ROUGES, score)


def _bleu(settings: EvalConfig) -> TextMetric:
    """Scores corpus BLEU (Papineni et al., 2002), as sacreBLEU computes it (Post, 2018, arXiv:1804.08771)."""
    bleu = import_extra("sacrebleu", "sacrebleu", "eval.metrics=bleu").BLEU()

    def of_sums(sums: np.ndarray) -> float:
        answer_length, reference_length, *by_order = sums.astype(int).tolist()
        matches, totals = by_order[: bleu.max_ngram_order], by_order[bleu.max_ngram_order :]
        return bleu.compute_bleu(matches, totals, answer_length, reference_length, bleu.smooth_method).score

    def score(answers: list[str], references: list[str]) -> list[RowMetric]:
        pairs = zip(answers, references, strict=True)
        scores = (bleu.corpus_score([answer], [[reference]]) for answer, reference in pairs)
        counts = [[each.sys_len, each.ref_len, *each.counts, *each.totals] for each in scores]
        return [RowMetric(np.array(counts), of_sums)]

    return TextMetric(("bleu",), score)


def _bertscore(settings: EvalConfig) -> TextMetric:
    """Scores the mean F1 of BERTScore (Zhang et al., 2020, arXiv:1904.09675)."""
    bert_score = import_extra("bert_score", "bert-score", "eval.metrics=bertscore")
    name = settings.bertscore_model
    config = read_json(find_folder(name, None, "eval.bertscore_model").path / "config.json")
    # The library knows the best layer of the models that it lists. Any other is read at its last.
    layer = bert_score.utils.model2layers.get(name) or config.get("num_hidden_layers") or config.get("n_layers")
    if layer is None:
        raise UserError(f"eval.bertscore_model: cannot tell how many layers {name} has. Choose a BERT-like encoder")

    def score(answers: list[str], references: list[str]) -> list[RowMetric]:
        # The library gives an empty text 0, but fails on the way under transformers 5. So such pairs are left out
        # of the call, and still count in the mean.
        kept = [index for index, answer in enumerate(answers) if answer.strip() and references[index].strip()]
        f1 = np.zeros(len(answers))
        if kept:
            texts = ([side[index] for index in kept] for side in (answers, references))
            _precision, _recall, f1[kept] = bert_score.score(*texts, model_type=name, num_layers=layer)
        return [RowMetric.mean_of(f1)]

    return TextMetric(("bertscore",), score)


TEXT_METRICS = {"rouge": _rouge, "bleu": _bleu, "bertscore": _bertscore}


@dataclass(frozen=True)
class Scoring:
    """Holds the functions that score a run's generated answers."""

    rewards: list[Reward]  # the rollouts'
    metrics: list[Reward]  # those, and then the other reward functions that evaluation reports
    text_metrics: list[TextMetric]

    @staticmethod
    def of(config: Config, toolbox: Toolbox | None = None) -> "Scoring":
        reward_settings = rewards_of(config)
        rewards = load_rewards(reward_settings, "rollout.rewards")
        if toolbox and toolbox.environment and toolbox.has_hook("get_reward"):
            rewards.append(EnvironmentReward.of(toolbox.environment))
        names = dict.fromkeys(config.eval.metrics)
        known = {*TEXT_METRICS, *(setting.name for setting in reward_settings)}
        other_settings = [RewardConfig(name) for name in names if name not in known]
        others = load_rewards(other_settings, "eval.metrics", list(TEXT_METRICS))
        text_metrics = [TEXT_METRICS[name](config.eval) for name in names if name in TEXT_METRICS]
        scoring = Scoring(rewards, rewards + others, text_metrics)
        for metric in others:
            if scoring.names.count(metric.name) > 1 or metric.name in HELD_OUT_METRICS:
                taken, metric.name = metric.name, f"metric/{metric.name}"
                log.warning("eval.metrics: two metrics are called %s, so yours is reported as %s", taken, metric.name)
        return scoring

    @property
    def names(self) -> list[str]:
        """The names of the metrics that an evaluation reports."""
        names = ["reward"] if self.rewards else []
        names += [metric.name for metric in self.metrics]
        names += [name for metric in self.text_metrics for name in metric.names]
        return names

    def set_run_length(self, steps: int) -> None:
        """Sets what the functions read as `trainer_state.max_steps`."""
        for metric in self.metrics:
            metric.state.max_steps = steps

    def by_answer(self, answers: list[Answer], scores: np.ndarray) -> dict[str, RowMetric]:
        """Returns the means of `scores`, `[answers, metrics]`, and the text metrics. Each has a row for each answer."""
        metrics = {metric.name: RowMetric.mean_of(scores[:, index]) for index, metric in enumerate(self.metrics)}
        if self.rewards:
            weights = [reward.weight for reward in self.rewards]
            metrics["reward"] = RowMetric.mean_of(total_rewards(scores[:, : len(weights)], weights))
        with_reference = [index for index, answer in enumerate(answers) if answer.columns["reference"] is not None]
        texts = [answers[index].text for index in with_reference]
        references = [str(answers[index].columns["reference"]) for index in with_reference]
        for text_metric in self.text_metrics if with_reference else ():
            for name, metric in zip(text_metric.names, text_metric.score(texts, references), strict=True):
                metrics[name] = metric.among(with_reference, len(answers))
        return metrics

    def check_fit(self, split: str, dataset: Dataset, generator: CompletionGenerator, with_metrics: bool) -> None:
        """Refuses functions that cannot score some rows' own answers. In a mixture, one source is enough."""
        answers = []
        for span in dataset.spans:
            for sample in dataset.first_samples(span)[:PROBED_SAMPLES]:
                answer = generator.answer(dataset.prompt(sample), Completion())
                reference = answer.columns["reference"]
                text = "" if reference is None else str(reference)
                answers.append(replace(answer, text=text, tagged_text=answer.tagged_reference or text))
        if with_metrics and self.text_metrics and not any(answer.text for answer in answers):
            raise UserError(f"eval.metrics: data.{split} has no answers to compare with. {REFERENCE_FIX}")
        rewards = self.metrics if with_metrics else self.rewards
        needs = [(reward.name, name) for reward in rewards for name in reward.needed_columns]
        if generator.episodes and (environment := generator.episodes.toolbox.environment):
            needs = [(user, name) for user, name in needs if name != ENVIRONMENTS]
            _, *reset_columns = arguments_of(environment.hooks["reset"]).required or ["self"]
            needs += [(f"{environment.name}.reset", name) for name in reset_columns]
        for user, name in needs:
            if all(answer.columns.get(name) is None for answer in answers):
                fix = REFERENCE_FIX if name == "reference" else f"It has {', '.join(answers[0].columns)}"
                raise UserError(f"{user} needs the column {name}, which data.{split} lacks. {fix}")
        for reward in rewards:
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
