"""What is kept of a sample's row: its prompt, for sampling and scoring, and the row itself, for a teacher."""

import json
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.chat.marks import PartKind, split_answer
from stillhouse.core.data.chat.rendering import render_chat
from stillhouse.core.data.chat.template import function_of
from stillhouse.core.data.chat.template_warnings import LOST
from stillhouse.core.data.rows.types import (
    AnswerSpan,
    Conversation,
    Message,
    Tokens,
    column_name,
    is_nan,
    last_answer,
    text_of,
)
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.model.batch import Image

TEACHER_COLUMN = "teacher"


def _chat_to_json(chat: Conversation | None) -> dict[str, Any] | None:
    return None if chat is None else vars(chat) | {"untrained_turns": sorted(chat.untrained_turns)}


def _chat_from_json(fields: dict[str, Any] | None) -> Conversation | None:
    if fields is None:
        return None
    return replace(Conversation(**fields), untrained_turns=frozenset(fields["untrained_turns"]))


@dataclass(frozen=True)
class Prompt:
    """What the model is asked to continue. Its bytes go into a run's fingerprint of its data."""

    ids: list[int]
    given: str | list[Message] | None  # the prompt as the row gave it. None where it is only known as ids
    reference: str | list[int] | None  # the row's own answer
    columns: dict[str, Any]  # the whole row, for rewards and metrics
    images: list[Image] = field(default_factory=list)
    chat: Conversation | None = None  # what an episode starts from, with any shots and system prompt
    text_format: TextFormat | None = field(default=None, repr=False, compare=False)  # its source's. It is not stored

    def to_bytes(self) -> bytes:
        fields: dict[str, Any] = {"ids": self.ids, "given": self.given, "reference": self.reference}
        fields |= {"columns": self.columns, "images": [astuple(image) for image in self.images]}
        if self.chat is not None:
            fields["chat"] = _chat_to_json(self.chat)
        return json.dumps(fields, default=str, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(content: bytes, text_format: TextFormat | None = None) -> "Prompt":
        fields = json.loads(content)
        fields["images"] = [Image(*image) for image in fields["images"]]
        fields["chat"] = _chat_from_json(fields.get("chat"))
        return Prompt(**fields, text_format=text_format)


def chats_by_turn(chat: Conversation, are_episodes: bool) -> list[Conversation]:
    """Returns a chat for each answer to sample, which ends with the recorded one, and has no other target.

    An episode makes its own calls, so it takes the place of all that lies between two of the user's messages.
    """
    roles = [message["role"] for message in chat.messages]
    last = len(chat.opening.messages if are_episodes else chat.prompt)
    first_question = roles.index("user") if "user" in roles else last
    chats = []
    for turn in range(max(chat.first_target, first_question), last):
        is_sampled = roles[turn] == "assistant" and turn not in chat.untrained_turns
        if is_sampled and not (are_episodes and roles[turn - 1] in ("assistant", "tool")):
            stop = turn + 1
            while are_episodes and roles[stop] in ("assistant", "tool"):
                stop += 1
            chats.append(replace(chat, messages=chat.messages[:stop], first_target=turn))
    return [*chats, replace(chat, first_target=last)] if chats else [chat]


def cut_point(tokens: Tokens, source: SourceConfig) -> int | None:
    """Returns how many tokens `data.cut` turns into the prompt. The draw is seeded by the sample, not its place."""
    if source.cut == "none":
        return None
    answer = last_answer(tokens.labels)
    earliest = 1 if source.cut == "random" else max(1, answer.start)
    candidates = range(earliest, answer.stop)
    if not candidates or not answer:
        return None
    draw = random.Random(f"{source.seed} {tokens.ids}").random()
    return candidates[int(draw * len(candidates))]


def reference_answer(row: Conversation, text_format: TextFormat) -> str | None:
    """Returns the row's last turn, as the text that a sampled answer is compared with."""
    turn = len(row.messages) - 1
    answer = row.messages[turn]
    if turn in row.untrained_turns:  # the row itself says that this is no answer to imitate
        return None
    if not answer.get("tool_calls"):
        return text_of(answer)

    # As the template writes the calls, and decoded as a sampled answer is.
    functions = [function_of(call) for call in answer["tool_calls"]]
    words = split_answer(text_of(answer)).answer.strip()
    if text_format.template is not None:
        bare = {"role": "assistant", "content": words, "tool_calls": answer["tool_calls"]}
        chat = replace(row, messages=[*row.messages[:turn], bare], first_target=turn, is_cut=False)
        sample = render_chat(chat, text_format.template)
        if all(notice.what != LOST[PartKind.CALL].what for notice in sample.notices):
            written = "".join(sample.text[span.start : span.end] for span in sample.spans)
            ids = text_format.tokenizer.encode(split_answer(written).answer, add_special_tokens=False, verbose=False)
            return text_format.decode(ids).strip()
    calls = [json.dumps(function, ensure_ascii=False, default=str) for function in functions]
    return "\n".join([words, *calls]).strip()


@dataclass(frozen=True)
class SourceRow:
    """A sample's row, as it is kept for a teacher that has its own prompt or tokenizer.

    Its bytes go into a teacher cache's keys, so a change to them leaves such a cache unread.
    """

    columns: dict[str, Any]  # by `column_name`; None in an empty cell
    chat: Conversation | None  # with its shots and system prompt. None for plain text and for ids
    answers: Sequence[AnswerSpan] = ()  # those of `chat` that are trained on, as far as the sample reaches
    # The answer that a rollout writes: after `turn` messages, from token `start` on. `data.cut` gives it a beginning.
    sampled: AnswerSpan | None = None
    text_format: TextFormat | None = field(default=None, repr=False, compare=False)  # its source's. It is not stored
    # For an episode, whose sampled turns are in `chat` and `answers`: the index of the first. It is not stored either.
    episode_start: int | None = None

    def to_bytes(self) -> bytes:
        chat = _chat_to_json(self.chat)
        fields = {"columns": self.columns, "chat": chat, "answers": self.answers, "sampled": self.sampled}
        return json.dumps(fields, default=str, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(content: bytes, text_format: TextFormat | None = None) -> "SourceRow":
        fields = json.loads(content)
        chat = _chat_from_json(fields["chat"])
        answers = [AnswerSpan(*answer) for answer in fields["answers"]]
        sampled = AnswerSpan(*fields["sampled"]) if fields["sampled"] else None
        return SourceRow(fields["columns"], chat, answers, sampled, text_format)

    @property
    def teacher(self) -> str:
        """The teacher that the row names, or an empty string."""
        name = self.columns.get(TEACHER_COLUMN)
        return "" if name is None else str(name).strip()


def kept_columns(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns all columns but the images' paths, which change when the data is moved."""
    columns = {column_name(key): None if is_nan(value) else value for key, value in raw.items()}
    columns.pop("images", None)
    return columns


def place_answers(answers: Sequence[AnswerSpan], images: Sequence[Image], length: int) -> list[AnswerSpan]:
    """Moves the answers past the tokens that the placed images add, and truncates them at `length`."""

    def moved(position: int) -> int:
        for image in images:
            if image.start < position:
                position += image.stop - image.start - 1
        return min(position, length)

    placed = [AnswerSpan(answer.turn, moved(answer.start), moved(answer.stop)) for answer in answers]
    return [answer for answer in placed if answer.start < answer.stop]


def sampled_answer(
    chat: Conversation, answers: Sequence[AnswerSpan], prompt_length: int, is_cut: bool
) -> AnswerSpan | None:
    """Returns the answer that a rollout writes, or None if `data.cut` ends the prompt outside the answers."""
    if is_cut:
        begun = (answer for answer in answers if answer.start <= prompt_length < answer.stop)
        return next((answer._replace(stop=prompt_length) for answer in begun), None)
    return AnswerSpan(len(chat.prompt), prompt_length, prompt_length)
