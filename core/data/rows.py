"""Turns each supported form of row into one of three: tokens, plain text, or a conversation."""

import json
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

NO_TARGET = -100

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
COLUMN_PAIRS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
]
PROMPTS = ("prompt", "instruction", "question")

Message = dict[str, Any]


class RowError(Exception):
    """What is wrong with a row. Whoever knows its file and line adds them."""


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    labels: list[int]  # unshifted


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    first_target: int = 0  # assistant turns before this message belong to the prompt
    given_as_text: bool = False  # the prompt was a string, not a list of messages


Row = Tokens | Text | Conversation


def column_name(key: Any) -> str:
    """Names match whatever their letter case, their padding and the way their accents are composed."""
    return unicodedata.normalize("NFC", str(key)).strip().lower()


def by_name(mapping: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, since tables fill absent columns with those."""
    named = {column_name(key): value for key, value in mapping.items() if value is not None}
    if len(named) < sum(value is not None for value in mapping.values()):
        raise RowError(f"two of the keys {', '.join(map(str, mapping))} differ only in letter case or spaces")
    return named


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RowError(f"{what} must be text, not {type(value).__name__}")
    return str(value)


def _json_if_text(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is text, but not JSON ({error})") from None


def _content(value: Any, what: str) -> str | list[dict[str, Any]]:
    """Text, unless there is an image among its parts."""
    if not isinstance(value, list):
        return _text(value, what)
    parts = []
    for part in value:
        if not isinstance(part, dict) or part.get("type") not in ("text", "image"):
            raise RowError(f"{what} has a part whose type is neither text nor image")
        parts.append(
            {"type": "image"} if part["type"] == "image" else {"type": "text", "text": _text(part.get("text"), what)}
        )
    return parts if {"type": "image"} in parts else "".join(part["text"] for part in parts)


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def count_image_parts(row: "Row") -> int:
    contents = (message["content"] for message in row.messages) if isinstance(row, Conversation) else ()
    return sum(content.count({"type": "image"}) for content in contents if isinstance(content, list))


def image_paths(row: dict[str, Any]) -> list[str]:
    paths = row.get("images") or []
    paths = _json_if_text(paths, "images") if str(paths).startswith("[") else [paths]
    if not all(isinstance(path, str) for path in paths):
        raise RowError("images must be a list of paths")
    return paths


def with_images_first(row: "Row", count: int) -> "Row":
    """A prompt that is plain text has nowhere to say where its images go."""
    if not (isinstance(row, Conversation) and row.given_as_text and count):
        return row
    messages, last = list(row.messages), row.first_target - 1
    parts = [*[{"type": "image"}] * count, {"type": "text", "text": messages[last]["content"]}]
    messages[last] = messages[last] | {"content": parts}
    return replace(row, messages=messages)


def _message(raw: Any, what: str) -> Message:
    if not isinstance(raw, dict):
        raise RowError(f"{what} must be an object with a role and content")
    message = by_name(raw)
    role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if role not in ROLES:
        raise RowError(f"{what} has the role {role!r}. Use system, user, assistant or tool")
    content = message.pop("content", message.pop("value", None))
    if role == "function_call":  # ShareGPT keeps the call in the turn's text
        calls = _json_if_text(content, what)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"], content = [{"type": "function", "function": call} for call in calls], ""
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # templates test for the key
        if content is None:
            raise RowError(f"{what} has no content")
    return {"role": ROLES[role], "content": _content("" if content is None else content, what), **message}


def _messages(value: Any, key: str) -> list[Message]:
    value = _json_if_text(value, key)
    if not isinstance(value, list) or not value:
        raise RowError(f"{key} must be a list of at least one message")
    return [_message(raw, f"message {number} of {key}") for number, raw in enumerate(value, 1)]


def _turns(value: Any, key: str, role: str) -> list[Message]:
    return _messages(value, key) if isinstance(value, list) else [{"role": role, "content": _text(value, key)}]


def _conversation(row: dict[str, Any], prompt: list[Message], rest: list[Message]) -> Conversation:
    if row.get("system") and (prompt + rest)[0]["role"] != "system":
        prompt = [{"role": "system", "content": _text(row["system"], "system")}, *prompt]
    tools = _json_if_text(row.get("tools") or None, "tools")
    if tools is not None and not isinstance(tools, list):
        raise RowError("tools must be a list of function descriptions")
    return Conversation(prompt + rest, tools or None, len(prompt))


def _integers(value: Any, key: str) -> list[int]:
    value = _json_if_text(value, key)
    if not isinstance(value, list) or not value or set(map(type, value)) != {int}:
        raise RowError(f"{key} must be a list of at least one integer")
    return value


def _tokens(row: dict[str, Any]) -> Tokens:
    ids = _integers(row["input_ids"], "input_ids")
    labels, mask = (
        _integers(row.get(key, default), key) for key, default in (("labels", ids), ("attention_mask", [1]))
    )
    for key, values in (("labels", labels), ("attention_mask", mask)):
        if key in row and len(values) != len(ids):
            raise RowError(f"{key} has {len(values)} entries and input_ids has {len(ids)}; they must match")
    if not any(mask):
        raise RowError("attention_mask hides every token")
    if not all(mask):  # padding, which packing has no use for
        ids, labels = ([value for value, real in zip(values, mask, strict=True) if real] for values in (ids, labels))
    return Tokens(ids, labels)


def pair_row(row: dict[str, Any], prompt: Any, response: Any) -> Conversation:
    answer = [] if response is None else _turns(response, "the response", "assistant")
    conversation = _conversation(row, _turns(prompt, "the prompt", "user"), answer)
    return replace(conversation, given_as_text=not isinstance(prompt, list))


def text_row(value: Any) -> Text:
    return Text(_text(value, "text"))


def has_known_form(columns: Collection[str], prompt_only: bool) -> bool:
    alone = any(key in columns for key in ("input_ids", "messages", "conversations", "text", *PROMPTS * prompt_only))
    return alone or any(first in columns and second in columns for first, second in COLUMN_PAIRS)


def detect_row(row: dict[str, Any], prompt_only: bool) -> Row:
    """`row` has been through `by_name`. With `prompt_only`, it need not have a response."""
    if "input_ids" in row:
        return _tokens(row)
    for key in ("messages", "conversations"):
        if key in row:
            return _conversation(row, [], _messages(row[key], key))
    for first, second in (*COLUMN_PAIRS, *((name, "") for name in PROMPTS * prompt_only)):
        if first in row and (second in row or not second):
            prompt, extra = row[first], row.get("input") or row.get("context")
            if first == "instruction" and extra:
                prompt = f"{_text(prompt, first)}\n\n{_text(extra, 'input')}"
            return pair_row(row, prompt, row[second] if second else None)
    if "text" in row:
        return text_row(row["text"])
    raise RowError(
        f"cannot tell what to train on: the row has {', '.join(row) or 'nothing'}. Give it messages, conversations, "
        "prompt and completion, instruction and output, text or input_ids; or set data.prompt_key and "
        "data.response_key"
    )
