"""Hugging Face's names: patterns over weight names, for freezing and optimizer groups, and the ids of the Hub."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from stillhouse.core.utils.errors import UserError

REGEX_CHARACTERS = frozenset("\\^$|()+")  # a pattern with any of these is a regular expression, and else a glob


def _matches(pattern: str, name: str) -> bool:
    if REGEX_CHARACTERS.intersection(pattern):
        return re.search(pattern, name) is not None
    # Whole dotted parts only, so that `layers.1` does not catch `layers.10`.
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def matching_names(pattern: str, names: Sequence[str], aliases: Mapping[str, str], key: str) -> set[str]:
    """Returns the `names` that the pattern of the config key `key` selects. Selecting none is an error.

    `aliases` maps a weight's other names, such as that of a tied head, to its name in `names`.
    """
    try:
        found = {aliases.get(name, name) for name in (*names, *aliases) if _matches(pattern, name)}
    except re.error as error:
        raise UserError(f"{key}: {pattern!r} is not a valid regular expression ({error})") from None
    if not found:
        # One layer stands for all.
        kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names)
        raise UserError(f"{key}: {pattern!r} matches no weight. The names are: {', '.join(kinds)}")
    return found


def is_hub_id(name: str) -> bool:
    """Returns whether `name` can be a repository on the Hugging Face Hub, such as `org/model`, and is no local path."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not Path(name).exists()
