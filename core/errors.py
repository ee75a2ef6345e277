"""Errors that a user can act on. Commands print them without a traceback."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Group

T = TypeVar("T")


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
    return str(error).strip().split("\n")[0] or type(error).__name__


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {package}: run `pip install {package}`") from error


def on_every_rank(group: Group, work: Callable[[], T]) -> T:
    """Runs `work`. If it raises a `UserError` on any rank, all ranks raise it, so none is left waiting."""
    try:
        result = work()
    except UserError as error:
        gather_objects(error, group)
        raise
    for elsewhere in gather_objects(cast(UserError | None, None), group):
        if elsewhere is not None:
            raise elsewhere
    return result


def on_main_rank(group: Group, work: Callable[[], T]) -> T:
    """Runs `work` on the first rank alone. All get its result, or its `UserError`."""
    return cast(T, gather_objects(on_every_rank(group, lambda: None if group.index else work()), group)[0])
