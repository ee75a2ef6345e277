"""Reads a source's prompts as messages, for a server that has the tokenizer and the chat template."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.records import TextBlock
from stillhouse.core.data.readers.source import open_source
from stillhouse.core.data.rows.parsing import RowParser
from stillhouse.core.data.rows.settings import read_shots, with_shots
from stillhouse.core.data.rows.types import (
    Conversation,
    Message,
    RowError,
    by_name,
    count_image_parts,
    is_nan,
    text_of,
    with_system,
)
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

NEEDS_PROMPT = "--url needs rows with a prompt, and not plain text or ids. Name its column with data.prompt_key"


@dataclass(frozen=True)
class Question:
    chat: Conversation  # up to where the answer begins
    is_chat: bool  # if not, it is one message, whose text is continued
    columns: dict[str, Any]  # the row's, and `reference`
    system: str | None  # the source's
    where: str  # its file and line

    @property
    def given(self) -> str | list[Message]:
        """The prompt as the row gave it."""
        last = self.chat.messages[-1]
        return text_of(last) if self.chat.given_as_text and last["role"] == "user" else self.chat.messages


def question_of(chat: Conversation, raw: dict[str, Any], source: SourceConfig, where: str) -> Question:
    is_chat = source.chat_template != "none"
    images = by_name(raw).get("images")
    if count_image_parts(chat) or (images and not is_nan(images)):
        raise RowError("the row has images, and --url sends text alone")
    chat = with_system(chat, source.system)
    messages = chat.messages
    reference = None
    if messages[-1]["role"] == "assistant" and len(messages) > chat.first_target:
        if len(messages) - 1 not in chat.untrained_turns:
            reference = text_of(messages[-1])
        messages = messages[:-1]
    if not messages:
        raise RowError("the conversation has no prompt: it is only an assistant's turn")
    if not is_chat and [message["role"] for message in messages] != ["user"]:
        raise RowError("a conversation or a system prompt needs a chat template. Unset data.chat_template")
    chat = replace(chat, messages=messages, template_variables=source.chat_template_kwargs | chat.template_variables)
    return Question(chat, is_chat, {"reference": reference} | raw, source.system, where)


def check_source(source: SourceConfig) -> None:
    needs_tokenizer = {
        "chat_template": source.chat_template not in ("auto", "none"),
        "cut": source.cut != "none",
        "prompt_tokens": source.prompt_tokens is not None,
        "window": source.window is not None,
    }
    for name, is_set in needs_tokenizer.items():
        if is_set:
            raise UserError(f"data.{name} cannot be used with --url, where the server renders the prompts. Unset it")


def _all_questions(source: SourceConfig) -> Iterator[Question]:
    is_chat = source.chat_template != "none"
    parser = RowParser(source, prompt_only=True, has_template=is_chat)
    shots = read_shots(source, pairs=False)
    for record in open_source(source, "train", parser.is_header).records():
        if isinstance(record.value, TextBlock):
            raise UserError(f"{record.where}: {NEEDS_PROMPT}")
        try:
            if isinstance(record.value, RowError):
                raise record.value
            row, notices, _ = parser.parse(record.value)
            if row is None:
                if notices:  # it was not the filter that dropped it
                    log.warning("%s is among the rows that %s", record.where, notices[0].what)
                continue
            if not isinstance(row, Conversation):
                raise RowError(NEEDS_PROMPT)
            chat = with_shots(row, shots, as_turns=is_chat)
            assert isinstance(chat, Conversation)
            yield question_of(chat, record.value, source, record.where)
        except RowError as error:
            if not source.skip_bad_rows:
                raise UserError(
                    f"{record.where}: {error}. To pass over such rows, set data.skip_bad_rows=true"
                ) from None
            log.warning("Passing over %s: %s", record.where, error)


def read_questions(source: SourceConfig) -> list[Question]:
    check_source(source)
    questions = list(islice(_all_questions(source), source.max_samples))
    if not questions:
        raise UserError(f"--prompts: {source.path} has no usable prompt. Check its rows, and data.filter")
    return questions
