"""Patterns over Hugging Face weight names, for freezing and optimizer groups."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from stillhouse.core.errors import UserError


def _matches(pattern: str, name: str) -> bool:
    if any(char in pattern for char in "\\^$|()+"):
        return re.search(pattern, name) is not None
    # Whole dotted parts only, so that `layers.1` does not catch `layers.10`.
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def matching_names(pattern: str, names: Sequence[str], aliases: Mapping[str, str], key: str) -> set[str]:
    """The names that `pattern` selects, directly or through an alias. Selecting none is an error."""
    try:
        found = {aliases.get(name, name) for name in (*names, *aliases) if _matches(pattern, name)}
    except re.error as error:
        raise UserError(f"{key}: {pattern!r} is not a valid regular expression ({error})") from None
    if not found:
        kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names)
        raise UserError(f"{key}: {pattern!r} matches no weight. The names are: {', '.join(kinds)}")
    return found
