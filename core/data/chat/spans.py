"""Finds what the model would have to write in a rendered conversation.

Templates need no generation tags, and may rewrite earlier turns, as Qwen3's does when it drops old thinking. The marks
of `chat_marks.py` say where each message is. From there, an assistant's turn starts where the generation prompt would
end, and ends with its end marker:

    <|im_start|>user⏎Hi<|im_end|>⏎<|im_start|>assistant⏎Hello<|im_end|>⏎
                       ^ a mark                              ^ a mark
                       [------------- lead ------------][---- span ---]
"""

import re
from bisect import bisect_left
from os.path import commonprefix
from typing import Any, NamedTuple

from stillhouse.core.data.chat.marks import SYSTEM_ROLES, Kind, MarkedChat, Rendering, split_answer, take_out_marks
from stillhouse.core.data.chat.template import PROBE_TEXT, PROBE_TURN, QUESTION_TURN, ChatTemplate
from stillhouse.core.data.rows.kinds import Conversation, Message, RowError, text_of

# A longer history is shortened for trial renderings, so that the time grows in line with the number of turns.
LONGEST_FULL_HISTORY = 16  # messages
UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[A-Z_/]*)\Z")
LONGEST_TAG = 64  # characters


class Span(NamedTuple):
    """The characters `start:end` of a rendering."""

    start: int
    end: int


class Lead(NamedTuple):
    """What a trial rendering has after its last mark, and the place of that mark in the whole rendering."""

    place: int
    text: str


class TurnPlace(NamedTuple):
    """Where an assistant's turn is in the whole rendering."""

    spans: list[Span]  # one, unless the template prints a tool's result inside the turn
    text_end: int  # where the turn's own words end, before any end marker


class TurnLocator:
    """Locates the assistant's turns in `whole`, the rendering of `marked`."""

    def __init__(
        self, template: ChatTemplate, conversation: Conversation, marked: MarkedChat, whole: Rendering
    ) -> None:
        self._template = template
        self._conversation = conversation
        self._marked = marked
        self._whole = whole
        self._questions = self._turns_of("user")
        self._answers = self._turns_of("assistant")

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

    def _turns_of(self, role: str) -> list[int]:
        return [turn for turn, message in enumerate(self._marked.messages) if message["role"] == role]

    def locate(self, turn: int) -> TurnPlace | None:
        """None if the template refuses every trial rendering that would tell where the turn starts."""
        start = self._start(turn)
        if start is None:
            return None
        message = self._conversation.messages[turn]
        places = self._whole.places
        # Gemma 4 prints a call, its result, and only then the text that came with the call.
        inside = [number for number in self._numbers[turn] if not self._follows_result(number, turn)]
        last = inside[-1] if inside else None
        if last is not None and places[last] < start:
            return None

        text_end = start if last is None else places[last]
        if last is not None and self._marked.parts[last].kind is Kind.ANSWER:
            text_end = self._skip(text_end, _trailing_space(text_of(message)))
        end = self._end(turn, last, text_end)
        spans = [Span(start, max(start, end))]
        for number in self._numbers[turn][len(inside) :]:
            if self._marked.parts[number].kind is Kind.ANSWER:
                length = len(split_answer(text_of(message)).answer.strip())
                spans.append(Span(places[number] - length, self._skip(places[number], self._template.end_marker)))
        return TurnPlace(spans, text_end)

    def _follows_result(self, number: int, turn: int) -> bool:
        if self._marked.messages[turn].get("tool_responses"):  # Gemma's own form holds the results in the turn
            return self._marked.parts[number].kind is Kind.ANSWER
        return self._whole.places[number] > self._limits[turn]

    def _skip(self, place: int, text: str) -> int:
        """The place after `text`, if the whole rendering has it at `place`."""
        return place + len(text) if self._whole.text.startswith(text, place) else place

    # Trial renderings.

    def _try(self, messages: list[Message], **options: Any) -> str | None:
        """None if the template refuses. It has rendered the conversation itself, so the row is not at fault."""
        variables = self._conversation.template_variables
        try:
            return self._template.render(messages, self._marked.tools, variables=variables, **options)
        except RowError:
            return None

    def _history(self, turn: int) -> list[Message]:
        """The messages before a turn. Of many: the system prompt, the last question, and the last exchange."""
        messages = self._marked.messages
        earlier_questions = bisect_left(self._questions, turn)
        if turn <= LONGEST_FULL_HISTORY or not earlier_questions:
            return messages[:turn]
        question = self._questions[earlier_questions - 1]
        earlier_answers = bisect_left(self._answers, turn)
        recent = max(question + 1, self._answers[earlier_answers - 1] if earlier_answers else 0)
        if not any(self._numbers[recent:turn] if recent < turn else self._numbers[question]):
            return messages[:turn]  # the lead would start at a mark from which the whole goes on differently
        system = messages[:1] if messages[0]["role"] in SYSTEM_ROLES else []
        return [*system, messages[question], *messages[recent:turn]]

    def _lead(self, rendered: str) -> Lead:
        trial = take_out_marks(rendered)
        for number in reversed(trial.places):
            # Mistral moves the system prompt and the tools to the last question, wherever that is.
            if number in self._whole.places and self._marked.parts[number].kind not in (Kind.SYSTEM, Kind.TOOL):
                return Lead(self._whole.places[number], trial.text[trial.places[number] :])
        return Lead(0, trial.text)

    def _shared_end(self, lead: Lead) -> int:
        """The place up to which the whole rendering agrees with a lead. It is never inside a tag."""
        text = self._whole.text
        if text.startswith(lead.text, lead.place):
            return lead.place + len(lead.text)
        shared = commonprefix([lead.text, text[lead.place : lead.place + len(lead.text)]])  # noqa: RUF071
        tag = UNFINISHED_TAG.search(shared, max(0, len(shared) - LONGEST_TAG))
        return lead.place + (tag.start() if tag else len(shared))

    # The start.

    def generation_lead(self, turn: int) -> Lead | None:
        """What the model is given before it writes this turn."""
        return self._generation_lead(self._marked.messages[:turn])

    def _generation_lead(self, history: list[Message]) -> Lead | None:
        prompt = self._try(history, add_generation_prompt=True) if history else None
        return None if prompt is None else self._lead(prompt)

    def _start(self, turn: int) -> int | None:
        history = self._history(turn)
        start = self._start_after(history, turn)
        is_shortened = len(history) < turn
        if is_shortened and (start is None or self._is_in_header_number(start, turn)):
            return self._start_after(self._marked.messages[:turn], turn)
        return start

    def _is_in_header_number(self, place: int, turn: int) -> bool:
        """Whether a shortened history may have gone wrong because the template numbers the turns."""
        text = self._whole.text
        words = text_of(self._conversation.messages[turn]).strip()
        is_at_words = bool(words) and text.startswith(words, place)
        return not is_at_words and any(map(str.isdigit, text[place - 1 : place + 1]))

    def _start_after(self, history: list[Message], turn: int) -> int | None:
        lead = self._generation_lead(history)
        follows_lead = lead is not None and self._whole.text.startswith(lead.text, lead.place)
        if lead is not None and follows_lead and self._has_generation_prompt(history, lead):
            return lead.place + len(lead.text)

        # The turn does not follow the generation prompt, or there is none. See where a plain answer would begin.
        is_before_question = bool(self._questions) and self._questions[-1] > turn
        following = [QUESTION_TURN, PROBE_TURN] if is_before_question else []
        rendered = self._try([*history, PROBE_TURN, *following])
        if rendered is not None and PROBE_TEXT in rendered:
            lead = self._lead(rendered.partition(PROBE_TEXT)[0])
        return None if lead is None else self._shared_end(lead)

    def _has_generation_prompt(self, history: list[Message], lead: Lead) -> bool:
        if history[-1]["role"] == "user":
            return self._template.has_generation_prompt
        bare = self._try(history)  # some templates have none after a tool's result
        return bare is None or self._lead(bare) != lead

    # The end.

    def _end(self, turn: int, last_mark: int | None, text_end: int) -> int:
        message = self._marked.messages[turn]
        if turn == len(self._marked.messages) - 1 and not message.get("tool_responses"):
            return self._end_of_last_turn(self._whole.text)

        tail = None
        if last_mark is not None and self._marked.parts[last_mark].kind is not Kind.ANSWER:
            tail = self._tail(turn, last_mark)
        if tail is not None and self._whole.text.startswith(tail.text, tail.place):
            return self._skip_handover(tail.place + len(tail.text))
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
        """The end of the first end marker from `start` on, and of the longest of those that begin there."""
        template = self._template
        markers = (template.end_marker, template.earlier_end_marker, template.answer_handover, template.call_handover)
        places = {marker: self._whole.text.find(marker, start, limit) for marker in markers if marker}
        found = [marker for marker, place in places.items() if place >= 0]
        first = min(found, key=lambda marker: (places[marker], -len(marker)), default=None)
        return None if first is None else places[first] + len(first)

    def _skip_handover(self, end: int) -> int:
        handovers = (self._template.call_handover, self._template.answer_handover)
        return max(self._skip(end, handover) for handover in handovers)

    def _end_of_last_turn(self, text: str) -> int:
        closing = self._template.closing
        if not text.endswith(closing):  # as after a tool call
            return len(text.rstrip())
        if self._template.answer_handover:
            return len(text) - len(closing)
        return len(text) - len(closing) + len(self._template.end_marker)

    def _tail(self, turn: int, last_mark: int) -> Lead | None:
        """How a turn goes on after its last mark, as a call does, in a rendering that stops with that turn."""
        message = self._marked.messages[turn] | {"tool_responses": None}
        if self._numbers[turn][-1] != last_mark:  # its text follows the result
            message["content"] = ""
        rendered = self._try([*self._history(turn), message])
        trial = take_out_marks(rendered or "")
        if last_mark not in trial.places:
            return None
        tail = trial.text[trial.places[last_mark] : self._end_of_last_turn(trial.text)]
        return Lead(self._whole.places[last_mark], tail)


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
