"""The training file that `stillhouse generate` writes: its rows, and how a later call goes on with it."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.data.rows.types import column_name
from stillhouse.core.rewards.functions import Answer, Reward
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, write_json, writing

# Columns that would be trained on in place of the new answer.
REPLACED_COLUMNS = {"messages", "conversations", "input_ids", "labels", "attention_mask", "prompt", "completion"}

OutputRow = dict[str, Any]


def kept_columns(answer: Answer) -> OutputRow:
    return {name: value for name, value in answer.columns.items() if column_name(name) not in REPLACED_COLUMNS}


def text_row(answer: Answer, system: str | None) -> OutputRow:
    """`system` is the source's."""
    row = kept_columns(answer) | {"prompt": answer.prompt, "completion": answer.completion}
    # So that the file trains as it was generated. A prompt that is a list of messages has it already.
    has_own_system = any(value for name, value in row.items() if column_name(name) == "system")
    if system and isinstance(answer.prompt, str) and not has_own_system:
        row = {name: value for name, value in row.items() if column_name(name) != "system"}
        row["system"] = system
    return row


def add_scores(rows: Sequence[OutputRow], judges: Sequence[Reward], scores: np.ndarray) -> None:
    """`scores` is `[rows, judges]`."""
    for row, row_scores in zip(rows, scores.tolist(), strict=True):
        for judge, score in zip(judges, row_scores, strict=True):
            row[judge.name] = None if math.isnan(score) else score


def rows_written(output: Path, settings: dict[str, Any]) -> int:
    """Cuts off a line that a kill left unfinished. Refuses a file that other settings began."""
    settings_file = output.with_name(f"{output.name}.settings.json")
    if not output.stat().st_size:
        write_json(settings_file, settings)
        return 0
    if not settings_file.exists():
        raise UserError(f"{output} exists, and `stillhouse generate` did not write it. Choose another --output")
    for key, value in read_json(settings_file).items():
        if settings.get(key) != value:
            raise UserError(f"{output} was begun with another {key}. Give the same settings, or another --output")
    with output.open("rb") as file:
        line_sizes = [len(line) for line in file if line.endswith(b"\n")]
    os.truncate(output, sum(line_sizes))
    return len(line_sizes)


def append_rows(output: Path, rows: Sequence[OutputRow]) -> None:
    with writing(output), output.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def count_truncated(output: Path) -> int:
    """From the file, since earlier calls may have written a part of it."""
    with output.open("rb") as file:
        return sum(json.loads(line)["truncated"] for line in file)
