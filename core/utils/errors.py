"""Errors that a user can act on. Commands print them without a traceback."""

import errno
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.init import without_timeout
from stillhouse.parallel.mesh import Group

T = TypeVar("T")

_AGAIN = "then run the same command again"
OS_ERROR_CURES = {
    errno.ENOSPC: f"Make free space there, {_AGAIN}",
    errno.EDQUOT: f"Make room within your quota there, {_AGAIN}",
    errno.EFBIG: "Raise the limit on a file's size (`ulimit -f`), or choose a file system that takes larger files",
    errno.EACCES: f"Check the permissions there, {_AGAIN}",
    errno.EPERM: f"Check the permissions there, {_AGAIN}",
    errno.EROFS: "Choose a place that can be written to",
    errno.ENOENT: "Check the path, that nothing removes the folder meanwhile, and that every node sees it",
    errno.ENOTDIR: "A part of the path is a file: move it, or choose another path",
    errno.EEXIST: "Something else has that name: move it, or choose another path",
    errno.ENOTEMPTY: "Something else has that name: move it, or choose another path",
    errno.EISDIR: "A folder has that name: move it, or choose another path",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.ELOOP: "Check the links in the path",
    errno.EMFILE: f"Raise the limit on open files (`ulimit -n`), {_AGAIN}",
    errno.ENFILE: f"The machine has too many files open: close other programs, {_AGAIN}",
    errno.ENOMEM: f"The machine is out of memory: free some, {_AGAIN}",
    errno.EIO: f"The disk or its connection has failed: check it, {_AGAIN}",
    errno.ESTALE: f"The network file system has lost the file: check the mount, {_AGAIN}",
    errno.ENOLCK: "This file system has no locks: choose a place on another",
    errno.ENOSYS: "This file system lacks that operation: choose a place on another",
    errno.EOPNOTSUPP: "This file system lacks that operation: choose a place on another",
}


class UserError(Exception):
    """A mistake in the input or the environment. The message names the cause and the cure."""

    exit_status = 2


class DivergedError(UserError):
    """Training produced non-finite steps and was stopped."""

    exit_status = 1


class StalledError(UserError):
    """The other side of an asynchronous run has gone."""

    exit_status = 1


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in a `UserError`."""
    return str(error).strip().split("\n")[0] or type(error).__name__


def describe_os_error(error: OSError, named: object = None) -> str:
    """The system's own words, and the cure that fits them. `named` is a path that the message has given already."""
    cause = error.strerror or first_line(error)
    if error.filename is not None and str(error.filename) != str(named):
        cause += f" ({error.filename})"
    cure = OS_ERROR_CURES.get(error.errno or 0, f"Remove that cause, {_AGAIN}")
    return f"{cause}. {cure}"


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
    results = gather_objects(local_result, group)
    return cast(T, results[0])
