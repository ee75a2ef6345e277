"""Keeps values as they were typed.

YAML guesses a scalar's type from its looks: `1.10` is 1.1, `no` is false, `010` is 8 and `12:30` is 750. The schema
knows better. So YAML is read twice, once with its guesses and once as text, and each key takes what it needs.
"""

import re
from dataclasses import fields, is_dataclass
from enum import Enum, auto
from typing import Any, get_args

import yaml

from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.settings import as_single_teachers_key, setting_of


class ValueKind(Enum):
    """What a key's value is, or each item of its list."""

    TEXT = auto()
    TEXT_OR_MORE = auto()  # text, or else a list or a section: a split is a path, a source or a list of those
    ID_OR_TEXT = auto()
    CELL = auto()  # a value that a column is compared with
    ANYTHING = auto()  # the schema does not say, as for a chat template's variables
    NO_TEXT = auto()  # a number, a switch or a section


TEXT_TYPES = (str, str | None)
# By name, the keys whose type says too little.
UNTYPED_KEYS = {
    "targets": ValueKind.TEXT_OR_MORE,
    "filter": ValueKind.TEXT_OR_MORE,
    "stop_tokens": ValueKind.ID_OR_TEXT,
}
# By name, the keys that hold the keys of another section.
HOLDS_KEYS_OF = {"overrides": Config, "shots_from": SourceConfig}
ZERO_PADDED = re.compile(r"[-+]?0\d+")
SWITCH_WORDS = ("true", "false", "yes", "no")  # a filter matches these as text and as booleans alike


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that guesses no types. It knows only `<<`, which merges mappings."""


_TextLoader.yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}
_TextLoader.add_multi_constructor("", lambda loader, tag, node: None)  # a value with a tag of its own was no guess


def value_kind(key: str, section: Any = Config) -> ValueKind:
    """Returns the kind of value of a dotted key, which has no list indices. Unknown keys are refused elsewhere."""
    name, _, rest = as_single_teachers_key(key).partition(".")
    key_field = next((candidate for candidate in fields(section) if candidate.name == name), None)
    if key_field is None:
        return ValueKind.TEXT if key == "base" else ValueKind.NO_TEXT
    if is_dataclass(key_field.type):
        return value_kind(rest, key_field.type)

    entry = setting_of(key_field).entry
    item_type = next(iter(get_args(key_field.type)), None)
    if rest:
        inner = entry or HOLDS_KEYS_OF.get(name) or item_type
        return value_kind(rest, inner) if is_dataclass(inner) else _free_key_kind(name, rest)
    if key_field.type in TEXT_TYPES:
        return ValueKind.TEXT
    if entry is not None or key_field.type == list[str]:
        return ValueKind.TEXT_OR_MORE
    return UNTYPED_KEYS.get(name, ValueKind.NO_TEXT)


def _free_key_kind(parent: str, name: str) -> ValueKind:
    if parent == "filter":
        return ValueKind.CELL
    if parent == "options":
        return ValueKind.TEXT if name == "symbols" else ValueKind.NO_TEXT
    return ValueKind.NO_TEXT if parent == "config" else ValueKind.ANYTHING  # `model.config` holds sizes


def restore_spelling(value: Any, text: str, key: str = "") -> Any:
    """Returns the value of `key`, which was parsed from the YAML `text`, with YAML's wrong guesses undone."""
    return _as_typed(value, yaml.load(text, _TextLoader), key)


def _as_typed(value: Any, spelling: Any, key: str) -> Any:
    """Walks `value` beside `spelling`, which is the same tree with its scalars as text."""
    if isinstance(value, list) and isinstance(spelling, list):
        return [_as_typed(item, spelled, key) for item, spelled in zip(value, spelling, strict=True)]
    if isinstance(value, dict) and isinstance(spelling, dict) and len(value) == len(spelling):
        # Names are text too: YAML takes a column called `no` for false. Only a mapping that the schema says nothing of
        # keeps its numbers, such as a table of labels for a template.
        keeps_names = value_kind(key) is ValueKind.ANYTHING
        misread_names = (name for name in spelling if name not in value)
        tree = {}
        for guess, item in value.items():
            name = guess if isinstance(guess, str) else next(misread_names)
            tree[guess if keeps_names else name] = _as_typed(item, spelling[name], f"{key}.{name}" if key else name)
        return tree
    if isinstance(value, bool | int | float) and isinstance(spelling, str):
        return _scalar_as_typed(value, spelling, value_kind(key))
    return value


def _scalar_as_typed(guess: bool | int | float, spelling: str, kind: ValueKind) -> Any:
    is_switch = isinstance(guess, bool)
    is_faithful = str(guess) == spelling  # nothing of the spelling was lost
    if kind is ValueKind.NO_TEXT:
        return int(spelling) if ZERO_PADDED.fullmatch(spelling) else guess  # decimal, where YAML reads octal
    if kind is ValueKind.ID_OR_TEXT:
        is_right = type(guess) is int and is_faithful
    elif kind is ValueKind.CELL:
        is_right = spelling.lower() in SWITCH_WORDS if is_switch else is_faithful
    elif kind is ValueKind.ANYTHING:
        is_right = is_switch or not (":" in spelling or ZERO_PADDED.fullmatch(spelling))
    else:
        is_right = False
    return guess if is_right else spelling
