"""The token store: a tokenized source on disk, built once, then memory-mapped by every rank and every later run.

A store is a folder, named by a hash of all that decides its content:

    samples     a `SAMPLE_ENTRY` for each sample
    ids         int32, all samples end to end
    labels      int32, likewise
    prompts     JSON for each sample, end to end; empty unless the run generates from this source
    images      JSON for each sample that has images, end to end
    pair_keys   only for preference pairs: a hash of each sample's prompt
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
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from stillhouse.core.config.schema import DataConfig
from stillhouse.core.data.readers.records import Record
from stillhouse.core.data.readers.scanning import Scan, scan_source
from stillhouse.core.data.readers.source import SourceReader, file_identity, open_source
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.tokens.encoding import KEY_BYTES, EncodedSample, SampleBuilder
from stillhouse.core.data.tokens.prompts import Prompt, images_from_json, images_to_json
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
        ("prompt_length", "<i4"),
        ("prompts_end", "<i8"),  # the byte at which its JSON ends in `prompts`
        ("images_end", "<i8"),  # and in `images`
    ]
)
ROW_ENTRY = np.dtype(
    [
        ("end", "<i8"),  # the byte at which the sample's row ends in `rows`
        ("key", f"S{KEY_BYTES}"),  # a hash of its `sample_key` and its row
        ("teacher", "<i4"),  # an index into the store's `teacher_names`
    ]
)
Layout = dict[str, np.dtype]  # the files that are memory-mapped, with the type of their elements
LAYOUT: Layout = {
    "samples": SAMPLE_ENTRY,
    "ids": np.dtype("<i4"),
    "labels": np.dtype("<i4"),
    "prompts": np.dtype("u1"),
    "images": np.dtype("u1"),
}
PAIR_LAYOUT: Layout = LAYOUT | {"pair_keys": np.dtype(f"S{KEY_BYTES}")}
ROW_FILES: Layout = {"rows": np.dtype("u1"), "row_entries": ROW_ENTRY}
MAX_WORKERS = 16
HEAD_START_SECONDS = 10.0


@dataclass(frozen=True)
class TokenStore:
    """An open token store."""

    arrays: dict[str, np.ndarray]  # the memory-mapped files, by name
    fingerprint: str  # of all ids, labels and images
    prompt_fingerprint: str
    stats: RowStats
    scan: Scan | None = None  # set if a dry run has tokenized only some of the rows
    teacher_names: Sequence[str] = ()  # the distinct values of `EncodedSample.teacher`

    @property
    def samples(self) -> np.ndarray:
        return self.arrays["samples"]

    def prompt(self, index: int) -> Prompt:
        return Prompt.from_bytes(self._entry("prompts", self.samples["prompts_end"], index))

    def images(self, index: int) -> list[Image]:
        content = self._entry("images", self.samples["images_end"], index)
        return images_from_json(json.loads(content)) if content else []

    def row_bytes(self, index: int) -> bytes:
        return self._entry("rows", self.arrays["row_entries"]["end"], index)

    def _entry(self, name: str, ends: np.ndarray, index: int) -> bytes:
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


def load_store(builder: SampleBuilder, split: str, data: DataConfig, scan_limit: int | None = None) -> TokenStore:
    """Returns the store of the builder's source. If there is none yet, one process builds it and the others wait.

    With `scan_limit`, a source that has no store yet gives a temporary one, of about that many of its rows.
    """
    opened = open_source(builder.source, split, builder.parser.is_header)
    folder = _root(data) / _store_name(builder, opened)
    layout = PAIR_LAYOUT if builder.parser.pairs else LAYOUT
    if builder.keeps_rows:
        layout = layout | ROW_FILES
    store = _open(folder, layout)
    workers = data.workers or min(MAX_WORKERS, usable_cores())
    if store is None and scan_limit is not None:
        store = _scanned_store(layout, opened, builder, workers, scan_limit)
    if store is not None:
        return store

    begun = folder.with_suffix(".begun")  # the lock's own file exists a moment before it is locked
    with writing(f"the token store {folder} (data.store_dir)"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _let_the_first_rank_build(begun)
        with FileLock(folder.with_suffix(".lock")):
            begun.touch()
            if _open(folder, layout) is None:  # or else the process that had the lock before has built it
                _build(folder, layout, opened, builder, workers)
    store = _open(folder, layout)
    if store is None:
        raise UserError(
            f"The images of {builder.source.path} changed while they were being read. Run the command again"
        )
    return store


def _scanned_store(
    layout: Layout, opened: SourceReader, builder: SampleBuilder, workers: int, limit: int
) -> TokenStore | None:
    """Returns a temporary store of some rows, or None if they give no sample and only the whole source can tell."""
    source = builder.source
    keeps_every_row = source.filter is None and not source.skip_bad_rows and not opened.is_plain_text
    records, scan = scan_source(opened, limit, last_row=source.max_samples if keeps_every_row else None)
    is_whole = scan.rows_read == scan.total_rows
    with writing("a temporary folder (TMPDIR)"), tempfile.TemporaryDirectory() as name:
        _tokenize_into(Path(name), layout, records, builder, workers)
        store = _open(Path(name), layout)  # mapped files outlive their names
    if is_whole or store is None:
        return store
    return replace(store, scan=scan) if len(store.samples) else None


def _root(data: DataConfig) -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(data.store_dir or cache_home / "stillhouse" / "tokens").expanduser()


def _store_name(builder: SampleBuilder, opened: SourceReader) -> str:
    """Returns a hash of all that decides a store's content. A change to the keys or their order renames every store."""
    settings: dict[str, Any] = asdict(builder.source)
    settings["name"] = None  # these two do not affect the tokens
    settings["weight"] = None
    del settings["teacher"]  # nor does this one
    if settings["system"] is None:
        del settings["system"]
    settings["prompts"] = [builder.keeps_prompts, builder.parser.prompt_only]
    settings["shots"] = builder.shots
    settings["images"] = None
    reader = builder.text_format.images
    if reader is not None:  # an image's path may start from the working directory
        settings["images"] = [reader.settings, reader.vision.image_token, Path.cwd()]
    if builder.parser.pairs:
        settings["pairs"] = True
    if builder.keeps_rows:
        settings["rows"] = True
    recipe = [
        TOKENIZATION_VERSION,
        opened.identity,
        settings,
        builder.text_format.fingerprint,
        builder.max_length,
        builder.vocab_rows,
    ]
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


def _open(folder: Path, layout: Layout) -> TokenStore | None:
    """Returns the store in `folder`, or None if it is absent, incomplete, or older than one of its images."""
    try:
        manifest = read_json(folder / "store.json")
        if _an_image_has_changed(folder) or manifest["sizes"] != _file_sizes(folder, layout):
            return None
    except (UserError, OSError, KeyError, ValueError):
        return None
    arrays = {}
    for name, dtype in layout.items():
        if manifest["sizes"][name]:
            arrays[name] = np.asarray(np.memmap(folder / name, dtype, mode="r"))
        else:  # an empty file cannot be mapped
            arrays[name] = np.empty(0, dtype)
    fingerprint, prompt_fingerprint = manifest["digests"]
    teacher_names = manifest.get("teacher_names", ())
    return TokenStore(
        arrays, fingerprint, prompt_fingerprint, RowStats.from_json(manifest), teacher_names=teacher_names
    )


def _an_image_has_changed(folder: Path) -> bool:
    with (folder / "watched").open() as lines:
        return any(identity != file_identity(path=identity[0]) for identity in map(json.loads, lines))


def _file_sizes(folder: Path, layout: Layout) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in layout}


def _build(folder: Path, layout: Layout, opened: SourceReader, builder: SampleBuilder, workers: int) -> None:
    log.info("Tokenizing %s", builder.source.path)
    if folder.exists():
        remove_folder(folder)
    partial = partial_path(folder)
    partial.mkdir(exist_ok=True)
    try:
        _tokenize_into(partial, layout, opened.records(), builder, workers)
        publish(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _tokenize_into(
    folder: Path, layout: Layout, records: Iterable[Record], builder: SampleBuilder, workers: int
) -> None:
    limit = builder.source.max_samples
    if limit is not None and builder.parser.pairs:
        limit *= 2
    stats = RowStats()
    with closing(tokenize(records, builder, workers, stats)) as samples:
        _write(folder, layout, islice(samples, limit), stats)


def _write(folder: Path, layout: Layout, samples: Iterable[EncodedSample], stats: RowStats) -> None:
    with ExitStack() as stack:
        writer = _Writer({name: stack.enter_context((folder / name).open("wb")) for name in (*layout, "watched")})
        for sample in samples:
            writer.append(sample)
    manifest = {
        "digests": [writer.token_digest.hexdigest(), writer.prompt_digest.hexdigest()],
        "sizes": _file_sizes(folder, layout),
        "teacher_names": list(writer.teacher_numbers),
        **stats.to_json(),
    }
    write_json(folder / "store.json", manifest)


class _Writer:
    """Appends samples to a store's open files, and hashes them on the way."""

    def __init__(self, files: dict[str, BinaryIO]) -> None:
        self.token_digest = hashlib.sha256()
        self.prompt_digest = hashlib.sha256()
        self.teacher_numbers: dict[str, int] = {}
        self._files = files
        self._token_count = 0
        self._prompt_bytes = 0
        self._image_bytes = 0
        self._row_bytes = 0

    def append(self, sample: EncodedSample) -> None:
        ids = sample.ids.tobytes()
        labels = sample.labels.tobytes()
        self._files["ids"].write(ids)
        self._files["labels"].write(labels)
        self.token_digest.update(ids + labels + _image_digests(sample.images))

        self._prompt_bytes += self._files["prompts"].write(sample.prompt)
        self.prompt_digest.update(sample.pathless_prompt or sample.prompt)
        if sample.images:
            self._append_images(sample.images)
        if sample.pair_key:
            self._files["pair_keys"].write(sample.pair_key)

        is_target = sample.labels != NO_TARGET
        key = sample_key(sample.ids, is_target, sample.images)
        if sample.row:
            self._append_row(sample, key)
        entry = (  # in the order of SAMPLE_ENTRY
            self._token_count,
            len(sample.ids),
            np.count_nonzero(is_target),
            key,
            sample.prompt_length,
            self._prompt_bytes,
            self._image_bytes,
        )
        self._files["samples"].write(np.array(entry, SAMPLE_ENTRY).tobytes())
        self._token_count += len(sample.ids)

    def _append_row(self, sample: EncodedSample, key: bytes) -> None:
        self._row_bytes += self._files["rows"].write(sample.row)
        entry = (  # in the order of ROW_ENTRY
            self._row_bytes,
            row_key(key, sample.row),
            self.teacher_numbers.setdefault(sample.teacher, len(self.teacher_numbers)),
        )
        self._files["row_entries"].write(np.array(entry, ROW_ENTRY).tobytes())

    def _append_images(self, images: Sequence[Image]) -> None:
        self._image_bytes += self._files["images"].write(json.dumps(images_to_json(images)).encode())
        for image in images:
            self._files["watched"].write(json.dumps(file_identity(image.path)).encode() + b"\n")
