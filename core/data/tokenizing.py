"""Turns a source's records into samples, on several processes, in order and with bounded memory."""

import multiprocessing
import os
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.columns import Columns
from stillhouse.core.data.encoding import NO_TOKENIZER, encode_row
from stillhouse.core.data.images import outside_images, place_images
from stillhouse.core.data.prompts import cut_point, find_prompt
from stillhouse.core.data.readers.plain_text import TextBlock
from stillhouse.core.data.readers.streams import Record
from stillhouse.core.data.rows import (
    NO_TARGET,
    Message,
    Row,
    RowError,
    Tokens,
    by_name,
    count_image_parts,
    image_paths,
    with_images_first,
)
from stillhouse.core.data.shots import with_shots
from stillhouse.core.data.tokenizer import TextFormat
from stillhouse.core.errors import UserError
from stillhouse.core.model.pack import Image

ROWS_PER_TASK = 512
TEXT_BLOCK_ROWS = 128  # a block of plain text is about as much work as this many rows


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray  # int32
    labels: np.ndarray  # int32, unshifted; the first is never a target, since nothing predicts it
    truncated: bool = False
    images: Sequence[Image] = ()
    prompt_length: int = 0
    prompt: bytes = b""


@dataclass(frozen=True)
class _TextIds:
    ids: np.ndarray
    is_last: bool


@dataclass(frozen=True)
class _Fault:
    message: str


_Outcome = Sample | _TextIds | _Fault | None  # None: filtered out


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    first_fault: str | None = None


@dataclass(frozen=True)
class Encoder:
    source: SourceConfig
    columns: Columns
    form: TextFormat
    max_length: int
    vocab_rows: int
    keeps_prompts: bool = False
    shots: list[Message] = field(default_factory=list)

    def _in_vocabulary(self, ids: list[int]) -> np.ndarray:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_rows:
                raise RowError(f"token id {token} is outside the vocabulary of {self.vocab_rows} rows")
        return np.array(ids, np.int32)

    def _encode(self, value: object, folder: Path) -> _Outcome:
        if isinstance(value, RowError):
            raise value
        if isinstance(value, TextBlock):
            if self.form.tokenizer is None:
                raise RowError(NO_TOKENIZER)
            texts = value.lead, value.lead + value.text
            lead, whole = (self.form.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
            return _TextIds(self._in_vocabulary(whole[len(lead) :]), value.is_last)
        row = self.columns.parse(value)
        if row is None:
            return None
        columns = cast(dict[str, Any], value)
        paths = image_paths(by_name(columns))
        if self.form.images is None and (paths or count_image_parts(row)):
            raise RowError("the row has images, but this model is trained on text alone")
        images = [self.form.images.inspect(path, folder) for path in paths] if self.form.images else []
        row = with_shots(with_images_first(row, len(images)), self.shots, self.form.template is not None)
        return self.sample(row, columns, images)

    def _placed(self, tokens: Tokens, images: Sequence[Image]) -> tuple[Tokens, list[Image]]:
        return place_images(tokens, images, self.form.images.vision.image_token) if self.form.images else (tokens, [])

    def sample(self, row: Row, columns: dict[str, Any], images: Sequence[Image] = ()) -> Sample:
        whole, placed = self._placed(encode_row(row, self.form), images)
        limit = max(1, outside_images(self.max_length, placed))
        if cut := cut_point(Tokens(whole.ids[:limit], whole.labels[:limit]), self.source):
            cut = max(1, outside_images(cut, placed))
        labels = [NO_TARGET] * (cut or 1) + (whole.ids if self.source.train_on == "all" else whole.labels)[
            cut or 1 : limit
        ]
        kept = [image for image in placed if image.stop <= limit]
        for image in kept:
            labels[image.start : image.stop] = [NO_TARGET] * (image.stop - image.start)
        self._in_vocabulary([label for label in labels if label != NO_TARGET])
        sample = Sample(
            self._in_vocabulary(whole.ids[:limit]), np.array(labels, np.int32), len(whole.ids) > limit, kept
        )
        if not self.keeps_prompts:
            return sample
        prompt = find_prompt(row, whole, cut, columns, self.source, self.form)
        if prompt.given is not None:  # rendered anew, with a placeholder for each image
            widened, placed = self._placed(Tokens(prompt.ids, prompt.ids), images)
            prompt = replace(prompt, ids=widened.ids)
        prompt = replace(prompt, images=[image for image in placed if image.start < len(prompt.ids)])
        if prompt.images and prompt.images[-1].stop >= len(prompt.ids):
            raise RowError("the prompt ends inside an image")
        return replace(sample, prompt_length=len(self._in_vocabulary(prompt.ids)), prompt=prompt.to_bytes())

    def __call__(self, records: list[Record]) -> list[_Outcome]:
        outcomes = []
        for record in records:
            try:
                outcomes.append(self._encode(record.value, record.folder))
            except RowError as error:
                outcomes.append(_Fault(f"{record.where}: {error}"))
        return outcomes

    def window_parts(self) -> tuple[list[int], int, list[int]]:
        """What opens a window of plain text, how many tokens of text it holds, and what closes it."""
        source, tokenizer = self.source, self.form.tokenizer
        bos = source.bos
        if bos is None:
            bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        opening, closing = [tokenizer.bos_token_id] * bos, [self.form.eos_id] * source.eos
        if None in opening + closing:
            raise UserError(f"data.bos or data.eos asks for a token that the tokenizer lacks, for {source.path}")
        window, added = source.window or self.max_length, len(opening + closing)
        if not max(1, added) < window <= self.max_length:
            raise UserError(f"data.window must be from {max(1, added) + 1} to model.max_seq_len={self.max_length}")
        return opening, window - added, closing  # type: ignore[return-value]


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    parent = multiprocessing.parent_process()
    assert parent is not None
    # A worker that outlived a killed parent would hold the store's lock for ever.
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # type: ignore[func-returns-value]


def _encode_in_worker(records: list[Record]) -> list[_Outcome]:
    return _worker_encoder(records)


def _tasks(records: Iterable[Record]) -> Iterator[list[Record]]:
    task: list[Record] = []
    size = 0
    for record in records:
        task.append(record)
        size += TEXT_BLOCK_ROWS if isinstance(record.value, TextBlock) else 1
        if size >= ROWS_PER_TASK or isinstance(record.value, RowError):  # a fault is reported before reading on
            yield task
            task, size = [], 0
    yield task


def _outcomes(records: Iterable[Record], encoder: Encoder, workers: int) -> Iterator[_Outcome]:
    tasks = _tasks(records)
    # Small sources end within the first task, and never pay for the processes.
    for task in islice(tasks, 1 if workers > 1 else None):
        yield from encoder(task)
    if (second := next(tasks, None)) is None:
        return
    # Forked, so that workers inherit the tokenizer and a user's script needs no main guard. They never use PyTorch.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    running: deque[Future[list[_Outcome]]] = deque()
    try:
        for task in chain([second], tasks):
            running.append(pool.submit(_encode_in_worker, task))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def tokenize(records: Iterable[Record], encoder: Encoder, workers: int, tally: Tally) -> Generator[Sample]:
    carried = np.empty(0, np.int32)  # plain text that has not filled a window yet
    for outcome in _outcomes(records, encoder, workers):
        if isinstance(outcome, Sample):
            tally.counts["truncated"] += outcome.truncated
            yield outcome
        elif isinstance(outcome, _TextIds):
            opening, size, closing = encoder.window_parts()
            carried = np.concatenate([carried, outcome.ids])
            while len(carried) >= (1 if outcome.is_last else size):
                ids, carried = [*opening, *carried[:size].tolist(), *closing], carried[size:]
                yield encoder.sample(Tokens(ids, ids), {})
        elif outcome is None:
            tally.counts["filtered"] += 1
        elif encoder.source.skip_bad_rows:
            tally.counts["skipped"] += 1
            tally.first_fault = tally.first_fault or outcome.message
        else:
            raise UserError(f"{outcome.message}. To pass over such rows, set data.skip_bad_rows=true")
