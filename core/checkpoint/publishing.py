"""Writes folders that appear whole or not at all, and replaces those that a script has written before."""

import json
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, write_tensors
from stillhouse.core.utils.errors import UserError, on_every_rank, on_main_rank
from stillhouse.core.utils.files import partial_path, publish, read_json, write_json, writing
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

# It lists the files that were written. It is not `*.json`, which a conversion would carry along to other weights.
LISTING_NAME = ".written-by-engine"

# Small files, by their path within a folder. Each is bytes, text, the `Path` of a file to copy, or an object for JSON.
Files = Mapping[str, Any]
Shards = Mapping[str, Mapping[str, Tensor | StoredTensor]]  # the tensors of each safetensors file, by its name


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        match content:
            case Path():
                shutil.copyfile(content, path)
            case bytes():
                path.write_bytes(content)
            case str():
                path.write_text(content, encoding="utf-8")
            case _:
                path.write_text(json.dumps(content, indent=2) + "\n")


def write_folder(
    target: Path,
    ranks: Group,
    local_shards: Shards,
    files: Files,
    write_index: Callable[[Path, dict[str, str]], None] | None = None,
) -> None:
    """Fills a hidden folder and renames it, so that `target` appears whole or not at all. All ranks must call it.

    Every rank writes its own shards. The first adds `files`, and calls `write_index` with each shard's SHA-256.
    """
    hidden = partial_path(target)

    @writing(target)
    def prepare() -> None:
        shutil.rmtree(hidden, ignore_errors=True)
        hidden.mkdir(parents=True)

    @writing(target)
    def write_shards() -> dict[str, str]:
        return {name: write_tensors(hidden / name, tensors) for name, tensors in local_shards.items()}

    @writing(target)
    def finish() -> None:
        write_files(hidden, files)
        if write_index is not None:
            write_index(hidden, dict(ChainMap(*digests_by_rank)))
        publish(target)

    try:
        # The ranks meet after each phase, and one rank's failure stops them all.
        on_main_rank(ranks, prepare)
        digests_by_rank = gather_objects(on_every_rank(ranks, write_shards), ranks)
        on_main_rank(ranks, finish)
    finally:
        if ranks.index == 0:
            shutil.rmtree(hidden, ignore_errors=True)


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir() and path.name != LISTING_NAME)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _check_replaceable(target: Path, call: str, in_use: Sequence[Path]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise UserError(f"{target} is a file. Give {call} a folder")
    if any(folder.resolve().is_relative_to(target) for folder in in_use) or Path.cwd().is_relative_to(target):
        raise UserError(f"{target} is in use, as a model's folder or the working one. Give {call} another")
    listing = read_json(target / LISTING_NAME) if (target / LISTING_NAME).is_file() else {}
    if others := sorted(set(_files_in(target)) - set(listing.get(call, []))):
        raise UserError(f"{target} holds {others[0]}, which no earlier {call} wrote. Give another folder, or move that")


@contextmanager
def replacing(target: Path, call: str, in_use: Sequence[Path], ranks: Group) -> Iterator[Path]:
    """Yields the path at which to write a new folder, and afterwards puts that in the place of `target`.

    `target` may only hold what an earlier `call` wrote, and must not be `in_use`. All ranks must enter together.
    """
    target = target.resolve()
    new = target.with_name(f".{target.name}.new")
    old = target.with_name(f".{target.name}.old")

    def prepare() -> None:
        _check_replaceable(target, call, in_use)
        shutil.rmtree(new, ignore_errors=True)

    def swap() -> None:
        write_json(new / LISTING_NAME, {call: _files_in(new)})
        with writing(target):
            if target.exists():
                shutil.rmtree(old, ignore_errors=True)
                target.rename(old)  # it is removed only once the new one has its name
            new.rename(target)
            shutil.rmtree(old, ignore_errors=True)

    on_main_rank(ranks, prepare)
    yield new
    on_main_rank(ranks, swap)
