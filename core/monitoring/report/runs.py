"""Reads run folders for a report. A run may still be writing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stillhouse.core.config.trees import flatten
from stillhouse.core.monitoring.metrics import Metrics, read_rows
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_text


class Series(NamedTuple):
    steps: list[int]
    values: list[float]


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]  # by dotted key
    rows: list[Metrics]
    finished: bool

    def series(self, name: str) -> Series:
        """One metric over the steps at which it is a finite number. A boolean counts as 0 or 1."""
        rows = [row for row in self.rows if isinstance(row.get(name), int | float)]
        return Series(steps=[row["step"] for row in rows], values=[row[name] for row in rows])

    @cached_property
    def metric_names(self) -> list[str]:
        """Every name in the rows, in order of first appearance."""
        return list(dict.fromkeys(name for row in self.rows for name in row))


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return flatten(yaml.safe_load(read_text(path)))
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it") from None


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each run is named after its folder, or by its whole path where two folders have one name."""
    names = [folder.resolve().name for folder in folders]
    runs = []
    for folder, name in zip(folders, names, strict=True):
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give the run.dir of a run that has begun")
        run = Run(
            name=name if names.count(name) == 1 else str(folder),
            config=_read_config(folder / "config.yaml"),
            rows=read_rows(folder),
            finished=(folder / "final").exists(),
        )
        runs.append(run)
    return runs
