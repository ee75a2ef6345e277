"""A split's samples: the rows of one or more stores."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.sources import sources_of
from stillhouse.core.data.columns import Columns
from stillhouse.core.data.store import Store, load_store
from stillhouse.core.data.tokenizer import TextFormat, format_for
from stillhouse.core.data.tokenizing import Encoder
from stillhouse.core.errors import UserError
from stillhouse.core.logs import log


@dataclass(frozen=True)
class Part:
    source: SourceConfig
    store: Store
    rows: np.ndarray  # which of the store's samples belong to this split


@dataclass(frozen=True)
class Dataset:
    """Planning a step needs only `lengths` and `target_counts`; tokens stay on disk until they are asked for."""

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

    @property
    def fingerprint(self) -> str:
        about = [f"{part.store.fingerprint} {len(part.rows)} {part.source.weight}" for part in self.parts]
        return hashlib.sha256("\n".join(about).encode()).hexdigest()

    def _place(self, index: int) -> tuple[Part, int]:
        part, span = next(pair for pair in zip(self.parts, self.spans, strict=True) if index < pair[1].stop)
        return part, int(part.rows[index - span.start])

    def _tokens(self, index: int, name: str) -> np.ndarray:
        part, row = self._place(index)
        start = part.store.samples["start"][row]
        return getattr(part.store, name)[start : start + self.lengths[index]]

    def ids(self, index: int) -> np.ndarray:
        return self._tokens(index, "ids")

    def labels(self, index: int) -> np.ndarray:
        return self._tokens(index, "labels")

    def describe(self, index: int) -> str:
        part, row = self._place(index)
        return f"sample {row + 1} of {part.source.path}"


def _report(source: SourceConfig, store: Store, split: str, limit: int) -> None:
    counts, without_targets = store.tally.counts, int((store.samples["targets"] == 0).sum())
    notes = {
        f"rows were skipped as broken (the first: {store.tally.first_fault})": counts["skipped"],
        "rows were filtered out": counts["filtered"],
        f"samples were truncated at model.max_seq_len={limit}": counts["truncated"],
        "samples have no targets": without_targets,
    }
    summary = "; ".join(f"{count:,} {what}" for what, count in notes.items() if count)
    if without_targets == len(store.samples):
        cure = "Raise model.max_seq_len" if counts["truncated"] else "Rows need an assistant turn, a response or labels"
        raise UserError(f"data.{split}: {source.path} has no target tokens: {summary or 'it has no rows'}. {cure}")
    if summary:
        only_filtered = sum(notes.values()) == counts["filtered"]
        (log.info if only_filtered else log.warning)(
            "%s gives %s samples: %s", source.path, f"{len(store.samples):,}", summary
        )


def _load_split(config: Config, split: str, form: TextFormat, vocab_rows: int) -> Dataset:
    data, limit, parts = config.data, config.model.max_seq_len, []
    for source in sources_of(data, split):
        usual = (source.chat_template, source.chat_template_kwargs) == (data.chat_template, data.chat_template_kwargs)
        own_form = form if usual else format_for(form.tokenizer, form.eos_id, source)
        store = load_store(Encoder(source, Columns(source), own_form, limit, vocab_rows), split, data)
        _report(source, store, split, limit)
        parts.append(Part(source, store, np.arange(len(store.samples))))
    return Dataset(tuple(parts))


def _hold_out(part: Part, fraction: float) -> tuple[Part, Part]:
    """By each sample's hash: the seed has no say, and copies of a sample never end up on both sides."""
    keys, scored = part.store.samples["key"], part.store.samples["targets"] > 0
    count = max(1, round(fraction * int(scored.sum())))
    held = scored & (keys <= np.partition(keys[scored], count - 1)[count - 1])
    if not (scored & ~held).any():
        raise UserError(f"data.val_fraction={fraction} leaves nothing of {part.source.path} to train on. Lower it")
    return replace(part, rows=np.flatnonzero(~held)), replace(part, rows=np.flatnonzero(held))


def load_datasets(config: Config, splits: list[str], form: TextFormat, vocab_rows: int) -> dict[str, Dataset]:
    """Those of `splits` that the config provides."""
    datasets = {}
    if config.data.val_fraction:
        if config.data.train is None:
            raise UserError("data.val_fraction holds out a part of data.train, which is not set")
        whole = _load_split(config, "train", form, vocab_rows)
        kept, held = zip(*(_hold_out(part, config.data.val_fraction) for part in whole.parts), strict=True)
        datasets = {"train": Dataset(kept), "val": Dataset(held)}
    provided = [split for split in splits if split in datasets or getattr(config.data, split) is not None]
    return {split: datasets.get(split) or _load_split(config, split, form, vocab_rows) for split in provided}
