"""Writes folders that appear whole or not at all, and replaces those that a script has written before."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stillhouse.core.utils.errors import UserError, on_every_rank, on_main_rank
from stillhouse.core.utils.files import partial_path, publish, read_json, write_json, writing
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

# It lists the files that were written. It is not `*.json`, which a conversion would carry along to other weights.
LISTING_NAME = ".written-by-engine"

# Small files, by their path within a folder. Each is bytes, text, the `Path` of a file to copy, or an object for JSON.
Files = Mapping[str, Any]
T = TypeVar("T")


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


def build_folder(
    target: Path, ranks: Group, fill: Callable[[Path], T], finish: Callable[[Path, list[T]], None]
) -> None:
    """Builds a hidden folder and renames it, so that `target` appears whole or not at all.

    Every rank calls `fill` on it. The first then calls `finish`, with what each rank's `fill` returned.
    """
    hidden = partial_path(target)

    def prepare() -> None:
        with writing(target):
            shutil.rmtree(hidden, ignore_errors=True)
            hidden.mkdir(parents=True)

    def fill_share() -> T:
        with writing(target):
            return fill(hidden)

    def finish_and_publish(results: list[T]) -> None:
        with writing(target):
            finish(hidden, results)
            publish(target)

    try:
        # The ranks meet after each phase, and one rank's failure stops them all.
        on_main_rank(ranks, prepare)
        results = gather_objects(on_every_rank(ranks, fill_share), ranks)
        on_main_rank(ranks, lambda: finish_and_publish(results))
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
