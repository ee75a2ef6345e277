"""The held-out loss, and how far the student is from a live teacher."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.sample import Selection
from stillhouse.core.objectives.interface import Term
from stillhouse.core.objectives.objective import metric_names
from stillhouse.core.objectives.step_loss import Loss, LossSums, StepLoss

COMPARISON_METRICS = ("kl", "topk_overlap")
MAX_EXPONENT = 700  # math.exp overflows soon after


def parts_by_suffix(dataset: Dataset) -> dict[str, list[int]]:
    """The parts that each metric is given for, by its suffix: all together and, if there are several, each alone."""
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
