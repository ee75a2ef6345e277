"""A split's dataset: the samples of its sources, each read from that source's token store."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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
from stillhouse.core.data.rows.unread import columns_of_scorers
from stillhouse.core.data.tokens.encoding import SampleBuilder
from stillhouse.core.data.tokens.prompts import Prompt, SourceRow
from stillhouse.core.data.tokens.store import TokenStore, load_store
from stillhouse.core.data.tokens.text_format import TextFormat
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

    @property
    def expected_samples(self) -> int:
        """How many samples a run gets from here. It is an estimate if a dry run has tokenized only some rows."""
        scan = self.store.scan
        if scan is None:
            return len(self.store_indices)
        scale = scan.total_rows / scan.rows_read
        if self.source.max_samples is not None:
            samples_per_row = 2 if "pair_keys" in self.store.arrays else 1
            scale = min(scale, self.source.max_samples * samples_per_row / len(self.store.samples))
        return round(len(self.store_indices) * scale)


@dataclass(frozen=True)
class Dataset:
    """The samples of one split, numbered through its sources in turn. Tokens stay on disk until they are asked for."""

    parts: tuple[SourcePart, ...]
    samples_per_row: int = 1  # 2 for preference pairs: sample 2i is row i's chosen answer, and 2i + 1 its rejected

    def __len__(self) -> int:
        return self.spans[-1].stop

    @cached_property
    def spans(self) -> list[range]:
        """The indices of each part's samples."""
        edges = accumulate((len(part.store_indices) for part in self.parts), initial=0)
        return [range(start, stop) for start, stop in pairwise(edges)]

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

    @property
    def keeps_rows(self) -> bool:
        """Whether it has `row`, `row_keys` and `teacher_names`."""
        return all("rows" in part.store.arrays for part in self.parts)

    @cached_property
    def row_keys(self) -> np.ndarray:
        """[samples] Hashes like `keys`, for a teacher whose scores also depend on the row."""
        return np.concatenate([part.store.arrays["row_entries"]["key"][part.store_indices] for part in self.parts])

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
        return part.store.prompt(store_index)

    def row(self, index: int) -> SourceRow:
        part, store_index = self._locate(index)
        return SourceRow.from_bytes(part.store.row_bytes(store_index), part.text_format)

    def images(self, index: int) -> Sequence[Image]:
        if not self.has_images:
            return ()
        part, store_index = self._locate(index)
        return part.store.images(store_index)

    def is_rollout(self, index: int) -> bool:
        return False

    def describe(self, index: int) -> str:
        """Returns a sample's name in messages."""
        part, store_index = self._locate(index)
        if self.samples_per_row == 2:
            side = "rejected" if store_index % 2 else "chosen"
            return f"the {side} answer of pair {store_index // 2 + 1} of {part.source.path}"
        return f"sample {store_index + 1} of {part.source.path}"

    def _entries(self, field: str) -> np.ndarray:
        return np.concatenate([part.store.samples[field][part.store_indices] for part in self.parts])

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
    scorers: Sequence[Callable[..., Any]] = (),
    keeps_rows: bool = False,
    read_columns: Collection[str] = (),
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
        scorers: The run's reward functions. A column that one of them reads is not reported as unread.
        keeps_rows: Stores each sample's row, for teachers that need it.
        read_columns: The columns that those teachers read.
    """
    assert not (prompt_only and pairs), "rows are read as prompts or as preference pairs, not as both"
    loader = _DatasetLoader(
        config,
        text_format=text_format,
        vocab_rows=vocab_rows,
        prompt_only=prompt_only,
        pairs=pairs,
        scan_limit=scan_limit,
        scored_columns=columns_of_scorers(scorers) | set(read_columns),
        keeps_rows=keeps_rows,
    )
    from_train = loader.load_train_and_val() if config.data.val_fraction else {}
    datasets = {}
    for split in splits:
        if split in from_train:
            datasets[split] = from_train[split]
        elif getattr(config.data, split) is not None:
            datasets[split] = loader.load(split)
    return datasets


@dataclass(frozen=True)
class _DatasetLoader:
    """Opens the stores of a run's sources, and picks the samples that each split uses."""

    config: Config
    text_format: TextFormat
    vocab_rows: int
    prompt_only: bool
    pairs: bool
    scan_limit: int | None
    scored_columns: set[str]  # those that rewards or teachers read
    keeps_rows: bool

    def load(self, split: str) -> Dataset:
        parts = tuple(self._load_part(source, split) for source in sources_of(self.config.data, split))
        return Dataset(parts, samples_per_row=2 if self.pairs else 1)

    def load_train_and_val(self) -> dict[str, Dataset]:
        """Divides each training source by `data.val_fraction`."""
        if self.config.data.train is None:
            raise UserError("data.val_fraction holds out a part of data.train, which is not set")
        whole = self.load("train")
        held_out = [self._held_out(part) for part in whole.parts]
        if len(whole.parts) > 1:
            # Each source has its own highest hash, so one may hold out a sample that another would train on.
            keys = np.concatenate([self._keys(part)[mask] for part, mask in zip(whole.parts, held_out, strict=True)])
            held_out = [np.isin(self._keys(part), keys) for part in whole.parts]
        train_parts = []
        val_parts = []
        for part, is_held_out in zip(whole.parts, held_out, strict=True):
            self._check_remainder(part, is_held_out)
            train_parts.append(replace(part, store_indices=part.store_indices[~is_held_out]))
            val_parts.append(replace(part, store_indices=part.store_indices[is_held_out]))
        return {"train": replace(whole, parts=tuple(train_parts)), "val": replace(whole, parts=tuple(val_parts))}

    def _load_part(self, source: SourceConfig, split: str) -> SourcePart:
        if self.pairs:
            check_pair_settings(source, split)
        text_format = self._format_of(source)
        source = with_applicable_filter(source, split, self.config.data, self._parser_of(source, text_format).is_header)
        builder = SampleBuilder(
            source=source,
            text_format=text_format,
            parser=self._parser_of(source, text_format),
            max_length=self.config.model.max_seq_len,
            vocab_rows=self.vocab_rows,
            keeps_prompts=self.prompt_only or self._evaluation_generates_from(split),
            shots=read_shots(source, self.pairs),
            keeps_rows=self.keeps_rows,
        )
        store = load_store(builder, split, self.config.data, self.scan_limit)
        self._report_notices(source, store)
        return SourcePart(source, store, self._select_samples(source, store, split), text_format)

    def _parser_of(self, source: SourceConfig, text_format: TextFormat) -> RowParser:
        has_template = text_format.template is not None
        return RowParser(source, prompt_only=self.prompt_only, pairs=self.pairs, has_template=has_template)

    def _report_notices(self, source: SourceConfig, store: TokenStore) -> None:
        used_columns = self.scored_columns
        if source.path.startswith("task:"):  # a task's other columns are for its rewards
            used_columns = {notice.column for notice in store.stats.notices.values()}
        out_of = f" of the {store.scan.rows_read:,} that were read" if store.scan else ""
        for warning in store.stats.warnings(used_columns, out_of):
            log.warning("%s: %s", source.path, warning)

    def _format_of(self, source: SourceConfig) -> TextFormat:
        """Returns the run's text format, unless the source has a chat template or template variables of its own."""
        data = self.config.data
        if source.chat_template == data.chat_template and source.chat_template_kwargs == data.chat_template_kwargs:
            return self.text_format
        return self.text_format.for_source(source)

    def _evaluation_generates_from(self, split: str) -> bool:
        served_splits = {split}
        if split == "train" and self.config.data.val_fraction:
            served_splits.add("val")
        return generates(self.config) and not served_splits.isdisjoint(self.config.eval.splits)

    def _select_samples(self, source: SourceConfig, store: TokenStore, split: str) -> np.ndarray:
        """Returns the indices of the store's samples that the split uses, and logs what was left out or truncated."""
        samples = store.samples
        max_length = self.config.model.max_seq_len
        if self.prompt_only:
            # Truncating a prompt would take away its end, where the answer is asked for.
            is_unusable = samples["prompt_length"] >= max_length
            fault = f"prompts were left out for filling model.max_seq_len={max_length}"
            indices = np.flatnonzero(~is_unusable)
        elif self.pairs:
            is_unusable = (samples["targets"] == 0).reshape(-1, 2).any(axis=1)  # [pairs]
            fault = "pairs were left out because one side has no targets"
            indices = np.flatnonzero(np.repeat(~is_unusable, 2))
        else:
            is_unusable = samples["targets"] == 0
            fault = "samples have no targets"
            indices = np.arange(len(samples))  # they stay, and add nothing to the loss

        counts = store.stats.counts
        notes = {
            f"rows were skipped as broken (the first: {store.stats.first_fault})": counts["skipped"],
            "rows were filtered out": counts["filtered"],
            f"samples were truncated at model.max_seq_len={max_length}": counts["truncated"],
            fault: int(is_unusable.sum()),
        }
        summary = "; ".join(f"{count:,} {what}" for what, count in notes.items() if count)
        if is_unusable.all():
            raise self._nothing_usable(source, store, split, summary)
        if summary:
            size = f"{len(indices) // 2:,} pairs" if self.pairs else f"{len(samples):,} samples"
            if store.scan is not None:
                size += f" from {store.scan.rows_read:,} of its {store.scan.unit}"
            only_filtered = sum(notes.values()) == counts["filtered"]
            report = log.info if only_filtered else log.warning
            report("%s gives %s: %s", source.path, size, summary)
        return indices

    def _nothing_usable(self, source: SourceConfig, store: TokenStore, split: str, summary: str) -> UserError:
        too_long = store.stats.counts["truncated"] > 0 or (self.prompt_only and len(store.samples) > 0)
        if too_long:
            fix = "Raise model.max_seq_len"
        elif self.pairs:
            fix = "Rows need a prompt, and an assistant's answer in both chosen and rejected"
        else:
            fix = "Rows need an assistant turn, a response or labels"
        lacks = "usable prompt" if self.prompt_only else "target tokens"
        summary = summary or ("all its rows were left out" if store.stats.notices else "it has no rows")
        return UserError(f"data.{split}: {source.path} has no {lacks}: {summary}. {fix}")

    def _held_out(self, part: SourcePart) -> np.ndarray:
        """Returns which of the part's samples go to `val`, `[samples]`: those with the lowest hashes.

        So the split does not depend on the seed, and copies of a sample never end up on both sides. Preference pairs go
        by the hash of their prompt, which keeps all answers to one prompt together.
        """
        keys = self._keys(part)
        is_usable = self._is_usable(part)
        row_keys = keys[::2] if self.pairs else keys[is_usable]
        count = max(1, round(self.config.data.val_fraction * len(row_keys)))
        highest_key = np.partition(row_keys, count - 1)[count - 1]
        return is_usable & (keys <= highest_key)

    def _keys(self, part: SourcePart) -> np.ndarray:
        keys = part.store.arrays["pair_keys"] if self.pairs else part.store.samples["key"]
        return keys[part.store_indices]

    def _is_usable(self, part: SourcePart) -> np.ndarray:
        return (part.store.samples["targets"][part.store_indices] > 0) | self.prompt_only

    def _check_remainder(self, part: SourcePart, is_held_out: np.ndarray) -> None:
        if not (self._is_usable(part) & ~is_held_out).any():
            fraction = self.config.data.val_fraction
            fix = "Pairs with the same prompt stay together. Lower it, or set data.val" if self.pairs else "Lower it"
            raise UserError(f"data.val_fraction={fraction} leaves nothing of {part.source.path} to train on. {fix}")
