"""A tokenizer's chat template: how it is given a conversation, and how it ends the assistant's turns.

Both are learned once, from a few trial renderings. With ChatML, the pieces that are named below are:

    <|im_start|>user⏎Hi<|im_end|>⏎<|im_start|>assistant⏎Hello<|im_end|>⏎
                                                             [-closing-]
                                                             [--------]  the end marker: the closing up to its end token
"""

import datetime
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stillhouse.core.data.chat.sandbox import run_template
from stillhouse.core.data.rows.types import Message, RowError
from stillhouse.core.utils.errors import first_line

DEFAULT_DATE = "2024-07-26"  # the day that Llama 3's templates print when they have no clock
DATE_VARIABLE = "strftime_now"  # the function that templates call. As a variable, it gives the day
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of these
TOOL_ROLES = ("tool", "ipython", "environment")  # a template may know only one of these
OPENING_TAG = re.compile(r"\s*<[^<>\s]+>")  # like a special token, for a tokenizer that lacks the template's

# An answer that no template or row contains, so that its place in a rendering is certain.
PROBE_TEXT = "StillhouseAnswerMark"
PROBE_TURN = {"role": "assistant", "content": PROBE_TEXT}
QUESTION_TEXT = "StillhouseQuestionMark"
QUESTION_TURN = {"role": "user", "content": QUESTION_TEXT}
EXCHANGE = [QUESTION_TURN, PROBE_TURN]
SYSTEM_TURN = {"role": "system", "content": "Hello"}
CALL_ID = "call00001"  # Mistral's templates demand nine letters or digits
CALL_ARGUMENTS = {"place": PROBE_TEXT}
RESULT_TURN = {"role": "tool", "name": "probe", "tool_call_id": CALL_ID, "content": QUESTION_TEXT}


@dataclass
class ChatTemplate:
    """A tokenizer's Jinja chat template, with the variables that it is given."""

    tokenizer: Any
    text: str | None  # None: the tokenizer's own
    variables: dict[str, Any]

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Returns the text of a conversation. `variables` are a row's own, and win over the template's."""
        messages = [self._adapt(message) for message in messages]
        return self._run(messages, tools, add_generation_prompt, variables)

    def source(self, tools: list[Any] | None = None) -> str:
        """Returns the template's text. A tokenizer may have a second one, for conversations with tools."""
        return self.tokenizer.get_chat_template(self.text, tools)

    def _run(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        add_generation_prompt: bool = False,
        row_variables: dict[str, Any] | None = None,
    ) -> str:
        variables = self.variables | (row_variables or {})
        try:
            today = datetime.datetime.fromisoformat(str(variables.get(DATE_VARIABLE, DEFAULT_DATE)))
        except ValueError:
            raise RowError(f"chat_template_kwargs.{DATE_VARIABLE} must be a date, such as 2026-01-31") from None
        request: dict[str, Any] = {"tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            if self._renders_by_itself:
                request |= {"chat_template": self.text, "tokenize": False}
                return self.tokenizer.apply_chat_template(messages, **(variables | request))
            variables = {"documents": None} | self.tokenizer.special_tokens_map | variables
            return run_template(self.source(tools), variables | request | {"messages": messages}, today)
        except RowError:
            raise
        except Exception as error:  # a template can raise anything
            raise RowError(f"the chat template failed: {first_line(error)}") from error

    @cached_property
    def _renders_by_itself(self) -> bool:
        """Whether the tokenizer's own code takes the place of transformers' rendering."""
        from transformers import PreTrainedTokenizerBase

        return type(self.tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template

    def _try(self, messages: list[Message]) -> str:
        """Returns a trial rendering, or an empty text if the template refuses it. That is no fault of a row's."""
        try:
            return self._run(messages)
        except RowError:
            return ""

    # The form in which the template wants its messages.

    def _adapt(self, message: Message) -> Message:
        """Returns the message in the form that this template reads."""
        message = {key: value for key, value in message.items() if value is not None}
        reasoning = next((message[name] for name in REASONING_FIELDS if name in message), None)
        if reasoning is not None:
            message = {"thinking": reasoning, "reasoning": reasoning} | message | {"reasoning_content": reasoning}
        if message["role"] == "developer" and not self.knows_developer:
            message["role"] = "system"
        if message["role"] == "tool":
            message["role"] = self._tool_role
        if message.get("tool_calls") and self._wants_text_arguments:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return _with_parts(message) if self.wants_parts else message

    @cached_property
    def wants_parts(self) -> bool:
        """Whether content must be a list of parts, as under the templates of some vision models."""
        as_parts = [_with_parts(message) for message in EXCHANGE]
        return not _prints_both(self._try(EXCHANGE)) and _prints_both(self._try(as_parts))

    @cached_property
    def knows_developer(self) -> bool:
        messages = [{"role": "developer", "content": PROBE_TEXT}, QUESTION_TURN]
        if self.wants_parts:
            messages = [_with_parts(message) for message in messages]
        return PROBE_TEXT in self._try(messages)

    def knows_role(self, role: str) -> bool:
        source = str(self.text or self.tokenizer.chat_template)
        return f'"{role}"' in source or f"'{role}'" in source

    @cached_property
    def _tool_role(self) -> str:
        return next((role for role in TOOL_ROLES if self.knows_role(role)), "tool")

    @cached_property
    def needs_call_ids(self) -> bool:
        """Whether it refuses a call and a result that no id ties together, as Mistral's does."""
        call = _call_turn(CALL_ARGUMENTS)
        bare_call = call | {"tool_calls": [call["tool_calls"][0] | {"id": None}]}
        bare: list[Message] = [QUESTION_TURN, bare_call, {"role": "tool", "content": QUESTION_TEXT}]
        return not self._probe(bare) and bool(self._probe([QUESTION_TURN, call, RESULT_TURN]))

    @cached_property
    def result_tag(self) -> str | None:
        """The name of the tag that the template puts around a tool's result, such as `tool_response`."""
        turns = [QUESTION_TURN, _call_turn(CALL_ARGUMENTS), RESULT_TURN]
        found = re.search(rf"<(\w+)>\s*{QUESTION_TEXT}\s*</\1>\s*(?!.*{PROBE_TEXT})", self._probe(turns), re.DOTALL)
        return found[1] if found else None

    @cached_property
    def doubles_thoughts(self) -> bool:
        """Whether it reads reasoning only from a field, and prints an empty thought before one in the text."""
        in_text = {"role": "assistant", "content": f"<think>{CALL_ID}</think>{PROBE_TEXT}"}
        in_field = PROBE_TURN | {"reasoning_content": CALL_ID}
        answers = [self._probe([QUESTION_TURN, turn]).rpartition(QUESTION_TEXT)[2] for turn in (in_text, in_field)]
        return answers[0].count("</think>") > 1 and CALL_ID in answers[1]

    @cached_property
    def prints_reasoning(self) -> bool:
        """Whether it prints the reasoning that the last turn has in a field of its own."""
        return CALL_ID in self._probe([QUESTION_TURN, PROBE_TURN | {"reasoning_content": CALL_ID}])

    @cached_property
    def takes_result_without_call(self) -> bool:
        """Whether it prints a tool's result after a turn that has no calls."""
        return CALL_ID in self._probe([*EXCHANGE, {"role": "tool", "content": CALL_ID}])

    @cached_property
    def answer_header(self) -> str:
        """What lies between the user's last words and the answer, but for think tags. It must have a special token."""
        try:
            header = self.render([QUESTION_TURN], add_generation_prompt=True).rpartition(QUESTION_TEXT)[2]
        except RowError:
            return ""
        header = without_think_tags(header).lstrip()
        return header if self.special_token.search(header) else ""

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Whether a call's arguments must be JSON text. Given an object, such a template fails or prints Python."""
        rendered = self._try([QUESTION_TURN, _call_turn(CALL_ARGUMENTS)])
        if PROBE_TEXT in rendered and repr(CALL_ARGUMENTS) not in rendered:
            return False
        return PROBE_TEXT in self._try([QUESTION_TURN, _call_turn(json.dumps(CALL_ARGUMENTS))])

    # How the template ends an assistant's turn.

    @cached_property
    def special_token(self) -> re.Pattern[str]:
        """Matches any special or added token, and the longest of those that start at one place."""
        tokens = {*self.tokenizer.get_added_vocab(), *self.tokenizer.all_special_tokens}
        visible = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, visible)) or "(?!)")

    @cached_property
    def control_token_start(self) -> re.Pattern[str]:
        """Matches the first character of each special token, and of each added token that the template prints."""
        source = str(self.text or self.tokenizer.chat_template)
        added = self.tokenizer.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special or token.content in source]
        spellings = "|".join(re.escape(token) for token in tokens if len(token.strip()) > 1)
        return re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)

    def _probe(self, messages: list[Message], variables: dict[str, Any] | None = None) -> str:
        """Returns a trial rendering of adapted messages, or an empty text. Some templates insist on a system prompt."""
        for trial in (messages, [SYSTEM_TURN, *messages]):
            with suppress(RowError):
                return self.render(trial, variables=variables)
        return ""

    def _text_between(self, messages: list[Message], first: str, second: str) -> str:
        """Returns what lies between `first` and the next `second` in a trial rendering, or an empty text."""
        _, _, rest = self._probe(messages).partition(first)
        between, found, _ = rest.partition(second)
        return between if found else ""

    def closing_under(self, variables: dict[str, Any]) -> str:
        """Returns the text that follows a conversation's last answer, under a row's own variables."""
        _, found, closing = self._probe(EXCHANGE, variables).rpartition(PROBE_TEXT)
        if not found:
            self.render(EXCHANGE, variables=variables)  # if the template fails, its own error says more
            raise RowError("the chat template leaves out the assistant's text")
        return closing

    @cached_property
    def closing(self) -> str:
        return self.closing_under({})

    @cached_property
    def _before_question(self) -> str:
        """The text between an answer and the user's next words."""
        return self._text_between([*EXCHANGE, QUESTION_TURN], PROBE_TEXT, QUESTION_TEXT)

    @cached_property
    def end_marker(self) -> str:
        """The part of the closing that the model must learn to write."""
        closing = self.closing
        token = self.special_token.search(closing)
        while token is not None:  # Cohere's templates end every turn on two tokens, and generation stops at the second
            is_last = token[0] == self.tokenizer.eos_token or not closing[token.end() :].strip()
            if is_last and self._before_question.startswith(closing[: token.end()]):
                return closing[: token.end()]
            token = self.special_token.match(closing, token.end())
        return self.through_first_token(closing)

    def through_first_token(self, closing: str) -> str:
        """Returns a closing up to the end of its first special token, or else without its trailing space."""
        token = self.special_token.search(closing)
        return closing[: token.end()] if token else closing.rstrip() or closing

    @cached_property
    def earlier_end_marker(self) -> str:
        """The end marker of an answer that is not the last. gpt-oss closes those as it closes a user's turn."""
        if self._before_question.startswith(self.end_marker):
            return self.end_marker
        after_question = self._text_between(EXCHANGE, QUESTION_TEXT, PROBE_TEXT)
        tag = OPENING_TAG.match(self._before_question)
        marker = self._opening_token(self._before_question) or (tag[0] if tag else "")
        return marker if after_question.startswith(marker) else ""

    @cached_property
    def user_turn_opener(self) -> str:
        """The token that opens the user's turn, if the model stops by writing it, as under GLM's templates."""
        if self.closing.strip():
            return ""
        return self._opening_token(self._before_question)

    @cached_property
    def tool_turn_opener(self) -> str:
        """The token that opens the tool's turn, if the model stops a tool call by writing it."""
        if not self.user_turn_opener:
            return ""
        call = [QUESTION_TURN, _call_turn(CALL_ARGUMENTS)]
        before = self._probe(call).removesuffix(self.closing)
        after = self._probe([*call, RESULT_TURN])
        return self._opening_token(after[len(before) :]) if before and after.startswith(before) else ""

    def _opening_token(self, text: str) -> str:
        """Returns the special token that a text starts with, if any, and the spaces before it."""
        token = self.special_token.match(text, len(text) - len(text.lstrip()))
        return text[: token.end()] if token else ""

    @cached_property
    def end_token(self) -> str | None:
        """The special token that ends an assistant's turn: the first in the closing, or else the next turn's opener."""
        token = self.special_token.search(self.closing + self.user_turn_opener)
        return token[0] if token else None

    @cached_property
    def has_generation_prompt(self) -> bool:
        try:
            return self.render([QUESTION_TURN], add_generation_prompt=True) != self.render([QUESTION_TURN])
        except RowError:
            return False

    @cached_property
    def opens_with_bos(self) -> bool:
        """Whether the template prints BOS, and only at the start. SmolLM2's BOS opens every turn."""
        bos = self.tokenizer.bos_token
        rendered = self._probe(EXCHANGE)
        return bool(bos) and rendered.startswith(bos) and bos not in rendered[len(bos) :]


def without_think_tags(prompt: str) -> str:
    """Returns a prompt without the space, and the empty or just opened thought, that it ends on."""
    return prompt.rstrip().removesuffix("</think>").rstrip().removesuffix("<think>").rstrip()


def _prints_both(rendered: str) -> bool:
    return QUESTION_TEXT in rendered and PROBE_TEXT in rendered


def _with_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _call_turn(arguments: dict[str, str] | str) -> Message:
    call = {"id": CALL_ID, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def function_of(entry: Any) -> dict[str, Any]:
    """Returns the name and the rest of a tool or a tool call, which OpenAI's form nests under `function`."""
    if not isinstance(entry, dict):
        return {}
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Returns a tool or a tool call, with changes to the fields that `function_of` gives."""
    function = function_of(entry)
    return entry | changes if function is entry else entry | {"function": function | changes}


def _with_text_arguments(call: Any) -> Any:
    arguments = function_of(call).get("arguments", "")
    if isinstance(arguments, str):
        return call
    return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
