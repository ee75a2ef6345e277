"""The cache's shard files. Each is named after its checksum and lists its own samples."""

import hashlib
import struct
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stillhouse.core.checkpoint.index import DamagedError
from stillhouse.core.checkpoint.tensors import file_digest
from stillhouse.core.errors import UserError
from stillhouse.core.files import flush_to_disk, writing

MAGIC = b"STILLKD1"
HEADER = struct.Struct("<8s16sQ")  # magic, the manifest's identity, the number of samples
ENTRY = np.dtype([("key", "S16"), ("tokens", "<u4"), ("words", "<u4")])


def shard_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.bin"))


def write_shard(folder: Path, identity: bytes, records: Sequence[tuple[bytes, int, np.ndarray]]) -> None:
    """Records are (key, tokens, words). Writers need not know of each other, and a kill leaves no half shard."""
    index = np.array([(key, tokens, len(words)) for key, tokens, words in records], ENTRY)
    content = b"".join([HEADER.pack(MAGIC, identity, len(index)), index.tobytes(), *(r[2].tobytes() for r in records)])
    partial = folder / f".{uuid.uuid4().hex}.partial"
    with writing(folder):
        partial.write_bytes(content)
        flush_to_disk(partial)
        partial.rename(folder / f"shard-{hashlib.sha256(content).hexdigest()[:32]}.bin")


def verify_shard(path: Path) -> None:
    if path.name != f"shard-{file_digest(path)[:32]}.bin":
        raise DamagedError(f"{path} is damaged: it does not match its checksum. `stillhouse cache` will rescore it")


class ShardSet:
    """Finds samples in verified shards, which are mapped, not read."""

    def __init__(self, paths: Sequence[Path], identity: bytes) -> None:
        self._paths, self._mapped = paths, dict[int, np.ndarray]()
        indices, starts = [np.empty(0, ENTRY)], [np.empty(0, np.int64)]
        for path in paths:
            with path.open("rb") as file:
                magic, owner, count = HEADER.unpack(file.read(HEADER.size))
                if (magic, owner) != (MAGIC, identity):
                    raise UserError(f"{path} belongs to another cache: its teacher or settings differ. Remove it")
                indices.append(np.fromfile(file, ENTRY, count))
                words = indices[-1]["words"].astype(np.int64)
                starts.append((HEADER.size + count * ENTRY.itemsize) // 4 + words.cumsum() - words)
        index = np.concatenate(indices)
        order = np.argsort(index["key"], kind="stable")
        self._index, self._keys, self._starts = index[order], index["key"][order], np.concatenate(starts)[order]
        self._shards = np.repeat(np.arange(len(paths)), [len(part) for part in indices[1:]])[order]

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._keys, keys, "right") > np.searchsorted(self._keys, keys)

    def _words(self, shard: int) -> np.ndarray:
        if shard not in self._mapped:
            if len(self._mapped) >= 256:  # each mapping holds a file descriptor
                del self._mapped[next(iter(self._mapped))]
            self._mapped[shard] = np.asarray(np.memmap(self._paths[shard], "<u4", "r"))
        return self._mapped[shard]

    def records(self, keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """(tokens, words) for each key."""
        found = np.searchsorted(self._keys, keys)
        assert (self._keys[found] == keys).all()
        columns = self._shards[found], self._starts[found], self._index["tokens"][found], self._index["words"][found]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [(tokens, self._words(shard)[start : start + words].copy()) for shard, start, tokens, words in rows]
