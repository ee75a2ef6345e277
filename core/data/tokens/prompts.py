"""Where a sample's prompt ends, and what is kept of its row for sampling and scoring."""

import json
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.chat.marks import Kind, split_answer
from stillhouse.core.data.chat.sample import render_sample
from stillhouse.core.data.chat.template import function_of
from stillhouse.core.data.chat.template_warnings import LOST
from stillhouse.core.data.rows.kinds import NO_TARGET, Conversation, Message, Row, RowError, Text, Tokens, text_of
from stillhouse.core.data.tokens.encoding import encode_history
from stillhouse.core.data.tokens.tokenizer import TextFormat
from stillhouse.core.model.batch import Image


@dataclass(frozen=True)
class Prompt:
    """What the model is asked to continue. The names and the order of the fields are the token store's format."""

    ids: list[int]
    given: str | list[Message] | None  # the prompt as the row gave it. None where it is only known as ids
    reference: str | list[int] | None  # the row's own answer
    columns: dict[str, Any]  # the whole row, for rewards and metrics
    images: list[Image] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"images": images_to_json(self.images)}
        return json.dumps(fields, default=str, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(content: bytes) -> "Prompt":
        fields = json.loads(content)
        fields["images"] = images_from_json(fields["images"])
        return Prompt(**fields)


def images_to_json(images: Sequence[Image]) -> list[tuple[Any, ...]]:
    return [astuple(image) for image in images]


def images_from_json(entries: list[list[Any]]) -> list[Image]:
    return [Image(*fields) for fields in entries]


def cut_point(tokens: Tokens, source: SourceConfig) -> int | None:
    """How many tokens `data.cut` turns into the prompt. Seeded by the sample, so its place in the file has no say."""
    if source.cut == "none":
        return None
    answer = last_answer(tokens.labels)
    earliest = 1 if source.cut == "random" else max(1, answer.start)
    candidates = range(earliest, answer.stop)
    if not candidates or not answer:
        return None
    draw = random.Random(f"{source.seed} {tokens.ids}").random()
    return candidates[int(draw * len(candidates))]


def find_prompt(
    row: Row,
    tokens: Tokens,
    cut: int | None,
    columns: dict[str, Any],
    source: SourceConfig,
    text_format: TextFormat,
    max_length: int | None = None,
) -> Prompt:
    """The prompt of a row whose encoding is `tokens`: its first `cut` tokens, or else all before its last answer."""
    if isinstance(row, Conversation) and cut is None:
        return _conversation_prompt(row, columns, text_format, max_length)
    answer = last_answer(tokens.labels)
    if cut is not None:
        length = cut
    elif answer.start > 0:
        length = answer.start
    else:  # all is target, so nothing marks a prompt
        longest = answer.stop - 1 if isinstance(row, Text) else answer.stop  # text has had an EOS added
        length = max(1, min(source.prompt_tokens or longest, longest))
    reference = tokens.ids[length : answer.stop]
    return Prompt(tokens.ids[:length], given=None, reference=reference or None, columns=columns)


def _conversation_prompt(
    row: Conversation, columns: dict[str, Any], text_format: TextFormat, max_length: int | None
) -> Prompt:
    history = row.messages
    reference = None
    if history[-1]["role"] == "assistant" and len(history) > row.first_target:
        reference = _reference(row, text_format)
        history = history[:-1]
    if not history:
        raise RowError("the conversation has no prompt: it is only an assistant's turn")
    ids = encode_history(history, row.tools, text_format, max_length, row.template_variables)
    if not ids:
        raise RowError("the prompt is empty")
    is_text = row.given_as_text and history[-1]["role"] == "user"
    return Prompt(ids, given=text_of(history[-1]) if is_text else history, reference=reference, columns=columns)


def _reference(row: Conversation, text_format: TextFormat) -> str | None:
    """The row's last turn, as the text that a sampled answer is compared with."""
    turn = len(row.messages) - 1
    answer = row.messages[turn]
    if turn in row.untrained_turns:  # the row itself says that this is no answer to imitate
        return None
    if not answer.get("tool_calls"):
        return text_of(answer)

    # As the template writes the calls, and decoded as a sampled answer is.
    functions = [function_of(call) for call in answer["tool_calls"]]
    words = split_answer(text_of(answer)).answer.strip()
    if text_format.template is not None:
        bare = {"role": "assistant", "content": words, "tool_calls": answer["tool_calls"]}
        chat = replace(row, messages=[*row.messages[:turn], bare], first_target=turn, is_cut=False)
        sample = render_sample(chat, text_format.template)
        if all(notice.what != LOST[Kind.CALL].what for notice in sample.notices):
            written = "".join(sample.text[span.start : span.end] for span in sample.spans)
            ids = text_format.tokenizer.encode(split_answer(written).answer, add_special_tokens=False, verbose=False)
            return text_format.decode(ids).strip()
    calls = [json.dumps(function, ensure_ascii=False, default=str) for function in functions]
    return "\n".join([words, *calls]).strip()


def last_answer(labels: list[int]) -> range:
    """The last unbroken run of targets. Without any target, the empty range at the end."""
    stop = len(labels)
    while stop > 0 and labels[stop - 1] == NO_TARGET:
        stop -= 1
    if stop == 0:
        return range(len(labels), len(labels))
    start = stop
    while start > 0 and labels[start - 1] != NO_TARGET:
        start -= 1
    return range(start, stop)
