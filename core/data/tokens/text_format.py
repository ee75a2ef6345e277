"""How text becomes tokens and tokens become text: a tokenizer with the chat template that the run has chosen."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import RowConfig
from stillhouse.core.data.chat.escaping import tokenizer_for
from stillhouse.core.data.chat.template import ChatTemplate
from stillhouse.core.data.rows.types import RowError
from stillhouse.core.data.tokens.images import ImageReader
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_text
from stillhouse.core.utils.logging import log

# Raise this with any change to a row's ids, targets or split key, so that token stores are built again. Checkpoints
# and teacher caches record it as `data_rules`, so that a refusal can say why their samples differ.
TOKENIZATION_VERSION = 5
# Arguments of the rendering call that would change what is rendered, or how it is returned.
RESERVED_VARIABLES = {"tokenize", "add_generation_prompt", "continue_final_message", "tools", "chat_template"}
# A tokenizer takes some 170 bytes for each character. Of a longer text than this, it is given only the start.
LONGEST_WHOLE_TEXT = 2**16
CHARACTERS_PER_TOKEN = 8  # a generous first guess

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what decoding makes of a character whose last bytes are still to come


@dataclass(frozen=True)
class TextFormat:
    """How text becomes tokens. Without a tokenizer, only rows of ids can be used."""

    tokenizer: Any
    template: ChatTemplate | None = None
    eos_id: int | None = None  # ends text that has no template
    end_of_turn_id: int | None = None  # ends an assistant's turn under the template
    images: ImageReader | None = None  # None for a model that takes text alone

    @property
    def template_text(self) -> str | None:
        """The text of the chat template, or of all its variants. It is None if none is in use."""
        return None if self.template is None else str(self.template.text or self.tokenizer.chat_template)

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=True)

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
        """Returns a tokenizer's chat style, or None if it has no chat template."""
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


def choose_format(tokenizer: Any, teacher_style: ChatStyle | None, rows: RowConfig) -> TextFormat:
    """Returns the run's text format, and sets the tokenizer's template and stop token, so that an export has both."""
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
    """Returns the text format that `rows` asks for. The tokenizer is left as it is."""
    file_template = None
    if rows.chat_template not in ("auto", "none"):
        file_template = read_text(Path(rows.chat_template).expanduser())
        if not file_template:
            raise UserError(f"data.chat_template: {rows.chat_template} is empty. To use no template, set it to none")
        if tokenizer is None:
            raise UserError("data.chat_template needs a tokenizer, and the model has none. Set model.tokenizer")
    uses_template = rows.chat_template != "none" and tokenizer is not None
    template_text = (file_template or tokenizer.chat_template) if uses_template else None
    if not template_text:
        if rows.chat_template_kwargs:
            raise UserError("data.chat_template_kwargs is set, but no chat template is in use. Remove it")
        return TextFormat(tokenizer, template=None, eos_id=eos_id)

    for name in rows.chat_template_kwargs:
        if name in RESERVED_VARIABLES:
            raise UserError(f"data.chat_template_kwargs cannot set {name}. Remove it")
        if name not in str(template_text):
            log.warning("data.chat_template_kwargs.%s has no effect: the chat template never mentions it", name)
    template = ChatTemplate(tokenizer, text=file_template, variables=rows.chat_template_kwargs)
    try:
        end_token = template.end_token
    except RowError as error:
        raise UserError(f"data.chat_template={rows.chat_template}: {error}") from error
    end_of_turn_id = tokenizer.convert_tokens_to_ids(end_token) if end_token else None
    return TextFormat(tokenizer, template=template, eos_id=eos_id, end_of_turn_id=end_of_turn_id)


def check_unicode(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as a cut emoji") from None


def plain_ids(text: str, tokenizer: Any) -> list[int]:
    check_unicode(text)  # a rendering has more than the messages' text
    return tokenizer_for(text, tokenizer).encode(text, add_special_tokens=False, verbose=False)


def needed_text(text: str, tokenizer: Any, max_length: int | None) -> str:
    """Returns a start of the text that has more than `max_length` ids, which are also the whole text's first."""
    if max_length is None or len(text) <= LONGEST_WHOLE_TEXT:
        return text
    # A cut changes the tokens near it. Those that stay the same when it moves twice as far are out of its reach.
    needed = 2 * (max_length + 1)  # with room for any BOS that is dropped
    length = max(LONGEST_WHOLE_TEXT // 4, CHARACTERS_PER_TOKEN * max_length)
    earlier: list[int] = []
    while 2 * length < len(text):
        ids = plain_ids(text[:length], tokenizer)[:needed]
        if len(ids) == needed and ids == earlier:
            return text[:length]
        earlier = ids
        length *= 2
    return text


def count_extra_bos(ids: list[int], tokenizer: Any) -> int:
    """Returns how many of the first ids must go, so that one BOS is left."""
    count = 0
    while count + 1 < len(ids) and ids[count] == ids[count + 1] == tokenizer.bos_token_id:
        count += 1
    return count


def encode_opening(text: str, text_format: TextFormat, max_length: int | None) -> list[int]:
    """Returns the ids of a text that opens a sample: with the BOS that the tokenizer adds, but without its EOS."""
    tokenizer = text_format.tokenizer
    text = needed_text(text, tokenizer, max_length)
    encoded = tokenizer(text, add_special_tokens=True, return_special_tokens_mask=True, verbose=False)
    ids = encoded["input_ids"]
    ends_on_special = bool(text and ids and encoded["special_tokens_mask"][-1])
    if ends_on_special and not text.endswith(tokenizer.decode(ids[-1:])):
        ids = ids[:-1]
    elif ends_on_special and ids[-2:-1] == ids[-1:]:
        ids = ids[:-1]  # the text has that EOS itself
    return ids[count_extra_bos(ids, tokenizer) :]


def with_eos(ids: list[int], text_format: TextFormat) -> list[int]:
    if text_format.eos_id is None:
        raise RowError("the tokenizer has no EOS token to end this row with. Set one in its tokenizer_config.json")
    if ids and ids[-1] == text_format.eos_id:
        return ids
    return [*ids, text_format.eos_id]


class TextStream:
    """Turns ids into text as they come, in whole characters. The pieces add up to the text of all the ids.

    A token's text depends on the token before it: SentencePiece drops the space that opens a text. So new ids are
    decoded together with those of the previous piece, and that piece is then taken off again.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._previous: list[int] = []  # the ids of the last piece
        self._pending: list[int] = []  # those that have given no text yet

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        self._pending.append(token)
        piece = self._pending_text()
        if not piece or piece.endswith(REPLACEMENT):
            return ""
        self._previous = self._pending
        self._pending = []
        return piece

    def finish(self) -> str:
        """Returns the text that was held back, without a last character that was never completed."""
        piece = self._pending_text().rstrip(REPLACEMENT)
        self._pending = []
        return piece

    def _pending_text(self) -> str:
        before = self._decode(self._previous)
        after = self._decode(self._previous + self._pending)
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071 (these are no paths)
