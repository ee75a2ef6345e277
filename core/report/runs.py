"""Reads run folders for a report. A run may still be writing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stillhouse.core.config.schema import flatten
from stillhouse.core.errors import UserError
from stillhouse.core.files import read_text
from stillhouse.core.training.metrics import Row, read_rows


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]  # by dotted key
    rows: list[Row]
    finished: bool

    def series(self, key: str) -> tuple[list[int], list[float]]:
        points = [(row["step"], row[key]) for row in self.rows if type(row.get(key)) in (int, float)]
        return [step for step, _ in points], [value for _, value in points]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))


def read_runs(folders: Sequence[Path]) -> list[Run]:
    runs, names = [], [folder.resolve().name for folder in folders]
    for folder, name in zip(folders, names, strict=True):
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give the run.dir of a run that has begun")
        try:
            config = (
                flatten(yaml.safe_load(read_text(folder / "config.yaml"))) if (folder / "config.yaml").exists() else {}
            )
        except (yaml.YAMLError, AttributeError):
            raise UserError(f"{folder / 'config.yaml'} is damaged. Restore it, or remove it") from None
        runs.append(
            Run(name if names.count(name) == 1 else str(folder), config, read_rows(folder), (folder / "final").exists())
        )
    return runs
