"""Compares a teacher's tokenizer with the student's, and settles the chat template."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import RowConfig
from stillhouse.core.data.chat.template import ChatTemplate
from stillhouse.core.data.rows.kinds import RowError
from stillhouse.core.data.tokens.images import ImageReader
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_text
from stillhouse.core.utils.logging import log

# Raise this with any change to the ids or targets that a row gets, so that token stores are built again. Checkpoints
# and teacher caches record it as `data_rules`, so that a refusal can say why their samples differ.
TOKENIZATION_VERSION = 2
# Arguments of the rendering call that would change what is rendered, or how it is returned.
RESERVED_VARIABLES = {"tokenize", "add_generation_prompt", "continue_final_message", "tools", "chat_template"}


@dataclass(frozen=True)
class TextFormat:
    """How text becomes tokens. Without a tokenizer, only rows of ids can be used."""

    tokenizer: Any
    template: ChatTemplate | None = None
    eos_id: int | None = None  # ends text that has no template
    end_of_turn_id: int | None = None  # ends an assistant's turn under the template
    images: ImageReader | None = None  # None for a model that takes text alone

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def for_source(self, rows: RowConfig) -> "TextFormat":
        """This format, with the chat template and the template variables that `rows` asks for."""
        return replace(format_for(self.tokenizer, self.eos_id, rows), images=self.images)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides which ids a row gets."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return _digest([TOKENIZATION_VERSION])
        backend = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else vocabulary_digest(tokenizer)
        settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        chat = None
        if self.template is not None:
            chat = [self.template.text or tokenizer.chat_template, self.template.variables]
        return _digest([backend, settings, chat, self.eos_id, TOKENIZATION_VERSION])


@dataclass(frozen=True)
class ChatStyle:
    """What a student without a chat template takes from its teacher."""

    template: str | dict[str, str]
    special_tokens: dict[str, str]  # those that the template prints, such as eos_token
    end_token: str | None  # ends an assistant's turn

    @staticmethod
    def of(tokenizer: Any) -> "ChatStyle | None":
        """A tokenizer's chat style. None if it has no chat template."""
        if tokenizer is None or not tokenizer.chat_template:
            return None
        special_tokens = {}
        for name in ("bos_token", "eos_token"):
            token = getattr(tokenizer, name)
            if token is not None and name in str(tokenizer.chat_template):
                special_tokens[name] = token
        try:
            end_token = ChatTemplate(tokenizer, text=None, variables={}).end_token
        except RowError:  # reported if the student comes to use the template
            end_token = None
        return ChatStyle(tokenizer.chat_template, special_tokens, end_token)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def vocabulary_digest(tokenizer: Any) -> str | None:
    return None if tokenizer is None else _digest(tokenizer.get_vocab())


def byte_tokenizer() -> Any:
    """A tokenizer with a token for each byte, so that a model can start from nothing."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    bos = "<|bos|>"
    eos = "<|eos|>"
    tokens = [bos, eos, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, vocab[bos])])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)


def check_same_vocabulary(student: Any, teacher: Any) -> None:
    """Refuses two tokenizers in which a token or an id means two things. Tokens that only one has are allowed."""
    if student is None or teacher is None:
        lacking = "model" if teacher else "teacher"
        log.warning("The %s has no tokenizer, so the vocabularies cannot be compared", lacking)
        return
    student_vocab = student.get_vocab()
    teacher_vocab = teacher.get_vocab()
    conflict = _first_conflict(student_vocab, teacher_vocab)
    if conflict is not None:
        raise UserError(
            f"The teacher has another vocabulary: {conflict}. "
            "Set teacher.align=bytes to map it, or choose a teacher with the same tokenizer"
        )
    unshared = sorted(student_vocab.keys() ^ teacher_vocab.keys())
    if unshared:
        log.warning("%d tokens are known to only one of student and teacher, such as %r", len(unshared), unshared[0])


def _first_conflict(student_vocab: dict[str, int], teacher_vocab: dict[str, int]) -> str | None:
    teacher_tokens = {index: token for token, index in teacher_vocab.items()}
    for token, index in sorted(student_vocab.items(), key=lambda item: item[1]):
        if token in teacher_vocab and teacher_vocab[token] != index:
            return f"{token!r} is id {index} for the student and id {teacher_vocab[token]} for the teacher"
        if index in teacher_tokens and teacher_tokens[index] != token:
            return f"id {index} is {token!r} for the student and {teacher_tokens[index]!r} for the teacher"
    return None


def choose_format(tokenizer: Any, teacher_style: ChatStyle | None, rows: RowConfig) -> TextFormat:
    """The run's text format. `tokenizer` is given its template and stop token, so that saving it carries both."""
    if tokenizer is None:
        return format_for(tokenizer=None, eos_id=None, rows=rows)
    original_eos_id = tokenizer.eos_token_id
    original_template = tokenizer.chat_template
    if rows.chat_template == "auto" and not original_template and teacher_style is not None:
        _adopt_template(tokenizer, teacher_style)
    text_format = format_for(tokenizer, original_eos_id, rows)
    template = text_format.template
    if template is None:
        return text_format

    tokenizer.chat_template = template.text or tokenizer.chat_template
    is_new_template = tokenizer.chat_template != original_template
    prints_eos = "eos_token" in str(tokenizer.chat_template)  # it would render differently if that token changed
    if is_new_template and template.end_token and not prints_eos:
        tokenizer.eos_token = template.end_token
    return text_format


def _adopt_template(student: Any, style: ChatStyle) -> None:
    vocab = student.get_vocab()
    for token in (*style.special_tokens.values(), style.end_token):
        if token and token not in vocab:
            raise UserError(
                f"The teacher's chat template uses {token!r}, which the student's tokenizer lacks. "
                "Set model.tokenizer to the teacher's, or set data.chat_template"
            )
    student.chat_template = style.template
    for name, token in style.special_tokens.items():
        setattr(student, name, token)
    log.info("The student has no chat template, so it takes the teacher's")


def format_for(tokenizer: Any, eos_id: int | None, rows: RowConfig) -> TextFormat:
    """The text format that `rows` asks for. The tokenizer is left as it is."""
    file_template = None
    if rows.chat_template not in ("auto", "none"):
        file_template = read_text(Path(rows.chat_template).expanduser())
        if tokenizer is None:
            raise UserError("data.chat_template needs a tokenizer, and the model has none. Set model.tokenizer")
    template_text = None
    if rows.chat_template != "none" and tokenizer is not None:
        template_text = file_template or tokenizer.chat_template
    if not template_text:
        if rows.chat_template_kwargs:
            raise UserError("data.chat_template_kwargs is set, but no chat template is in use. Remove it")
        return TextFormat(tokenizer, template=None, eos_id=eos_id)

    _check_template_variables(rows.chat_template_kwargs, str(template_text))
    template = ChatTemplate(tokenizer, text=file_template, variables=rows.chat_template_kwargs)
    try:
        end_token = template.end_token
    except RowError as error:
        raise UserError(f"data.chat_template={rows.chat_template}: {error}") from error
    end_of_turn_id = tokenizer.convert_tokens_to_ids(end_token) if end_token else None
    return TextFormat(tokenizer, template=template, eos_id=eos_id, end_of_turn_id=end_of_turn_id)


def _check_template_variables(variables: dict[str, Any], template_text: str) -> None:
    for name in variables:
        if name in RESERVED_VARIABLES:
            raise UserError(f"data.chat_template_kwargs cannot set {name}. Remove it")
        if name not in template_text:
            log.warning("data.chat_template_kwargs.%s has no effect: the chat template never mentions it", name)
