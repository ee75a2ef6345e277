"""The teacher cache's shard files, and the codec that packs top-k scores into their 32-bit words.

A shard is named after its checksum. It is a `HEADER`, an index with an `ENTRY` for each sample, and then the samples'
words in that order. A sample of T target tokens is T header words, and then each token's entries, most likely first:

    header word    the token's number of entries (16 bits) | the code of its tail's log-probability (16 bits)
    entry word     a vocabulary id (16 bits or more)       | the code of its log-probability (the other bits)

The tail is the probability of all ids that have no entry. docs/formats.md has the format.
"""

import hashlib
import math
import struct
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stillhouse.core.checkpoint.checksums import DamagedError, file_digest
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import flush_to_disk, writing

WORD = np.dtype("<u4")
WORD_BITS = 32
MIN_ID_BITS = 16
TAIL_CODE_BITS = 16
MAX_VOCAB_ROWS = 2**20
MAX_TOP_K = 2**16 - 1  # the most entries that a header word can count

# The codes cover the log-probabilities from 0 down to minus these.
ENTRY_NATS = 32.0  # a rarer entry joins the tail, whatever min_prob is
TAIL_NATS = 128.0  # a probability this small is zero in fp32

MAGIC = b"STILLKD1"
HEADER = struct.Struct("<8s16sQ")  # magic, the manifest's identity, the number of samples
ENTRY = np.dtype([("key", "S16"), ("tokens", "<u4"), ("words", "<u4")])  # a sample's key and its two counts
MAX_MAPPED_SHARDS = 256  # each mapping holds a file descriptor


class EncodedScores(NamedTuple):
    """One sample's scores, as a shard stores them."""

    tokens: int  # the number of target tokens, and so of header words
    words: np.ndarray


class DecodedTopK(NamedTuple):
    """The scores of T target tokens. K is the most entries that any of them has."""

    ids: np.ndarray  # [T, K] int32, padded with -1
    logprobs: np.ndarray  # [T, K] fp32, padded with -inf
    tail: np.ndarray  # [T] fp32, a log-probability


def _max_code(bits: int) -> int:
    """Returns the largest number of `bits` bits, which is also their mask."""
    return 2**bits - 1


def _quantize(logprobs: np.ndarray, nats: float, bits: int) -> np.ndarray:
    # Even steps in the square root put the fine steps at the likely tokens, where the gradient is.
    fractions = np.sqrt(np.clip(-logprobs / nats, 0, 1))
    return np.rint(fractions * _max_code(bits)).astype(WORD)


def _dequantize(codes: np.ndarray, nats: float, bits: int) -> np.ndarray:
    """Returns the log-probabilities -nats * (code / max_code)^2, in fp32."""
    return np.square(codes, dtype=np.float32) * np.float32(-nats / _max_code(bits) ** 2)


@dataclass(frozen=True)
class Codec:
    """Encodes and decodes the scores of one cache."""

    vocab_rows: int
    min_prob: float  # a less likely entry is not stored, and joins the tail

    @property
    def code_bits(self) -> int:
        """The bits that an entry word has left for its log-probability, after the id."""
        id_bits = max(MIN_ID_BITS, (self.vocab_rows - 1).bit_length())
        return WORD_BITS - id_bits

    def encode(self, ids: np.ndarray, logprobs: np.ndarray, tail: np.ndarray) -> np.ndarray:
        """Returns a sample's words. `ids` and `logprobs` are `[T, K]`, most likely first, and `tail` is `[T]`."""
        logprobs = logprobs.astype(np.float64)
        min_logprob = math.log(max(self.min_prob, math.exp(-ENTRY_NATS)))
        is_kept = logprobs >= min_logprob  # [T, K]
        is_kept[:, 0] = True  # every token keeps an entry, however flat the teacher is
        is_kept &= ids >= 0  # unless it has only empty slots

        dropped_logprobs = np.where(is_kept, -np.inf, logprobs)  # [T, K]
        tail = np.logaddexp.reduce(np.column_stack([tail, dropped_logprobs]), axis=1)  # [T]
        entry_counts = is_kept.sum(1).astype(WORD)  # [T]
        headers = (entry_counts << TAIL_CODE_BITS) | _quantize(tail, TAIL_NATS, TAIL_CODE_BITS)

        kept_ids = ids[is_kept].astype(WORD)  # [entries]
        entries = (kept_ids << self.code_bits) | _quantize(logprobs[is_kept], ENTRY_NATS, self.code_bits)
        return np.concatenate([headers, entries])

    def decode(self, samples: Sequence[EncodedScores]) -> DecodedTopK:
        """Returns the scores of all the samples' tokens, end to end."""
        header_parts = [np.empty(0, WORD)]  # so that there is something to concatenate without samples
        entry_parts = [np.empty(0, WORD)]
        for tokens, words in samples:
            header_parts.append(words[:tokens])
            entry_parts.append(words[tokens:])
        headers = np.concatenate(header_parts)  # [T]
        entries = np.concatenate(entry_parts)  # [entries]

        entry_counts = (headers >> TAIL_CODE_BITS).astype(np.int64)
        tail = _dequantize(headers & _max_code(TAIL_CODE_BITS), TAIL_NATS, TAIL_CODE_BITS)
        entry_ids = entries >> self.code_bits
        entry_logprobs = _dequantize(entries & _max_code(self.code_bits), ENTRY_NATS, self.code_bits)

        # Rounding has moved the probabilities a little, so each token's are rescaled to sum to one again.
        first_entries = entry_counts.cumsum() - entry_counts  # [T]
        entry_mass = np.add.reduceat(np.append(np.exp(entry_logprobs), np.float32(0)), first_entries)  # [T]
        entry_mass[entry_counts == 0] = 0  # for an empty stretch, `reduceat` gives the element at its start
        log_total = np.log(entry_mass + np.exp(tail))  # [T]

        top_k = entry_counts.max(initial=1)
        has_entry = np.arange(top_k) < entry_counts[:, None]  # [T, K]
        ids = np.full(has_entry.shape, -1, np.int32)
        ids[has_entry] = entry_ids
        logprobs = np.full(has_entry.shape, -np.inf, np.float32)
        logprobs[has_entry] = entry_logprobs - log_total.repeat(entry_counts)
        return DecodedTopK(ids, logprobs, tail - log_total)


def shard_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.bin"))


def _shard_name(sha256: str) -> str:
    return f"shard-{sha256[:32]}.bin"


def write_shard(folder: Path, identity: bytes, samples: dict[bytes, EncodedScores]) -> None:
    """Adds a shard of `samples`, by key. Writers need not know of each other, and a kill leaves no half shard."""
    header = HEADER.pack(MAGIC, identity, len(samples))
    index = np.array([(key, sample.tokens, len(sample.words)) for key, sample in samples.items()], ENTRY)
    content = b"".join([header, index.tobytes(), *(sample.words.tobytes() for sample in samples.values())])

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


class ShardSet:
    """Finds samples by key in shards that have been verified. Only the indices are read; the words are mapped.

    Args:
        paths: The shards.
        identity: The `Manifest.identity` that each of them must have.
    """

    def __init__(self, paths: Sequence[Path], identity: bytes) -> None:
        keys = [np.empty(0, ENTRY["key"])]  # these empty arrays are for a cache that has no shard yet
        places = [np.empty((0, 4), np.int64)]
        for number, path in enumerate(paths):
            index = _read_index(path, identity)
            # Both count words from the start of the file.
            stops = (HEADER.size + index.nbytes) // WORD.itemsize + index["words"].cumsum(dtype=np.int64)
            starts = stops - index["words"]
            keys.append(index["key"])
            places.append(np.column_stack([np.full(len(index), number), starts, stops, index["tokens"]]))

        # One table of all shards' samples, sorted by key for binary search.
        all_keys = np.concatenate(keys)
        order = np.argsort(all_keys, kind="stable")
        self._keys = all_keys[order]  # [samples]
        self._places = np.concatenate(places)[order]  # [samples, 4]
        self._words_of = lru_cache(MAX_MAPPED_SHARDS)(lambda number: np.asarray(np.memmap(paths[number], WORD, "r")))

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Returns, for each key, whether some shard has its sample."""
        return np.searchsorted(self._keys, keys, side="right") > np.searchsorted(self._keys, keys, side="left")

    def records(self, keys: np.ndarray) -> list[EncodedScores]:
        """Returns the scores of each key. All of them must be there."""
        rows = np.searchsorted(self._keys, keys)
        assert (self._keys[rows] == keys).all()
        return [
            EncodedScores(tokens, self._words_of(number)[start:stop].copy())  # a view would keep the mapping open
            for number, start, stop, tokens in self._places[rows].tolist()
        ]
