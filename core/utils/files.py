"""Reading the text files that people edit, writing files that survive a crash, and locking them against other runs."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import filelock

from stillhouse.core.utils.errors import UserError, describe_os_error, on_main_rank
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh


def unicode_encoding(start: bytes) -> str:
    """Returns the encoding that a file's byte-order mark names, or else UTF-8. Windows tools write such marks."""
    return json.detect_encoding(start[:3])  # the mark alone; from a fourth byte on, it would also guess


def read_text(path: Path) -> str:
    """Returns a small text file's content, with Unix line endings."""
    try:
        content = path.read_bytes()
        return content.decode(unicode_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this line is not UTF-8. Save the file as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON ({error.msg}). Repair or replace the file") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Repair or replace the file")
    return value


@contextmanager
def writing(what: Path | str) -> Iterator[None]:
    """Turns the system's refusal of a write, within the block, into a `UserError` about `what`."""
    try:
        yield
    except BrokenPipeError:
        raise  # of the console or of a worker, and no fault of the file's
    except OSError as error:
        raise UserError(f"Cannot write {what}: {describe_os_error(error, named=what)}") from error


def flush_to_disk(path: Path) -> None:
    """Calls `fsync` on a file, or on a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # some file systems have no such call
            raise
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Returns the hidden place where `path` is put together before `publish` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Renames the partial file or folder to `path`, which then is whole even after a power cut."""
    partial = partial_path(path)
    if partial.is_dir():
        for member in partial.rglob("*"):
            flush_to_disk(member)
    flush_to_disk(partial)
    partial.replace(path)
    flush_to_disk(path.parent)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Writes a file atomically: a reader finds the old content or the new, never a part."""
    with writing(path):
        with partial_path(path).open("w", encoding="utf-8") as file:
            file.writelines(lines)
        publish(path)


def write_text(path: Path, text: str) -> None:
    write_lines(path, [text])


def check_writable(path: Path) -> None:
    """Makes the folder that `path` will be in, and refuses one that cannot be written, before work that takes long."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def remove_folder(path: Path) -> None:
    """Deletes a folder, if it is there. It is renamed first, so that a kill leaves no half under its name."""
    doomed = partial_path(path)
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        path.rename(doomed)
        shutil.rmtree(doomed)


@contextmanager
def _claim(lock_path: Path, path: Path, ranks: Group, key: str) -> Iterator[None]:
    """Takes the lock on the first rank, which holds it until the block or its process ends, however that ends."""
    with ExitStack() as stack:

        def lock() -> None:
            with writing(path):
                lock_path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(lock_path, timeout=0))
                except filelock.Timeout:
                    # Where a file system has no `flock`, the lock of a run that was killed on another machine stays.
                    raise UserError(
                        f"Another run is writing to {path}. Stop it, or choose another {key}. "
                        f"If no machine runs one, remove {lock_path}"
                    ) from None

        on_main_rank(ranks, lock)
        yield


def claim_folder(path: Path, mesh: Mesh, key: str) -> AbstractContextManager[None]:
    """Keeps other runs out of the folder that the setting `key` chose, and creates it. All ranks must call this."""
    return _claim(path / ".lock", path, mesh.host, key)


@contextmanager
def claim_file(path: Path, ranks: Group, key: str) -> Iterator[None]:
    """Keeps other runs from the file that the setting `key` chose, and creates it. All `ranks` must call this."""

    def create() -> None:
        with writing(path):
            path.open("a").close()

    target = Path(os.path.realpath(path))  # so that a link to the file meets the same lock
    with _claim(target.parent / f".{target.name}.lock", path, ranks, key):
        on_main_rank(ranks, create)
        yield
