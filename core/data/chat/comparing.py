"""Finds the assistant's turns by comparing renderings, for a template that marks would disturb.

This takes time with the square of the number of turns, so `spans.py` is tried first.
"""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

from stillhouse.core.data.chat.spans import Span
from stillhouse.core.data.chat.template import PROBE_TEXT, PROBE_TURN, QUESTION_TURN, ChatTemplate
from stillhouse.core.data.rows.kinds import Conversation, Message, RowError


def _common_prefix_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (characters are meant)


def _common_suffix_length(first: str, second: str) -> int:
    return _common_prefix_length(first[::-1], second[::-1])


@dataclass
class ComparingLocator:
    """Locates the assistant's turns in `whole`, the rendering of `conversation`."""

    template: ChatTemplate
    conversation: Conversation
    whole: str

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        return self.template.render(
            messages,
            self.conversation.tools,
            add_generation_prompt=add_generation_prompt,
            variables=self.conversation.template_variables,
        )

    @cached_property
    def _closing(self) -> str:
        """The text that follows a conversation's last answer, under this row's template variables."""
        rendered = self.template.render([QUESTION_TURN, PROBE_TURN], variables=self.conversation.template_variables)
        _, found, closing = rendered.rpartition(PROBE_TEXT)
        if not found:
            raise RowError("the chat template leaves out the assistant's text")
        return closing

    @cached_property
    def _end_marker(self) -> str:
        """The closing up to its first special token, which the model must learn to write."""
        token = self.template.special_token.search(self._closing)
        if token is None:
            return self._closing.rstrip() or self._closing
        return self._closing[: token.end()]

    def locate(self, turn: int) -> Span:
        """Returns the span of the assistant's message at index `turn`, with its end marker."""
        whole = self.whole
        start = self._start_by_prefix(turn)
        end = self._end_by_prefix(turn)
        if start is not None and end is not None:
            return Span(start, end)

        # The template treats a conversation's beginning differently from the same turns within the
        # whole. Swap this one turn for the probe, so that all around it renders as it does in the whole.
        before, after = self._render_around(turn)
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

    def _start_by_prefix(self, turn: int) -> int | None:
        """Returns where generating this turn would begin, or None unless `whole` starts with that very prompt."""
        history = self.conversation.messages[:turn]
        if not history:
            return None
        prompt = self._render(history, add_generation_prompt=True)
        if not self.whole.startswith(prompt):
            return None
        has_generation_prompt = prompt != self._render(history)
        return len(prompt) if has_generation_prompt else None

    def _end_by_prefix(self, turn: int) -> int | None:
        """Returns where this turn's end marker ends, or None unless `whole` starts with the rendering up to there."""
        messages = self.conversation.messages
        prefix = self.whole if turn == len(messages) - 1 else self._render(messages[: turn + 1])
        if self.whole.startswith(prefix) and prefix.endswith(self._closing):
            return len(prefix) - len(self._closing) + len(self._end_marker)
        return None

    def _render_around(self, turn: int) -> tuple[str, str]:
        """Returns the rendering before and after a probe that takes this turn's place."""
        messages = list(self.conversation.messages)
        messages[turn] = PROBE_TURN
        rendered = self._render(messages)
        if rendered.count(PROBE_TEXT) != 1:
            raise RowError(f"the chat template does not render message {turn + 1} exactly once")
        before, after = rendered.split(PROBE_TEXT)
        return before, after
