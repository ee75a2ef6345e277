"""A split's samples: the rows of one or more stores."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.sources import sources_of
from stillhouse.core.config.validation import generates
from stillhouse.core.data.columns import Columns
from stillhouse.core.data.prompts import Prompt
from stillhouse.core.data.shots import read_shots
from stillhouse.core.data.store import Store, load_store
from stillhouse.core.data.tokenizer import TextFormat, format_for
from stillhouse.core.data.tokenizing import Encoder
from stillhouse.core.errors import UserError
from stillhouse.core.logs import log
from stillhouse.core.model.pack import Image


class Samples(Protocol):
    """Planning a step needs only `lengths` and `target_counts`."""

    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def target_counts(self) -> np.ndarray: ...

    def ids(self, index: int) -> np.ndarray: ...

    def labels(self, index: int) -> np.ndarray: ...

    def images(self, index: int) -> Sequence[Image]: ...


@dataclass(frozen=True)
class Part:
    source: SourceConfig
    store: Store
    rows: np.ndarray  # which of the store's samples belong to this split


@dataclass(frozen=True)
class Dataset:
    """Tokens stay on disk until they are asked for."""

    parts: tuple[Part, ...]

    def __len__(self) -> int:
        return self.spans[-1].stop

    @cached_property
    def spans(self) -> list[range]:
        """The indices of each part's samples."""
        return [range(*pair) for pair in pairwise(accumulate((len(part.rows) for part in self.parts), initial=0))]

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([part.store.samples[name][part.rows] for part in self.parts])

    @cached_property
    def lengths(self) -> np.ndarray:
        return self._column("length")

    @cached_property
    def target_counts(self) -> np.ndarray:
        return self._column("targets")

    @cached_property
    def keys(self) -> np.ndarray:
        return self._column("key")

    @cached_property
    def prompt_lengths(self) -> np.ndarray:
        return self._column("prompt_length")

    def fingerprint(self, with_prompts: bool) -> str:
        about = [f"{part.store.fingerprint} {len(part.rows)} {part.source.weight}" for part in self.parts]
        about += [part.store.prompt_fingerprint for part in self.parts if with_prompts]
        return hashlib.sha256("\n".join(about).encode()).hexdigest()

    def _place(self, index: int) -> tuple[Part, int]:
        part, span = next(pair for pair in zip(self.parts, self.spans, strict=True) if index < pair[1].stop)
        return part, int(part.rows[index - span.start])

    def _tokens(self, index: int, name: str) -> np.ndarray:
        part, row = self._place(index)
        start = part.store.samples["start"][row]
        return part.store.arrays[name][start : start + self.lengths[index]]

    def ids(self, index: int) -> np.ndarray:
        return self._tokens(index, "ids")

    def labels(self, index: int) -> np.ndarray:
        return self._tokens(index, "labels")

    def prompt(self, index: int) -> Prompt:
        part, row = self._place(index)
        return Prompt.from_bytes(part.store.note("prompts", row))

    @cached_property
    def has_images(self) -> bool:
        return any(len(part.store.arrays["images"]) for part in self.parts)

    def images(self, index: int) -> Sequence[Image]:
        if not self.has_images:
            return ()
        part, row = self._place(index)
        return [Image(*fields) for fields in json.loads(part.store.note("images", row) or "[]")]

    def describe(self, index: int) -> str:
        part, row = self._place(index)
        return f"sample {row + 1} of {part.source.path}"


def _usable_rows(source: SourceConfig, store: Store, split: str, limit: int, prompt_only: bool) -> np.ndarray:
    counts, samples = store.tally.counts, store.samples
    # Cutting a prompt would take away its end, where the answer is asked for.
    unusable = samples["prompt_length"] >= limit if prompt_only else samples["targets"] == 0
    fault = f"prompts were left out for filling model.max_seq_len={limit}" if prompt_only else "samples have no targets"
    notes = {
        f"rows were skipped as broken (the first: {store.tally.first_fault})": counts["skipped"],
        "rows were filtered out": counts["filtered"],
        f"samples were truncated at model.max_seq_len={limit}": counts["truncated"],
        fault: int(unusable.sum()),
    }
    summary = "; ".join(f"{count:,} {what}" for what, count in notes.items() if count)
    if unusable.all():
        too_long = counts["truncated"] or (prompt_only and len(samples))
        cure = "Raise model.max_seq_len" if too_long else "Rows need an assistant turn, a response or labels"
        lacks = "usable prompt" if prompt_only else "target tokens"
        raise UserError(f"data.{split}: {source.path} has no {lacks}: {summary or 'it has no rows'}. {cure}")
    if summary:
        tell = log.info if sum(notes.values()) == counts["filtered"] else log.warning
        tell("%s gives %s samples: %s", source.path, f"{len(samples):,}", summary)
    return np.flatnonzero(~unusable) if prompt_only else np.arange(len(samples))


def _load_split(config: Config, split: str, form: TextFormat, vocab_rows: int, prompt_only: bool) -> Dataset:
    data, limit, parts = config.data, config.model.max_seq_len, []
    evaluated = {split, "val"} if split == "train" and data.val_fraction else {split}
    keeps_prompts = prompt_only or (generates(config) and bool(evaluated & set(config.eval.splits)))
    for source in sources_of(data, split):
        usual = (source.chat_template, source.chat_template_kwargs) == (data.chat_template, data.chat_template_kwargs)
        own_form = form if usual else replace(format_for(form.tokenizer, form.eos_id, source), images=form.images)
        encoder = Encoder(
            source, Columns(source, prompt_only), own_form, limit, vocab_rows, keeps_prompts, read_shots(source)
        )
        store = load_store(encoder, split, data)
        parts.append(Part(source, store, _usable_rows(source, store, split, limit, prompt_only)))
    return Dataset(tuple(parts))


def _hold_out(part: Part, fraction: float, prompt_only: bool) -> tuple[Part, Part]:
    """By each sample's hash: the seed has no say, and copies of a sample never end up on both sides."""
    samples = part.store.samples[part.rows]
    keys, scored = samples["key"], (samples["targets"] > 0) | prompt_only
    count = max(1, round(fraction * int(scored.sum())))
    held = scored & (keys <= np.partition(keys[scored], count - 1)[count - 1])
    if not (scored & ~held).any():
        raise UserError(f"data.val_fraction={fraction} leaves nothing of {part.source.path} to train on. Lower it")
    return replace(part, rows=part.rows[~held]), replace(part, rows=part.rows[held])


def load_datasets(
    config: Config, splits: list[str], form: TextFormat, vocab_rows: int, prompt_only: bool
) -> dict[str, Dataset]:
    """Those of `splits` that the config provides. With `prompt_only`, rows are prompts and need no answer."""
    datasets, load = {}, partial(_load_split, config, form=form, vocab_rows=vocab_rows, prompt_only=prompt_only)
    if config.data.val_fraction:
        if config.data.train is None:
            raise UserError("data.val_fraction holds out a part of data.train, which is not set")
        halves = (_hold_out(part, config.data.val_fraction, prompt_only) for part in load("train").parts)
        datasets = dict(zip(("train", "val"), map(Dataset, zip(*halves, strict=True)), strict=True))
    provided = [split for split in splits if split in datasets or getattr(config.data, split) is not None]
    return {split: datasets.get(split) or load(split) for split in provided}
