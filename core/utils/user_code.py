"""Finds the functions that a config names: rewards, loss terms and callbacks.

A config is not code, so it must not be able to point the data at a function such as `subprocess.getoutput`. Python's
own functions are therefore never accepted, and only a function that was written as a reward is given columns.
"""

import functools
import importlib
import inspect
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.user_files import load_file, origin_of, search_last, was_loaded

CALLBACKS_KEY = "train.callbacks"
Author = Literal["python", "library", "user"]

_requests: defaultdict[Path, set[tuple[str, str]]] = defaultdict(
    set
)  # the keys and functions that each file has served


def short_name(name: str) -> str:
    """`focal` for `my.py:focal`."""
    return name.rpartition(":")[2]


def import_function(name: str, key: str) -> Callable[..., Any]:
    """`name` is `FILE.py:function` or `package.module:function`. `key` is the config key that gave it."""
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(f"{key}: {name} names no function. Write file.py:function or package.module:function")
    search_last(Path.cwd())  # as under `python -m`, which is how torchrun starts a command
    refusal = UserError(
        f"{key}: {name} is a part of Python, and a config may not run that. Name a function that was written for this"
    )
    if _author_of_place(place) == "python":  # before the import, which may itself do something
        raise refusal
    try:
        # Not `vars`: a lazy module, such as TRL's, imports a name only when it is asked for it.
        function = getattr(_import(place, attribute, key), attribute, None)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: cannot import {place}: {describe_exception(error)}") from error
    if not callable(function):
        raise UserError(f"{key}: {place} has no function {attribute}")
    if _author_of_function(function) == "python":
        raise refusal
    try:
        _parameters(function)
    except (TypeError, ValueError):
        raise UserError(
            f"{key}: {name} does not say which arguments it takes. Call it from your own function"
        ) from None
    return function


def _import(place: str, attribute: str, key: str) -> ModuleType:
    beside = Path(f"{place}.py")
    if place.endswith(".py"):
        path = Path(place).expanduser().resolve()
    elif was_loaded(sys.modules.get(place)) and beside.exists():  # the name may be that of another folder's file
        path = beside.resolve()
    else:
        return importlib.import_module(place)
    # A callback's variables start afresh with each stage and run. A request that comes again marks the next one.
    requests = _requests[path]
    again = (key, attribute) in requests and any(earlier_key == CALLBACKS_KEY for earlier_key, _ in requests)
    if again:
        requests.clear()
    requests.add((key, attribute))
    return load_file(path, again)


def is_from_a_library(name: str, function: Callable[..., Any]) -> bool:
    """Whether an installed package made the function that the config calls `name`, and not the user's own code."""
    return "library" in (_author_of_place(name.rpartition(":")[0]), _author_of_function(function))


def _author_of_function(function: Callable[..., Any]) -> Author:
    """A file that only imports a function is not its author. One that has a factory or a class make it is."""
    while isinstance(function, functools.partial):
        function = function.func
    is_made = "<locals>" in getattr(function, "__qualname__", "<locals>")
    is_users_method = inspect.ismethod(function) and _author_of_place(type(function.__self__).__module__) == "user"
    if is_made or is_users_method:
        return "user"
    module = getattr(function, "__module__", None)
    return _author_of_place(module or ("builtins" if inspect.isbuiltin(function) else "__main__"))


def _author_of_place(place: str) -> Author:
    """`place` is a file or a module. Nothing is imported."""
    package = place.partition(".")[0]
    if place.endswith(".py"):
        path: Path | None = Path(place).expanduser().resolve()
    elif package == "stillhouse":
        return "library"
    elif package in ("", "__main__"):
        return "user"
    else:
        path = origin_of(place if place in sys.modules else package)
    if path is None:  # built into the interpreter, or a folder without `__init__.py`
        return "python" if package in sys.stdlib_module_names else "user"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "python" if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) else "user"


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


class _Parameters(NamedTuple):
    named: list[str]
    required: list[str]
    takes_any: bool  # it has `**kwargs`


def _parameters(function: Callable[..., Any], follow_wrapped: bool = False) -> _Parameters:
    parameters = inspect.signature(function, follow_wrapped=follow_wrapped or _is_opaque(function)).parameters.values()
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    return _Parameters(
        named=[item.name for item in named],
        required=[item.name for item in named if item.default is item.empty],
        takes_any=any(item.kind is item.VAR_KEYWORD for item in parameters),
    )


def _is_opaque(function: Callable[..., Any]) -> bool:
    """A wrapper that is written in C, such as `functools.cache`, has only the signature of what it wraps."""
    try:
        inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return True
    return False


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """Under `functools.wraps` the wrapper's, since that may itself supply what the function inside needs."""
    return _parameters(function).required


def named_arguments(function: Callable[..., Any]) -> list[str]:
    """With those of a wrapped function, if its wrapper can pass them on."""
    outer = _parameters(function)
    inner = _parameters(function, follow_wrapped=True).named if outer.takes_any else []
    return list(dict.fromkeys(outer.named + inner))


def takes_any_argument(function: Callable[..., Any]) -> bool:
    return _parameters(function).takes_any


def accepted_arguments(function: Callable[..., Any], offered: Collection[str]) -> list[str]:
    """Those of `offered` that the function names, or all of them if it takes `**kwargs`."""
    outer = _parameters(function)
    inner = _parameters(function, follow_wrapped=True)
    # A wrapper either hands its `**kwargs` to the function inside, or adapts a function of quite another form.
    only_passes_on = set(outer.required) <= set(inner.named) and set(inner.required) <= set(offered)
    if outer.takes_any and (inner.takes_any or not only_passes_on):
        return list(offered)
    return [name for name in named_arguments(function) if name in offered]
