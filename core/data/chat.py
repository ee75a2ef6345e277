"""Renders a conversation with a chat template, and finds the assistant's text in the result.

Templates need no generation tags, and may rewrite earlier turns, as Qwen3's does when it drops
old thinking. So a turn is located by comparing renderings, never by searching for its words.
"""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from stillhouse.core.data.rows import Conversation, Message, RowError
from stillhouse.core.errors import first_line

MARK = "StillhouseAnswerMark"
MARKED_TURN = {"role": "assistant", "content": MARK}


def _shared_start(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (characters are meant)


@dataclass
class ChatTemplate:
    tokenizer: Any
    text: str | None  # None: the tokenizer's own
    variables: dict[str, Any]

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            options = {"tools": tools, "chat_template": self.text, "add_generation_prompt": prompt, "tokenize": False}
            return self.tokenizer.apply_chat_template(messages, **options, **self.variables)
        except Exception as error:  # a template can raise anything
            raise RowError(f"the chat template failed: {first_line(error)}") from error

    @cached_property
    def _closing(self) -> str:
        """What follows the answer that ends a conversation."""
        _, found, closing = self.render([{"role": "user", "content": "Hello"}, MARKED_TURN]).rpartition(MARK)
        if not found:
            raise RowError("the chat template leaves out the assistant's text")
        return closing

    @cached_property
    def end_token(self) -> str | None:
        """The special token that ends an assistant's turn."""
        added = {*self.tokenizer.get_added_vocab(), *self.tokenizer.all_special_tokens}
        present = [token for token in added if token.strip() and token in self._closing]
        return min(present, key=lambda token: (self._closing.index(token), -len(token)), default=None)

    @cached_property
    def _end_marker(self) -> str:
        """The part of the closing that the model must learn to write."""
        if self.end_token is None:
            return self._closing.rstrip() or self._closing
        return self._closing[: self._closing.index(self.end_token) + len(self.end_token)]

    def answer_spans(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The whole rendering, and the characters of each assistant turn with its end marker."""
        messages, tools = conversation.messages, conversation.tools
        whole = self.render(messages, tools)
        turns = [i for i in range(conversation.first_target, len(messages)) if messages[i]["role"] == "assistant"]
        return whole, [self._locate(whole, messages, turn, tools) for turn in turns]

    def _locate(self, whole: str, messages: list[Message], turn: int, tools: list[Any] | None) -> tuple[int, int]:
        start, end = self._start_from_prompt(whole, messages[:turn], tools), None
        upto = whole if turn == len(messages) - 1 else self.render(messages[: turn + 1], tools)
        if whole.startswith(upto) and upto.endswith(self._closing):
            end = len(upto) - len(self._closing) + len(self._end_marker)
        if start is not None and end is not None:
            return start, end

        # The template treats a conversation's beginning differently from the same turns within the
        # whole. Swap this one turn for a mark, so that all around it renders as it does in the whole.
        swapped = self.render([*messages[:turn], MARKED_TURN, *messages[turn + 1 :]], tools)
        if swapped.count(MARK) != 1:
            raise RowError(f"the chat template does not render message {turn + 1} exactly once")
        before, after = swapped.split(MARK)
        if start is None:
            start = _shared_start(whole, before)
        if end is None:
            kept = min(_shared_start(whole[::-1], after[::-1]), len(whole) - start)
            marker = _shared_start(after, self._end_marker)
            # Only the end marker itself may differ, as it does after Llama 3's tool calls.
            if len(after) - kept > len(self._end_marker):
                raise RowError(f"cannot tell where message {turn + 1} ends: the chat template changes later turns")
            end = len(whole) - min(kept, len(after) - marker)
        return start, end

    def _start_from_prompt(self, whole: str, history: list[Message], tools: list[Any] | None) -> int | None:
        """Where generation would begin, if the whole rendering passes through that very prompt."""
        if not history:
            return None
        prompt = self.render(history, tools, prompt=True)
        return len(prompt) if whole.startswith(prompt) and prompt != self.render(history, tools) else None
