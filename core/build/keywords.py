"""Turns the keywords of the Python interface into a config, so that both have one schema and the same checks."""

from collections.abc import Collection, Mapping
from typing import Any

from stillhouse.core.config.trees import as_plain_data
from stillhouse.core.utils.errors import UserError

Settings = dict[str, Any]  # by dotted config key


def section_settings(section: str, keys: Any, only: Collection[str] | None = None, user: str = "") -> Settings:
    """Returns a dict of keywords as the keys of `section`. With `only`, those are all that `user` has a use for."""
    if not isinstance(keys, Mapping):
        raise UserError(f"{section} must be a dict of that section's keys, not {keys!r:.60}")
    for key in keys:
        if only is not None and key not in only:
            raise UserError(f"{user} has no use for {section}.{key}. Of {section}, it takes {', '.join(only)}")
    return as_plain_data({f"{section}.{key}": value for key, value in keys.items()})
