"""`teacher.prompt_template` and `teacher.system`: what a teacher reads before the student's answers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stillhouse.core.data.chat.escaping import with_escaped_answers
from stillhouse.core.data.rows.expressions import RowTemplate
from stillhouse.core.data.rows.types import (
    IMAGE_PART,
    NO_TARGET,
    SYSTEM_ROLES,
    AnswerSpan,
    Conversation,
    Message,
    RowError,
    Tokens,
    TrackedRow,
    text_of,
    with_turns,
)
from stillhouse.core.data.tokens.encoding import encode_history, encode_row
from stillhouse.core.data.tokens.images import place_images
from stillhouse.core.data.tokens.prompts import SourceRow
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.model.batch import Image
from stillhouse.core.teacher.view import StudentSample, TeacherSequence, View, ViewedSample

PROMPT = "prompt"  # the template's variable for the student's prompt


def _with_text(message: Message, text: str) -> Message:
    """Returns the message with `text`. Its images keep their places if that holds the old text, or else come first."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": text}
    old_text = text_of(message)
    if old_text and old_text in text:
        before, _, after = text.partition(old_text)
        parts = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
    else:
        parts = [IMAGE_PART] * content.count(IMAGE_PART) + [{"type": "text", "text": text}]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


class OwnPrompt:
    """Rewrites the student's prompt for a teacher. It is false if it has neither a `template` nor a `system` prompt."""

    def __init__(self, template: str | None = None, system: str | None = None) -> None:
        self._template = None if template is None else RowTemplate(template, "prompt_template", section="teacher")
        self.system = system

    def __bool__(self) -> bool:
        return self._template is not None or self.system is not None

    @property
    def columns(self) -> set[str]:
        """The columns of a row that the template names."""
        return set(self._template.columns.values()) if self._template else set()

    def _render(self, prompt: str, row: SourceRow) -> str:
        if self._template is None:
            return prompt
        values = TrackedRow({name: value for name, value in row.columns.items() if value is not None}, set())
        values.empty_columns = row.columns.keys() - values.keys()
        try:
            return self._template(values, **{PROMPT: prompt})
        except RowError as error:
            raise RowError(f"teacher.{error}") from error

    def chat(self, chat: Conversation, row: SourceRow, last_answer: AnswerSpan) -> Conversation:
        """The template replaces the user's words before `last_answer`, or before an episode's first.

        The system prompt goes before the chat's.
        """
        messages = list(chat.messages)
        if self._template is not None:
            stop = row.episode_start or last_answer.turn
            turn = max((turn for turn in range(stop) if messages[turn]["role"] == "user"), default=None)
            if turn is None:
                raise RowError("teacher.prompt_template replaces the user's last message, and this chat has none")
            messages[turn] = _with_text(messages[turn], self._render(text_of(messages[turn]), row))
        if self.system is None:
            return replace(chat, messages=messages)
        if messages[0]["role"] in SYSTEM_ROLES:
            messages[0] = _with_text(messages[0], f"{self.system}\n\n{text_of(messages[0])}")
            return replace(chat, messages=messages)
        return with_turns(replace(chat, messages=messages), 0, [{"role": "system", "content": self.system}])

    def text(self, sample: StudentSample, keeps_special_tokens: bool) -> str:
        """Returns the teacher's prompt for a row of text or of ids, from all that comes before its first target."""
        row: SourceRow = sample.row
        if row.chat is not None:
            raise RowError(
                "the teacher has its own prompt, so only answers can be targets. "
                "Do not set data.train_on=all or data.cut=random"
            )
        if self.system is not None:
            raise RowError("teacher.system needs a chat, and this is plain text or ids. Use teacher.prompt_template")
        assert row.text_format is not None
        tokenizer = row.text_format.tokenizer
        ids = sample.ids[: first_target(sample)].tolist()
        if ids[0] == tokenizer.bos_token_id:  # the teacher's tokenizer adds its own
            ids = ids[1:]
        prompt = tokenizer.decode(ids, skip_special_tokens=not keeps_special_tokens, clean_up_tokenization_spaces=False)
        return self._render(prompt, row)


def first_target(sample: StudentSample) -> int:
    return int(np.argmax(sample.labels != NO_TARGET))


def student_answers(sample: StudentSample) -> list[AnswerSpan]:
    """Returns the answers that hold the sample's targets: none if it is no chat, or has targets elsewhere too."""
    row: SourceRow = sample.row
    answers = list(row.answers)
    if sample.follows_chat:
        answers = [row.sampled._replace(stop=len(sample.ids))] if row.sampled else []
    is_elsewhere = sample.labels != NO_TARGET
    for answer in answers:
        is_elsewhere[answer.start : answer.stop] = False
    return [] if is_elsewhere.any() else answers


def student_chat(sample: StudentSample) -> Conversation:
    """Returns the sample's chat or, for a rollout, its turns before the sampled one."""
    row: SourceRow = sample.row
    assert row.chat is not None
    if sample.follows_chat and row.sampled is not None:
        return replace(row.chat, messages=row.chat.messages[: row.sampled.turn])
    return row.chat


class Frame(NamedTuple):
    """A sample's context in the teacher's tokens, with the places into which the student's answers go."""

    ids: list[int]
    places: dict[AnswerSpan, range]  # by the student's answer, in order. One that the teacher's template drops has none


def with_stand_in(history: Conversation, answer: str) -> Conversation:
    """Returns a rollout's turns, followed by a fixed answer in the place of the sampled one."""
    messages = [*history.messages, {"role": "assistant", "content": answer}]
    return replace(history, messages=messages, first_target=len(messages) - 1, untrained_turns=frozenset())


def frame_chat(
    sample: StudentSample,
    answers: list[AnswerSpan],
    prompt: OwnPrompt,
    text_format: TextFormat,
    as_prompt: bool,
    stand_in: str = "",
) -> Frame:
    """Writes the chat in `text_format`. With `as_prompt` it stops at the generation prompt before the only answer.

    Otherwise a rollout is written with `stand_in` as its answer.
    """
    if prompt.system is not None and text_format.template is None:
        raise RowError("teacher.system needs a chat template, and none is in use. Use teacher.prompt_template")
    original = student_chat(sample)
    if sample.row.episode_start is not None and text_format.template is not None:
        messages = with_escaped_answers(original.messages, sample.row.episode_start, text_format.template)
        original = replace(original, messages=messages)
    chat = prompt.chat(original, sample.row, answers[-1])
    added_turns = len(chat.messages) - len(original.messages)
    if as_prompt:
        history = chat.messages[: answers[0].turn + added_turns]
        ids = encode_history(history, chat.tools, text_format, variables=chat.template_variables)
        return Frame(ids, {answers[0]: range(len(ids), len(ids))})

    tokens = encode_row(with_stand_in(chat, stand_in) if sample.follows_chat else chat, text_format)
    unused: dict[int, list[range]] = {}  # by the student's turn
    for turn, start, stop in tokens.answers:
        unused.setdefault(turn - added_turns, []).append(range(start, stop))
    return Frame(tokens.ids, {answer: unused[answer.turn].pop(0) for answer in answers if unused.get(answer.turn)})


def frame_text(sample: StudentSample, prompt: OwnPrompt, text_format: TextFormat, keeps_special_tokens: bool) -> Frame:
    """Writes the teacher's prompt as plain text, before all of the sample from its first target on."""
    message = {"role": "user", "content": prompt.text(sample, keeps_special_tokens)}
    ids = encode_history([message], None, replace(text_format, template=None))
    rest = AnswerSpan(turn=0, start=first_target(sample), stop=len(sample.ids))
    return Frame(ids, {rest: range(len(ids), len(ids))})


@dataclass(frozen=True)
class PromptView(View):
    """Shows a teacher with the student's tokenizer the student's answers, token for token, after its own prompt."""

    prompt: OwnPrompt

    def read(self, sample: StudentSample) -> ViewedSample:
        text_format = sample.row.text_format
        answers = student_answers(sample)
        if answers and sample.is_rollout:  # from an episode's first turn on, the teacher reads the student's tokens
            answers = [answers[0]._replace(stop=len(sample.ids))]
        if answers:
            frame = frame_chat(sample, answers, self.prompt, text_format, as_prompt=sample.is_rollout)
        else:
            frame = frame_text(sample, self.prompt, text_format, keeps_special_tokens=True)

        ids: list[int] = []
        labels: list[int] = []
        frame_used = 0
        sample_used = 0  # two answers may share a token that straddles them
        for answer, place in frame.places.items():
            context = frame.ids[frame_used : place.start]
            tokens = slice(max(answer.start, sample_used), answer.stop)
            ids += context + sample.ids[tokens].tolist()
            labels += [NO_TARGET] * len(context) + sample.labels[tokens].tolist()
            frame_used = place.stop
            sample_used = answer.stop
        if len(labels) - labels.count(NO_TARGET) != np.count_nonzero(sample.labels != NO_TARGET):
            raise RowError("with the teacher's own prompt, the chat template leaves out one of the answers")
        if labels[0] != NO_TARGET:
            raise RowError("teacher.prompt_template gives an empty prompt")

        placed = Tokens(ids, labels)
        images: list[Image] = []
        if sample.images:
            # The ids of plain text are the student's, where placeholders are wide already.
            placed, images = place_images(placed, sample.images, text_format.images.vision.image_token)
        sequence = TeacherSequence(np.array(placed.ids), np.array(placed.labels), images)
        return ViewedSample(sequence)
