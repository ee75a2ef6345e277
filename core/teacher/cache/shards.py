"""The teacher cache's shard files. Each is named after its checksum and lists its own samples.

A shard is a `HEADER`, an index with an `ENTRY` for each sample, and then the samples' words in that order.
"""

import hashlib
import struct
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stillhouse.core.checkpoint.checksums import DamagedError, file_digest
from stillhouse.core.teacher.cache.codec import WORD, EncodedScores
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import flush_to_disk, writing

MAGIC = b"STILLKD1"
HEADER = struct.Struct("<8s16sQ")  # magic, the manifest's identity, the number of samples
ENTRY = np.dtype([("key", "S16"), ("tokens", "<u4"), ("words", "<u4")])  # a sample's key and its two counts
MAX_MAPPED_SHARDS = 256  # each mapping holds a file descriptor


class KeyedScores(NamedTuple):
    """A sample's encoded scores, with the key that they are found by."""

    key: bytes
    tokens: int
    words: np.ndarray


def shard_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.bin"))


def _shard_name(sha256: str) -> str:
    return f"shard-{sha256[:32]}.bin"


def write_shard(folder: Path, identity: bytes, samples: Sequence[KeyedScores]) -> None:
    """Adds a shard to `folder`. Writers need not know of each other, and a kill leaves no half shard."""
    header = HEADER.pack(MAGIC, identity, len(samples))
    index = np.array([(sample.key, sample.tokens, len(sample.words)) for sample in samples], ENTRY)
    content = b"".join([header, index.tobytes(), *(sample.words.tobytes() for sample in samples)])

    partial = folder / f".{uuid.uuid4().hex}.partial"
    with writing(folder):
        partial.write_bytes(content)
        flush_to_disk(partial)
        partial.rename(folder / _shard_name(hashlib.sha256(content).hexdigest()))


def verify_shard(path: Path) -> None:
    if path.name != _shard_name(file_digest(path)):
        raise DamagedError(f"{path} is damaged: it does not match its checksum. `stillhouse cache` will rescore it")


def _read_index(path: Path, identity: bytes) -> np.ndarray:
    """Returns a shard's `ENTRY` for each sample. A shard of another cache is refused."""
    with path.open("rb") as file:
        magic, shard_identity, sample_count = HEADER.unpack(file.read(HEADER.size))
        if magic != MAGIC or shard_identity != identity:
            raise UserError(f"{path} belongs to another cache: its teacher or settings differ. Remove it")
        return np.fromfile(file, ENTRY, sample_count)


def _first_words(index: np.ndarray) -> np.ndarray:
    """Returns where each sample of one shard starts, counted in words from the start of the file."""
    data_start = (HEADER.size + index.nbytes) // WORD.itemsize
    word_counts = index["words"].astype(np.int64)
    return data_start + word_counts.cumsum() - word_counts


class ShardSet:
    """Finds samples by key in shards that have been verified. Only the indices are read; the words are mapped.

    Args:
        paths: The shards.
        identity: The `Manifest.identity` that each of them must have.
    """

    def __init__(self, paths: Sequence[Path], identity: bytes) -> None:
        self._paths = paths
        self._mapped: dict[int, np.ndarray] = {}  # by shard number, oldest first

        indices = [_read_index(path, identity) for path in paths]
        # The empty arrays are for a cache that has no shard yet.
        entries = np.concatenate([np.empty(0, ENTRY), *indices])
        first_words = np.concatenate([np.empty(0, np.int64), *map(_first_words, indices)])
        shard_numbers = np.repeat(np.arange(len(paths)), [len(index) for index in indices])

        # One table of all shards' samples, sorted by key for binary search.
        order = np.argsort(entries["key"], kind="stable")
        self._keys = entries["key"][order]
        self._token_counts = entries["tokens"][order]
        self._word_counts = entries["words"][order]
        self._first_words = first_words[order]
        self._shard_numbers = shard_numbers[order]

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Returns, for each key, whether some shard has its sample."""
        return np.searchsorted(self._keys, keys, side="right") > np.searchsorted(self._keys, keys, side="left")

    def records(self, keys: np.ndarray) -> list[EncodedScores]:
        """Returns the scores of each key. All of them must be there."""
        rows = np.searchsorted(self._keys, keys)
        assert (self._keys[rows] == keys).all()
        locations = zip(
            self._shard_numbers[rows].tolist(),
            self._first_words[rows].tolist(),
            self._word_counts[rows].tolist(),
            self._token_counts[rows].tolist(),
            strict=True,
        )
        samples = []
        for shard_number, first_word, word_count, token_count in locations:
            words = self._map_shard(shard_number)[first_word : first_word + word_count]
            samples.append(EncodedScores(token_count, words.copy()))  # a view would keep the mapping open
        return samples

    def _map_shard(self, number: int) -> np.ndarray:
        """Returns a whole shard file as words."""
        if number not in self._mapped:
            if len(self._mapped) >= MAX_MAPPED_SHARDS:
                oldest = next(iter(self._mapped))
                del self._mapped[oldest]
            self._mapped[number] = np.asarray(np.memmap(self._paths[number], WORD, mode="r"))
        return self._mapped[number]
