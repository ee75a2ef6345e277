"""The three kinds of row that can be tokenized (ids, plain text, a conversation), and the parsing of their values."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, ItemsView, ValuesView
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

NO_TARGET = -100  # the label of a token that is not trained on, as in PyTorch's `ignore_index`
SYSTEM_ROLES = ("system", "developer")
FLAGS = {"true": True, "1": True, "false": False, "0": False}
ZERO_DECIMALS = re.compile(r"(?<=^[01])([.,]0*)?(e[+-]?0+)?$")  # as a spreadsheet writes them: `0.00`, `1.0E+00`
IMAGE_PART = {"type": "image"}  # marks the place of an image in a message's content

Message = dict[str, Any]  # `role`, `content`, and whatever else a chat template may read
NamedRow = dict[str, Any]  # a file's row after `by_name`

CHAT_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "instruction", "question")


class Notice(NamedTuple):
    """A warning about a row. A source reports each kind (equal `what` and `fix`) once, with a count."""

    what: str  # completes "N rows ...", as in "have tool calls that the chat template leaves out"
    fix: str  # a sentence
    example: str = ""  # a short piece of this row
    column: str = ""  # set if it is about an unread column. A run whose rewards read that one does not report it


class CsvRow(dict[str, Any]):
    """A row of a file with a header. Its keys are the file's columns, with None for an empty cell."""


class ArrowRow(dict[str, Any]):
    """A row of a typed table, where each object has the keys of all the others in its column."""


class VerbatimObject(dict[str, Any]):
    """An object that a table held as JSON text, so that its keys and its nulls are its own."""


class TrackedRow(dict[str, Any]):
    """A `NamedRow` that records which of its columns have been read."""

    def __init__(self, row: NamedRow, columns_read: set[str], empty_columns: Collection[str] = ()) -> None:
        super().__init__(row)
        self.columns_read = columns_read
        self.empty_columns = empty_columns  # those without a value, which a template may test

    def __getitem__(self, column: str) -> Any:
        self.columns_read.add(column)
        return super().__getitem__(column)

    def get(self, column: str, default: Any = None) -> Any:
        self.columns_read.add(column)
        return super().get(column, default)

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        self.columns_read.update(self)
        return super().items()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        self.columns_read.update(self)
        return super().values()

    def peek(self, column: str) -> Any:
        """Returns the column's value, or None. This does not count as reading it."""
        return super().get(column)


class RowError(Exception):
    """A fault of one row. The caller that knows the row's file and line adds them."""


class AnswerSpan(NamedTuple):
    """The tokens of an assistant's turn, with its stop token. A tool's result inside a turn splits it in two."""

    turn: int  # the index of its message
    start: int
    stop: int


@dataclass(frozen=True)
class Tokens:
    """A row of token ids."""

    ids: list[int]
    labels: list[int]  # unshifted: labels[i] is the target at the place of ids[i], or NO_TARGET
    notices: tuple[Notice, ...] = ()  # about the row that they were made from
    answers: tuple[AnswerSpan, ...] = ()  # where a conversation's targets are, in order


@dataclass(frozen=True)
class Text:
    """A row of plain text, all of which is trained on."""

    text: str


@dataclass(frozen=True)
class Conversation:
    """A row of messages, whose assistant turns are trained on."""

    messages: list[Message]
    tools: list[Any] | None = None
    first_target: int = 0  # assistant turns before this message belong to the prompt
    given_as_text: bool = False  # the prompt was a string, not a list of messages
    untrained_turns: frozenset[int] = frozenset()  # messages from `first_target` on that are no target all the same
    is_cut: bool = False  # the last answer was cut short, so its end marker is no target
    template_variables: dict[str, Any] = field(default_factory=dict)  # the row's own, over the source's

    @property
    def prompt(self) -> list[Message]:
        """The messages after which a model generates: all but the row's own answer, if it ends on one."""
        has_own_answer = self.messages[-1]["role"] == "assistant" and len(self.messages) > self.first_target
        return self.messages[:-1] if has_own_answer else self.messages

    @property
    def opening(self) -> "Conversation":
        """The chat from which an episode starts: without the row's own calls and answers to the last question."""
        start = len(self.prompt)
        while start > self.first_target and self.messages[start - 1]["role"] in ("assistant", "tool"):
            start -= 1
        return replace(self, messages=self.messages[:start], first_target=start, untrained_turns=frozenset())


Row = Tokens | Text | Conversation


def column_name(key: Any) -> str:
    """Returns a column's name as it is compared: in lower case, without padding, and with accents composed."""
    return unicodedata.normalize("NFC", str(key)).strip().lower()


def by_name(mapping: dict[str, Any]) -> NamedRow:
    """Returns the values by `column_name`. Nulls are left out, since tables fill absent columns with those."""
    present = [(column_name(key), value) for key, value in mapping.items() if value is not None]
    named = dict(present)
    if len(named) < len(present):
        raise RowError(f"two of the keys {', '.join(map(str, mapping))} differ only in letter case or spaces")
    return named


def is_nan(value: Any) -> bool:
    """Returns whether the value is what pandas has in place of a missing one."""
    return isinstance(value, float) and math.isnan(value)


def as_flag(value: Any) -> bool | None:
    """Reads a boolean, which may be 0 or 1, or a cell's text. Returns None for any other value."""
    if not isinstance(value, str | int | float):
        return None
    return FLAGS.get(ZERO_DECIMALS.sub("", str(value).strip().lower(), count=1))


def as_text(value: Any, what: str) -> str:
    """Returns a string or a number, as text. Here and below, `what` names the value in errors."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RowError(f"{what} must be text, not {type(value).__name__}")
    return str(value)


def json_if_text(value: Any, what: str) -> Any:
    """Returns a list or an object, which a table's cell holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is text, but not JSON ({error})") from None


def as_integers(value: Any, what: str) -> list[int]:
    value = json_if_text(value, what)
    if not isinstance(value, list) or not value:
        raise RowError(f"{what} must be a list of at least one integer")
    if set(map(type, value)) != {int}:
        other = next(item for item in value if type(item) is not int)
        raise RowError(f"{what} must be a list of integers, and it holds {other!r:.40}")
    return value


def text_of(message: Message) -> str:
    """Returns a message's text, without its images."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def last_answer(labels: list[int]) -> range:
    """Returns the last unbroken run of targets, or the empty range at the end if there is no target."""
    stop = len(labels)
    while stop > 0 and labels[stop - 1] == NO_TARGET:
        stop -= 1
    if stop == 0:
        return range(len(labels), len(labels))
    start = stop
    while start > 0 and labels[start - 1] != NO_TARGET:
        start -= 1
    return range(start, stop)


def count_image_parts(row: Row) -> int:
    if not isinstance(row, Conversation):
        return 0
    contents = [message["content"] for message in row.messages]
    return sum(content.count(IMAGE_PART) for content in contents if isinstance(content, list))


def with_system(chat: Conversation, text: str | None) -> Conversation:
    """Returns the chat with a system prompt in front, unless it opens with one of its own."""
    if not text or chat.messages[0]["role"] in SYSTEM_ROLES:
        return chat
    return with_turns(chat, 0, [{"role": "system", "content": text}])


def with_turns(chat: Conversation, start: int, turns: list[Message]) -> Conversation:
    """Returns the chat with `turns` before its message `start`. They are part of the prompt."""
    return replace(
        chat,
        messages=[*chat.messages[:start], *turns, *chat.messages[start:]],
        first_target=max(chat.first_target, start) + len(turns),
        untrained_turns=frozenset(turn + len(turns) for turn in chat.untrained_turns if turn >= start),
    )


def prompt_in_column(row: NamedRow, column: str) -> Any:
    """Returns a column's value as a prompt. Alpaca's `input` and Dolly's `context` follow their `instruction`."""
    extra = column == "instruction" and (row.get("input") or row.get("context"))
    if extra:
        return f"{as_text(row[column], column)}\n\n{as_text(extra, 'input')}"
    return row[column]
