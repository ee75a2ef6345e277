"""Turns a row into token ids and labels."""

from bisect import bisect_left, bisect_right
from typing import Any

from stillhouse.core.data.chat.sample import render_prompt, render_sample
from stillhouse.core.data.chat.spans import Span
from stillhouse.core.data.chat.template import ChatTemplate
from stillhouse.core.data.chat.template_warnings import lost_without_template
from stillhouse.core.data.rows.kinds import (
    NO_TARGET,
    Answer,
    Conversation,
    Message,
    Row,
    RowError,
    Text,
    Tokens,
    count_image_parts,
    text_of,
)
from stillhouse.core.data.tokens.tokenizer import TextFormat

NO_TOKENIZER = "this is text, but the model has no tokenizer. Set model.tokenizer"
# A tokenizer takes some 170 bytes for each character. Of a longer text than this, it is given only the start.
LONGEST_WHOLE_TEXT = 2**16
CHARACTERS_PER_TOKEN = 8  # a generous first guess


def encode_row(row: Row, text_format: TextFormat, max_length: int | None = None) -> Tokens:
    """A row's ids and labels, before truncation. A huge text may end anywhere after `max_length + 1` ids."""
    if isinstance(row, Tokens):
        return row
    if text_format.tokenizer is None:
        raise RowError(NO_TOKENIZER)
    _check_unicode(row)
    if count_image_parts(row):  # every placeholder must find its image
        max_length = None
    if isinstance(row, Text):
        ids = _with_eos(_encode_opening(row.text, text_format, max_length), text_format)
        return Tokens(ids, labels=ids)
    template = text_format.template
    if template is None:
        return _encode_without_template(row, text_format, max_length)

    sample = render_sample(row, template)
    spans = [(turn, span) for turn, place in sample.turns.items() for span in place.spans]
    tokens = _encode_spans(_needed_text(sample.text, template.tokenizer, max_length), spans, template)
    extra = _count_extra_bos(tokens.ids, template.tokenizer)
    answers = tuple(Answer(turn, max(0, start - extra), stop - extra) for turn, start, stop in tokens.answers)
    return Tokens(tokens.ids[extra:], tokens.labels[extra:], tuple(sample.notices), answers)


def encode_history(
    messages: list[Message],
    tools: list[Any] | None,
    text_format: TextFormat,
    max_length: int | None = None,
    variables: dict[str, Any] | None = None,
) -> list[int]:
    """The ids after which the assistant's next turn would begin. `variables` are the row's, for the template."""
    history = Conversation(messages, tools, template_variables=variables or {})
    tokenizer = text_format.tokenizer
    template = text_format.template
    if count_image_parts(history):
        max_length = None
    if template is None:
        return _encode_without_template(history, text_format, max_length).ids
    ids = _plain_ids(_needed_text(render_prompt(history, template), tokenizer, max_length), tokenizer)
    return ids[_count_extra_bos(ids, tokenizer) :]


def _check_unicode(row: Text | Conversation) -> None:
    for text in [row.text] if isinstance(row, Text) else map(text_of, row.messages):
        _check_text(text)


def _check_text(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as a cut emoji") from None


def _plain_ids(text: str, tokenizer: Any) -> list[int]:
    _check_text(text)  # a rendering has more than the messages' text
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _needed_text(text: str, tokenizer: Any, max_length: int | None) -> str:
    """Enough of the text's start that its first ids, more than `max_length` of them, are those of the whole text."""
    if max_length is None or len(text) <= LONGEST_WHOLE_TEXT:
        return text
    # A cut changes the tokens near it. Those that stay the same when it moves twice as far are out of its reach.
    needed = 2 * (max_length + 1)  # with room for any BOS that is dropped
    length = max(LONGEST_WHOLE_TEXT // 4, CHARACTERS_PER_TOKEN * max_length)
    earlier: list[int] = []
    while 2 * length < len(text):
        ids = _plain_ids(text[:length], tokenizer)[:needed]
        if len(ids) == needed and ids == earlier:
            return text[:length]
        earlier = ids
        length *= 2
    return text


def _count_extra_bos(ids: list[int], tokenizer: Any) -> int:
    """How many of the first ids must go, so that one BOS is left."""
    count = 0
    while count + 1 < len(ids) and ids[count] == ids[count + 1] == tokenizer.bos_token_id:
        count += 1
    return count


def _encode_opening(text: str, text_format: TextFormat, max_length: int | None) -> list[int]:
    """The ids of a text that opens a sample: with the BOS that the tokenizer adds, but not with an EOS that it adds."""
    tokenizer = text_format.tokenizer
    text = _needed_text(text, tokenizer, max_length)
    encoded = tokenizer(text, add_special_tokens=True, return_special_tokens_mask=True, verbose=False)
    ids = encoded["input_ids"]
    ends_on_special = bool(text and ids and encoded["special_tokens_mask"][-1])
    if ends_on_special and not text.endswith(tokenizer.decode(ids[-1:])):
        ids = ids[:-1]
    elif ends_on_special and ids[-2:-1] == ids[-1:]:
        ids = ids[:-1]  # the text has that EOS itself
    return ids[_count_extra_bos(ids, tokenizer) :]


def _with_eos(ids: list[int], text_format: TextFormat) -> list[int]:
    if text_format.eos_id is None:
        raise RowError("the tokenizer has no EOS token to end this row with. Set one in its tokenizer_config.json")
    if ids and ids[-1] == text_format.eos_id:
        return ids
    return [*ids, text_format.eos_id]


def _encode_without_template(conversation: Conversation, text_format: TextFormat, max_length: int | None) -> Tokens:
    """The prompt, then the response and EOS if there is a response."""
    messages = conversation.messages
    tokenizer = text_format.tokenizer
    roles = [message["role"] for message in messages]
    if roles not in (["user"], ["user", "assistant"]) or count_image_parts(conversation):
        raise RowError("a conversation needs a chat template, and none is in use. Set data.chat_template to a file")
    notices = lost_without_template(conversation)
    # The two are tokenized apart, as they are when the model is later given the prompt alone.
    prompt = _encode_opening(messages[0]["content"], text_format, max_length)
    if len(messages) == 1:
        return Tokens(prompt, [NO_TARGET] * len(prompt), notices)

    response = _plain_ids(_needed_text(messages[1]["content"], tokenizer, max_length), tokenizer)
    is_target = 1 not in conversation.untrained_turns and conversation.first_target <= 1
    if response[:1] == prompt[:1] == [tokenizer.bos_token_id]:
        response = response[1:]
    if not conversation.is_cut:
        response = _with_eos(response, text_format)
    targets = response if is_target else [NO_TARGET] * len(response)
    answers = (Answer(turn=1, start=len(prompt), stop=len(prompt) + len(response)),) if is_target else ()
    return Tokens(prompt + response, [NO_TARGET] * len(prompt) + targets, notices, answers)


def _encode_spans(text: str, spans: list[tuple[int, Span]], template: ChatTemplate) -> Tokens:
    """The ids of a rendering, of which those in `spans` are targets. Each span comes after its turn's index."""
    if not template.tokenizer.is_fast:
        raise RowError("finding a chat's targets needs a tokenizer with a tokenizer.json")
    _check_text(text)
    encoded = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = encoded["input_ids"]
    offsets = encoded["offset_mapping"]  # each token's characters, as (start, end)
    labels = [NO_TARGET] * len(ids)
    answers = []
    for turn, span in spans:  # a token that straddles a span's edge counts as inside it
        first = bisect_right(offsets, span.start, key=lambda offset: offset[1])
        stop = bisect_left(offsets, span.end, key=lambda offset: offset[0])
        labels[first:stop] = ids[first:stop]
        answers.append(Answer(turn, first, stop))
    return Tokens(ids, labels, answers=tuple(answers))
