"""Keeps a tool's result from posing as a part of the chat: where it spells a control token, it stays text.

A break goes into each such spelling before the chat is rendered. The tokenizer then finds no added token there, and
drops the break before it encodes the two halves.
"""

import copy
from functools import lru_cache
from typing import Any

from stillhouse.core.data.chat.template import ChatTemplate
from stillhouse.core.data.rows.types import Message

BREAK = "\ufdd0"  # a noncharacter, which Unicode keeps free for such uses


def escaped(value: Any, template: ChatTemplate) -> Any:
    """Returns a text, or a message with all its texts, so that no control token is read from it."""
    if isinstance(value, dict):
        return {key: item if key in ("role", "type") else escaped(item, template) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, template) for item in value]
    return template.control_token_start.sub(rf"\g<0>{BREAK}", value) if isinstance(value, str) else value


def with_escaped_answers(messages: list[Message], start: int, template: ChatTemplate) -> list[Message]:
    """Returns an episode's messages, in which those from `start` on that the model did not write are escaped."""
    later = [message if message["role"] == "assistant" else escaped(message, template) for message in messages[start:]]
    return messages[:start] + later


def tokenizer_for(text: str, tokenizer: Any) -> Any:
    """Returns the tokenizer that encodes a rendered chat."""
    return _dropping_breaks(tokenizer, len(tokenizer)) if BREAK in text else tokenizer


@lru_cache(maxsize=4)
def _dropping_breaks(tokenizer: Any, size: int) -> Any:
    """Returns a copy, since the tokenizer itself is exported. `size` renews the copy when tokens are added."""
    from tokenizers import pre_tokenizers

    own = copy.deepcopy(tokenizer)
    backend = own.backend_tokenizer
    steps = [pre_tokenizers.Split(BREAK, behavior="removed"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    return own
