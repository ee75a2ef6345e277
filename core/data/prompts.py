"""Where a sample's prompt ends, and what is kept of its row for sampling and scoring."""

import json
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.encoding import encode_history
from stillhouse.core.data.rows import NO_TARGET, Conversation, Message, Row, RowError, Text, Tokens, text_of
from stillhouse.core.data.tokenizer import TextFormat
from stillhouse.core.model.pack import Image


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    given: str | list[Message] | None  # None where the prompt is only known as ids
    reference: str | list[int] | None  # the row's own answer
    columns: dict[str, Any]
    images: list[Image] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self) | {"images": image_rows(self.images)}, default=str, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(content: bytes) -> "Prompt":
        fields = json.loads(content)
        return Prompt(**fields | {"images": [Image(*row) for row in fields["images"]]})


def image_rows(images: Sequence[Image]) -> list[tuple[Any, ...]]:
    return list(map(astuple, images))


def _last_answer(labels: list[int]) -> range:
    stop = next((index + 1 for index in reversed(range(len(labels))) if labels[index] != NO_TARGET), len(labels))
    start = next((index + 1 for index in reversed(range(stop)) if labels[index] == NO_TARGET), 0)
    return range(start, stop)


def cut_point(tokens: Tokens, source: SourceConfig) -> int | None:
    """How many tokens `data.cut` turns into the prompt. Seeded by the sample, so its place in the file has no say."""
    answer = _last_answer(tokens.labels)
    places = range(1 if source.cut == "random" else max(1, answer.start), answer.stop)
    if source.cut == "none" or not places or not answer:
        return None
    return places[int(random.Random(f"{source.seed} {tokens.ids}").random() * len(places))]


def find_prompt(
    row: Row, tokens: Tokens, cut: int | None, columns: dict[str, Any], source: SourceConfig, form: TextFormat
) -> Prompt:
    if isinstance(row, Conversation) and cut is None:
        messages = row.messages
        answered = messages[-1]["role"] == "assistant" and len(messages) > row.first_target
        history = messages[:-1] if answered else messages
        if not history:
            raise RowError("the conversation has no prompt: it is only an assistant's turn")
        given = text_of(history[-1]) if row.given_as_text and history[-1]["role"] == "user" else history
        ids = encode_history(history, row.tools, form)
        if not ids:
            raise RowError("the prompt is empty")
        return Prompt(ids, given, text_of(messages[-1]) if answered else None, columns)
    answer = _last_answer(tokens.labels)
    if cut is None and answer.start:
        cut = answer.start
    elif cut is None:  # all is target, so nothing marks a prompt. Text has had an EOS added
        cut = max(1, min(source.prompt_tokens or answer.stop, answer.stop - isinstance(row, Text)))
    return Prompt(tokens.ids[:cut], None, tokens.ids[cut : answer.stop] or None, columns)
