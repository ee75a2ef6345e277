"""Metrics that are functions of sums over rows, and their bootstrap intervals (Efron, 1979)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
PERCENTILES = (2.5, 97.5)


def ratio(sums: np.ndarray) -> float:
    total, count = sums
    return float(total / count) if count else math.nan


@dataclass(frozen=True)
class RowMetric:
    """Holds what each row adds to a metric, so that the metric can be taken over any choice of rows."""

    by_row: np.ndarray  # [rows, statistics]; all zero for a row that the metric leaves out
    of_sums: Callable[[np.ndarray], float] = ratio  # by default, the statistics are a total and a count

    @staticmethod
    def mean_of(values: np.ndarray) -> "RowMetric":
        """Returns the mean of those of `[rows]` that are not NaN."""
        is_known = ~np.isnan(values)
        return RowMetric(np.stack([np.where(is_known, values, 0.0), is_known], 1))

    def among(self, places: ArrayLike, rows: int) -> "RowMetric":
        """Returns the same metric with its rows at `places` among so many, of which it leaves out the others."""
        by_row = np.zeros((rows, self.by_row.shape[1]))
        by_row[np.asarray(places, int)] = self.by_row
        return replace(self, by_row=by_row)

    @property
    def value(self) -> float:
        return self.of_sums(self.by_row.sum(0))

    def of_row(self, row: int) -> float:
        return self.of_sums(self.by_row[row]) if self.by_row[row].any() else math.nan

    def interval(self, seed: int) -> tuple[float, float]:
        """Returns the range of the middle 95% of its values, on rows that are drawn with replacement."""
        counted = self.by_row[self.by_row.any(1)]
        rows = len(counted)
        if rows < 2:  # one row would give a range of no width, which would pass for certainty
            return math.nan, math.nan
        rng = np.random.default_rng(seed)
        draws = (np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(RESAMPLES))
        low, high = np.percentile([self.of_sums(times_drawn @ counted) for times_drawn in draws], PERCENTILES)
        return float(low), float(high)
