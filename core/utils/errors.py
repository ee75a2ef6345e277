"""Errors that a user can act on, which commands print in one line. Any other error keeps its traceback."""

import errno
import hashlib
import importlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TypeVar, cast

import torch

from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group
from stillhouse.parallel.init import HostnameError, without_timeout
from stillhouse.parallel.mesh import launched_rank, launched_world_size

T = TypeVar("T")

_AGAIN = "then run the same command again"
# The fix for each fault of the machine, which any code may meet.
SYSTEM_FIXES = {
    errno.ENOSPC: f"Make free space there, {_AGAIN}",
    errno.EDQUOT: f"Make room within your quota there, {_AGAIN}",
    errno.EFBIG: "Raise the limit on a file's size (`ulimit -f`), or choose a file system that takes larger files",
    errno.EACCES: f"Check the permissions there, {_AGAIN}",
    errno.EROFS: "Choose a place that can be written to",
    errno.EMFILE: f"Raise the limit on open files (`ulimit -n`), {_AGAIN}",
    errno.ENFILE: f"The machine has too many files open: close other programs, {_AGAIN}",
    errno.ENOMEM: f"The machine is out of memory: free some, {_AGAIN}",
    errno.EIO: f"The disk or its connection has failed: check it, {_AGAIN}",
    errno.ESTALE: f"The network file system has lost the file: check the mount, {_AGAIN}",
    errno.ENOLCK: "This file system has no locks: choose a place on another",
}
# Any other fault is one of a path that the user chose. Anywhere but in a write to such a path, it points to a bug.
PATH_FIX = f"Check the path, what is there already, and that every node sees it, {_AGAIN}"
LESS_MEMORY = (
    "lower train.micro_batch_tokens or model.max_seq_len, or set model.recompute=[layer] or model.lora.rank=16"
)


class UserError(Exception):
    """A mistake in the input or the environment.

    Args:
        message: The cause and the fix, in one line.
    """

    exit_status = 2


class DivergedError(UserError):
    """Training produced non-finite steps and was stopped."""

    exit_status = 1


class StalledError(UserError):
    """The other side of an asynchronous run has gone."""

    exit_status = 1


class MachineError(UserError):
    """The machine ran out of something, or ended a process. The input may be right."""

    exit_status = 1


class ClosedPipeError(MachineError):
    """The reader of the command's output has gone."""

    exit_status = 141  # as a shell reports a program that SIGPIPE ended


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in a `UserError`."""
    return str(error).strip().split("\n")[0] or type(error).__name__


def describe_os_error(error: OSError, named: object = None) -> str:
    """Returns the system's own words, and the fix for them. `named` is a path that the message has given already."""
    cause = error.strerror or first_line(error)
    if error.filename is not None and str(error.filename) != str(named):
        cause += f" ({error.filename})"
    return f"{cause}. {SYSTEM_FIXES.get(error.errno or 0, PATH_FIX)}"


def dead_worker(what: str = "A worker process", fewer: str = "lower data.workers") -> MachineError:
    """Returns the error for a child that ended without a word. `fewer` says how to make them need less memory."""
    return MachineError(
        f"{what} died: it was killed, or it crashed. Run the same command again. If memory is short, {fewer}"
    )


def _is_out_of_host_memory(error: BaseException | None) -> bool:
    # PyTorch has no type for it.
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def as_user_error(error: BaseException) -> UserError | None:
    """Returns `error` as a `UserError` if it is one, or is a fault of the machine. Returns None for any other."""
    rank = f" on rank {launched_rank()}" if launched_world_size() > 1 else ""
    if isinstance(error, MachineError):
        return error
    # Code that catches whatever a user's function raises has blamed that function for a full memory.
    if _is_out_of_host_memory(error) or (isinstance(error, UserError) and _is_out_of_host_memory(error.__cause__)):
        return MachineError(
            f"Out of CPU memory{rank} ({first_line(error)}). Free some, or raise the process's limit. "
            f"If a training step needs too much, {LESS_MEMORY}"
        )
    match error:
        case UserError():
            return error
        case torch.OutOfMemoryError():
            return MachineError(f"Out of GPU memory{rank} ({first_line(error)}). Free some, or {LESS_MEMORY}")
        case BrokenProcessPool():
            return dead_worker()
        case BrokenPipeError():
            return ClosedPipeError("Standard output was closed by its reader (Broken pipe), so the command stopped")
        case OSError() if error.errno in SYSTEM_FIXES:
            return MachineError(describe_os_error(error))
        case HostnameError():
            return MachineError(str(error))
    return None


@contextmanager
def explain_failures() -> Iterator[None]:
    """Raises the machine's faults within the block as `UserError`s, which have the fix."""
    try:
        yield
    except Exception as error:
        failure = as_user_error(error)
        if failure is None or failure is error:
            raise
        raise failure from error


def should_report(failure: UserError, audience: str) -> bool:
    """Returns whether this rank is the first of its node to tell `audience` of the failure, so that it is told once.

    A failure may leave the ranks unable to talk, so they agree through files, in `torchrun`'s folder for this attempt.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # FOLDER/LOCAL_RANK/error.json
    if not error_file or launched_world_size() == 1:
        return True
    gist = re.sub(r"\d+", "", str(failure))  # ranks differ in their numbers and sizes
    digest = hashlib.sha256(gist.encode(errors="replace")).hexdigest()
    try:
        (Path(error_file).parent.parent / f"stillhouse-{audience}-{digest}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    """Imports `module` from the optional dependency `package`. `purpose` says what needs it, if it is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {package}: run `pip install {package}`") from error


def on_every_rank(group: Group, work: Callable[[], T]) -> T:
    """Runs `work`, however long it takes. If it raises a `UserError` on any rank, all ranks raise one."""
    local_error = None
    with without_timeout(group):
        try:
            result = work()
        except UserError as error:
            local_error = error
    for rank_error in [local_error, *gather_objects(local_error, group)]:
        if rank_error is not None:
            raise rank_error
    return result


def on_main_rank(group: Group, work: Callable[[], T]) -> T:
    """Runs `work` on the first rank alone. All get its result, or its `UserError`."""
    local_result = on_every_rank(group, lambda: work() if group.index == 0 else None)
    return cast(T, gather_objects(local_result, group)[0])
