"""Holds a fragment to the schema's structure: known keys, and a section, a list or one value where each belongs.

OmegaConf would refuse most of these mistakes too, but without the file's line or the nearest valid key, and it does not
look inside sources, rewards and loss terms.
"""

import difflib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, get_args, get_origin

from stillhouse.core.config.fragments import QUOTE_IT, Fragment
from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import as_list, setting_of
from stillhouse.core.config.spelling import TEXT_TYPES
from stillhouse.core.utils.errors import UserError

LIKELY_TYPO = 0.75  # the similarity, by difflib, from which a key counts as a misspelling of another


def check_structure(fragment: Fragment) -> None:
    """Refuses unknown keys and wrong nesting. Drops from `fragment.tree` the sections that were left empty."""
    _check_value(fragment, "", fragment.tree, Config)


def _check_value(fragment: Fragment, key: str, value: Any, expected: Any) -> None:
    """`expected` is the type that the schema gives to the dotted `key`."""
    if expected is Any:
        return
    container = dict if is_dataclass(expected) else get_origin(expected)
    if container not in (dict, list):
        if isinstance(value, dict | list):
            cure = f". {QUOTE_IT}" if expected in TEXT_TYPES else ""
            raise UserError(f"{fragment.locate(key)}: {key} must be a single value, not {value!r}{cure}")
        return
    if isinstance(value, str) and value.startswith("${"):  # an interpolation, known only after the merge
        return
    if not isinstance(value, container):
        wanted = "a list, such as [a, b]" if container is list else "a section of keys"
        raise UserError(f"{fragment.locate(key)}: {key} must be {wanted}, not {value!r}")

    if container is list:
        (item_type,) = get_args(expected)
        for item in value:
            _check_value(fragment, key, item, item_type)
    elif is_dataclass(expected):
        _check_section(fragment, f"{key}." if key else "", value, expected)
    elif is_dataclass(get_args(expected)[1]):  # sections under names of the user's choice
        for name, section in value.items():
            _check_value(fragment, f"{key}.{name}", section, get_args(expected)[1])


def _check_section(fragment: Fragment, prefix: str, tree: dict[Any, Any], section: Any) -> None:
    known = {key_field.name: key_field for key_field in fields(section)}
    for name, value in list(tree.items()):
        key = f"{prefix}{name}"
        if name not in known:
            raise UserError(f"{fragment.locate(key)}: unknown key {key}. {_cure(str(name), list(known), prefix)}")
        expected = known[name].type
        is_section = is_dataclass(expected)
        if is_section and value is None:  # a heading with nothing under it
            del tree[name]
            continue
        _check_value(fragment, key, value, expected)

        entry_type = None if is_section else setting_of(known[name]).entry
        if entry_type is not None:
            for entry in as_list(value):
                _check_value(fragment, key, entry, entry_type if isinstance(entry, dict) else str)


def _cure(unknown: str, section_names: list[str], prefix: str) -> str:
    if "." in unknown:
        return "In a file, nest it under its section"
    return f"Did you mean {_nearest_key(unknown.lower(), section_names, prefix)}?"


def _nearest_key(unknown: str, section_names: list[str], prefix: str) -> str:
    """The section's closest key. But if none is close and another section has that very name, the latter."""
    if not difflib.get_close_matches(unknown, section_names, n=1, cutoff=LIKELY_TYPO):
        for key in _keys_and_sections(Config):
            if key.rpartition(".")[2] == unknown:
                return key
    (closest,) = difflib.get_close_matches(unknown, section_names, n=1, cutoff=0)
    return prefix + closest


def _keys_and_sections(section: Any, prefix: str = "") -> Iterator[str]:
    for key_field in fields(section):
        yield prefix + key_field.name
        if is_dataclass(key_field.type):
            yield from _keys_and_sections(key_field.type, f"{prefix}{key_field.name}.")
