"""Few-shot examples: worked prompts and responses in front of each row."""

from dataclasses import replace
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.opening import open_source
from stillhouse.core.data.rows.columns import Columns
from stillhouse.core.data.rows.kinds import SYSTEM_ROLES, Conversation, Message, Row, RowError, by_name, text_of
from stillhouse.core.data.rows.preferences import PreferencePair
from stillhouse.core.data.rows.settings import with_turns
from stillhouse.core.utils.errors import UserError


def read_shots(source: SourceConfig, pairs: bool) -> list[Message]:
    """The shots, as alternating user and assistant turns.

    They are the first rows of the source that `shots_from` turns this one into. In a run on
    preference pairs, those rows may be pairs too, and then show their chosen answer.
    """
    if not source.shots:
        return []
    origin = replace(source, **source.shots_from)
    columns = Columns(origin, prompt_only=pairs)  # a source of pairs names its prompt, but no response
    pair_columns = Columns(origin, pairs=pairs)
    turns: list[Message] = []
    for record in open_source(origin, "train", columns.is_header).records():
        try:
            is_pair = isinstance(record.value, dict) and "chosen" in by_name(record.value)
            turns += _last_exchange(record.value, pair_columns if is_pair else columns)
        except RowError as error:
            raise UserError(f"{record.where}: {error}") from None
        if len(turns) == 2 * source.shots:
            return turns
    raise UserError(f"shots_from: {origin.path} has only {len(turns) // 2} rows, for shots={source.shots}")


def _last_exchange(value: Any, columns: Columns) -> list[Message]:
    """A row's last user turn and its answer. Empty if the filter drops the row."""
    if isinstance(value, RowError):
        raise value
    row = columns.parse(value).row
    if row is None:
        return []
    if isinstance(row, PreferencePair):
        row = row.chosen
    exchange = row.messages[-2:] if isinstance(row, Conversation) else []
    if [message["role"] for message in exchange] != ["user", "assistant"]:
        raise RowError("a shot needs a prompt and a response")
    return exchange


def with_shots(row: Row, shots: list[Message], as_turns: bool) -> Row:
    """The row after its shots: earlier turns that are not trained on or, without a chat template, text."""
    if not shots:
        return row
    if not isinstance(row, Conversation):
        raise RowError("shots need rows with a prompt")
    first_message, *later_messages = row.messages
    if as_turns:
        return with_turns(row, 1 if first_message["role"] in SYSTEM_ROLES else 0, shots)
    exchanges = zip(shots[::2], shots[1::2], strict=True)
    examples = "".join(f"{text_of(prompt)}{text_of(response)}\n\n" for prompt, response in exchanges)
    first_message = first_message | {"content": examples + text_of(first_message)}
    return replace(row, messages=[first_message, *later_messages])
