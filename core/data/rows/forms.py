"""Recognizes the common forms of SFT and pretraining rows by the names of their columns."""

from collections.abc import Collection
from itertools import compress
from typing import Any

from stillhouse.core.data.rows.kinds import (
    NamedRow,
    Row,
    RowError,
    Text,
    Tokens,
    as_integers,
    as_messages,
    as_text,
    conversation_row,
    prompt_response_row,
)

CHAT_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "instruction", "question")
PROMPT_RESPONSE_COLUMNS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
]
PREFERENCE_COLUMNS = [("chosen", "rejected"), ("chosen_ids", "rejected_ids")]


def has_known_form(columns: Collection[str], prompt_only: bool) -> bool:
    """Whether rows with these columns can be read without any column setting."""
    enough_alone = ["input_ids", "text", *CHAT_COLUMNS]
    if prompt_only:
        enough_alone += PROMPT_COLUMNS
    if any(name in columns for name in enough_alone):
        return True
    return _has_both(columns, PROMPT_RESPONSE_COLUMNS + PREFERENCE_COLUMNS)


def _has_both(columns: Collection[str], candidates: list[tuple[str, str]]) -> bool:
    return any(first in columns and second in columns for first, second in candidates)


def check_header_form(row: NamedRow, header: Collection[str], prompt_only: bool) -> None:
    """Refuses a table's row that lacks a cell of the first form that the header fits. A table has one form."""
    forms = [("input_ids",), *((column,) for column in CHAT_COLUMNS), *PROMPT_RESPONSE_COLUMNS]
    form = next((form for form in forms if all(column in header for column in form)), ())
    for column in form[:1] if prompt_only else form:
        if column not in row:
            raise RowError(f"its `{column}` cell is empty, and the file's rows are read from {' and '.join(form)}")


def detect_row(row: NamedRow, prompt_only: bool) -> Row:
    """The row in the first form that its columns fit. With `prompt_only`, it need not have a response."""
    if "input_ids" in row:
        return _token_row(row)
    for column in CHAT_COLUMNS:
        if column in row:
            return conversation_row(row, prompt=[], rest=as_messages(row[column], column))
    for prompt_column, response_column in PROMPT_RESPONSE_COLUMNS:
        if prompt_column in row and response_column in row:
            return prompt_response_row(row, prompt_in_column(row, prompt_column), row[response_column])
    if prompt_only:
        for column in PROMPT_COLUMNS:
            if column in row:
                return prompt_response_row(row, prompt_in_column(row, column), response=None)
    if "text" in row:
        return Text(as_text(row["text"], "text"))
    if _has_both(row, PREFERENCE_COLUMNS):
        raise RowError(
            "the row is a preference pair. To train on pairs with DPO, set loss.dpo_weight; to train on the chosen "
            "answers alone, set data.prompt_key and data.response_key"
        )
    raise RowError(
        f"cannot tell what to train on: the row has {', '.join(row) or 'nothing'}. Give it messages, conversations, "
        "prompt and completion, instruction and output, text or input_ids; or set data.prompt_key and "
        "data.response_key"
    )


def prompt_in_column(row: NamedRow, column: str) -> Any:
    """A column's value as a prompt. Alpaca's `input` and Dolly's `context` follow their `instruction`."""
    extra = column == "instruction" and (row.get("input") or row.get("context"))
    if extra:
        return f"{as_text(row[column], column)}\n\n{as_text(extra, 'input')}"
    return row[column]


def _token_row(row: NamedRow) -> Tokens:
    ids = as_integers(row["input_ids"], "input_ids")
    labels = as_integers(row["labels"], "labels") if "labels" in row else ids
    mask = as_integers(row["attention_mask"], "attention_mask") if "attention_mask" in row else [1] * len(ids)
    for column, values in (("labels", labels), ("attention_mask", mask)):
        if len(values) != len(ids):
            raise RowError(f"{column} has {len(values)} entries and input_ids has {len(ids)}; they must match")
    if not any(mask):
        raise RowError("attention_mask hides every token")
    if all(mask):
        return Tokens(ids, labels)
    # The masked tokens are padding, which packing has no use for.
    return Tokens(list(compress(ids, mask)), list(compress(labels, mask)))
