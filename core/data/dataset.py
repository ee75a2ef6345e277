"""A split's dataset: the samples of its sources, each read from that source's token store."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.validation import generates
from stillhouse.core.data.rows.expressions import with_applicable_filter
from stillhouse.core.data.rows.parsing import RowParser
from stillhouse.core.data.rows.preferences import check_pair_settings
from stillhouse.core.data.rows.settings import read_shots
from stillhouse.core.data.split import held_out_keys
from stillhouse.core.data.tokens.encoding import SampleBuilder
from stillhouse.core.data.tokens.prompts import Prompt, SourceRow
from stillhouse.core.data.tokens.store import TokenStore, load_store
from stillhouse.core.data.tokens.text_format import TextFormat, format_for
from stillhouse.core.model.batch import Image
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log


@dataclass(frozen=True)
class SourcePart:
    """The samples that one source gives to a split."""

    source: SourceConfig
    store: TokenStore
    store_indices: np.ndarray  # [samples] which of the store's samples they are
    text_format: TextFormat
    samples_per_row: int = 1

    @property
    def rows(self) -> int:
        """How many rows its samples are of. Each window of plain text counts as one."""
        return int(self.store.samples["ends_row"][self.store_indices].sum())

    @property
    def expected_rows(self) -> int:
        """How many rows a run gets from here. It is an estimate if a dry run has tokenized only some of them."""
        scan = self.store.scan
        if scan is None:
            return self.rows
        scale = scan.total_rows / scan.rows_read
        if self.source.max_samples is not None:
            scale = min(scale, self.source.max_samples / self.store.samples["ends_row"].sum())
        return round(self.rows * scale)


@dataclass(frozen=True)
class Dataset:
    """The samples of one split, numbered through its sources in turn. Tokens stay on disk until they are asked for."""

    parts: tuple[SourcePart, ...]

    def __len__(self) -> int:
        return self.spans[-1].stop

    @property
    def samples_per_row(self) -> int:
        """2 for preference pairs, where sample 2i is row i's chosen answer, and 2i + 1 its rejected one."""
        return self.parts[0].samples_per_row

    @cached_property
    def spans(self) -> list[range]:
        """The indices of each part's samples."""
        edges = accumulate((len(part.store_indices) for part in self.parts), initial=0)
        return [range(start, stop) for start, stop in pairwise(edges)]

    @cached_property
    def row_starts(self) -> np.ndarray:
        """[rows + 1] The first sample of each row, which has the row's prompt, and then the number of samples."""
        return np.append(0, np.flatnonzero(self._entries("ends_row")) + 1)

    def first_samples(self, span: range) -> list[int]:
        """Returns the first sample of each row in a part's span."""
        first, stop = np.searchsorted(self.row_starts, [span.start, span.stop])
        return self.row_starts[first:stop].tolist()

    def by_row(self, by_sample: np.ndarray) -> np.ndarray:
        """Returns `[rows]`: the sums of `[samples]` over each row's samples."""
        return np.diff(np.append(0, by_sample.cumsum())[self.row_starts])

    @property
    def most_row_targets(self) -> int:
        return int(self.by_row(self.target_counts).max(initial=0))

    @cached_property
    def lengths(self) -> np.ndarray:
        """[samples] The tokens in each sample."""
        return self._entries("length")

    @cached_property
    def target_counts(self) -> np.ndarray:
        """[samples] The targets in each sample."""
        return self._entries("targets")

    @cached_property
    def keys(self) -> np.ndarray:
        """[samples] The hash by which a teacher cache finds each sample."""
        return self._entries("key")

    @cached_property
    def split_keys(self) -> np.ndarray:
        """[samples] The number that decides whether `data.val_fraction` holds each sample out."""
        return self._entries("split_key")

    def subset(self, is_kept: np.ndarray) -> "Dataset":
        """Returns the samples that `is_kept`, `[samples]`, marks. Every source stays, even with none."""
        kept = (is_kept[span.start : span.stop] for span in self.spans)
        pairs = zip(self.parts, kept, strict=True)
        return Dataset(tuple(replace(part, store_indices=part.store_indices[mask]) for part, mask in pairs))

    @property
    def keeps_rows(self) -> bool:
        """Whether it has `row`, `row_keys` and `teacher_names`."""
        return all("rows" in part.store.arrays for part in self.parts)

    @cached_property
    def row_keys(self) -> np.ndarray:
        """[samples] Hashes like `keys`, for a teacher whose scores also depend on the row."""
        return self._entries("key", "row_entries")

    @cached_property
    def teacher_names(self) -> np.ndarray:
        """[samples] The teacher that each row names, or else its source, or an empty string."""
        names = []
        for part in self.parts:
            distinct = np.array([name or part.source.teacher or "" for name in part.store.teacher_names], dtype=object)
            names.append(distinct[part.store.arrays["row_entries"]["teacher"][part.store_indices]])
        return np.concatenate(names)

    @cached_property
    def prompt_lengths(self) -> np.ndarray:
        """[samples] The tokens in each prompt, which are 0 unless the run generates from this split."""
        return self._entries("prompt_length")

    @cached_property
    def has_images(self) -> bool:
        return any(len(part.store.arrays["images"]) for part in self.parts)

    @property
    def is_scanned(self) -> bool:
        """Whether a dry run has read only some of the samples that a run would get."""
        return any(part.store.scan for part in self.parts)

    def fingerprint(self, with_prompts: bool) -> str:
        """Returns a hash of the samples and the mixture, by which a resumed run knows that its data is the same."""
        lines = [f"{part.store.fingerprint} {len(part.store_indices)} {part.source.weight}" for part in self.parts]
        if with_prompts:
            lines += [part.store.prompt_fingerprint for part in self.parts]
        if self.samples_per_row == 2:
            lines.append("pairs")
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()

    def ids(self, index: int) -> np.ndarray:
        return self._tokens(index, "ids")

    def labels(self, index: int) -> np.ndarray:
        return self._tokens(index, "labels")

    def prompt(self, index: int) -> Prompt:
        part, store_index = self._locate(index)
        return Prompt.from_bytes(part.store.entry("prompts", store_index), part.text_format)

    def row(self, index: int) -> SourceRow:
        part, store_index = self._locate(index)
        return SourceRow.from_bytes(part.store.entry("rows", store_index), part.text_format)

    def images(self, index: int) -> Sequence[Image]:
        if not self.has_images:
            return ()
        part, store_index = self._locate(index)
        return [Image(*fields) for fields in json.loads(part.store.entry("images", store_index) or b"[]")]

    def is_rollout(self, index: int) -> bool:
        return False

    def describe(self, index: int) -> str:
        """Returns a sample's name in messages."""
        part, store_index = self._locate(index)
        row = "pair" if self.samples_per_row == 2 else "sample"
        ends_row = part.store.samples["ends_row"]
        ends_before = np.flatnonzero(ends_row[:store_index])
        place_in_row = store_index - (ends_before[-1] + 1 if len(ends_before) else 0)
        # Its number among the rows that a dry run happened to read would mislead.
        name = f"a {row}" if part.store.scan else f"{row} {len(ends_before) + 1}"
        if row == "pair":
            name = f"the {'rejected' if place_in_row else 'chosen'} answer of {name}"
        elif place_in_row or not ends_row[store_index]:
            name = f"answer {place_in_row + 1} of {name}"
        return f"{name} of {part.source.path}"

    def _entries(self, field: str, array: str = "samples") -> np.ndarray:
        return np.concatenate([part.store.arrays[array][field][part.store_indices] for part in self.parts])

    def _locate(self, index: int) -> tuple[SourcePart, int]:
        """Returns the part that holds a sample, and the sample's index in that part's store."""
        for part, span in zip(self.parts, self.spans, strict=True):
            if index < span.stop:
                return part, int(part.store_indices[index - span.start])
        raise IndexError(index)

    def _tokens(self, index: int, array: str) -> np.ndarray:
        part, store_index = self._locate(index)
        start = part.store.samples["start"][store_index]
        return part.store.arrays[array][start : start + self.lengths[index]]


def load_datasets(
    config: Config,
    splits: list[str],
    text_format: TextFormat,
    vocab_rows: int,
    prompt_only: bool,
    pairs: bool = False,
    scan_limit: int | None = None,
    keeps_rows: bool = False,
    read_columns: Collection[str] = (),
    trains: bool = True,
    episode_tools: list[Any] | None = None,
) -> dict[str, Dataset]:
    """Returns the dataset of each of `splits` that the config provides, and tokenizes the sources that need it.

    Args:
        config: The run's config, whose `data` names the sources.
        splits: Those wanted, of `train`, `val` and `test`.
        text_format: The tokenizer and the chat template.
        vocab_rows: Ids must be below this.
        prompt_only: Reads rows as prompts, which need no answer.
        pairs: Reads rows as preference pairs.
        scan_limit: For a dry run, about how many rows to tokenize of a source that has no store yet.
        keeps_rows: Stores each sample's row, for teachers that need it.
        read_columns: The columns that teachers or reward functions read, which are not reported as unread.
        trains: Whether `train` is training data, and not just prompts to answer.
        episode_tools: The schemas of the run's tools, if prompts start episodes.
    """
    assert not (prompt_only and pairs), "rows are read as prompts or as preference pairs, not as both"
    data = config.data

    def load_part(source: SourceConfig, split: str) -> SourcePart:
        if pairs:
            check_pair_settings(source, split)
        own_format = text_format
        if source.chat_template != data.chat_template or source.chat_template_kwargs != data.chat_template_kwargs:
            own_format = format_for(text_format.tokenizer, text_format.eos_id, source)
            own_format = replace(own_format, images=text_format.images)
        parser_of = partial(
            RowParser,
            prompt_only=prompt_only,
            needs_prompt=not (prompt_only and config.rollout.environment),
            pairs=pairs,
            trains=trains and split == "train",
            template=own_format.template_text,
        )
        source = with_applicable_filter(source, split, data, parser_of(source).is_header)
        val_fraction = data.val_fraction if split == "train" else 0.0
        served_splits = {split, "val"} if val_fraction else {split}
        builder = SampleBuilder(
            source=source,
            parser=parser_of(source),
            text_format=own_format,
            max_length=config.model.max_seq_len,
            vocab_rows=vocab_rows,
            keeps_prompts=prompt_only or (generates(config) and not served_splits.isdisjoint(config.eval.splits)),
            shots=read_shots(source, pairs),
            keeps_rows=keeps_rows,
            val_fraction=val_fraction,
            prompts_each_turn=prompt_only and trains,
            episode_tools=episode_tools,
        )
        store = load_store(builder, split, data, scan_limit)
        _report_notices(source, store, read_columns)
        return SourcePart(source, store, _select_samples(builder, store, split), own_format, 2 if pairs else 1)

    def load(split: str) -> Dataset:
        return Dataset(tuple(load_part(source, split) for source in sources_of(data, split)))

    divided = {}
    if data.val_fraction:
        if data.train is None:
            raise UserError("data.val_fraction holds out a part of data.train, which is not set")
        divided = _train_and_val(load("train"), data.val_fraction, prompt_only)
    provided = [split for split in splits if split in divided or getattr(data, split) is not None]
    return {split: divided[split] if split in divided else load(split) for split in provided}


def _report_notices(source: SourceConfig, store: TokenStore, used_columns: Collection[str]) -> None:
    if source.path.startswith("task:"):  # a task's other columns are for its rewards
        used_columns = {notice.column for notice in store.stats.notices.values()}
    out_of = f" of the {store.scan.rows_read:,} that were read" if store.scan else ""
    for warning in store.stats.warnings(used_columns, out_of):
        log.warning("%s: %s", source.path, warning)
    if not store.stats.counts["text"] and (source.window or source.eos or source.bos is not None):
        log.warning("window, bos and eos have no effect on %s, which is not plain text", source.path)


def unusable_pairs(samples: np.ndarray) -> np.ndarray:
    """Returns `[pairs]`: whether a side of a store's pair has no target, or both sides have the same tokens."""
    chosen, rejected = samples[0::2], samples[1::2]
    return (chosen["targets"] == 0) | (rejected["targets"] == 0) | (chosen["key"] == rejected["key"])


def _select_samples(builder: SampleBuilder, store: TokenStore, split: str) -> np.ndarray:
    """Returns the indices of the store's samples that the split uses, and logs what was left out or truncated."""
    samples = store.samples
    path = builder.source.path
    limit = f"model.max_seq_len={builder.max_length}"
    fix = "Rows need an assistant turn, a response or labels"
    if builder.parser.prompt_only:
        # Truncating a prompt would take away its end, where the answer is asked for.
        is_unusable = samples["prompt_length"] >= builder.max_length
        fault = f"prompts were left out for filling {limit}"
        indices = np.flatnonzero(~is_unusable)
    elif builder.parser.pairs:
        is_unusable = unusable_pairs(samples)
        fault = "pairs were left out because one side has no targets, or the two do not differ"
        fix = "Rows need a prompt, and a different assistant's answer in chosen and in rejected"
        indices = np.flatnonzero(np.repeat(~is_unusable, 2))
    else:
        is_unusable = samples["targets"] == 0
        fault = "samples have no targets"
        indices = np.arange(len(samples))  # they stay, and add nothing to the loss

    counts = store.stats.counts
    notes = {
        f"rows were skipped as broken (the first: {store.stats.first_fault})": counts["skipped"],
        "rows were filtered out": counts["filtered"],
        f"samples were truncated at {limit}": counts["truncated"],
        fault: int(is_unusable.sum()),
    }
    summary = "; ".join(f"{count:,} {what}" for what, count in notes.items() if count)
    if is_unusable.all():
        if counts["truncated"] or (builder.parser.prompt_only and len(samples)):
            fix = "Raise model.max_seq_len"
        elif counts["left_out"] and not len(samples):
            fix = "The warning above says why"
        lacks = "usable prompt" if builder.parser.prompt_only else "target tokens"
        summary = summary or ("all its rows were left out" if store.stats.notices else "it has no rows")
        raise UserError(f"data.{split}: {path} has no {lacks}: {summary}. {fix}")
    if summary:
        size = f"{len(indices) // 2:,} pairs" if builder.parser.pairs else f"{len(samples):,} samples"
        if store.scan is not None:
            size += f" from {store.scan.rows_read:,} of its {store.scan.unit}"
        only_filtered = sum(notes.values()) == counts["filtered"]
        report = log.info if only_filtered else log.warning
        report("%s gives %s: %s", path, size, summary)
    return indices


def _train_and_val(whole: Dataset, fraction: float, prompt_only: bool) -> dict[str, Dataset]:
    is_usable = (whole.target_counts > 0) | prompt_only
    keys = whole.split_keys
    spans = [slice(span.start, span.stop) for span in whole.spans]
    is_held_out = np.isin(keys, held_out_keys([keys[span][is_usable[span]] for span in spans], fraction))
    for part, span in zip(whole.parts, spans, strict=True):
        if is_held_out[span][is_usable[span]].all():
            raise UserError(
                f"data.val_fraction={fraction} leaves nothing of {part.source.path} to train on, since rows with the "
                "same prompt stay together. Set data.val instead"
            )
    return {"train": whole.subset(~is_held_out), "val": whole.subset(is_held_out)}
