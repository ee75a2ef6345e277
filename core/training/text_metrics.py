"""ROUGE, BLEU and BERTScore, through their usual libraries."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from stillhouse.core.checkpoint.folders import find_folder
from stillhouse.core.config.schema import EvalConfig
from stillhouse.core.errors import UserError, import_extra
from stillhouse.core.files import read_json

ROUGES = ("rouge1", "rouge2", "rougeL")


@dataclass(frozen=True)
class TextMetric:
    names: tuple[str, ...]
    score: Callable[[list[str], list[str]], list[float]]  # from answers and references, a figure for each name


def _rouge(settings: EvalConfig) -> TextMetric:
    scorer = import_extra("rouge_score.rouge_scorer", "rouge-score", "eval.metrics=rouge").RougeScorer(ROUGES)

    def score(answers: list[str], references: list[str]) -> list[float]:
        rows = list(map(scorer.score, references, answers))
        return [statistics.fmean(row[name].fmeasure for row in rows) for name in ROUGES]

    return TextMetric(ROUGES, score)


def _bleu(settings: EvalConfig) -> TextMetric:
    sacrebleu = import_extra("sacrebleu", "sacrebleu", "eval.metrics=bleu")
    return TextMetric(("bleu",), lambda answers, references: [sacrebleu.corpus_bleu(answers, [references]).score])


def _bertscore(settings: EvalConfig) -> TextMetric:
    library, name = import_extra("bert_score", "bert-score", "eval.metrics=bertscore"), settings.bertscore_model
    config = read_json(find_folder(name, None, "eval.bertscore_model").path / "config.json")
    layers = library.utils.model2layers.get(name) or config.get("num_hidden_layers") or config.get("n_layers")
    if layers is None:
        raise UserError(f"eval.bertscore_model: cannot tell how many layers {name} has. Choose a BERT-like encoder")

    def score(answers: list[str], references: list[str]) -> list[float]:
        # The library gives an empty text 0, but fails on the way under transformers 5.
        pairs = [pair for pair in zip(answers, references, strict=True) if all(map(str.strip, pair))]
        if not pairs:
            return [0.0]
        f1 = library.score(*map(list, zip(*pairs, strict=True)), model_type=name, num_layers=layers)[2]
        return [float(f1.sum()) / len(answers)]

    return TextMetric(("bertscore",), score)


TEXT_METRICS = {"rouge": _rouge, "bleu": _bleu, "bertscore": _bertscore}
