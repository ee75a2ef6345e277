"""Finds the text that follows a sampled turn, without rendering the whole chat again.

A stand-in with the turn's shape is rendered between a question and the messages that answer it. All that comes after
the stand-in is what the real chat would have there too, so a turn costs the same however long the chat has grown.
"""

from collections.abc import Sequence
from dataclasses import replace

from stillhouse.core.data.chat.marks import THINK_CLOSE, THINK_OPEN, split_answer
from stillhouse.core.data.chat.rendering import render_prompt
from stillhouse.core.data.chat.responses import ResponseReader
from stillhouse.core.data.chat.template import PROBE_TEXT, QUESTION_TURN, with_function
from stillhouse.core.data.rows.types import SYSTEM_ROLES, Conversation, Message, text_of

THOUGHT_MARK = "StillhouseThoughtMark"


def _has_reasoning(message: Message) -> bool:
    return bool(message.get("reasoning_content") or split_answer(text_of(message)).thought)


class Continuation:
    """Continues the turns of one chat, whose system prompt, tools and variables it takes from `opening`."""

    def __init__(self, opening: Conversation, reader: ResponseReader) -> None:
        self._reader = reader
        system = [message for message in opening.messages[:1] if message["role"] in SYSTEM_ROLES]
        self._question = replace(opening, messages=[*system, QUESTION_TURN])
        self._prompt = render_prompt(self._question, reader.template)
        # Whether the chat has any reasoning, which the template may come to drop.
        self._has_thought = any(_has_reasoning(each) for each in opening.messages if each["role"] == "assistant")

    def after(self, turn: Message, written: str, stop_token: str | None, answers: Sequence[Message]) -> str | None:
        """Returns what follows a turn, up to where the next begins. `written` is its text before its `stop_token`.

        Returns None if the template would now write the chat so far in another way: for example without its reasoning,
        or with the tools before another message.
        """
        template = self._reader.template
        self._has_thought |= _has_reasoning(turn)
        stand_in, marks = self._stand_in(turn)
        if THINK_CLOSE in written and not self._has_thought:  # an empty thought may be dropped too
            marks.insert(0, THINK_CLOSE)
        chat = replace(self._question, messages=[*self._question.messages, stand_in, *answers])
        rendered = render_prompt(chat, template)
        if not rendered.startswith(self._prompt):
            return None
        rest = rendered[len(self._prompt) :]
        for mark in marks:
            _, found, rest = rest.partition(mark)
            if not found:
                return None

        if "tool_calls" in turn:
            ending = self._reader.call_end_token
            rest = rest[max(0, rest.find(ending)) :]  # past the last call's own closing
        else:
            ending = template.user_turn_opener or template.end_marker
        if not rest.startswith(ending):
            return None
        # The turn is closed as the template closes it, whether it was cut short or stopped on another token.
        if stop_token and stop_token in (ending, *template.special_token.findall(ending)):
            return rest.partition(stop_token)[2]
        return rest

    def _stand_in(self, turn: Message) -> tuple[Message, list[str]]:
        """Returns a turn with a mark in place of each part, and the marks in the order in which a model writes them."""
        has_thought = self._has_thought
        calls = turn.get("tool_calls", [])
        has_words = bool(split_answer(text_of(turn)).answer.strip()) or not calls
        words = [PROBE_TEXT] if has_words else []
        stand_in: Message = {"role": "assistant", "content": "".join(words)}
        if has_thought and self._reader.separates_reasoning:
            stand_in["reasoning_content"] = THOUGHT_MARK
        elif has_thought:
            stand_in["content"] = f"{THINK_OPEN}\n{THOUGHT_MARK}\n{THINK_CLOSE}\n\n{stand_in['content']}"
        if calls:  # a result's header may have its call's name or id, so those stay
            stand_in["tool_calls"] = [with_function(call, arguments={"place": PROBE_TEXT}) for call in calls]
        thoughts = [THOUGHT_MARK] if has_thought else []
        return stand_in, thoughts + words + [PROBE_TEXT] * len(calls)
