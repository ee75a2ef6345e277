"""What is kept of a sample's row for a teacher that does not read the student's tokens as they are."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stillhouse.core.data.rows.kinds import Answer, Conversation, column_name, is_nan
from stillhouse.core.data.tokens.tokenizer import TextFormat
from stillhouse.core.model.batch import Image

TEACHER_COLUMN = "teacher"


@dataclass(frozen=True)
class SourceRow:
    """Its bytes go into a teacher cache's keys, so a change to them leaves such a cache unread."""

    columns: dict[str, Any]  # by `column_name`; None in an empty cell
    chat: Conversation | None  # with its shots and system prompt. None for plain text and for ids
    answers: Sequence[Answer] = ()  # those of `chat` that are trained on, as far as the sample reaches
    # The answer that a rollout writes: after `turn` messages, from token `start` on. `data.cut` gives it a beginning.
    sampled: Answer | None = None
    text_format: TextFormat | None = field(default=None, repr=False, compare=False)  # its source's. It is not stored

    def to_bytes(self) -> bytes:
        chat = None
        if self.chat is not None:
            chat = vars(self.chat) | {"untrained_turns": sorted(self.chat.untrained_turns)}
        fields = {"columns": self.columns, "chat": chat, "answers": self.answers, "sampled": self.sampled}
        return json.dumps(fields, default=str, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(content: bytes, text_format: TextFormat | None = None) -> "SourceRow":
        fields = json.loads(content)
        chat = None
        if fields["chat"] is not None:
            chat = Conversation(**fields["chat"])
            chat = replace(chat, untrained_turns=frozenset(chat.untrained_turns))
        answers = [Answer(*answer) for answer in fields["answers"]]
        sampled = Answer(*fields["sampled"]) if fields["sampled"] else None
        return SourceRow(fields["columns"], chat, answers, sampled, text_format)

    @property
    def teacher(self) -> str:
        """The teacher that the row names. Empty if it names none."""
        name = self.columns.get(TEACHER_COLUMN)
        return "" if name is None else str(name).strip()


def kept_columns(raw: dict[str, Any]) -> dict[str, Any]:
    """All but the images' paths, which change when the data is moved."""
    columns = {column_name(key): None if is_nan(value) else value for key, value in raw.items()}
    columns.pop("images", None)
    return columns


def place_answers(answers: Sequence[Answer], images: Sequence[Image], length: int) -> list[Answer]:
    """Where the answers are once each placeholder is widened to its placed image, within the first `length` tokens."""

    def moved(position: int) -> int:
        for image in images:
            if image.start < position:
                position += image.stop - image.start - 1
        return min(position, length)

    placed = [Answer(answer.turn, moved(answer.start), moved(answer.stop)) for answer in answers]
    return [answer for answer in placed if answer.start < answer.stop]


def sampled_answer(chat: Conversation, answers: Sequence[Answer], prompt_length: int, is_cut: bool) -> Answer | None:
    """None if `data.cut` ends the prompt outside the answers."""
    if is_cut:
        begun = (answer for answer in answers if answer.start <= prompt_length < answer.stop)
        return next((answer._replace(stop=prompt_length) for answer in begun), None)
    turns = len(chat.messages)
    has_own_answer = chat.messages[-1]["role"] == "assistant" and turns > chat.first_target
    return Answer(turns - 1 if has_own_answer else turns, prompt_length, prompt_length)
