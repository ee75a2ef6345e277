"""What a comparison finds about each model, and that as a table, as JSON and as a line for each row."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from stillhouse.core.comparison.targets import ByTarget
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.evaluation.row_metrics import RowMetric
from stillhouse.core.rewards.functions import Answer
from stillhouse.core.utils.logging import format_value


class Estimate(NamedTuple):
    """A metric with its bootstrap interval. Each is NaN where it is not known."""

    value: float
    low: float
    high: float

    @property
    def range(self) -> str:
        return "" if math.isnan(self.low) else f"{format_value(self.low)} to {format_value(self.high)}"


@dataclass
class ModelResult:
    """Holds what was measured of one model. Of the teacher, that is only its answers."""

    path: str  # as the user gave it
    bytes: int
    seed: int  # of the bootstrap. With the same one, all models are resampled alike
    metrics: dict[str, RowMetric] = field(default_factory=dict)  # each has all of the dataset's rows
    answers: dict[int, Answer] = field(default_factory=dict)  # by row
    furthest: dict[int, dict[int, ByTarget]] = field(default_factory=dict)  # by row, and then by sample

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return {name: Estimate(metric.value, *metric.interval(self.seed)) for name, metric in self.metrics.items()}

    def as_json(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"path": self.path, "bytes": self.bytes}
        for name, (value, low, high) in self.estimates.items():
            entries |= {
                name: _known(value),
                f"{name}_interval": None if math.isnan(low) else [_known(low), _known(high)],
            }
        return entries


def _known(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def _columns(dataset: Dataset, sample: int) -> dict[str, Any]:
    """Returns a sample's row. A window of plain text has no columns, and gets one."""
    prompt = dataset.prompt(sample)
    assert prompt.text_format is not None
    return prompt.columns or {"text": prompt.text_format.decode(dataset.ids(sample).tolist())}


def megabytes(count: int) -> str:
    return f"{format_value(count / 1e6)} MB"


@dataclass(frozen=True)
class Comparison:
    """Holds what was measured of all models, on one dataset."""

    dataset: Dataset
    teacher: ModelResult
    models: Sequence[ModelResult]

    @property
    def rows(self) -> int:
        return len(self.dataset.row_starts) - 1

    @property
    def targets(self) -> int:
        return int(self.dataset.target_counts.sum())

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models for name in model.metrics))

    def as_json(self) -> dict[str, Any]:
        models = [model.as_json() for model in self.models]
        return {"models": models, "teacher": self.teacher.as_json(), "rows": self.rows, "targets": self.targets}

    def table(self) -> list[dict[str, str]]:
        """Returns a line for the teacher and for each model, as text."""
        lines = []
        for model in (self.teacher, *self.models):
            line = {"model": model.path, "size": megabytes(model.bytes)} | dict.fromkeys(self.metric_names, "")
            for name, estimate in model.estimates.items():
                line[name] = format_value(estimate.value) + (f" ({estimate.range})" if estimate.range else "")
            lines.append(line)
        return lines

    def row_lines(self) -> Iterator[str]:
        """Yields a line of JSON for each model and row, with the row's figures and its own columns."""
        dataset = self.dataset
        targets = dataset.by_row(dataset.target_counts).tolist()
        for model in self.models:
            for row, first_sample in enumerate(dataset.row_starts[:-1].tolist()):
                line: dict[str, Any] = {"path": model.path, "row": row, "targets": targets[row]}
                line |= {name: _known(metric.of_row(row)) for name, metric in model.metrics.items()}
                if row in model.answers:
                    line["answer"] = model.answers[row].text
                yield json.dumps(line | {"data": _columns(dataset, first_sample)}) + "\n"
