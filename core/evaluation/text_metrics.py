"""ROUGE, BLEU and BERTScore, through their usual libraries."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.config.schema import EvalConfig
from stillhouse.core.utils.errors import UserError, import_extra
from stillhouse.core.utils.files import read_json

ROUGES = ("rouge1", "rouge2", "rougeL")


@dataclass(frozen=True)
class TextMetric:
    """Scores a whole split's answers against their references."""

    names: tuple[str, ...]
    score: Callable[[list[str], list[str]], list[float]]  # from answers and references, a value for each name


def _rouge(settings: EvalConfig) -> TextMetric:
    """The mean F-measures of ROUGE-1, ROUGE-2 and ROUGE-L (Lin, 2004)."""
    rouge_scorer = import_extra("rouge_score.rouge_scorer", "rouge-score", "eval.metrics=rouge")
    scorer = rouge_scorer.RougeScorer(ROUGES)

    def score(answers: list[str], references: list[str]) -> list[float]:
        pairs = zip(answers, references, strict=True)
        scores = [scorer.score(target=reference, prediction=answer) for answer, reference in pairs]
        return [statistics.fmean(pair_scores[name].fmeasure for pair_scores in scores) for name in ROUGES]

    return TextMetric(ROUGES, score)


def _bleu(settings: EvalConfig) -> TextMetric:
    """Corpus BLEU (Papineni et al., 2002), as sacreBLEU computes it (Post, 2018, arXiv:1804.08771)."""
    sacrebleu = import_extra("sacrebleu", "sacrebleu", "eval.metrics=bleu")

    def score(answers: list[str], references: list[str]) -> list[float]:
        return [sacrebleu.corpus_bleu(answers, [references]).score]

    return TextMetric(("bleu",), score)


def _bertscore(settings: EvalConfig) -> TextMetric:
    """The mean F1 of BERTScore (Zhang et al., 2020, arXiv:1904.09675)."""
    bert_score = import_extra("bert_score", "bert-score", "eval.metrics=bertscore")
    name = settings.bertscore_model
    config = read_json(find_folder(name, None, "eval.bertscore_model").path / "config.json")
    # The library knows the best layer of the models that it lists. Any other is read at its last.
    layer = bert_score.utils.model2layers.get(name) or config.get("num_hidden_layers") or config.get("n_layers")
    if layer is None:
        raise UserError(f"eval.bertscore_model: cannot tell how many layers {name} has. Choose a BERT-like encoder")

    def score(answers: list[str], references: list[str]) -> list[float]:
        # The library gives an empty text 0, but fails on the way under transformers 5. So such pairs are left out
        # of the call, and still count in the mean.
        kept_answers = []
        kept_references = []
        for answer, reference in zip(answers, references, strict=True):
            if answer.strip() and reference.strip():
                kept_answers.append(answer)
                kept_references.append(reference)
        if not kept_answers:
            return [0.0]
        _precision, _recall, f1 = bert_score.score(kept_answers, kept_references, model_type=name, num_layers=layer)
        return [float(f1.sum()) / len(answers)]

    return TextMetric(("bertscore",), score)


TEXT_METRICS = {"rouge": _rouge, "bleu": _bleu, "bertscore": _bertscore}
