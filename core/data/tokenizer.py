"""Loads tokenizers, compares a teacher's with the student's, and settles the chat template."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import RowConfig
from stillhouse.core.data.chat import ChatTemplate
from stillhouse.core.data.images import ImageReader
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
    images: ImageReader | None = None

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    @cached_property
    def fingerprint(self) -> str:
        """Covers all that decides which ids a row gets."""
        tokenizer, template = self.tokenizer, self.template
        if tokenizer is None:
            return ""
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else vocabulary_digest(tokenizer)
        chat = template and (template.text or tokenizer.chat_template, template.variables)
        settings = type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens
        return _digest([rules, settings, chat, self.eos_id])


@dataclass(frozen=True)
class ChatStyle:
    """What a student without a chat template takes from its teacher."""

    template: str | dict[str, str]
    special_tokens: dict[str, str]  # those that the template prints, such as eos_token
    end_token: str | None

    @staticmethod
    def of(tokenizer: Any) -> "ChatStyle | None":
        if tokenizer is None or not tokenizer.chat_template:
            return None
        printed = [name for name in ("bos_token", "eos_token") if name in str(tokenizer.chat_template)]
        tokens = {name: getattr(tokenizer, name) for name in printed if getattr(tokenizer, name) is not None}
        try:
            return ChatStyle(tokenizer.chat_template, tokens, ChatTemplate(tokenizer, None, {}).end_token)
        except RowError:  # reported if the student comes to use it
            return ChatStyle(tokenizer.chat_template, tokens, None)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def vocabulary_digest(tokenizer: Any) -> str | None:
    return None if tokenizer is None else _digest(tokenizer.get_vocab())


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """None if the folder holds none; transformers would make up an empty one."""
    from transformers import AutoTokenizer

    settings = folder / "tokenizer_config.json"
    has_code = settings.is_file() and "auto_map" in read_json(settings)
    if not has_code and not any((folder / name).is_file() for name in VOCABULARY_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain exceptions
        if has_code and not trust_remote_code:
            raise UserError(
                f"The tokenizer in {folder} comes with code of its own. Read it, then set model.trust_remote_code=true"
            ) from error
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error
    if (processors := folder / "chat_template.json").is_file():  # a vision model's, which knows about images
        tokenizer.chat_template = read_json(processors).get("chat_template") or tokenizer.chat_template
    return tokenizer


def byte_tokenizer() -> Any:
    """A token for each byte, so that a model can start from nothing."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<|bos|>", "<|eos|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=tokens[0], eos_token=tokens[1])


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


def _adopt_template(student: Any, style: ChatStyle) -> None:
    for token in filter(None, (*style.special_tokens.values(), style.end_token)):
        if token not in student.get_vocab():
            raise UserError(
                f"The teacher's chat template uses {token!r}, which the student's tokenizer lacks. "
                "Set model.tokenizer to the teacher's, or set data.chat_template"
            )
    student.chat_template = style.template
    for name, token in style.special_tokens.items():
        setattr(student, name, token)
    log.info("The student has no chat template, so it takes the teacher's")


def format_for(tokenizer: Any, eos_id: int | None, rows: RowConfig) -> TextFormat:
    """The format that `rows` asks for. The tokenizer is left as it is."""
    text = None
    if rows.chat_template not in ("auto", "none"):
        text = read_text(Path(rows.chat_template).expanduser())
        if tokenizer is None:
            raise UserError("data.chat_template needs a tokenizer, and the model has none. Set model.tokenizer")
    if rows.chat_template == "none" or tokenizer is None or not (text or tokenizer.chat_template):
        if rows.chat_template_kwargs:
            raise UserError("data.chat_template_kwargs is set, but no chat template is in use. Remove it")
        return TextFormat(tokenizer, None, eos_id)
    for name in rows.chat_template_kwargs:
        if name in RESERVED_VARIABLES:
            raise UserError(f"data.chat_template_kwargs cannot set {name}. Remove it")
        if name not in str(text or tokenizer.chat_template):
            log.warning("data.chat_template_kwargs.%s has no effect: the chat template never mentions it", name)
    template = ChatTemplate(tokenizer, text, rows.chat_template_kwargs)
    try:
        end_token = template.end_token
    except RowError as error:
        raise UserError(f"data.chat_template={rows.chat_template}: {error}") from error
    return TextFormat(tokenizer, template, eos_id, tokenizer.convert_tokens_to_ids(end_token) if end_token else None)


def choose_format(tokenizer: Any, teacher_style: ChatStyle | None, rows: RowConfig) -> TextFormat:
    """Gives `tokenizer` the run's template and its stop token, so that saving it carries both."""
    if tokenizer is None:
        return format_for(None, None, rows)
    eos_id, own = tokenizer.eos_token_id, tokenizer.chat_template
    if rows.chat_template == "auto" and not own and teacher_style is not None:
        _adopt_template(tokenizer, teacher_style)
    form = format_for(tokenizer, eos_id, rows)
    if form.template is not None:
        tokenizer.chat_template = form.template.text or tokenizer.chat_template
        # A template that prints eos_token would render differently if that changed.
        if (
            tokenizer.chat_template != own
            and form.template.end_token
            and "eos_token" not in str(tokenizer.chat_template)
        ):
            tokenizer.eos_token = form.template.end_token
    return form
