"""The three kinds of row that can be tokenized (ids, plain text, a conversation), and the parsing of their values."""

import json
import math
import unicodedata
from collections.abc import ItemsView, ValuesView
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stillhouse.core.data.rows.notices import Notice

NO_TARGET = -100  # the label of a token that is not trained on, as in PyTorch's `ignore_index`

# The names that datasets give a speaker, each with the role that chat templates know.
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
SYSTEM_ROLES = ("system", "developer")
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
IMAGE_PART = {"type": "image"}  # marks the place of an image in a message's content

Message = dict[str, Any]  # `role`, `content`, and whatever else a chat template may read
NamedRow = dict[str, Any]  # a file's row after `by_name`


class CsvRow(dict[str, Any]):
    """A row of a file with a header. Its keys are the file's columns, with None for an empty cell."""


class ArrowRow(dict[str, Any]):
    """A row of a typed table, where each object has the keys of all the others in its column."""


class VerbatimObject(dict[str, Any]):
    """An object that a table held as JSON text, so that its keys and its nulls are its own."""


class WatchedRow(dict[str, Any]):
    """A `NamedRow` that notes which of its columns have been read."""

    def __init__(self, row: NamedRow, columns_read: set[str]) -> None:
        super().__init__(row)
        self.columns_read = columns_read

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
        """The column's value, or None. This does not count as reading it."""
        return super().get(column)


class RowError(Exception):
    """What is wrong with a row. The caller that knows the row's file and line adds them."""


class Answer(NamedTuple):
    """The tokens of an assistant's turn, with its stop token. A tool's result inside a turn makes two of it."""

    turn: int  # the index of its message
    start: int
    stop: int


@dataclass(frozen=True)
class Tokens:
    """A row of token ids."""

    ids: list[int]
    labels: list[int]  # unshifted: labels[i] is the target at the place of ids[i], or NO_TARGET
    notices: tuple[Notice, ...] = ()  # about the row that they were made from
    answers: tuple[Answer, ...] = ()  # where a conversation's targets are, in order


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


Row = Tokens | Text | Conversation


def column_name(key: Any) -> str:
    """The form in which column names are compared: in lower case, without padding, and with accents composed."""
    return unicodedata.normalize("NFC", str(key)).strip().lower()


def by_name(mapping: dict[str, Any]) -> NamedRow:
    """The values by `column_name`. Nulls are left out, since tables fill absent columns with those."""
    present = [(column_name(key), value) for key, value in mapping.items() if value is not None]
    named = dict(present)
    if len(named) < len(present):
        raise RowError(f"two of the keys {', '.join(map(str, mapping))} differ only in letter case or spaces")
    return named


def is_nan(value: Any) -> bool:
    """Whether the value is what pandas has in place of a missing one."""
    return isinstance(value, float) and math.isnan(value)


def as_flag(value: Any) -> bool | None:
    """A boolean, also as 0 or 1, or as the text of a table's cell. None for any other value."""
    return FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def as_text(value: Any, what: str) -> str:
    """A string or a number, as text. Here and below, `what` names the value in errors."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RowError(f"{what} must be text, not {type(value).__name__}")
    return str(value)


def json_if_text(value: Any, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is text, but not JSON ({error})") from None


def as_integers(value: Any, what: str) -> list[int]:
    value = json_if_text(value, what)
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        raise RowError(f"{what} must be a list of at least one integer")
    return value


def as_messages(value: Any, what: str) -> list[Message]:
    """A list of messages in OpenAI's or ShareGPT's form, in the form that chat templates read."""
    value = json_if_text(value, what)
    if not isinstance(value, list) or not value:
        raise RowError(f"{what} must be a list of at least one message")
    return [_as_message(raw, f"message {number} of {what}") for number, raw in enumerate(value, 1)]


def _as_message(raw: Any, what: str) -> Message:
    if not isinstance(raw, dict):
        raise RowError(f"{what} must be an object with a role and content")
    fields = by_name(raw)
    speaker = fields.pop("role", None) or fields.pop("from", None)
    speaker = str(speaker).strip().lower()
    if speaker not in ROLES:
        raise RowError(f"{what} has the role {speaker!r}. Use system, user, assistant or tool")

    sharegpt_content = fields.pop("value", None)
    content = fields.pop("content", sharegpt_content)
    if speaker == "function_call":  # ShareGPT keeps the call in the turn's text
        fields["tool_calls"] = _as_tool_calls(content, what)
        content = ""
    if not fields.get("tool_calls"):
        fields.pop("tool_calls", None)  # templates test for the key
        if content is None:
            raise RowError(f"{what} has no content")
    content = "" if content is None else _as_content(content, what)
    return {"role": ROLES[speaker], "content": content, **fields}


def _as_tool_calls(value: Any, what: str) -> list[dict[str, Any]]:
    calls = json_if_text(value, what)
    if not isinstance(calls, list):
        calls = [calls]
    return [{"type": "function", "function": call} for call in calls]


def _as_content(value: Any, what: str) -> str | list[dict[str, Any]]:
    """A message's content as one string. It stays a list of parts only if one of them is an image."""
    if not isinstance(value, list):
        return as_text(value, what)
    parts = []
    for part in value:
        if not isinstance(part, dict) or part.get("type") not in ("text", "image"):
            raise RowError(f"{what} has a part whose type is neither text nor image")
        if part["type"] == "image":
            parts.append(IMAGE_PART)
        else:
            parts.append({"type": "text", "text": as_text(part.get("text"), what)})
    if IMAGE_PART in parts:
        return parts
    return "".join(part["text"] for part in parts)


def text_of(message: Message) -> str:
    """A message's text, without its images."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def count_image_parts(row: Row) -> int:
    if not isinstance(row, Conversation):
        return 0
    contents = [message["content"] for message in row.messages]
    return sum(content.count(IMAGE_PART) for content in contents if isinstance(content, list))


def conversation_row(row: NamedRow, prompt: list[Message], rest: list[Message]) -> Conversation:
    """The messages with the row's `system` and `tools` columns. No turn of `prompt` is a target."""
    if row.get("system") and (prompt + rest)[0]["role"] != "system":
        prompt = [{"role": "system", "content": as_text(row["system"], "system")}, *prompt]
    tools = json_if_text(row.get("tools") or None, "tools")
    if tools is not None and not isinstance(tools, list):
        raise RowError("tools must be a list of function descriptions")
    return Conversation(prompt + rest, tools=tools or None, first_target=len(prompt))


def prompt_response_row(row: NamedRow, prompt: Any, response: Any) -> Conversation:
    """The conversation of a prompt and its response, each given as text or as messages. The response may be None."""
    response_turns = [] if response is None else _as_turns(response, "the response", role="assistant")
    prompt_turns = _as_turns(prompt, "the prompt", role="user")
    conversation = conversation_row(row, prompt_turns, response_turns)
    return replace(conversation, given_as_text=not isinstance(prompt, list))


def _as_turns(value: Any, what: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return as_messages(value, what)
    return [{"role": role, "content": as_text(value, what)}]
