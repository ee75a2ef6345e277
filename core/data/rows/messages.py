"""Brings messages and tools into one form, whichever library wrote them."""

import json
from dataclasses import replace
from typing import Any

from stillhouse.core.data.rows.types import (
    CHAT_COLUMNS,
    IMAGE_PART,
    Conversation,
    Message,
    NamedRow,
    Notice,
    RowError,
    VerbatimObject,
    as_text,
    by_name,
    is_nan,
    json_if_text,
)

TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")
CALLING_ROLES = ("assistant", "gpt", "model")
TOOL_KEYS = ("type", "function", "name", "description", "parameters")  # in OpenAI's order

ARGUMENTS_NOT_JSON = Notice(
    "have a tool call whose arguments are not a JSON object, and are trained as the text that they are",
    "Fix the arguments, or remove those rows.",
)
KEYS_MERGED = Notice(
    "have tools or tool calls whose arguments share one column type with others', which keeps neither the order of "
    "their keys nor the difference between 1 and 1.0",
    "If that matters, save tools and arguments as JSON text.",
)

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


class MessageNormalizer:
    """Rewrites one row's messages and tools. The row itself is left as it is, for templates and rewards."""

    def __init__(self, row: NamedRow, has_struct_types: bool) -> None:
        self.notices: list[Notice] = []
        self._row = dict(row)
        for column in (*CHAT_COLUMNS, "tools", "functions"):
            if column in row:
                self._row[column] = parsed_if_json(self._row[column])
        # A table gives each object the keys of all the others in its column, filled with nulls.
        self._is_padded = has_struct_types or any(map(_has_null_padding, self._row.values()))

    def row(self) -> NamedRow:
        row = {column: self._value(value) for column, value in self._row.items()}
        is_sharegpt = "conversations" in row and "messages" not in row
        if isinstance(row.get("functions"), list) and not row.get("tools"):  # OpenAI's first form
            row["tools"] = [self._tool(tool, wrap=True) for tool in row.pop("functions")]
        elif isinstance(row.get("tools"), list):
            row["tools"] = [self._tool(tool, wrap=is_sharegpt) for tool in row["tools"]]
        return row

    def _tool(self, given: Any, wrap: bool) -> Any:
        tool = parsed_if_json(given)
        if self._is_padded:
            unpadded = without_null_padding(tool)
            if 1 < len(_properties_of(unpadded)) < len(_properties_of(tool)):
                self.notices.append(KEYS_MERGED._replace(example=", ".join(_properties_of(unpadded))))
            tool = _in_usual_order(unpadded)
        return _as_function(tool) if wrap else tool

    def _value(self, value: Any) -> Any:
        if _is_message(value):
            return self._message(value)
        if isinstance(value, list) and value and _is_message(value[0]):
            return [self._message(item) if isinstance(item, dict) else item for item in value]
        return value

    def _message(self, raw: dict[str, Any]) -> dict[str, Any]:
        message = {name: value for name, value in by_name(raw).items() if not is_nan(value)}
        if "content" not in message and "value" in message:
            message["content"] = message.pop("value")
        if isinstance(message.get("content"), list):
            message |= _from_parts(message["content"])
        if not message.get("content") and message.get("refusal"):
            message["content"] = message.pop("refusal")

        speaker_key = "role" if "role" in message else "from"
        if str(message.get(speaker_key)).strip().lower() == "function_call":  # ShareGPT keeps the call in the text
            text = message.pop("content", None)
            if text is None:
                raise RowError("a function_call turn has no content")
            bare_calls = json_if_text(parsed_if_json(text), "a function_call turn")
            message["tool_calls"] = list(map(_as_function, _as_list(bare_calls)))
            message[speaker_key] = "assistant"
        elif message.get("function_call") and not message.get("tool_calls"):  # OpenAI's first form
            message["tool_calls"] = [_as_function(parsed_if_json(message.pop("function_call")))]
        calls = parsed_if_json(message.pop("tool_calls", None))
        if calls:
            message["tool_calls"] = [self._call(parsed_if_json(call)) for call in _as_list(calls)]
        return message

    def _call(self, given: Any) -> Any:
        """Returns a tool call with its arguments as an object. It may be bare, or in OpenAI's envelope."""
        if not isinstance(given, dict):
            return given
        call = _without_nulls(given)
        function = parsed_if_json(given["function"]) if "function" in call else given
        if not isinstance(function, dict) or "name" not in function:
            return given
        arguments = function.get("arguments")
        is_verbatim = isinstance(given, VerbatimObject) or isinstance(function, VerbatimObject)
        if isinstance(arguments, str):
            parsed = parsed_if_json(arguments.strip() or "{}")
            if isinstance(parsed, dict):
                arguments = parsed
            else:
                self.notices.append(ARGUMENTS_NOT_JSON._replace(example=arguments))
        elif isinstance(arguments, dict) and self._is_padded and not is_verbatim:
            arguments = self._unpadded_arguments(arguments)
        function = _without_nulls(function)
        if arguments is not None or "parameters" not in function:
            function["arguments"] = {} if arguments is None else arguments
        return call | {"function": function} if "function" in call else function

    def _unpadded_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        unpadded = without_null_padding(arguments)
        text = json.dumps(unpadded, ensure_ascii=False, default=str)
        was_merged = text != json.dumps(arguments, ensure_ascii=False, default=str)
        has_floats = any(isinstance(value, float) for value in arguments.values())
        if was_merged and (len(unpadded) > 1 or has_floats):
            self.notices.append(KEYS_MERGED._replace(example=text))
        return unpadded


def parsed_if_json(value: Any) -> Any:
    """Returns the list or the object that a text spells. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, object_hook=VerbatimObject)
    except (ValueError, RecursionError):
        return value


def without_null_padding(value: Any) -> Any:
    """Undoes what a column's one type does to its values: it adds null keys, and makes 1 into 1.0 beside a 2.5."""
    if isinstance(value, VerbatimObject):
        return value
    if isinstance(value, dict):
        return {key: without_null_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_null_padding(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).strip().lower() in ("role", "from") for key in value)


def _has_null_padding(value: Any) -> bool:
    """Returns whether a list of messages or tools was once in a table: it has nulls where no one would write them."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    for item in value:
        if not isinstance(item, dict):
            return False
        if item.get("tool_calls", ...) is None and item.get("role", item.get("from")) not in CALLING_ROLES:
            return True
        if None in _properties_of(item).values():
            return True
    return False


def _properties_of(tool: Any) -> dict[str, Any]:
    """Returns a tool's parameters by name."""
    value = tool.get("function", tool) if isinstance(tool, dict) else None
    for key in ("parameters", "properties"):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _in_usual_order(tool: Any) -> Any:
    """Puts a tool's keys into OpenAI's order. Templates print them in order, and a table has an order of its own."""
    if not isinstance(tool, dict) or isinstance(tool, VerbatimObject):
        return tool
    ordered = {key: tool[key] for key in TOOL_KEYS if key in tool} | tool
    if "function" in ordered:
        ordered["function"] = _in_usual_order(ordered["function"])
    return ordered


def _as_function(value: Any) -> Any:
    """Returns a tool or a call in OpenAI's envelope. ShareGPT has them bare."""
    if not isinstance(value, dict) or "function" in value or "name" not in value:
        return value
    return {"type": "function", "function": value}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_nulls(value: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None}


def _from_parts(parts: list[Any]) -> dict[str, Any]:
    """Returns the message fields that a list of content parts stands for."""
    content = []
    reasoning = ""
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        elif kind in TEXT_PARTS:
            content.append({"type": "text", "text": part.get("text")})
        elif kind == "refusal":
            content.append({"type": "text", "text": part.get("refusal")})
        elif kind in REASONING_PARTS and isinstance(part.get(kind) or part.get("text"), str):
            reasoning += part.get(kind) or part["text"]
        else:
            content.append(part)
    return {"content": content, "reasoning_content": reasoning} if reasoning else {"content": content}


def as_messages(value: Any, what: str) -> list[Message]:
    """Returns a list of messages in OpenAI's or ShareGPT's form, in the form that chat templates read."""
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
        calls = _as_list(json_if_text(content, what))
        fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = ""
    if not fields.get("tool_calls"):
        fields.pop("tool_calls", None)  # templates test for the key
        if content is None:
            raise RowError(f"{what} has no content")
    content = "" if content is None else _as_content(content, what)
    return {"role": ROLES[speaker], "content": content, **fields}


def _as_content(value: Any, what: str) -> str | list[dict[str, Any]]:
    """Returns a message's content as one string. It stays a list of parts only if one of them is an image."""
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


def conversation_row(row: NamedRow, prompt: list[Message], rest: list[Message]) -> Conversation:
    """Returns the messages with the row's `system` and `tools` columns. No turn of `prompt` is a target."""
    if row.get("system") and (prompt + rest)[0]["role"] != "system":
        prompt = [{"role": "system", "content": as_text(row["system"], "system")}, *prompt]
    tools = json_if_text(row.get("tools") or None, "tools")
    if tools is not None and not isinstance(tools, list):
        raise RowError("tools must be a list of function descriptions")
    return Conversation(prompt + rest, tools=tools or None, first_target=len(prompt))


def prompt_response_row(row: NamedRow, prompt: Any, response: Any) -> Conversation:
    """Returns the conversation of a prompt and its response, if any. Each is given as text or as messages."""
    response_turns = [] if response is None else _as_turns(response, "the response", role="assistant")
    prompt_turns = _as_turns(prompt, "the prompt", role="user")
    conversation = conversation_row(row, prompt_turns, response_turns)
    return replace(conversation, given_as_text=not isinstance(prompt, list))


def _as_turns(value: Any, what: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return as_messages(value, what)
    return [{"role": role, "content": as_text(value, what)}]
