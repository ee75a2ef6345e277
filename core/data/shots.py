"""Worked examples in front of each row."""

from dataclasses import replace

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.columns import Columns
from stillhouse.core.data.readers.sources import open_source
from stillhouse.core.data.rows import Conversation, Message, Row, RowError, text_of
from stillhouse.core.errors import UserError


def read_shots(source: SourceConfig) -> list[Message]:
    """The first rows of the source that `shots_from` turns this one into."""
    if not source.shots:
        return []
    origin = replace(source, **source.shots_from)
    columns, turns = Columns(origin), list[Message]()
    for record in open_source(origin, "train", columns.is_header).records():
        try:
            if isinstance(record.value, RowError):
                raise record.value
            if (row := columns.parse(record.value)) is None:
                continue
            if not isinstance(row, Conversation) or [m["role"] for m in row.messages[-2:]] != ["user", "assistant"]:
                raise RowError("a shot needs a prompt and a response")
        except RowError as error:
            raise UserError(f"{record.where}: {error}") from None
        if len(turns := turns + row.messages[-2:]) == 2 * source.shots:
            return turns
    raise UserError(f"shots_from: {origin.path} has only {len(turns) // 2} rows, for shots={source.shots}")


def with_shots(row: Row, shots: list[Message], as_turns: bool) -> Row:
    """As earlier turns that are not trained on or, without a chat template, as text before the prompt."""
    if not shots:
        return row
    if not isinstance(row, Conversation):
        raise RowError("shots need rows with a prompt")
    start = int(row.messages[0]["role"] == "system")
    if as_turns:
        messages = [*row.messages[:start], *shots, *row.messages[start:]]
        return replace(row, messages=messages, first_target=max(row.first_target, start) + len(shots))
    examples = "".join(text_of(turn) + "\n\n" * (turn["role"] == "assistant") for turn in shots)
    return replace(
        row, messages=[row.messages[0] | {"content": examples + text_of(row.messages[0])}, *row.messages[1:]]
    )
