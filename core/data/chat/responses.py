"""Reads a sampled turn back into a message, with its reasoning and its tool calls. transformers' parser does that."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from stillhouse.core.data.chat.call_formats import CALL_FORMATS, NO_CALLS, CallFormat
from stillhouse.core.data.chat.marks import THINK_CLOSE, THINK_OPEN
from stillhouse.core.data.chat.rendering import render_chat
from stillhouse.core.data.chat.template import QUESTION_TURN, REASONING_FIELDS, RESULT_TURN, ChatTemplate, function_of
from stillhouse.core.data.rows.types import Conversation, Message, RowError
from stillhouse.core.utils.errors import first_line

# What a model's text can make the parser, JSON or `ast.literal_eval` raise.
PARSE_ERRORS = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)
PROBE_ARGUMENTS = {"place": "Le Havre", "days": 3}
PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "A."}, "days": {"type": "integer", "description": "B."}},
    "required": ["place"],
}
PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "C.", "parameters": PROBE_PARAMETERS}}]
PROBE_CALL = {"type": "function", "function": {"name": "probe", "arguments": PROBE_ARGUMENTS}}
STRICT_CALL_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's models write their own, and its templates refuse any other


class Response(NamedTuple):
    """Holds an assistant's turn."""

    message: Message
    fault: str | None = None  # why its calls cannot be read. The message then has the turn's text, and no calls


def checked_call(call: Any) -> dict[str, Any]:
    """Returns a call in OpenAI's form, with its arguments as an object. Raises one of `PARSE_ERRORS` for a bad one."""
    function = function_of(call)
    name = function.get("name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    checked = {"type": "function", "function": {"name": name, "arguments": arguments}}
    json.dumps(checked, ensure_ascii=False, allow_nan=False).encode()  # a template and a log must be able to print it
    return checked


def _python_value(value: Any) -> Any:
    """Returns the value of a literal in JSON's or Python's syntax. Nothing is run."""
    if not isinstance(value, str):  # the tool's schema has given it its type
        return value
    with suppress(ValueError):
        return json.loads(value, strict=False)
    return ast.literal_eval(value.replace("\n", r"\n"))


def _container_arguments(name: str, tools: list[Any]) -> set[str]:
    """Returns those of a tool's arguments that are lists or objects."""
    schema = next((function for function in map(function_of, tools) if function["name"] == name), {})
    properties = schema.get("parameters", {}).get("properties", {})
    return {argument for argument, about in properties.items() if about.get("type") in ("array", "object")}


@dataclass(frozen=True)
class ResponseReader:
    """Reads the turns that a model writes under one chat template."""

    template: ChatTemplate
    call_format: CallFormat | None  # None: the tokenizer's own response template
    call_end_token: str = ""  # ends a turn that has calls

    @staticmethod
    def without_tools(template: ChatTemplate) -> "ResponseReader":
        with suppress(RowError):
            return ResponseReader.for_tools(template)
        return ResponseReader(template, NO_CALLS)

    @staticmethod
    def for_tools(template: ChatTemplate) -> "ResponseReader":
        """Returns a reader that gets a call back from what the template writes for it, or raises a `RowError`."""
        turn = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        result = {"role": "tool", "name": "probe", "content": RESULT_TURN["content"]}
        chat = render_chat(Conversation([QUESTION_TURN, turn, result], PROBE_TOOLS), template)
        span = chat.spans[0] if chat.spans else None
        if span is None or "Le Havre" not in chat.text or result["content"] not in chat.text[span.end :]:
            raise RowError("the chat template leaves out tool calls or their results. Use a model that has tools")
        written = chat.text[span.start : span.end]
        *_, end_token = ["", *template.special_token.findall(written)]
        if not end_token or not written.endswith(end_token):
            raise RowError(
                "the chat template ends a call on no special token, where sampling could stop. Add that token"
            )

        own = [None] if getattr(template.tokenizer, "response_template", None) else []
        for call_format in [*own, *CALL_FORMATS.values()]:
            reader = ResponseReader(template, call_format, end_token)
            message, _ = reader.read(written.removesuffix(end_token), end_token, chat.text[: span.start], PROBE_TOOLS)
            if [call["function"] for call in message.get("tool_calls", ())] == [PROBE_CALL["function"]]:
                return reader
        raise RowError(
            f"the chat template writes a call as {written!r:.200}, which is no syntax that Stillhouse knows. "
            "Give the tokenizer a response_template in its tokenizer_config.json"
        )

    @property
    def separates_reasoning(self) -> bool:
        """Whether a message has its reasoning in a field. Otherwise it stays in the text, in think tags."""
        has_other_tags = self.call_format is None or self.call_format.thought != (THINK_OPEN, THINK_CLOSE)
        return has_other_tags or self.template.prints_reasoning

    def read(self, text: str, stop_token: str | None, prompt_end: str, tools: list[Any] | None) -> Response:
        """Returns the message of a turn. One without a `stop_token` was cut short, so none of its calls counts."""
        fault = None
        if stop_token is not None:
            try:
                return Response(self._parsed(text, stop_token, prompt_end, tools))
            except PARSE_ERRORS as error:
                fault = first_line(error)
        opened = THINK_OPEN if prompt_end.rstrip().endswith(THINK_OPEN) else ""
        return Response({"role": "assistant", "content": opened + text}, fault if tools else None)

    def _parsed(self, text: str, stop_token: str, prompt_end: str, tools: list[Any] | None) -> Message:
        parse = self.template.tokenizer.parse_response
        call_format = self.call_format
        if call_format is None:
            parsed = parse(text + stop_token, prefix=prompt_end, tools=tools)
            words = str(parsed.get("content", "")).removesuffix(stop_token)
        else:
            parsed = parse(text, call_format.response_template, prefix=prompt_end, tools=tools)
            words = re.sub(call_format.markup, "", parsed.get("content", ""))
            if call_format.opener and call_format.opener in words:
                raise ValueError(f"no call can be read after {call_format.opener}")
        calls = [self._call(call, tools or []) for call in parsed.get("tool_calls", ())]
        if calls and not tools:
            raise ValueError("there are no tools, so this is only text")

        message: Message = {"role": "assistant", "content": words.strip()}
        reasoning = next((parsed[name] for name in REASONING_FIELDS if parsed.get(name, "").strip()), None)
        if reasoning and self.separates_reasoning:
            message["reasoning_content"] = reasoning.strip()
        elif reasoning:
            message["content"] = f"{THINK_OPEN}{reasoning}{THINK_CLOSE}{words.rstrip()}"
        return message | ({"tool_calls": calls} if calls else {})

    def _call(self, parsed: Any, tools: list[Any]) -> dict[str, Any]:
        call = checked_call(parsed)
        arguments = call["function"]["arguments"]
        if self.call_format is not None and self.call_format.has_python_values:
            arguments |= {name: _python_value(value) for name, value in arguments.items()}
        for name in _container_arguments(call["function"]["name"], tools) & arguments.keys():
            arguments[name] = _python_value(arguments[name])  # some templates print lists and dicts as Python does
        call = checked_call(call)
        if STRICT_CALL_ID.fullmatch(str(parsed.get("id"))):
            call["id"] = str(parsed["id"])
        return call
