"""A sample's top-k as 32-bit words. docs/teacher-cache.md describes the format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_VOCAB_ROWS = 2**20
MAX_TOP_K = 2**16 - 1
ENTRY_NATS = 32.0  # a rarer entry joins the tail, whatever min_prob is
TAIL_NATS = 128.0  # zero, in fp32


def _quantize(logprobs: np.ndarray, nats: float, bits: int) -> np.ndarray:
    # Even steps in the square root put the fine steps at the likely tokens, where the gradient is.
    return np.rint(np.sqrt(np.clip(-logprobs / nats, 0, 1)) * (2**bits - 1)).astype("<u4")


def _restore(codes: np.ndarray, nats: float, bits: int) -> np.ndarray:
    return np.square(codes, dtype=np.float32) * np.float32(-nats / (2**bits - 1) ** 2)


@dataclass(frozen=True)
class Codec:
    vocab_rows: int
    min_prob: float

    @property
    def code_bits(self) -> int:
        """What an id leaves of a word."""
        return 32 - max(16, (self.vocab_rows - 1).bit_length())

    def encode(self, ids: np.ndarray, logprobs: np.ndarray, tail: np.ndarray) -> np.ndarray:
        """`[T, K]`, `[T, K]` and `[T]`, most likely first, into a header word per token and then the entries."""
        logprobs = logprobs.astype(np.float64)
        kept = logprobs >= math.log(max(self.min_prob, math.exp(-ENTRY_NATS)))
        kept[:, 0] = True  # however flat the teacher is
        tail = np.logaddexp.reduce(np.column_stack([tail, np.where(kept, -np.inf, logprobs)]), axis=1)
        headers = kept.sum(1).astype("<u4") << 16 | _quantize(tail, TAIL_NATS, 16)
        entries = ids[kept].astype("<u4") << self.code_bits | _quantize(logprobs[kept], ENTRY_NATS, self.code_bits)
        return np.concatenate([headers, entries])

    def decode(self, records: Sequence[tuple[int, np.ndarray]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Records of (tokens, words) as one top-k, as wide as its fullest row. Rows sum to one again."""
        headers = np.concatenate([np.empty(0, "<u4"), *(words[:tokens] for tokens, words in records)])
        entries = np.concatenate([np.empty(0, "<u4"), *(words[tokens:] for tokens, words in records)])
        counts = (headers >> 16).astype(np.int64)
        values = _restore(entries & (2**self.code_bits - 1), ENTRY_NATS, self.code_bits)
        tail = _restore(headers & 0xFFFF, TAIL_NATS, 16)
        log_total = np.log(np.add.reduceat(np.exp(values), counts.cumsum() - counts) + np.exp(tail))
        filled = np.arange(counts.max(initial=1)) < counts[:, None]
        ids, logprobs = np.full(filled.shape, -1, np.int32), np.full(filled.shape, -np.inf, np.float32)
        ids[filled], logprobs[filled] = entries >> self.code_bits, values - log_total.repeat(counts)
        return ids, logprobs, tail - log_total
