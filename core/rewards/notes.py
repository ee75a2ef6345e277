"""What a reward function reports beside its scores, through TRL's `log_metric` and `log_extra`."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RewardNotes:
    """Holds what one call logged, or what the same call logged on all ranks."""

    answers: int = 0  # how many the call scored
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a value for each answer

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        listed = values.tolist() if hasattr(values, "tolist") else values
        plain = [value if value is None or type(value) in (bool, int, float) else str(value) for value in listed]
        self.columns.setdefault(str(column), []).extend(plain)

    def means(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self.metrics.items()}

    def become(self, parts: Sequence["RewardNotes"]) -> None:
        """Replaces these notes by those of calls that scored consecutive runs of answers."""
        metrics: dict[str, list[float]] = {}
        columns: dict[str, list[Any]] = {name: [] for part in parts for name in part.columns}
        for part in parts:
            for name, values in part.metrics.items():
                metrics.setdefault(name, []).extend(values)
            for name, column in columns.items():
                padded = part.columns.get(name, []) + [None] * part.answers
                column += padded[: part.answers]
        self.answers = sum(part.answers for part in parts)
        self.metrics = metrics
        self.columns = columns
