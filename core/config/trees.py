"""Works on a configuration as a tree of plain dicts and lists, which is how files and trackers hold it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.user_code import OBJECT_PLACE, Function, name_function

# The keys that name functions, themselves or in the `name` of their entries.
FUNCTION_KEYS = (
    "loss.terms",
    "rollout.rewards",
    "rollout.tools",
    "rollout.environment",
    "eval.metrics",
    "train.callbacks",
    "optim.name",
    "optim.groups.name",
    "model.family",
    "teacher.family",
)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested sections as dotted keys. An empty section stays, as a value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def is_within(key: str, sections: Iterable[str]) -> bool:
    """Returns whether the dotted `key` is one of `sections`, or lies under one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _replace_text(value: Any, pattern: re.Pattern[str], replacement: str) -> Any:
    if isinstance(value, dict):
        return {name: _replace_text(item, pattern, replacement) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_text(item, pattern, replacement) for item in value]
    return pattern.sub(replacement, value) if isinstance(value, str) else value


def escaped(value: Any) -> Any:
    """Returns a copy of `value` in which no literal `${` would be read back as an interpolation."""
    return _replace_text(value, re.compile(r"(\\*)\$\{"), r"\1\1\\${")  # backslashes before it are escaped too


def as_plain_data(value: Any, key: str = "", neighbors: dict[str, Function] | None = None) -> Any:
    """Returns a config, or the value of the dotted `key`, with the types that a file gives. Callables get names."""
    if callable(value):
        if not f".{key}".endswith(tuple(f".{each}{entry}" for each in FUNCTION_KEYS for entry in ("", ".name"))):
            raise UserError(f"{key} cannot be a function. Only these keys take one: {', '.join(FUNCTION_KEYS)}")
        return name_function(value, {} if neighbors is None else neighbors)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **as_plain_data(vars(value), key, neighbors))
    if isinstance(value, Mapping):
        return {name: as_plain_data(item, f"{key}.{name}".lstrip("."), neighbors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        in_list: dict[str, Function] = {}
        return [as_plain_data(item, key, in_list) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def without_object_places(value: Any) -> Any:
    """Returns `value` with each callable known by its short name alone, since a script's lines may move."""
    return _replace_text(value, OBJECT_PLACE, "<object>")
