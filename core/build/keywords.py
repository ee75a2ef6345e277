"""Turns the keywords of the Python interface into a config, so that both have one schema and the same checks."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from stillhouse.core.utils.errors import UserError

Settings = dict[str, Any]  # by dotted config key


def _as_in_yaml(value: Any) -> Any:
    """Returns `value` with the types that a config file would give."""
    if isinstance(value, Mapping):
        return {key: _as_in_yaml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_yaml(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def section_settings(section: str, keys: Any, only: Collection[str] | None = None, user: str = "") -> Settings:
    """Returns a dict of keywords as the keys of `section`. With `only`, those are all that `user` has a use for."""
    if not isinstance(keys, Mapping):
        raise UserError(f"{section} must be a dict of that section's keys, not {keys!r:.60}")
    for key in keys:
        if only is not None and key not in only:
            raise UserError(f"{user} has no use for {section}.{key}. Of {section}, it takes {', '.join(only)}")
    return {f"{section}.{key}": _as_in_yaml(value) for key, value in keys.items()}
