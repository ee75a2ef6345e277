"""The rows that `stillhouse generate` writes. Each trains as it was generated."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillhouse.core.data.rows.flags import LABEL_COLUMNS, VERDICT_COLUMN
from stillhouse.core.data.rows.parsing import TARGET_MASKS
from stillhouse.core.data.rows.types import CHAT_COLUMNS, column_name
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.rewards.builtin import CHECKS
from stillhouse.core.rewards.functions import Answer, EnvironmentReward, Reward

# These columns are dropped, since training would read them in place of the new answer, or take them to be about it.
REPLACED_COLUMNS = {
    *CHAT_COLUMNS, "input_ids", "labels", "attention_mask", *TARGET_MASKS, "prompt", "completion",
    "truncated", "finish_reason", "stop_reason", "usage", "logprobs", "weight", *LABEL_COLUMNS, *CHECKS,
}  # fmt: skip
SCORE_COLUMN = re.compile(r"(^|_)(score|reward|rating|judge|judgement|judgment|grade)s?$")

OutputRow = dict[str, Any]


def kept_columns(answer: Answer) -> OutputRow:
    """Returns the row's columns, without those that are about an earlier answer."""
    had_answer = answer.columns["reference"] is not None or "completion" in map(column_name, answer.columns)
    kept = {}
    follows_truncated = False  # an earlier `generate` has put its judges' scores there, under any name
    for name, value in answer.columns.items():
        column = column_name(name)
        is_verdict = SCORE_COLUMN.search(column) or VERDICT_COLUMN.match(column)
        is_score = (had_answer and is_verdict) or (follows_truncated and isinstance(value, float | None))
        is_class = column in LABEL_COLUMNS and str(value).strip().lower() not in ("true", "false")
        if is_class or not (column in REPLACED_COLUMNS or is_score):
            kept[name] = value
        follows_truncated |= column == "truncated"
    return kept


def text_row(answer: Answer, system: str | None) -> OutputRow:
    """Returns a row that trains as it was generated, and so has `system`, which is the source's system prompt."""
    row = kept_columns(answer) | {"prompt": answer.prompt, "completion": answer.completion}
    has_own_system = any(value for name, value in row.items() if column_name(name) == "system")
    if system and isinstance(answer.prompt, str) and not has_own_system:  # a list of messages has it already
        row = {name: value for name, value in row.items() if column_name(name) != "system"}
        row["system"] = system
    return row


def episode_row(answer: Answer, toolbox: Toolbox) -> OutputRow:
    """Returns an episode as messages, with the tools that the model was shown, and why it ended."""
    assert answer.episode is not None
    row = {name: value for name, value in text_row(answer, system=None).items() if column_name(name) != "tools"}
    return row | {"tools": toolbox.schemas or None, "finish_reason": answer.episode.outcome.end}


def with_scores(rows: list[OutputRow], judges: Sequence[Reward], scores: np.ndarray) -> list[OutputRow]:
    """Returns `rows` with a column for each judge. `scores` is `[rows, judges]`."""
    for row, row_scores in zip(rows, scores.tolist(), strict=True):
        for judge, score in zip(judges, row_scores, strict=True):
            row["reward" if isinstance(judge, EnvironmentReward) else judge.name] = None if math.isnan(score) else score
    return rows
