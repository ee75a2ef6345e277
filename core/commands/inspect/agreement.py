"""Whether the teacher reads the student's ids as the student does. Vocabularies that conflict were refused earlier."""

from typing import Any

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.teacher import TeacherInputs
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.teacher_rules import SELF
from stillhouse.core.utils.errors import first_line

TRIAL_CHAT = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Who are you?"},
    {"role": "assistant", "content": "A model."},
]


def describe_agreement(inputs: Inputs, teacher: TeacherInputs) -> str:
    if teacher.settings.path == SELF:
        return "The teacher is the student's own model, so vocabularies and chat templates agree."
    if teacher.is_aligned:
        return "Each model reads in its own tokens and chat template, and teacher.align maps the scores by their bytes."
    return f"{_describe_vocabularies(inputs, teacher)}\n{_describe_templates(inputs, teacher)}"


def _describe_vocabularies(inputs: Inputs, teacher: TeacherInputs) -> str:
    student_tokenizer = inputs.text_format.tokenizer
    if student_tokenizer is None:
        return "The vocabularies cannot be compared: the student has no tokenizer."
    if teacher.manifest is not None:
        if not teacher.manifest.vocabularies:
            return "The vocabularies cannot be compared: the cache records none."
        return "The vocabularies agree: the cache was scored for this tokenizer."
    teacher_tokenizer = teacher.tokenizer
    if teacher_tokenizer is None:
        return "The vocabularies cannot be compared: the teacher has no tokenizer."

    student_tokens = student_tokenizer.get_vocab().keys()
    teacher_tokens = teacher_tokenizer.get_vocab().keys()
    if student_tokens == teacher_tokens:
        sentence = f"The vocabularies agree: both have the same {len(student_tokens):,} tokens."
    else:
        sentence = (
            f"The vocabularies agree on the {len(student_tokens & teacher_tokens):,} tokens that they share. "
            f"{len(student_tokens - teacher_tokens):,} are only the student's, "
            f"and {len(teacher_tokens - student_tokens):,} only the teacher's."
        )
    if inputs.student.spec.vocab != teacher.vocab:
        sentence += f" The heads differ in size, so the loss covers their first {inputs.scored_rows:,} rows."
    return sentence


def _rendering(tokenizer: Any, variables: dict[str, Any], template: str | dict[str, str]) -> str:
    text = template.get("default") if isinstance(template, dict) else template
    try:
        return repr(tokenizer.apply_chat_template(TRIAL_CHAT, chat_template=text, tokenize=False, **variables))
    except Exception as error:  # a template can raise anything
        return f"fails: {first_line(error)}"


def _describe_templates(inputs: Inputs, teacher: TeacherInputs) -> str:
    sentences = _compare_templates(inputs, teacher)
    data = inputs.config.data
    for source in sources_of(data, "train"):
        if source.chat_template != data.chat_template:
            sentences += f"\n{source.path} has its own chat_template, {source.chat_template}, which was not compared."
    return sentences


def _compare_templates(inputs: Inputs, teacher: TeacherInputs) -> str:
    style = teacher.chat_format.style
    text_format = inputs.text_format
    if style is None and text_format.template is None:
        return "The chat templates agree: neither model uses one."
    if style is None:
        return "The chat templates differ: the samples have one, and the teacher has none."
    if text_format.template is None:
        return "The chat templates differ: the teacher has one, and the samples are made without any."

    tokenizer = text_format.tokenizer
    variables = inputs.config.data.chat_template_kwargs
    ours = _rendering(tokenizer, variables, tokenizer.chat_template)
    theirs = _rendering(tokenizer, style.special_tokens | variables, style.template)
    if ours != theirs:
        return (
            "The chat templates differ. The teacher scores the student's rendering, which it was not trained on; "
            f"data.chat_template takes a file with the teacher's.\n  student: {ours}\n  teacher: {theirs}"
        )
    if tokenizer.chat_template == style.template:
        return "The chat templates agree: the samples are made with the teacher's."
    return "The chat templates agree on a plain chat, though their texts are not the same."
