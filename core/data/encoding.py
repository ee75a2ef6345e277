"""Turns a row into token ids and labels."""

from bisect import bisect_left, bisect_right
from typing import Any

from stillhouse.core.data.chat import ChatTemplate
from stillhouse.core.data.rows import (
    NO_TARGET,
    Conversation,
    Message,
    Row,
    RowError,
    Text,
    Tokens,
    count_image_parts,
    text_of,
)
from stillhouse.core.data.tokenizer import TextFormat

NO_TOKENIZER = "this is text, but the model has no tokenizer. Set model.tokenizer"


def _plain_ids(text: str, form: TextFormat, opens: bool) -> list[int]:
    """With the tokenizer's BOS if the text opens a sample, and never with an EOS of the tokenizer's adding."""
    encoded = form.tokenizer(text, add_special_tokens=opens, return_special_tokens_mask=True, verbose=False)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    adds_eos = opens and text and ids and added[-1] and not text.endswith(form.tokenizer.decode(ids[-1:]))
    return ids[:-1] if adds_eos else ids


def _closed(ids: list[int], form: TextFormat) -> list[int]:
    if form.eos_id is None:
        raise RowError("the tokenizer has no EOS token to end this row with. Set one in its tokenizer_config.json")
    return ids if ids[-1:] == [form.eos_id] else [*ids, form.eos_id]


def _without_template(conversation: Conversation, form: TextFormat) -> Tokens:
    roles = [message["role"] for message in conversation.messages]
    if roles not in (["user"], ["user", "assistant"]) or count_image_parts(conversation):
        raise RowError("a conversation needs a chat template, and none is in use. Set data.chat_template to a file")
    # Tokenized apart, as they are when the model is later given the prompt alone.
    prompt = _plain_ids(conversation.messages[0]["content"], form, opens=True)
    answers = (
        _closed(_plain_ids(message["content"], form, opens=False), form) for message in conversation.messages[1:]
    )
    response = next(answers, [])
    return Tokens(prompt + response, [NO_TARGET] * len(prompt) + response)


def _with_template(conversation: Conversation, template: ChatTemplate) -> Tokens:
    text, spans = template.answer_spans(conversation)
    if not template.tokenizer.is_fast:
        raise RowError("finding a chat's targets needs a tokenizer with a tokenizer.json")
    encoded = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    labels = [NO_TARGET] * len(ids)
    for start, end in spans:  # a token that straddles a span's edge counts as inside it
        first = bisect_right(offsets, start, key=lambda offset: offset[1])
        last = bisect_left(offsets, end, key=lambda offset: offset[0])
        labels[first:last] = ids[first:last]
    return Tokens(ids, labels)


def encode_row(row: Row, form: TextFormat) -> Tokens:
    if isinstance(row, Tokens):
        return row
    if form.tokenizer is None:
        raise RowError(NO_TOKENIZER)
    try:
        (row.text if isinstance(row, Text) else "".join(map(text_of, row.messages))).encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as a cut emoji") from None
    if isinstance(row, Text):
        ids = _closed(_plain_ids(row.text, form, opens=True), form)
        return Tokens(ids, ids)
    return _without_template(row, form) if form.template is None else _with_template(row, form.template)


def encode_history(messages: list[Message], tools: list[Any] | None, form: TextFormat) -> list[int]:
    """The ids after which the assistant's next turn would begin."""
    if form.template is None:
        return _without_template(Conversation(messages), form).ids
    return form.tokenizer.encode(form.template.render(messages, tools, True), add_special_tokens=False, verbose=False)
