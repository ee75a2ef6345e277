"""A run's metrics, and `metrics.jsonl`, which holds a row of them on each line."""

import json
import math
from pathlib import Path
from typing import Any

from stillhouse.core.utils.files import write_text, writing

# A row: `step`, and values by name. A value is a number, a boolean, or a list of generated samples.
# Loss terms, rewards and callbacks choose names of their own, so a name may be any text.
Metrics = dict[str, Any]


def is_sample_table(value: Any) -> bool:
    """Whether a row's value is a list of samples, each a dict from column to text, as `val_samples` is."""
    return isinstance(value, list) and len(value) > 0 and all(isinstance(sample, dict) for sample in value)


def read_rows(folder: Path) -> list[Metrics]:
    """The rows of a run folder's `metrics.jsonl`. A line that a kill cut short is left out."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and type(row.get("step")) is int:
            rows.append(row)
    return rows


def evaluated_splits(rows: list[Metrics]) -> set[str]:
    """The splits that the loop has evaluated in these rows. A row with `best_step` is of other weights."""
    evaluations = [row for row in rows if "loss" not in row and "best_step" not in row]
    names = [name for row in evaluations for name in row]
    return {split for split in ("val", "test") if any(name.startswith(f"{split}_") for name in names)}


def _json_value(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


class MetricsFile:
    """Writes `metrics.jsonl`. Opening it drops the rows of the steps that are about to be run again."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        self.path = folder / "metrics.jsonl"
        kept = []
        if resumed_step > 0:
            kept = [row for row in read_rows(folder) if row["step"] <= resumed_step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))

    def write(self, row: Metrics) -> None:
        line = json.dumps({name: _json_value(value) for name, value in row.items()})
        with writing(self.path), self.path.open("a") as file:
            file.write(line + "\n")

    def close(self, failed: bool) -> None:
        pass
