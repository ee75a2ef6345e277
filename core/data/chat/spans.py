"""Finds what the model would have to write in a rendered conversation.

Templates need no generation tags, and may rewrite earlier turns, as Qwen3's does when it drops old thinking. The marks
of `marks.py` say where each message is. From there, an assistant's turn starts where the generation prompt would
end, and ends with its end marker:

    <|im_start|>user⏎Hi<|im_end|>⏎<|im_start|>assistant⏎Hello<|im_end|>⏎
                       ^ a mark                              ^ a mark
                       [------------ suffix -----------][---- span ---]

If marks would disturb the template, `DiffLocator` compares renderings instead.
"""

import re
from bisect import bisect_left
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

from stillhouse.core.data.chat.marks import MarkedChat, PartKind, Rendering, split_answer, take_out_marks
from stillhouse.core.data.chat.template import PROBE_TEXT, PROBE_TURN, QUESTION_TURN, ChatTemplate
from stillhouse.core.data.rows.types import SYSTEM_ROLES, Conversation, Message, RowError, text_of

# A longer history is shortened for trial renderings, so that the time grows in line with the number of turns.
LONGEST_FULL_HISTORY = 16  # messages
UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[A-Z_/]*)\Z")
LONGEST_TAG = 64  # characters


class Span(NamedTuple):
    """The characters `start:end` of a rendering."""

    start: int
    end: int


class TrialSuffix(NamedTuple):
    """What a trial rendering has after its last mark, and the place of that mark in the whole rendering."""

    place: int
    text: str


class TurnSpans(NamedTuple):
    """Where an assistant's turn is in the whole rendering."""

    spans: list[Span]  # one, unless the template prints a tool's result inside the turn
    text_end: int  # where the turn's own words end, before any end marker


class TurnLocator:
    """Locates the assistant's turns in `whole`, the rendering of `marked`."""

    def __init__(self, template: ChatTemplate, marked: MarkedChat, whole: Rendering) -> None:
        self._template = template
        self._marked = marked
        self._whole = whole
        self._questions = [turn for turn, message in enumerate(marked.messages) if message["role"] == "user"]
        self._answers = [turn for turn, message in enumerate(marked.messages) if message["role"] == "assistant"]

        count = len(marked.messages)
        self._numbers: list[list[int]] = [[] for _ in range(count)]  # each message's marks, in the order of the text
        for number in whole.places:
            if marked.parts[number].turn >= 0:
                self._numbers[marked.parts[number].turn].append(number)
        # The place of the first mark of any later message. A system prompt does not count: it may move to the top.
        self._limits = [len(whole.text)] * count
        for turn in range(count - 1, 0, -1):
            self._limits[turn - 1] = self._limits[turn]
            if self._numbers[turn] and marked.messages[turn]["role"] not in SYSTEM_ROLES:
                self._limits[turn - 1] = min(self._limits[turn], whole.places[self._numbers[turn][0]])

    def locate(self, turn: int) -> TurnSpans | None:
        """Returns the turn's spans, or None if the template refuses every trial rendering that would find them."""
        start = self._start(turn)
        if start is None:
            return None
        words = text_of(self._marked.original.messages[turn])
        places = self._whole.places
        # Gemma 4 prints a call, its result, and only then the text that came with the call.
        inside = [number for number in self._numbers[turn] if not self._follows_result(number, turn)]
        last = inside[-1] if inside else None
        if last is not None and places[last] < start:
            return None

        text_end = start if last is None else places[last]
        if last is not None and self._marked.parts[last].kind is PartKind.ANSWER:
            text_end = self._skip(text_end, words[len(words.rstrip()) :])  # its mark precedes any trailing space
        end = self._end(turn, last, text_end)
        spans = [Span(start, max(start, end))]
        for number in self._numbers[turn][len(inside) :]:
            if self._marked.parts[number].kind is PartKind.ANSWER:
                length = len(split_answer(words).answer.strip())
                spans.append(Span(places[number] - length, self._skip(places[number], self._template.end_marker)))
        return TurnSpans(spans, text_end)

    def _follows_result(self, number: int, turn: int) -> bool:
        if self._marked.messages[turn].get("tool_responses"):  # Gemma's own form holds the results in the turn
            return self._marked.parts[number].kind is PartKind.ANSWER
        return self._whole.places[number] > self._limits[turn]

    def _skip(self, place: int, text: str) -> int:
        """Returns the place after `text` if the whole rendering has it at `place`, and otherwise `place`."""
        return place + len(text) if self._whole.text.startswith(text, place) else place

    # Trial renderings.

    def _try(self, messages: list[Message], **options: Any) -> str | None:
        """Returns a trial rendering, or None if the template refuses it. That is no fault of the row's."""
        variables = self._marked.original.template_variables
        try:
            return self._template.render(messages, self._marked.tools, variables=variables, **options)
        except RowError:
            return None

    def _history(self, turn: int) -> list[Message]:
        """Returns the messages before a turn. A long history keeps its system prompt, last question and exchange."""
        messages = self._marked.messages
        earlier_questions = bisect_left(self._questions, turn)
        if turn <= LONGEST_FULL_HISTORY or not earlier_questions:
            return messages[:turn]
        question = self._questions[earlier_questions - 1]
        earlier_answers = bisect_left(self._answers, turn)
        recent = max(question + 1, self._answers[earlier_answers - 1] if earlier_answers else 0)
        if not any(self._numbers[recent:turn] if recent < turn else self._numbers[question]):
            return messages[:turn]  # the suffix would start at a mark after which the whole rendering differs
        system = messages[:1] if messages[0]["role"] in SYSTEM_ROLES else []
        return [*system, messages[question], *messages[recent:turn]]

    def _suffix(self, rendered: str) -> TrialSuffix:
        trial = take_out_marks(rendered)
        for number in reversed(trial.places):
            # Mistral moves the system prompt and the tools to the last question, wherever that is.
            if number in self._whole.places and self._marked.parts[number].kind not in (PartKind.SYSTEM, PartKind.TOOL):
                return TrialSuffix(self._whole.places[number], trial.text[trial.places[number] :])
        return TrialSuffix(0, trial.text)

    def _shared_end(self, suffix: TrialSuffix) -> int:
        """Returns the place up to which the whole rendering agrees with a suffix. It is never inside a tag."""
        text = self._whole.text
        if text.startswith(suffix.text, suffix.place):
            return suffix.place + len(suffix.text)
        shared = _common_prefix_length(suffix.text, text[suffix.place : suffix.place + len(suffix.text)])
        tag = UNFINISHED_TAG.search(suffix.text[:shared], max(0, shared - LONGEST_TAG))
        return suffix.place + (tag.start() if tag else shared)

    # The start.

    def last_generation_suffix(self) -> TrialSuffix | None:
        """Returns the end of the generation prompt that the model is given before it writes the last turn."""
        return self._generation_suffix(self._marked.messages[:-1])

    def _generation_suffix(self, history: list[Message]) -> TrialSuffix | None:
        prompt = self._try(history, add_generation_prompt=True) if history else None
        return None if prompt is None else self._suffix(prompt)

    def _start(self, turn: int) -> int | None:
        history = self._history(turn)
        start = self._start_after(history, turn)
        is_shortened = len(history) < turn
        if is_shortened and (start is None or self._is_in_header_number(start, turn)):
            return self._start_after(self._marked.messages[:turn], turn)
        return start

    def _is_in_header_number(self, place: int, turn: int) -> bool:
        """Returns whether a shortened history may have gone wrong because the template numbers the turns."""
        text = self._whole.text
        words = text_of(self._marked.original.messages[turn]).strip()
        is_at_words = bool(words) and text.startswith(words, place)
        return not is_at_words and any(map(str.isdigit, text[place - 1 : place + 1]))

    def _start_after(self, history: list[Message], turn: int) -> int | None:
        suffix = self._generation_suffix(history)
        follows_suffix = suffix is not None and self._whole.text.startswith(suffix.text, suffix.place)
        if suffix is not None and follows_suffix and self._has_generation_prompt(history, suffix):
            return suffix.place + len(suffix.text)

        # The turn does not follow the generation prompt, or there is none. See where a plain answer would begin.
        is_before_question = bool(self._questions) and self._questions[-1] > turn
        following = [QUESTION_TURN, PROBE_TURN] if is_before_question else []
        rendered = self._try([*history, PROBE_TURN, *following])
        if rendered is not None and PROBE_TEXT in rendered:
            suffix = self._suffix(rendered.partition(PROBE_TEXT)[0])
        return None if suffix is None else self._shared_end(suffix)

    def _has_generation_prompt(self, history: list[Message], suffix: TrialSuffix) -> bool:
        if history[-1]["role"] == "user":
            return self._template.has_generation_prompt
        bare = self._try(history)  # some templates have none after a tool's result
        return bare is None or self._suffix(bare) != suffix

    # The end.

    def _end(self, turn: int, last_mark: int | None, text_end: int) -> int:
        message = self._marked.messages[turn]
        if turn == len(self._marked.messages) - 1 and not message.get("tool_responses"):
            return self._end_of_last_turn(self._whole.text)

        tail = None
        if last_mark is not None and self._marked.parts[last_mark].kind is not PartKind.ANSWER:
            tail = self._tail(turn, last_mark)
        if tail is not None and self._whole.text.startswith(tail.text, tail.place):
            openers = (self._template.tool_turn_opener, self._template.user_turn_opener)
            return max(self._skip(tail.place + len(tail.text), opener) for opener in openers)
        marker_end = self._first_marker_end(text_end, self._limits[turn])
        if marker_end is not None:
            return marker_end
        if tail is None:
            return text_end
        # The turn ends on another token than it would as the last.
        shared_end = self._shared_end(tail)
        token = self._template.special_token.match(self._whole.text, shared_end)
        return token.end() if token else shared_end

    def _first_marker_end(self, start: int, limit: int) -> int | None:
        """Returns the end of the first end marker from `start` on, and of the longest of those that begin there."""
        template = self._template
        openers = (template.user_turn_opener, template.tool_turn_opener)
        markers = (template.end_marker, template.earlier_end_marker, *openers)
        places = {marker: self._whole.text.find(marker, start, limit) for marker in markers if marker}
        found = [marker for marker, place in places.items() if place >= 0]
        first = min(found, key=lambda marker: (places[marker], -len(marker)), default=None)
        return None if first is None else places[first] + len(first)

    def _end_of_last_turn(self, text: str) -> int:
        closing = self._template.closing
        if not text.endswith(closing):  # as after a tool call
            return len(text.rstrip())
        if self._template.user_turn_opener:
            return len(text) - len(closing)
        return len(text) - len(closing) + len(self._template.end_marker)

    def _tail(self, turn: int, last_mark: int) -> TrialSuffix | None:
        """Returns what follows a turn's last mark, such as a call's arguments, if the chat ends with that turn."""
        message = self._marked.messages[turn] | {"tool_responses": None}
        if self._numbers[turn][-1] != last_mark:  # its text follows the result
            message["content"] = ""
        rendered = self._try([*self._history(turn), message])
        trial = take_out_marks(rendered or "")
        if last_mark not in trial.places:
            return None
        tail = trial.text[trial.places[last_mark] : self._end_of_last_turn(trial.text)]
        return TrialSuffix(self._whole.places[last_mark], tail)


def _common_prefix_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (characters are meant)


class DiffLocator:
    """Locates the assistant's turns in `whole`, the rendering of `conversation`, by comparing renderings.

    That takes time with the square of the number of turns, so `TurnLocator` is tried first.
    """

    def __init__(self, template: ChatTemplate, conversation: Conversation, whole: str) -> None:
        self._messages = conversation.messages
        self._whole = whole
        self._render = partial(template.render, tools=conversation.tools, variables=conversation.template_variables)
        self._closing = template.closing_under(conversation.template_variables)
        self._end_marker = template.through_first_token(self._closing)

    def locate(self, turn: int) -> Span:
        """Returns the span of the assistant's message at index `turn`, with its end marker."""
        whole = self._whole
        start = self._start_by_prefix(turn)
        end = self._end_by_prefix(turn)
        if start is not None and end is not None:
            return Span(start, end)

        # The template treats a conversation's beginning differently from the same turns within the
        # whole. Swap this one turn for the probe, so that all around it renders as it does in the whole.
        rendered = self._render([*self._messages[:turn], PROBE_TURN, *self._messages[turn + 1 :]])
        if rendered.count(PROBE_TEXT) != 1:
            raise RowError(f"the chat template does not render message {turn + 1} exactly once")
        before, after = rendered.split(PROBE_TEXT)
        if start is None:
            start = _common_prefix_length(whole, before)
        if end is None:
            unchanged = min(_common_prefix_length(whole[::-1], after[::-1]), len(whole) - start)
            # Only the end marker itself may differ, as it does after Llama 3's tool calls.
            if len(after) - unchanged > len(self._end_marker):
                raise RowError(f"cannot tell where message {turn + 1} ends: the chat template changes later turns")
            after_marker = len(after) - _common_prefix_length(after, self._end_marker)
            end = len(whole) - min(unchanged, after_marker)
        return Span(start, end)

    def _start_by_prefix(self, turn: int) -> int | None:
        """Returns where generating this turn would begin, or None unless `whole` starts with that very prompt."""
        history = self._messages[:turn]
        if not history:
            return None
        prompt = self._render(history, add_generation_prompt=True)
        return len(prompt) if self._whole.startswith(prompt) and prompt != self._render(history) else None

    def _end_by_prefix(self, turn: int) -> int | None:
        """Returns where this turn's end marker ends, or None unless `whole` starts with the rendering up to there."""
        prefix = self._whole if turn == len(self._messages) - 1 else self._render(self._messages[: turn + 1])
        if self._whole.startswith(prefix) and prefix.endswith(self._closing):
            return len(prefix) - len(self._closing) + len(self._end_marker)
        return None
