"""Turns a row into its samples: token ids and labels, truncated, and with their images and prompts."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.chat.escaping import tokenizer_for
from stillhouse.core.data.chat.marks import PartKind
from stillhouse.core.data.chat.rendering import is_formatted, render_chat, render_prompt
from stillhouse.core.data.chat.template_warnings import LOST, LOST_EARLIER_REASONING, lost_without_template
from stillhouse.core.data.readers.plain_text import text_blocks
from stillhouse.core.data.readers.records import TextBlock
from stillhouse.core.data.rows.parsing import RowParser
from stillhouse.core.data.rows.settings import with_settings, with_shots
from stillhouse.core.data.rows.types import (
    NO_TARGET,
    AnswerSpan,
    Conversation,
    Message,
    Notice,
    Row,
    RowError,
    Text,
    Tokens,
    by_name,
    count_image_parts,
    last_answer,
    text_of,
)
from stillhouse.core.data.tokens.images import (
    check_placeholders,
    inspect_images,
    outside_images,
    place_images,
    with_images_first,
)
from stillhouse.core.data.tokens.prompts import (
    Prompt,
    SourceRow,
    chats_by_turn,
    cut_point,
    kept_columns,
    place_answers,
    reference_answer,
    sampled_answer,
)
from stillhouse.core.data.tokens.text_format import (
    TextFormat,
    check_unicode,
    count_extra_bos,
    encode_opening,
    needed_text,
    plain_ids,
    with_eos,
)
from stillhouse.core.model.batch import Image
from stillhouse.core.utils.errors import UserError

KEY_BYTES = 16  # of a sample's key
NO_EPISODE = (
    "an episode starts from messages under a chat template, and not from plain text, ids, a formatted prompt or "
    "data.cut. Give the row a prompt or messages"
)
NO_TOKENIZER = "this is text, but the model has no tokenizer. Set model.tokenizer"


@dataclass
class EncodedSample:
    """One sequence to train on, as it goes into the token store."""

    ids: np.ndarray  # [length] int32
    labels: np.ndarray  # [length] int32, unshifted. The first is never a target, since nothing predicts it
    truncated: bool = False
    images: Sequence[Image] = ()
    prompt_length: int = 0
    prompt: bytes = b""  # `Prompt.to_bytes()`, if the run generates from this source
    pathless_prompt: bytes = b""  # for the fingerprint, in place of a prompt with images: the data may be moved
    split_key: float = 1.0  # see `data/split.py`
    form: str = "ids"  # or "text", or "chat" if a chat template wrote it
    row: bytes = b""  # `SourceRow.to_bytes()`, if a teacher needs it
    teacher: str = ""  # the one that its row names, likewise
    ends_row: bool = True  # False if the next sample is of the same row: a pair's, or a chat's with one for each turn


@dataclass(frozen=True)
class SampleBuilder:
    """Makes the samples of one source. Its fields are all that decides their tokens."""

    source: SourceConfig
    parser: RowParser
    text_format: TextFormat
    max_length: int
    vocab_rows: int  # ids must be below this
    keeps_prompts: bool = False
    shots: list[Message] = field(default_factory=list)
    keeps_rows: bool = False
    val_fraction: float = 0.0  # the share of this source that is held out
    prompts_each_turn: bool = False  # whether each of a chat's answers is sampled, and not only the last
    episode_tools: list[Any] | None = None  # the tools' schemas, if prompts start episodes

    def row_samples(self, raw: Any, folder: Path) -> tuple[list[EncodedSample], list[Notice]]:
        """Returns a row's samples and the notices about it. A pair has two, and a long text one for each window.

        A chat has one for each turn, if the template drops the reasoning of earlier turns. `folder` holds the row's
        file, and relative paths of images start from it.
        """
        sides, notices, is_cut, split_key = self.parser.parse(raw)
        if not sides:
            return [], notices
        images = inspect_images(by_name(raw), folder, self.text_format.images)
        samples = [sample for side in sides for sample in self._side_samples(side, raw, images, notices, is_cut)]
        for sample in samples:
            sample.split_key = split_key
        if self.parser.pairs:
            samples[0].ends_row = False
        return samples, notices

    def _side_samples(
        self, row: Row, raw: dict[str, Any], images: list[Image], notices: list[Notice], is_cut: bool
    ) -> list[EncodedSample]:
        """Applies the source's settings to a row, and tokenizes it. Adds to `notices`."""
        check_placeholders(row, images, self.text_format.images)
        row = with_images_first(row, len(images))
        template = self.text_format.template
        takes_turns = template is not None and not (isinstance(row, Conversation) and is_formatted(row, template))
        row = with_shots(row, self.shots, as_turns=takes_turns)
        row, setting_notices = with_settings(row, self.source, takes_turns)
        notices += setting_notices
        if self.episode_tools is not None and self.keeps_prompts:
            if not (isinstance(row, Conversation) and takes_turns and self.source.cut == "none"):
                raise RowError(NO_EPISODE)
            if self.parser.prompt_only:
                row = replace(row, tools=self.episode_tools or None)
        prompts_each_turn = self.prompts_each_turn and self.source.train_on != "last" and self.source.cut == "none"
        if isinstance(row, Conversation) and takes_turns and prompts_each_turn:
            chats = chats_by_turn(row, are_episodes=self.episode_tools is not None)
            if len(chats) > 1:
                return self._prompt_samples(chats, raw, images, notices)
        if isinstance(row, Text) and not images and not self.parser.prompt_only:
            return [self._sample(row, window, raw, images) for window in self._windows_of(row, is_cut)]

        max_length = None if images else self.max_length  # each image must find its placeholder, also past the end
        if is_cut and isinstance(row, Conversation):
            tokens = encode_row(replace(row, is_cut=True), self.text_format, max_length)
        else:
            tokens = encode_row(row, self.text_format, max_length)
            if is_cut and self._ends_on_stop(tokens.ids):
                tokens = Tokens(tokens.ids[:-1], tokens.labels[:-1])
        whole = self._sample(row, tokens, raw, images)
        if isinstance(row, Conversation) and self._can_split_chats and _loses_earlier_reasoning(tokens):
            return self._turn_samples(replace(row, is_cut=is_cut), tokens, whole, raw, images, notices)
        notices += tokens.notices
        return [whole]

    def _prompt_samples(
        self, chats: list[Conversation], raw: dict[str, Any], images: list[Image], notices: list[Notice]
    ) -> list[EncodedSample]:
        """Returns a sample for each of a row's prompts. Each counts as a row, since a step counts its prompts."""
        samples = []
        for chat in chats:
            own_images = images[: count_image_parts(chat)]
            tokens = encode_row(chat, self.text_format, None if own_images else self.max_length)
            samples.append(self._sample(chat, tokens, raw, own_images))
            notices += tokens.notices
            if samples[-1].prompt_length >= self.max_length:  # it is left out, and so would the longer ones be
                break
        return samples

    @property
    def _can_split_chats(self) -> bool:
        """Whether a chat's targets are its answers, and it may have several samples."""
        has_own_targets = self.source.train_on == "all" or self.source.cut != "none"
        return not (self.parser.pairs or self.parser.prompt_only or has_own_targets)

    def _turn_samples(
        self,
        chat: Conversation,
        tokens: Tokens,
        whole: EncodedSample,
        raw: dict[str, Any],
        images: list[Image],
        notices: list[Notice],
    ) -> list[EncodedSample]:
        """Returns a sample for each trained turn, which ends with that turn, so that the template keeps its reasoning.

        `tokens` and `whole` are of the whole chat, which stays one sample if the template never prints reasoning.
        """
        without_prompts = replace(self, keeps_prompts=False)
        samples: list[EncodedSample] = []
        turn_notices: list[Notice] = []
        for turn, start in {answer.turn: answer.start for answer in reversed(tokens.answers)}.items():
            if start >= self.max_length:  # even without any reasoning before it
                continue
            is_cut = chat.is_cut and all(message["role"] != "assistant" for message in chat.messages[turn + 1 :])
            so_far = replace(chat, messages=chat.messages[: turn + 1], first_target=turn, is_cut=is_cut)
            own_images = images[: count_image_parts(so_far)]
            own = encode_row(so_far, self.text_format, None if own_images else self.max_length)
            samples.insert(0, without_prompts._sample(so_far, own, raw, own_images))
            turn_notices += own.notices
        samples = [sample for sample in samples if (sample.labels != NO_TARGET).any()]

        notices += [notice for notice in tokens.notices if notice.what != LOST_EARLIER_REASONING.what]
        notices += turn_notices
        if not samples or any(notice.what == LOST[PartKind.REASONING].what for notice in turn_notices):
            return [whole]
        for sample in samples[:-1]:
            sample.ends_row = False
        samples[-1].truncated |= whole.truncated
        # A row's prompt is with its first sample, and is that of the whole chat.
        samples[0].prompt = whole.prompt
        samples[0].pathless_prompt = whole.pathless_prompt
        samples[0].prompt_length = whole.prompt_length
        return samples

    def _ends_on_stop(self, ids: list[int]) -> bool:
        return len(ids) > 1 and ids[-1] in (self.text_format.eos_id, self.text_format.end_of_turn_id)

    def _windows_of(self, row: Text, is_cut: bool) -> list[Tokens]:
        """Returns a row of text in the windows that a text file would have. The last ends on EOS, unless `is_cut`."""
        if self.text_format.tokenizer is None:
            raise RowError(NO_TOKENIZER)
        check_unicode(row.text)
        blocks = list(text_blocks(io.StringIO(row.text, newline="").read))
        ids = encode_opening(blocks[0].text if blocks else "", self.text_format, max_length=None)
        for block in blocks[1:]:
            ids += self.block_ids(block).tolist()
        ids = with_eos(ids, self.text_format)

        opening, closing = self._window_ends
        if (is_cut and self._ends_on_stop(ids)) or (closing and len(ids) > 1):
            ids.pop()
        if len(ids) > 1 and ids[0] == self.text_format.tokenizer.bos_token_id and (opening or self.source.bos is False):
            ids.pop(0)
        length = self.window_text_length
        windows = [[*opening, *ids[start : start + length], *closing] for start in range(0, len(ids), length)]
        if len(windows) > 1 and len(windows[-1]) == 1:  # nothing predicts a lone token
            windows.pop()
        return [Tokens(window, labels=window) for window in windows]

    def _sample(self, row: Row, encoded: Tokens, raw: dict[str, Any], images: Sequence[Image]) -> EncodedSample:
        """Truncates an encoded row, and keeps its prompt and its columns if the run needs them."""
        tokens, placed_images = self._place_images(encoded, images)
        # Neither truncation nor `data.cut` may fall inside an image.
        limit = max(1, outside_images(self.max_length, placed_images))
        kept = Tokens(tokens.ids[:limit], tokens.labels[:limit])
        kept_images = [image for image in placed_images if image.stop <= limit]
        cut = cut_point(kept, self.source)
        if cut is not None:
            cut = max(1, outside_images(cut, placed_images))

        labels = self._labels(kept, kept_images, first_target=cut or 1)
        sample = EncodedSample(self._id_array(kept.ids), labels, truncated=len(tokens.ids) > limit, images=kept_images)
        if isinstance(row, Text):
            sample.form = "text"
        elif isinstance(row, Conversation) and self.text_format.template is not None:
            sample.form = "chat"
        if self.keeps_prompts:
            prompt = self._prompt(row, tokens, cut, raw, images, placed_images)
            self._check_vocabulary(prompt.ids)
            sample.prompt_length = len(prompt.ids)
            sample.prompt = prompt.to_bytes()
            if prompt.images:
                pathless = [replace(image, path="") for image in prompt.images]
                sample.pathless_prompt = replace(prompt, images=pathless).to_bytes()
        if not tokens.ids:
            raise RowError("the row has no tokens")
        if self.keeps_rows:
            kept_row = SourceRow(kept_columns(raw), chat=None)
            if isinstance(row, Conversation):
                # A teacher's own template is given the source's variables too.
                chat = replace(row, template_variables=self.source.chat_template_kwargs | row.template_variables)
                answers = place_answers(encoded.answers, placed_images, limit)
                sampled = sampled_answer(chat, answers, sample.prompt_length, is_cut=cut is not None)
                kept_row = SourceRow(kept_row.columns, chat, answers, sampled if self.parser.prompt_only else None)
            sample.row = kept_row.to_bytes()
            sample.teacher = kept_row.teacher
        return sample

    def _labels(self, tokens: Tokens, images: list[Image], first_target: int) -> np.ndarray:
        targets = tokens.ids if self.source.train_on == "all" else tokens.labels
        labels = [NO_TARGET] * first_target + targets[first_target:]
        for image in images:
            labels[image.start : image.stop] = [NO_TARGET] * (image.stop - image.start)
        self._check_vocabulary([label for label in labels if label != NO_TARGET])
        return np.array(labels, np.int32)

    def _place_images(self, tokens: Tokens, images: Sequence[Image]) -> tuple[Tokens, list[Image]]:
        """Returns the tokens with each image's placeholder widened to its size, and the images with their positions."""
        reader = self.text_format.images
        if reader is None or (reader.is_optional and not images):
            return tokens, []
        return place_images(tokens, images, reader.vision.image_token)

    def _prompt(
        self, row: Row, tokens: Tokens, cut: int | None, raw: Any, images: Sequence[Image], placed_images: list[Image]
    ) -> Prompt:
        """Returns a row's prompt, with its images: its first `cut` tokens, or else all before its last answer."""
        if isinstance(row, Conversation) and cut is None:
            encode = encode_prompt if self.episode_tools is None else self._encode_opening
            prompt = encode(row, self.text_format, None if images else self.max_length)
            # It was rendered anew, with one placeholder for each image.
            widened, placed_images = self._place_images(Tokens(prompt.ids, labels=prompt.ids), images)
            prompt = replace(prompt, ids=widened.ids)
        else:
            answer = last_answer(tokens.labels)
            length = cut or answer.start
            if not length:  # all is target, so nothing marks a prompt
                longest = answer.stop - 1 if isinstance(row, Text) else answer.stop  # text has had an EOS added
                length = max(1, min(self.source.prompt_tokens or longest, longest))
            reference = tokens.ids[length : answer.stop]
            prompt = Prompt(tokens.ids[:length], given=None, reference=reference or None, columns={})
        prompt_images = [image for image in placed_images if image.start < len(prompt.ids)]
        if prompt_images and prompt_images[-1].stop >= len(prompt.ids):
            raise RowError("the prompt ends inside an image")
        return replace(prompt, columns=raw, images=prompt_images)

    def _encode_opening(self, row: Conversation, text_format: TextFormat, max_length: int | None) -> Prompt:
        """Returns the prompt of an episode, which sees the run's tools in place of any that the row lists."""
        opening = replace(row.opening, tools=self.episode_tools or None)
        reference = reference_answer(row, text_format) if len(row.prompt) < len(row.messages) else None
        return replace(encode_prompt(opening, text_format, max_length), reference=reference, chat=opening)

    def _check_vocabulary(self, ids: list[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_rows:
                raise RowError(f"token id {token} is outside the vocabulary of {self.vocab_rows} rows")

    def _id_array(self, ids: list[int]) -> np.ndarray:
        self._check_vocabulary(ids)
        return np.array(ids, np.int32)

    def block_ids(self, block: TextBlock) -> np.ndarray:
        """Returns the ids that a block of plain text has within its whole file."""
        if self.parser.pairs:
            raise UserError(
                f"loss.dpo_weight needs preference pairs, and {self.source.path} is plain text. "
                "Give rows of prompt, chosen and rejected"
            )
        tokenizer = self.text_format.tokenizer
        if tokenizer is None:
            raise RowError(NO_TOKENIZER)
        context_ids = plain_ids(block.context, tokenizer)
        ids = plain_ids(block.context + block.text, tokenizer)
        return self._id_array(ids[len(context_ids) :])

    @cached_property
    def _window_ends(self) -> tuple[list[int], list[int]]:
        """The ids that `data.bos` and `data.eos` put before and after each window of plain text."""
        tokenizer = self.text_format.tokenizer
        wants_bos = self.source.bos
        if wants_bos is None:  # do as the tokenizer does
            wants_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        opening: list[Any] = [tokenizer.bos_token_id] if wants_bos else []
        closing: list[Any] = [self.text_format.eos_id] if self.source.eos else []
        if None in opening + closing:
            raise UserError(f"data.bos or data.eos asks for a token that the tokenizer lacks, for {self.source.path}")
        return opening, closing

    @cached_property
    def window_text_length(self) -> int:
        """How many tokens of plain text a sample of `data.window` tokens holds."""
        window = self.source.window or self.max_length
        special_count = sum(map(len, self._window_ends))
        shortest = max(1, special_count) + 1
        if not shortest <= window <= self.max_length:
            raise UserError(f"data.window must be from {shortest} to model.max_seq_len={self.max_length}")
        return window - special_count

    def window_sample(self, text_ids: np.ndarray, split_key: float) -> EncodedSample:
        opening, closing = self._window_ends
        ids = [*opening, *text_ids.tolist(), *closing]
        tokens = Tokens(ids, labels=ids)
        return replace(self._sample(tokens, tokens, raw={}, images=()), split_key=split_key)


def _loses_earlier_reasoning(tokens: Tokens) -> bool:
    return any(notice.what == LOST_EARLIER_REASONING.what for notice in tokens.notices)


def encode_row(row: Row, text_format: TextFormat, max_length: int | None = None) -> Tokens:
    """Returns a row's ids and labels, before truncation. A huge text may end anywhere after `max_length + 1` ids."""
    if isinstance(row, Tokens):
        return row
    if text_format.tokenizer is None:
        raise RowError(NO_TOKENIZER)
    for text in [row.text] if isinstance(row, Text) else map(text_of, row.messages):
        check_unicode(text)
    if count_image_parts(row):  # every placeholder must find its image
        max_length = None
    if isinstance(row, Text):
        ids = with_eos(encode_opening(row.text, text_format, max_length), text_format)
        return Tokens(ids, labels=ids)
    template = text_format.template
    if template is None:
        return _encode_without_template(row, text_format, max_length)

    if not template.tokenizer.is_fast:
        raise RowError("finding a chat's targets needs a tokenizer with a tokenizer.json")
    chat = render_chat(row, template)
    text = needed_text(chat.text, template.tokenizer, max_length)
    check_unicode(text)
    tokenizer = tokenizer_for(text, template.tokenizer)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = encoded["input_ids"]
    offsets = encoded["offset_mapping"]  # each token's characters, as (start, end)
    extra = count_extra_bos(ids, template.tokenizer)
    labels = [NO_TARGET] * len(ids)
    answers = []
    for turn, place in chat.turns.items():
        for span in place.spans:  # a token that straddles a span's edge counts as inside it
            first = bisect_right(offsets, span.start, key=lambda offset: offset[1])
            stop = bisect_left(offsets, span.end, key=lambda offset: offset[0])
            labels[first:stop] = ids[first:stop]
            answers.append(AnswerSpan(turn, max(0, first - extra), stop - extra))
    for span in chat.masked:  # a token that straddles this one's edge stays a target
        first = bisect_left(offsets, span.start, key=lambda offset: offset[0])
        stop = bisect_right(offsets, span.end, key=lambda offset: offset[1])
        labels[first:stop] = [NO_TARGET] * (stop - first)
    return Tokens(ids[extra:], labels[extra:], tuple(chat.notices), tuple(answers))


def encode_history(
    messages: list[Message],
    tools: list[Any] | None,
    text_format: TextFormat,
    max_length: int | None = None,
    variables: dict[str, Any] | None = None,
) -> list[int]:
    """Returns the ids after which the assistant's next turn begins. `variables` are the row's, for the template."""
    history = Conversation(messages, tools, template_variables=variables or {})
    tokenizer = text_format.tokenizer
    template = text_format.template
    if count_image_parts(history):
        max_length = None
    if template is None:
        return _encode_without_template(history, text_format, max_length).ids
    ids = plain_ids(needed_text(render_prompt(history, template), tokenizer, max_length), tokenizer)
    return ids[count_extra_bos(ids, tokenizer) :]


def _encode_without_template(conversation: Conversation, text_format: TextFormat, max_length: int | None) -> Tokens:
    """Returns the prompt's tokens, followed by the response's and EOS if there is a response."""
    messages = conversation.messages
    tokenizer = text_format.tokenizer
    roles = [message["role"] for message in messages]
    if roles not in (["user"], ["user", "assistant"]) or count_image_parts(conversation):
        raise RowError("a conversation needs a chat template, and none is in use. Set data.chat_template to a file")
    notices = lost_without_template(conversation)
    # The two are tokenized apart, as they are when the model is later given the prompt alone.
    prompt = encode_opening(messages[0]["content"], text_format, max_length)
    if len(messages) == 1:
        return Tokens(prompt, [NO_TARGET] * len(prompt), notices)

    response = plain_ids(needed_text(messages[1]["content"], tokenizer, max_length), tokenizer)
    is_target = 1 not in conversation.untrained_turns and conversation.first_target <= 1
    if response[:1] == prompt[:1] == [tokenizer.bos_token_id]:
        response = response[1:]
    if not conversation.is_cut:
        response = with_eos(response, text_format)
    targets = response if is_target else [NO_TARGET] * len(response)
    answers = (AnswerSpan(turn=1, start=len(prompt), stop=len(prompt) + len(response)),) if is_target else ()
    return Tokens(prompt + response, [NO_TARGET] * len(prompt) + targets, notices, answers)


def encode_prompt(row: Conversation, text_format: TextFormat, max_length: int | None = None) -> Prompt:
    """Returns all before a chat's own last answer as a prompt, with that answer as its reference."""
    history = row.prompt
    if not history:
        raise RowError("the conversation has no prompt: it is only an assistant's turn")
    reference = reference_answer(row, text_format) if len(history) < len(row.messages) else None
    ids = encode_history(history, row.tools, text_format, max_length, row.template_variables)
    if not ids:
        raise RowError("the prompt is empty")
    is_text = row.given_as_text and history[-1]["role"] == "user"
    return Prompt(ids, given=text_of(history[-1]) if is_text else history, reference=reference, columns={})
