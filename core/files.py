"""Reading the text files that people edit, and writing files that survive a crash."""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from stillhouse.core.errors import UserError, on_main_rank
from stillhouse.parallel.mesh import Group


def has_wide_mark(start: bytes) -> bool:
    """Whether a file begins as UTF-16, which Windows tools write."""
    return start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if has_wide_mark(raw) else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this line is not UTF-8. Save the file as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON ({error.msg}). Repair or replace the file") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Repair or replace the file")
    return value


@contextmanager
def writing(what: Path | str) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {what}: {error.strerror or error}. Check the free space and permissions there, "
            "then run the same command again"
        ) from error


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Where `path` is put together before `publish` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Renames the partial file or folder to `path`, which then is whole even after a power cut."""
    partial = partial_path(path)
    for part in (*(partial.rglob("*") if partial.is_dir() else ()), partial):
        flush_to_disk(part)
    partial.replace(path)
    flush_to_disk(path.parent)


def write_text(path: Path, text: str) -> None:
    with writing(path):
        partial_path(path).write_text(text, encoding="utf-8")
        publish(path)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def remove_folder(path: Path) -> None:
    """Takes the name away first, so that a kill cannot leave half a folder under it."""
    shutil.rmtree(partial_path(path), ignore_errors=True)
    shutil.rmtree(path.rename(partial_path(path)))


@contextmanager
def claim_file(path: Path, ranks: Group, what: Path, key: str) -> Iterator[None]:
    """The first rank holds a lock that the system drops when the process ends, however it ends."""
    with ExitStack() as stack:

        def lock() -> None:
            with writing(what):
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(path.open("a"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(f"Another run is writing to {what}. Stop it, or choose another {key}") from None

        on_main_rank(ranks, lock)
        yield
