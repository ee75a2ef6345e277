"""Renders a conversation and finds the assistant's text in it, under `DataRules.V1`.

Stored runs and caches depend on every result of this file, the wrong ones too: correct nothing here.

Templates need no generation tags, and may rewrite earlier turns, as Qwen3's does when it drops
old thinking. So a turn is located by comparing renderings, never by searching for its words.

With ChatML, the pieces that are named below are:

    <|im_start|>user⏎Hi<|im_end|>⏎<|im_start|>assistant⏎Hello<|im_end|>⏎
                                                        [---- span ---]
                                                             [-closing-]
                                                             [--------]  the end marker: the closing up to its end token
"""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from stillhouse.core.data.rows.kinds import Conversation, Message, RowError
from stillhouse.core.utils.errors import first_line

# An answer that no template or row contains, so that its place in a rendering is certain.
PROBE_TEXT = "StillhouseAnswerMark"
PROBE_TURN = {"role": "assistant", "content": PROBE_TEXT}


class Span(NamedTuple):
    """The characters `start:end` of a rendering."""

    start: int
    end: int


def _common_prefix_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (characters are meant)


def _common_suffix_length(first: str, second: str) -> int:
    return _common_prefix_length(first[::-1], second[::-1])


@dataclass
class ChatTemplateV1:
    """A tokenizer's Jinja chat template, with the variables that it is given."""

    tokenizer: Any
    text: str | None  # None: the tokenizer's own
    variables: dict[str, Any]

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, add_generation_prompt: bool = False
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.text,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self.variables,
            )
        except Exception as error:  # a template can raise anything
            raise RowError(f"the chat template failed: {first_line(error)}") from error

    @cached_property
    def _closing(self) -> str:
        """The text that follows a conversation's last answer."""
        rendered = self.render([{"role": "user", "content": "Hello"}, PROBE_TURN])
        _, found, closing = rendered.rpartition(PROBE_TEXT)
        if not found:
            raise RowError("the chat template leaves out the assistant's text")
        return closing

    @cached_property
    def end_token(self) -> str | None:
        """The special token that ends an assistant's turn: the first in the closing, and the longest of those."""
        special = {*self.tokenizer.get_added_vocab(), *self.tokenizer.all_special_tokens}
        present = [token for token in special if token.strip() and token in self._closing]
        return min(present, key=lambda token: (self._closing.index(token), -len(token)), default=None)

    @cached_property
    def _end_marker(self) -> str:
        """The part of the closing that the model must learn to write."""
        if self.end_token is None:
            return self._closing.rstrip() or self._closing
        end = self._closing.index(self.end_token) + len(self.end_token)
        return self._closing[:end]

    def answer_spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The whole rendering, and the span of each assistant turn that is a target, with its end marker."""
        messages = conversation.messages
        whole = self.render(messages, conversation.tools)
        spans = [
            self._locate(whole, conversation, turn)
            for turn in range(conversation.first_target, len(messages))
            if messages[turn]["role"] == "assistant"
        ]
        return whole, spans

    def _locate(self, whole: str, conversation: Conversation, turn: int) -> Span:
        start = self._start_by_prefix(whole, conversation, turn)
        end = self._end_by_prefix(whole, conversation, turn)
        if start is not None and end is not None:
            return Span(start, end)

        # The template treats a conversation's beginning differently from the same turns within the
        # whole. Swap this one turn for the probe, so that all around it renders as it does in the whole.
        before, after = self._render_around(conversation, turn)
        if start is None:
            start = _common_prefix_length(whole, before)
        if end is None:
            unchanged = min(_common_suffix_length(whole, after), len(whole) - start)
            # Only the end marker itself may differ, as it does after Llama 3's tool calls.
            if len(after) - unchanged > len(self._end_marker):
                raise RowError(f"cannot tell where message {turn + 1} ends: the chat template changes later turns")
            after_marker = len(after) - _common_prefix_length(after, self._end_marker)
            end = len(whole) - min(unchanged, after_marker)
        return Span(start, end)

    def _start_by_prefix(self, whole: str, conversation: Conversation, turn: int) -> int | None:
        """Where generating this turn would begin. None unless the whole rendering starts with that very prompt."""
        history = conversation.messages[:turn]
        if not history:
            return None
        prompt = self.render(history, conversation.tools, add_generation_prompt=True)
        if not whole.startswith(prompt):
            return None
        has_generation_prompt = prompt != self.render(history, conversation.tools)
        return len(prompt) if has_generation_prompt else None

    def _end_by_prefix(self, whole: str, conversation: Conversation, turn: int) -> int | None:
        """Where this turn's end marker ends. None unless the whole rendering starts with the one that stops there."""
        is_last = turn == len(conversation.messages) - 1
        prefix = whole if is_last else self.render(conversation.messages[: turn + 1], conversation.tools)
        if whole.startswith(prefix) and prefix.endswith(self._closing):
            return len(prefix) - len(self._closing) + len(self._end_marker)
        return None

    def _render_around(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        """The rendering before and after a probe that takes this turn's place."""
        messages = list(conversation.messages)
        messages[turn] = PROBE_TURN
        rendered = self.render(messages, conversation.tools)
        if rendered.count(PROBE_TEXT) != 1:
            raise RowError(f"the chat template does not render message {turn + 1} exactly once")
        before, after = rendered.split(PROBE_TEXT)
        return before, after
