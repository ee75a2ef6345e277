"""The syntaxes in which models write tool calls, as response templates for transformers' `parse_response`.

Few tokenizers bring a response template of their own. `responses.py` takes the first of these formats that reads back
what the chat template writes, so a model needs an entry here only if its syntax is new.
"""

import re
from dataclasses import dataclass
from typing import Any

from stillhouse.core.data.chat.marks import THINK_CLOSE, THINK_OPEN

Field = dict[str, Any]  # of a response template

NAME = r"(?P<name>[\w.-]+)"
NAME_AND_ARGUMENTS = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
BAR = "\N{FULLWIDTH VERTICAL LINE}"  # in DeepSeek's tokens
# A value in Python's or JSON's syntax: a quoted string, balanced brackets, or a bare word or number.
QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
KEYWORD_ARGUMENT = (
    rf"""(?P<key>\w+)=(?P<value>{QUOTED}|(?P<nested>[\[{{](?:{QUOTED}|(?&nested)|[^][{{}}"'])*+[]}}])|[^,]*)"""
)


@dataclass(frozen=True)
class CallFormat:
    """Says how one family of models writes a turn."""

    opener: str  # begins a call. If it is left in the turn's words, the call was malformed
    calls: Field
    thought: tuple[str, str] = (THINK_OPEN, THINK_CLOSE)
    markup: str = "(?!)"  # matches what the format puts around the words and the calls
    has_python_values: bool = False  # the arguments come back as the text of Python literals

    @property
    def response_template(self) -> dict[str, Any]:
        """The template for a turn without its stop token."""
        opening, closing = self.thought
        as_written = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
        return {
            "defaults": {"role": "assistant"},
            # Of the prompt, only a thought that it has opened belongs to the turn.
            "start_anchor_pattern": rf"\A.*?(?={re.escape(opening)}\s*\Z|\Z)",
            "fields": {
                "reasoning_content": {"open": opening, "close": closing, **as_written},
                "tool_calls": {"repeats": True, **self.calls},
                "content": as_written,
            },
        }


def _json(opening: str, closing: str, transform: Any = NAME_AND_ARGUMENTS, **dialect: Any) -> Field:
    delimiters = {"open_pattern": opening, "close_pattern": closing}
    return delimiters | {"content": "json", "content_args": dialect, "transform": transform}


def _tagged(opening: str, closing: str, argument: str) -> Field:
    """Returns the field of calls whose arguments are text. The parser gives each the type in the tool's schema."""
    return _json(opening, closing, tag_pattern=argument) | {"content": "xml-inline"}


def _deepseek(word: str) -> str:
    return f"<{BAR}tool▁{word}{BAR}>"


CALL_FORMATS = {
    "hermes": CallFormat(
        "<tool_call>", _json("<tool_call>", "</tool_call>", {"type": "function", "function": "{content}"})
    ),
    "qwen3-coder": CallFormat(
        "<tool_call>",
        _tagged(
            rf"<tool_call>\s*<function={NAME}>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    "glm": CallFormat(
        "<tool_call>",
        _tagged(
            f"<tool_call>{NAME}",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    "llama3": CallFormat(
        "<|python_tag|>",
        _json(
            r'\A\s*(?:<\|python_tag\|>)?(?=\{[^{]*"name"[^{]*"parameters")',
            r"\Z",
            {"type": "function", "function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
        ),
    ),
    "mistral": CallFormat(
        "[TOOL_CALLS]",
        _json(rf"\[TOOL_CALLS\]{NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        thought=("[THINK]", "[/THINK]"),
    ),
    "mistral-list": CallFormat("[TOOL_CALLS]", {"open": "[TOOL_CALLS]", "content": "json", "repeats": False}),
    "harmony": CallFormat(
        "to=functions.",
        _json(rf"(?:<\|channel\|>\w+)? to=functions\.{NAME}.*?<\|message\|>", r"<\|end\|>"),
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        markup=r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>",
    ),
    "gemma4": CallFormat(
        "<|tool_call>",
        _json(rf"<\|tool_call>call:{NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]),
        thought=("<|channel>thought", "<channel|>"),
    ),
    "deepseek-v3": CallFormat(
        _deepseek("call▁begin"),
        _json(rf"{_deepseek('call▁begin')}function{_deepseek('sep')}{NAME}\s*```json", f"```{_deepseek('call▁end')}"),
        markup=_deepseek("calls▁(?:begin|end)"),
    ),
    "deepseek-v3.1": CallFormat(
        _deepseek("call▁begin"),
        _json(f"{_deepseek('call▁begin')}{NAME}{_deepseek('sep')}", _deepseek("call▁end")),
        markup=_deepseek("calls▁(?:begin|end)"),
    ),
    "deepseek-v4": CallFormat(
        f"<{BAR}DSML{BAR}",
        _tagged(
            f'<{BAR}DSML{BAR} ?invoke name="{NAME}">',
            f"</{BAR}DSML{BAR} ?invoke>",
            f'parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{BAR}DSML{BAR} ?parameter>',
        ),
        markup=rf"</?{BAR}DSML{BAR} ?\w*calls>",
    ),
    "lfm2": CallFormat(
        "<|tool_call_start|>",
        _tagged(
            rf"(?:<\|tool_call_start\|>\[|(?<=<\|tool_call_start\|>.*\)), *){NAME}\(",
            r"\)(?:\]<\|tool_call_end\|>|(?=, *[\w.-]+\((?:\w+=|\))))",
            KEYWORD_ARGUMENT,
        ),
        has_python_values=True,
    ),
    "olmo3": CallFormat(
        "<function_calls>",
        _tagged(
            rf"(?:<function_calls>|(?<=<function_calls>.*\))\n){NAME}\(",
            r"\)(?:\s*</function_calls>|(?=\n[\w.-]+\())",
            KEYWORD_ARGUMENT,
        ),
        has_python_values=True,
    ),
    "minicpm": CallFormat(
        "<function name=",
        _tagged(
            f'<function name="{NAME}">',
            "</function>",
            r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</param>',
        ),
    ),
    "muse": CallFormat(
        "<atem:invoke",
        _tagged(
            f'<atem:invoke name="{NAME}">',
            "</atem:invoke>",
            '<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        thought=(" to=self<|message|>", "<|eom|>"),
        markup=r"<\|start\|>assistant| to=[\w.-]+<\|message\|>|</?atem:function_calls>|<\|eom\|>",
    ),
    "inkling": CallFormat(
        "<|content_invoke_tool_json|>",
        _json(
            r"[\w.-]*<\|content_invoke_tool_json\|>",
            r"<\|end_message\|>",
            {"type": "function", "function": {"name": "{content.name}", "arguments": "{content.args}"}},
        ),
        thought=("<|content_thinking|>", "<|end_message|>"),
        markup=r"<\|(?:message_model|content_text|end_message)\|>",
    ),
}
# For a template without tools, under which only an environment's replies continue an episode.
NO_CALLS = CallFormat("", _json("(?!)", "(?!)"))
