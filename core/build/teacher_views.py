"""Chooses how a teacher sees the student's samples, and tries that on a dataset before the first step."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from stillhouse.core.config.schema import TeacherConfig
from stillhouse.core.data.chat.template import ChatTemplate
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import NO_TARGET, RowError, text_of
from stillhouse.core.data.tokens.prompts import SourceRow
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.teacher.alignment.byte_view import ByteView
from stillhouse.core.teacher.alignment.spelling import STOP, Spelling, shared_symbols
from stillhouse.core.teacher.own_prompt import OwnPrompt, PromptView, student_answers, student_chat
from stillhouse.core.teacher.view import StudentSample, View
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

# How many samples the teacher's template and tokenizer are given before the first step.
LONGEST_READ = 32
FORMS_READ = 512
CHARACTERS_PER_TOKEN = 4  # only to rank samples by length


class ModelVocabulary(NamedTuple):
    """The vocabulary of the student, or of the teacher."""

    tokenizer: Any
    stop_ids: Sequence[int]  # besides the tokenizer's EOS and the end of a turn in its chat template
    rows: int  # of its head


def template_columns(settings: TeacherConfig) -> set[str]:
    """Returns the columns that `teacher.prompt_template` reads. It refuses a template that is not Jinja."""
    return OwnPrompt(settings.prompt_template).columns


def aligns(settings: TeacherConfig, student_tokenizer: Any, teacher_tokenizer: Any) -> bool:
    """Returns whether `teacher.align` has work to do. Call it before the student is given its chat template."""
    if settings.align is None:
        return False
    if student_tokenizer is None or teacher_tokenizer is None:
        lacking = "The student has none. Set model.tokenizer" if teacher_tokenizer else "teacher.path has none"
        raise UserError(f"teacher.align=bytes needs both models' tokenizers. {lacking}")
    if student_tokenizer.get_vocab() != teacher_tokenizer.get_vocab():
        return True
    templates = [student_tokenizer.chat_template, teacher_tokenizer.chat_template]
    if all(templates) and templates[0] != templates[1]:
        return True
    log.info("teacher.align has nothing to map: the teacher has the student's tokenizer")
    return False


def _own_format(tokenizer: Any, owner: str) -> TextFormat:
    """Returns the format that a tokenizer comes with, whatever the data's settings."""
    if not tokenizer.chat_template:
        return TextFormat(tokenizer, eos_id=tokenizer.eos_token_id)
    template = ChatTemplate(tokenizer, text=None, variables={})
    try:
        end_token = template.end_token
    except RowError as error:
        raise UserError(f"The chat template of {owner} cannot be used: {error}") from error
    end_of_turn_id = tokenizer.convert_tokens_to_ids(end_token) if end_token else None
    return TextFormat(tokenizer, template, tokenizer.eos_token_id, end_of_turn_id)


def _byte_view(prompt: OwnPrompt, student: ModelVocabulary, teacher: ModelVocabulary) -> ByteView:
    shared = shared_symbols(student.tokenizer, teacher.tokenizer)
    teacher_format = _own_format(teacher.tokenizer, "teacher.path")
    if teacher_format.eos_id is None:
        raise UserError("teacher.align=bytes needs an EOS token. Set one in the teacher's tokenizer_config.json")
    teacher_stops = {*teacher.stop_ids, teacher_format.eos_id, teacher_format.end_of_turn_id or teacher_format.eos_id}
    teacher_spelling = Spelling(teacher.tokenizer, teacher.rows, teacher_stops, shared, "teacher.path")
    teacher_spelling.ids[STOP] = teacher_format.eos_id  # for a stop token in the middle of a text
    student_stops = {*student.stop_ids, student.tokenizer.eos_token_id}
    student_spelling = Spelling(student.tokenizer, student.rows, student_stops, shared, "the student")
    return ByteView(student_spelling, teacher_spelling, teacher_format, prompt)


def open_view(
    settings: TeacherConfig, student: ModelVocabulary, teacher: ModelVocabulary, is_aligned: bool
) -> View | None:
    """Returns the teacher's view, or None if it reads the student's tokens as they are."""
    prompt = OwnPrompt(settings.prompt_template, settings.system)
    if is_aligned:
        return _byte_view(prompt, student, teacher)
    if not prompt:
        return None
    if student.tokenizer is None:
        raise UserError("teacher.prompt_template and teacher.system need a tokenizer. Set model.tokenizer")
    return PromptView(prompt)


def _trial_sample(dataset: Dataset, index: int, is_rollout: bool) -> StudentSample:
    """Returns a sample to try a view on. A rollout is its prompt and one more token."""
    row = dataset.row(index)
    if not is_rollout:
        return StudentSample(dataset.ids(index), dataset.labels(index), dataset.images(index), row)
    prompt = dataset.prompt(index)
    assert row.text_format is not None
    token = row.text_format.eos_id or 0
    labels = [NO_TARGET] * len(prompt.ids) + [token]
    return StudentSample(np.array([*prompt.ids, token]), np.array(labels), prompt.images, row, is_rollout=True)


@contextmanager
def _naming_sample(dataset: Dataset, index: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise UserError(f"The teacher cannot be shown {dataset.describe(index)}: {error}") from error


def _characters(prompt: OwnPrompt, sample: StudentSample) -> int:
    """Returns about how much text the teacher reads. Its prompt is rendered, but nothing is tokenized."""
    answers = student_answers(sample)
    if not answers:
        return len(prompt.text(sample, keeps_special_tokens=True)) + CHARACTERS_PER_TOKEN * len(sample.ids)
    chat = prompt.chat(student_chat(sample), sample.row, answers[-1])
    return sum(len(text_of(message)) for message in chat.messages)


def _form_of(row: SourceRow) -> tuple[Any, ...]:
    """Returns what a chat template may refuse: the order of roles, several calls in a turn, an empty message."""
    if row.chat is None:
        return ()
    return tuple(
        (message["role"], len(message.get("tool_calls") or ()), not message["content"]) for message in row.chat.messages
    )


def check_view(view: View, dataset: Dataset, samples: Sequence[int], is_rollout: bool) -> int:
    """Renders the teacher's prompt for each of `samples`, and reads the longest and one of each form.

    Returns the most tokens in those. A rollout counts with its prompt and one token.
    """
    assert isinstance(view, PromptView | ByteView)
    lengths = dataset.prompt_lengths if is_rollout else dataset.lengths
    sizes: dict[int, int] = {}
    examples: dict[tuple[Any, ...], int] = {}
    for index in samples:
        sizes[index] = int(lengths[index])
        if view.prompt:
            sample = _trial_sample(dataset, index, is_rollout)
            with _naming_sample(dataset, index):
                sizes[index] = _characters(view.prompt, sample)
        if len(examples) < FORMS_READ:
            examples.setdefault(_form_of(dataset.row(index)), index)

    longest = 0
    for index in sorted({*heapq.nlargest(LONGEST_READ, sizes, key=sizes.__getitem__), *examples.values()}):
        with _naming_sample(dataset, index):
            longest = max(longest, len(view.read(_trial_sample(dataset, index, is_rollout)).sequence.ids))
    return longest
