"""Tokenized sources on disk: built once, then memory-mapped by every rank and every later run.

A store is derived data. One that is incomplete or from another release is simply built again.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.config.schema import DataConfig
from stillhouse.core.data.prompts import image_rows
from stillhouse.core.data.readers.sources import file_identity, open_source
from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.data.tokenizing import Encoder, Sample, Tally, tokenize
from stillhouse.core.errors import UserError
from stillhouse.core.files import partial_path, publish, read_json, remove_folder, write_json, writing
from stillhouse.core.logs import log
from stillhouse.core.model.pack import Image

VERSION = 1  # raise it whenever a row could become other tokens
NOTES = ("prompts", "images")  # JSON for each sample that has any, end to end
COLUMNS = [("start", "<i8"), ("length", "<i4"), ("targets", "<i4"), ("key", "S16"), ("prompt_length", "<i4")]
SAMPLE = np.dtype(COLUMNS + [(f"{name}_end", "<i8") for name in NOTES])
FILES = {"samples": SAMPLE, "ids": np.dtype("<i4"), "labels": np.dtype("<i4")} | dict.fromkeys(NOTES, np.dtype("u1"))
MAX_WORKERS = 16
HEAD_START_SECONDS = 10.0


@dataclass(frozen=True)
class Store:
    arrays: dict[str, np.ndarray]  # by the names of FILES
    fingerprint: str
    prompt_fingerprint: str
    tally: Tally

    @property
    def samples(self) -> np.ndarray:
        return self.arrays["samples"]

    def note(self, name: str, row: int) -> bytes:
        ends = self.samples[f"{name}_end"]
        return self.arrays[name][ends[row - 1] if row else 0 : ends[row]].tobytes()


def _image_digests(images: Sequence[Image]) -> bytes:
    return b"".join(bytes.fromhex(image.digest) for image in images)


def sample_key(ids: np.ndarray, is_target: np.ndarray, images: Sequence[Image]) -> bytes:
    """Names a sample by all that a teacher's scores depend on. Part of the cache's format."""
    content = ids.astype("<i4").tobytes() + is_target.astype("u1").tobytes() + _image_digests(images)
    return hashlib.sha256(content).digest()[:16]


def _write(folder: Path, samples: Iterable[Sample], tally: Tally) -> None:
    digest, prompt_digest, start, ends = hashlib.sha256(), hashlib.sha256(), 0, dict.fromkeys(NOTES, 0)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in (*FILES, "watched")}
        for sample in samples:
            is_target, ids, labels = sample.labels != NO_TARGET, sample.ids.tobytes(), sample.labels.tobytes()
            files["ids"].write(ids)
            files["labels"].write(labels)
            digest.update(ids + labels + _image_digests(sample.images))
            prompt_digest.update(sample.prompt)
            ends["prompts"] += files["prompts"].write(sample.prompt)
            if sample.images:
                ends["images"] += files["images"].write(json.dumps(image_rows(sample.images)).encode())
                files["watched"].writelines(f"{json.dumps(file_identity(i.path))}\n".encode() for i in sample.images)
            entry = (
                start,
                len(sample.ids),
                np.count_nonzero(is_target),
                sample_key(sample.ids, is_target, sample.images),
            )
            files["samples"].write(np.array((*entry, sample.prompt_length, *ends.values()), SAMPLE).tobytes())
            start += len(sample.ids)
    sizes = {name: (folder / name).stat().st_size for name in FILES}
    notes = {"counts": tally.counts, "first_fault": tally.first_fault}
    write_json(
        folder / "store.json", {"digests": [digest.hexdigest(), prompt_digest.hexdigest()], "sizes": sizes, **notes}
    )


def _open(folder: Path) -> Store | None:
    try:
        about = read_json(folder / "store.json")
        with (folder / "watched").open() as images:
            changed = any(identity != file_identity(identity[0]) for identity in map(json.loads, images))
        if changed or about["sizes"] != {name: (folder / name).stat().st_size for name in FILES}:
            return None
    except (UserError, OSError, KeyError, ValueError):
        return None
    arrays = {
        name: np.asarray(np.memmap(folder / name, kind, "r")) if about["sizes"][name] else np.empty(0, kind)
        for name, kind in FILES.items()
    }
    return Store(
        arrays, about["digests"][0], about["digests"][1], Tally(Counter(about["counts"]), about["first_fault"])
    )


def _root(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stillhouse" / "tokens"
    return Path(data.store_dir or default).expanduser()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _let_the_first_rank_build(lock: Path) -> None:
    """So that later pipeline stages open no image. They build the store themselves only if that rank never begins."""
    deadline = time.monotonic() + HEAD_START_SECONDS
    while int(os.environ.get("LOCAL_RANK", "0")) and time.monotonic() < deadline and not lock.exists():
        time.sleep(0.02)


def load_store(encoder: Encoder, split: str, data: DataConfig) -> Store:
    """One process builds it, and the others wait for that one."""
    source, images = encoder.source, encoder.form.images
    opened = open_source(source, split, encoder.columns.is_header)
    settings: dict[str, Any] = asdict(source) | {"name": None, "weight": None}
    settings |= {"prompts": (encoder.keeps_prompts, encoder.columns.prompt_only), "shots": encoder.shots}
    settings |= {"images": images and (images.settings, images.vision.image_token, Path.cwd())}
    recipe = [VERSION, opened.identity, settings, encoder.form.fingerprint, encoder.max_length, encoder.vocab_rows]
    folder = _root(data) / hashlib.sha256(json.dumps(recipe, default=str).encode()).hexdigest()[:32]
    if store := _open(folder):
        return store
    with writing(f"the token store {folder} (data.store_dir)"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _let_the_first_rank_build(folder.with_suffix(".lock"))
        with folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _open(folder):
                log.info("Tokenizing %s", source.path)
                if folder.exists():
                    remove_folder(folder)
                partial, tally = partial_path(folder), Tally()
                partial.mkdir(exist_ok=True)
                workers = data.workers or min(MAX_WORKERS, usable_cores())
                try:
                    with closing(tokenize(opened.records(), encoder, workers, tally)) as samples:
                        _write(partial, islice(samples, source.max_samples), tally)
                    publish(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    if (store := _open(folder)) is None:
        raise UserError(f"The images of {source.path} changed while they were being read. Run the command again")
    return store
