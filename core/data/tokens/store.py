"""The token store: a tokenized source on disk, built once, then memory-mapped by every rank and every later run.

A store is a folder, named by a hash of all that decides its content:

    samples     a `SAMPLE_ENTRY` for each sample
    ids         int32, all samples end to end
    labels      int32, likewise
    prompts     JSON for each sample, end to end; empty unless the run generates from this source
    images      JSON for each sample that has images, end to end
    rows        only for a teacher that needs them: each sample's `SourceRow`, end to end
    row_entries with those: a `ROW_ENTRY` for each sample
    watched     a line for each image file, with its `file_identity` when it was read
    store.json  the fingerprints, the files' sizes and the stats

A store is derived data. One that is incomplete, or was made by other rules, is simply built again.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, astuple, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from stillhouse.core.config.schema import DataConfig
from stillhouse.core.data.readers.records import Record
from stillhouse.core.data.readers.scanning import Scan, scan_source
from stillhouse.core.data.readers.source import SourceReader, file_identity, open_source
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.tokens.encoding import KEY_BYTES, EncodedSample, SampleBuilder
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.data.tokens.tokenizing import RowStats, tokenize
from stillhouse.core.model.batch import Image
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import partial_path, publish, read_json, remove_folder, write_json, writing
from stillhouse.core.utils.logging import log

SAMPLE_ENTRY = np.dtype(
    [
        ("start", "<i8"),  # the sample's first token in `ids` and `labels`
        ("length", "<i4"),
        ("targets", "<i4"),  # how many of its labels are targets
        ("key", f"S{KEY_BYTES}"),  # its `sample_key`
        ("split_key", "<f8"),  # see `data/split.py`
        ("prompt_length", "<i4"),
        ("prompts_end", "<i8"),  # the byte at which its JSON ends in `prompts`
        ("images_end", "<i8"),  # and in `images`
        ("ends_row", "?"),  # False if the next sample is of the same row
    ]
)
ROW_ENTRY = np.dtype(
    [
        ("end", "<i8"),  # the byte at which the sample's row ends in `rows`
        ("key", f"S{KEY_BYTES}"),  # a hash of its `sample_key` and its row
        ("teacher", "<i4"),  # an index into the store's `teacher_names`
    ]
)
FILE_TYPES: dict[str, Any] = {  # the files that are memory-mapped, with the type of their elements
    "samples": SAMPLE_ENTRY,
    "ids": "<i4",
    "labels": "<i4",
    "prompts": "u1",
    "images": "u1",
    "rows": "u1",
    "row_entries": ROW_ENTRY,
}
MAX_WORKERS = 16
HEAD_START_SECONDS = 10.0


@dataclass(frozen=True)
class TokenStore:
    """An open token store."""

    arrays: dict[str, np.ndarray]  # the memory-mapped files, by name
    fingerprint: str  # of all ids, labels and images
    prompt_fingerprint: str
    stats: RowStats
    teacher_names: Sequence[str]  # the distinct values of `EncodedSample.teacher`
    scan: Scan | None = None  # set if a dry run has tokenized only some of the rows

    @property
    def samples(self) -> np.ndarray:
        return self.arrays["samples"]

    def entry(self, name: str, index: int) -> bytes:
        """Returns a sample's JSON in the file `prompts`, `images` or `rows`."""
        ends = self.arrays["row_entries"]["end"] if name == "rows" else self.samples[f"{name}_end"]
        start = ends[index - 1] if index > 0 else 0
        return self.arrays[name][start : ends[index]].tobytes()


def sample_key(ids: np.ndarray, is_target: np.ndarray, images: Sequence[Image]) -> bytes:
    """Returns a hash of all that a teacher's scores for a sample depend on. It is part of the cache's format."""
    content = ids.astype("<i4").tobytes() + is_target.astype("u1").tobytes() + _image_digests(images)
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def row_key(key: bytes, row: bytes) -> bytes:
    """Returns the hash of a `sample_key` and a `SourceRow`'s bytes, for a teacher that also reads the row."""
    return hashlib.sha256(key + row).digest()[:KEY_BYTES]


def _image_digests(images: Sequence[Image]) -> bytes:
    return b"".join(bytes.fromhex(image.digest) for image in images)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def store_root(data: DataConfig) -> Path:
    """Returns the folder of all that is derived from a run's inputs, and can be derived again."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(data.store_dir or cache_home / "stillhouse" / "tokens").expanduser()


def load_store(builder: SampleBuilder, split: str, data: DataConfig, scan_limit: int | None = None) -> TokenStore:
    """Returns the store of the builder's source. If there is none yet, one process builds it and the others wait.

    With `scan_limit`, a source that has no store yet gives a temporary one, of about that many of its rows.
    """
    reader = open_source(builder.source, split, builder.parser.is_header, builder.val_fraction)
    folder = store_root(data) / _store_name(builder, reader)
    workers = data.workers or min(MAX_WORKERS, usable_cores())
    store = _open(folder)
    if store is None and scan_limit is not None:
        store = _scanned_store(reader, builder, workers, scan_limit)
    if store is not None:
        return store

    begun = folder.with_suffix(".begun")  # the lock's own file exists a moment before it is locked
    with writing(f"the token store {folder} (data.store_dir)"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _let_the_first_rank_build(begun)
        with FileLock(folder.with_suffix(".lock")):
            begun.touch()
            if _open(folder) is None:  # or else the process that had the lock before has built it
                _build(folder, reader, builder, workers)
    store = _open(folder)
    if store is None:
        raise UserError(f"The images of {builder.source.path} changed while they were read. Run the command again")
    return store


def _scanned_store(reader: SourceReader, builder: SampleBuilder, workers: int, limit: int) -> TokenStore | None:
    """Returns a temporary store of some rows, or None if they give no sample and only the whole source can tell."""
    source = builder.source
    keeps_every_row = source.filter is None and not source.skip_bad_rows and not reader.is_plain_text
    records, scan = scan_source(reader, limit, last_row=source.max_samples if keeps_every_row else None)
    with writing("a temporary folder (TMPDIR)"), tempfile.TemporaryDirectory() as name:
        _write(Path(name), records, builder, workers)
        store = _open(Path(name))  # mapped files outlive their names
    if store is None or scan.rows_read == scan.total_rows:
        return store
    return replace(store, scan=scan) if len(store.samples) else None


def _store_name(builder: SampleBuilder, reader: SourceReader) -> str:
    """Returns a hash of all that decides a store's content. A change to the keys or their order renames every store."""
    settings: dict[str, Any] = asdict(builder.source)
    settings["name"] = None  # these three do not affect the tokens
    settings["weight"] = None
    settings["teacher"] = None
    settings["parser"] = [builder.parser.prompt_only, builder.parser.pairs, builder.parser.trains]
    settings["keeps"] = [builder.keeps_prompts, builder.keeps_rows]
    settings["val_fraction"] = builder.val_fraction if reader.is_plain_text else None
    settings["shots"] = builder.shots
    settings["turns"] = [builder.prompts_each_turn, builder.episode_tools, builder.parser.needs_prompt]
    images = builder.text_format.images
    # An image's path may start from the working directory.
    settings["images"] = [images.settings, images.vision.image_token, Path.cwd()] if images else None
    rules = [builder.text_format.fingerprint, builder.max_length, builder.vocab_rows]
    recipe = [TOKENIZATION_VERSION, reader.identity, settings, *rules]
    return hashlib.sha256(json.dumps(recipe, default=str).encode()).hexdigest()[:32]


def _let_the_first_rank_build(begun: Path) -> None:
    """Holds back a node's other ranks until its first holds the lock, so later pipeline stages open no image.

    They build the store themselves only if that rank never begins.
    """
    if int(os.environ.get("LOCAL_RANK", "0")) == 0:
        return
    deadline = time.monotonic() + HEAD_START_SECONDS
    while time.monotonic() < deadline and not begun.exists():
        time.sleep(0.02)


def _open(folder: Path) -> TokenStore | None:
    """Returns the store in `folder`, or None if it is absent, incomplete, or older than one of its images."""
    try:
        manifest = read_json(folder / "store.json")
        if any((folder / name).stat().st_size != size for name, size in manifest["sizes"].items()):
            return None
        with (folder / "watched").open() as lines:
            if any(identity != file_identity(path=identity[0]) for identity in map(json.loads, lines)):
                return None
    except (UserError, OSError, KeyError, ValueError):
        return None
    arrays = {}
    for name, size in manifest["sizes"].items():
        dtype = FILE_TYPES[name]
        # An empty file cannot be mapped.
        arrays[name] = np.asarray(np.memmap(folder / name, dtype, mode="r")) if size else np.empty(0, dtype)
    fingerprint, prompt_fingerprint = manifest["digests"]
    stats = RowStats.from_json(manifest)
    return TokenStore(arrays, fingerprint, prompt_fingerprint, stats, manifest.get("teacher_names", ()))


def _build(folder: Path, reader: SourceReader, builder: SampleBuilder, workers: int) -> None:
    log.info("Tokenizing %s", builder.source.path)
    if folder.exists():
        remove_folder(folder)
    partial = partial_path(folder)
    partial.mkdir(exist_ok=True)
    try:
        _write(partial, reader.records(), builder, workers)
        publish(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _first_samples(samples: Iterator[EncodedSample], builder: SampleBuilder) -> Iterator[EncodedSample]:
    """Yields the samples of `data.max_samples` rows. A text file's held-out start gives only its share of them."""
    limit = builder.source.max_samples
    if limit is None:
        yield from samples
        return
    held_out_windows = count()
    share = max(1, round(builder.val_fraction * limit))
    rows = 0
    for sample in samples:
        if sample.split_key > 0 or next(held_out_windows) < share:
            yield sample
            rows += sample.ends_row
        if rows == limit:
            return


def _write(folder: Path, records: Iterable[Record], builder: SampleBuilder, workers: int) -> None:
    """Tokenizes the records into a store's files, and hashes the samples on the way."""
    sizes = dict.fromkeys(["samples", "ids", "labels", "prompts", "images"], 0)  # in bytes
    if builder.keeps_rows:
        sizes |= {"rows": 0, "row_entries": 0}
    stats = RowStats()
    token_digest = hashlib.sha256()
    prompt_digest = hashlib.sha256()
    teacher_numbers: dict[str, int] = {}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in (*sizes, "watched")}
        samples = stack.enter_context(closing(tokenize(records, builder, workers, stats)))

        def append(name: str, content: bytes) -> int:
            """Returns the byte at which the content ends in that file."""
            sizes[name] += files[name].write(content)
            return sizes[name]

        for sample in _first_samples(samples, builder):
            ids = sample.ids.tobytes()
            labels = sample.labels.tobytes()
            token_digest.update(ids + labels + _image_digests(sample.images))
            prompt_digest.update(sample.pathless_prompt or sample.prompt)
            start = sizes["ids"] // sample.ids.itemsize
            append("ids", ids)
            append("labels", labels)
            prompts_end = append("prompts", sample.prompt)
            if sample.images:
                append("images", json.dumps([astuple(image) for image in sample.images]).encode())
            for image in sample.images:
                files["watched"].write(json.dumps(file_identity(image.path)).encode() + b"\n")

            is_target = sample.labels != NO_TARGET
            key = sample_key(sample.ids, is_target, sample.images)
            targets = np.count_nonzero(is_target)
            ends = (prompts_end, sizes["images"], sample.ends_row)
            entry = (start, len(sample.ids), targets, key, sample.split_key, sample.prompt_length, *ends)
            append("samples", np.array(entry, SAMPLE_ENTRY).tobytes())
            if sample.row:
                teacher = teacher_numbers.setdefault(sample.teacher, len(teacher_numbers))
                row_entry = (append("rows", sample.row), row_key(key, sample.row), teacher)
                append("row_entries", np.array(row_entry, ROW_ENTRY).tobytes())
    digests = [token_digest.hexdigest(), prompt_digest.hexdigest()]
    manifest = {"digests": digests, "sizes": sizes, "teacher_names": list(teacher_numbers)}
    write_json(folder / "store.json", manifest | stats.to_json())
