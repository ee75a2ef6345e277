"""Loads tokenizers, compares a teacher's with the student's, and settles the chat template."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import DataConfig
from stillhouse.core.data.chat import ChatTemplate
from stillhouse.core.data.rows import RowError
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.files import read_json, read_text
from stillhouse.core.logs import log

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# Arguments of the rendering call that would change what is rendered, or how it is returned.
RESERVED_VARIABLES = {"tokenize", "add_generation_prompt", "continue_final_message", "tools", "chat_template"}


@dataclass(frozen=True)
class TextFormat:
    """How text becomes tokens. Without a tokenizer, only rows of ids can be used."""

    tokenizer: Any
    template: ChatTemplate | None = None
    eos_id: int | None = None  # ends text that has no template
    end_of_turn_id: int | None = None


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """None if the folder holds none; transformers would make up an empty one."""
    from transformers import AutoTokenizer

    settings = folder / "tokenizer_config.json"
    has_code = settings.is_file() and "auto_map" in read_json(settings)
    if not has_code and not any((folder / name).is_file() for name in VOCABULARY_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain exceptions
        if has_code and not trust_remote_code:
            raise UserError(
                f"The tokenizer in {folder} comes with code of its own. Read it, then set model.trust_remote_code=true"
            ) from error
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error


def check_same_vocabulary(student: Any, teacher: Any) -> None:
    """Tokens that only one side has are allowed, as long as no token or id means two things."""
    if student is None or teacher is None:
        log.warning(
            "The %s has no tokenizer, so the vocabularies cannot be compared", "model" if teacher else "teacher"
        )
        return
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    their_tokens = {index: token for token, index in theirs.items()}
    for token, index in sorted(ours.items(), key=lambda item: item[1]):
        if theirs.get(token, index) != index:
            detail = f"{token!r} is id {index} for the student and id {theirs[token]} for the teacher"
        elif their_tokens.get(index, token) != token:
            detail = f"id {index} is {token!r} for the student and {their_tokens[index]!r} for the teacher"
        else:
            continue
        raise UserError(f"The teacher has another vocabulary: {detail}. Choose a teacher with the same tokenizer")
    if lone := sorted(ours.keys() ^ theirs.keys()):
        log.warning("%d tokens are known to only one of student and teacher, such as %r", len(lone), lone[0])


def _adopt_template(student: Any, teacher: Any) -> None:
    student.chat_template = teacher.chat_template
    for name in ("bos_token", "eos_token"):  # the template may print these
        token = getattr(teacher, name)
        if token is not None and name in str(teacher.chat_template):
            _require_token(student, token)
            setattr(student, name, token)
    if token := ChatTemplate(teacher, {}).end_token:
        _require_token(student, token)
    log.info("The student has no chat template, so it takes the teacher's")


def _require_token(student: Any, token: str) -> None:
    if token not in student.get_vocab():
        raise UserError(
            f"The teacher's chat template uses {token!r}, which the student's tokenizer lacks. "
            "Set model.tokenizer to the teacher's, or set data.chat_template"
        )


def choose_format(tokenizer: Any, teacher_tokenizer: Any, data: DataConfig) -> TextFormat:
    """Gives `tokenizer` the template to train with and its stop token, so that saving it carries both."""
    eos_id = None if tokenizer is None else tokenizer.eos_token_id
    borrowed = False
    try:
        if data.chat_template not in ("auto", "none"):
            text = read_text(Path(data.chat_template).expanduser())
            if tokenizer is None:
                raise UserError("data.chat_template needs a tokenizer, and the model has none. Set model.tokenizer")
            tokenizer.chat_template, borrowed = text, True
        elif data.chat_template == "auto" and tokenizer is not None and not tokenizer.chat_template:
            if borrowed := bool(teacher_tokenizer is not None and teacher_tokenizer.chat_template):
                _adopt_template(tokenizer, teacher_tokenizer)
        if data.chat_template == "none" or tokenizer is None or not tokenizer.chat_template:
            if data.chat_template_kwargs:
                raise UserError("data.chat_template_kwargs is set, but no chat template is in use. Remove it")
            return TextFormat(tokenizer, None, eos_id)
        for name in data.chat_template_kwargs:
            if name in RESERVED_VARIABLES:
                raise UserError(f"data.chat_template_kwargs cannot set {name}. Remove it")
            if name not in str(tokenizer.chat_template):
                log.warning("data.chat_template_kwargs.%s has no effect: the chat template never mentions it", name)
        template = ChatTemplate(tokenizer, data.chat_template_kwargs)
        end_token = template.end_token
    except RowError as error:
        raise UserError(f"data.chat_template={data.chat_template}: {error}") from error
    # A template that prints eos_token elsewhere would render differently if that changed.
    if borrowed and end_token is not None and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = end_token
    return TextFormat(tokenizer, template, eos_id, end_token and tokenizer.convert_tokens_to_ids(end_token))
