"""A split's tokenized samples."""

import hashlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from stillhouse.core.config.schema import Config
from stillhouse.core.data.encoding import encode_row
from stillhouse.core.data.jsonl import read_jsonl
from stillhouse.core.data.rows import NO_TARGET, RowError, parse_row
from stillhouse.core.data.tokenizer import TextFormat
from stillhouse.core.errors import UserError
from stillhouse.core.logs import log


@dataclass(frozen=True)
class Dataset:
    """Planning a step needs only `lengths` and `target_counts`."""

    lengths: np.ndarray
    target_counts: np.ndarray
    fingerprint: str
    _ids: list[np.ndarray]
    _labels: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.lengths)

    def ids(self, index: int) -> np.ndarray:
        return self._ids[index]

    def labels(self, index: int) -> np.ndarray:
        """Unshifted. The first is never a target, since nothing predicts it."""
        return self._labels[index]


def load_dataset(config: Config, split: str, form: TextFormat, vocab_rows: int) -> Dataset:
    data, limit = config.data, config.model.max_seq_len
    path = Path(getattr(data, split)).expanduser()
    ids, labels, truncated, digest = [], [], 0, hashlib.sha256()
    for number, raw in islice(read_jsonl(path), data.max_samples if split == "train" else None):
        try:
            tokens = encode_row(parse_row(raw, data.prompt_key, data.response_key), form)
            wanted = tokens.ids if data.train_on == "all" else tokens.labels
            for token in (*tokens.ids, *(label for label in wanted if label != NO_TARGET)):
                if not 0 <= token < vocab_rows:
                    raise RowError(f"token id {token} is outside the vocabulary of {vocab_rows} rows")
        except RowError as error:
            raise UserError(f"{path}:{number}: {error}") from None
        truncated += len(tokens.ids) > limit
        ids.append(np.array(tokens.ids[:limit], np.int32))
        labels.append(np.array([NO_TARGET, *wanted[1:limit]], np.int32))
        digest.update(ids[-1].tobytes() + labels[-1].tobytes())
    counts = np.array([(row != NO_TARGET).sum() for row in labels], np.int64)
    if not counts.any():
        cause = "it has no rows" if not ids else "no row has an assistant turn, a response or a label"
        if truncated:
            cause = f"{truncated} rows were cut at model.max_seq_len={limit}; raise it"
        raise UserError(f"data.{split}: {path} has no target tokens: {cause}")
    if truncated or not counts.all():
        log.warning(
            "%s: %d samples were cut at %d tokens, %d have no targets", path, truncated, limit, sum(counts == 0)
        )
    return Dataset(np.array([len(row) for row in ids]), counts, digest.hexdigest(), ids, labels)
