"""Tokenized sources on disk: built once, then memory-mapped by every rank and every later run.

A store is derived data. One that is incomplete or from another release is simply built again.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.config.schema import DataConfig
from stillhouse.core.data.readers.sources import open_source
from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.data.tokenizing import Encoder, Sample, Tally, tokenize
from stillhouse.core.errors import UserError
from stillhouse.core.files import partial_path, publish, read_json, remove_folder, write_json, writing
from stillhouse.core.logs import log

VERSION = 1  # raise it whenever a row could become other tokens
SAMPLE = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("key", "S16"),
        ("prompt_length", "<i4"),
        ("prompt_end", "<i8"),
    ]
)
FILES = {"samples": SAMPLE, "ids": np.dtype("<i4"), "labels": np.dtype("<i4"), "prompts": np.dtype("u1")}
MAX_WORKERS = 16


@dataclass(frozen=True)
class Store:
    samples: np.ndarray
    ids: np.ndarray
    labels: np.ndarray
    prompts: np.ndarray  # JSON, end to end; empty unless they were asked for
    fingerprint: str
    prompt_fingerprint: str
    tally: Tally


def sample_key(ids: np.ndarray, is_target: np.ndarray) -> bytes:
    """Names a sample by all that a teacher's scores depend on. Part of the cache's format."""
    return hashlib.sha256(ids.astype("<i4").tobytes() + is_target.astype("u1").tobytes()).digest()[:16]


def _write(folder: Path, samples: Iterable[Sample], tally: Tally) -> None:
    digest, prompt_digest, start, prompt_end = hashlib.sha256(), hashlib.sha256(), 0, 0
    with (
        (folder / "samples").open("wb") as table,
        (folder / "ids").open("wb") as ids,
        (folder / "labels").open("wb") as labels,
        (folder / "prompts").open("wb") as prompts,
    ):
        for sample in samples:
            is_target = sample.labels != NO_TARGET
            entry = start, len(sample.ids), np.count_nonzero(is_target), sample_key(sample.ids, is_target)
            prompt_end += prompts.write(sample.prompt)
            prompt_digest.update(sample.prompt)
            table.write(np.array((*entry, sample.prompt_length, prompt_end), SAMPLE).tobytes())
            for file, values in ((ids, sample.ids), (labels, sample.labels)):
                file.write(values.tobytes())
                digest.update(values.tobytes())
            start += len(sample.ids)
    sizes = {name: (folder / name).stat().st_size for name in FILES}
    notes = {"counts": tally.counts, "first_fault": tally.first_fault}
    write_json(
        folder / "store.json", {"digests": [digest.hexdigest(), prompt_digest.hexdigest()], "sizes": sizes, **notes}
    )


def _open(folder: Path) -> Store | None:
    try:
        about = read_json(folder / "store.json")
        if about["sizes"] != {name: (folder / name).stat().st_size for name in FILES}:
            return None
    except (UserError, OSError, KeyError):
        return None
    samples, ids, labels, prompts = (
        np.asarray(np.memmap(folder / name, kind, "r")) if about["sizes"][name] else np.empty(0, kind)
        for name, kind in FILES.items()
    )
    tally = Tally(Counter(about["counts"]), about["first_fault"])
    return Store(samples, ids, labels, prompts, about["digests"][0], about["digests"][1], tally)


def _root(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stillhouse" / "tokens"
    return Path(data.store_dir or default).expanduser()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load_store(encoder: Encoder, split: str, data: DataConfig) -> Store:
    """The first process to ask builds it, and the others wait for that one."""
    source = encoder.source
    opened = open_source(source, split, encoder.columns.is_header)
    settings: dict[str, Any] = asdict(source) | {"name": None, "weight": None}
    settings |= {"prompts": (encoder.keeps_prompts, encoder.columns.prompt_only)}
    recipe = [VERSION, opened.identity, settings, encoder.form.fingerprint, encoder.max_length, encoder.vocab_rows]
    folder = _root(data) / hashlib.sha256(json.dumps(recipe, default=str).encode()).hexdigest()[:32]
    if store := _open(folder):
        return store
    with writing(f"the token store {folder} (data.store_dir)"):
        folder.parent.mkdir(parents=True, exist_ok=True)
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
    store = _open(folder)
    assert store is not None
    return store
