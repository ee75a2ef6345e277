"""Reads the fragments that a configuration is merged from, and holds each to the schema's structure.

A fragment is a YAML file, a `key=value` override or a dotted setting. OmegaConf would refuse most mistakes of structure
too, but without the file's line or the nearest valid key, and it does not look inside sources, rewards and loss terms.
"""

import difflib
import re
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import as_list, setting_of, walk_keys
from stillhouse.core.config.spelling import TEXT_TYPES, ValueKind, restore_spelling, value_kind
from stillhouse.core.config.trees import as_plain_data, escaped
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import read_text

BUNDLED = Path(__file__).parents[2] / "configs"  # beside core/, in a checkout and when installed
# OmegaConf lets PyYAML's errors through, and asserts that a document is a mapping or a list.
PARSE_ERRORS = (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError, RecursionError)
QUOTE_IT = "Put quotes around text that has brackets, braces, a colon or a #"
ESCAPE_IT = "Write \\${ for a literal ${"
# What pasted text brings along. YAML's own message about each names another cause, or another line.
PASTED = {
    re.compile(r"^ *(\xa0|[\w.]+:\xa0)", re.MULTILINE): "(a no-break space). Replace it with a plain space",
    re.compile(r"^```", re.MULTILINE): "(a Markdown fence). Remove that line",
}
LIKELY_TYPO = 0.75  # the similarity, by difflib, from which a key counts as a misspelling of another

# The forms of an override's value that are YAML's.
NULLS = ("", "~", "null", "Null", "NULL")
QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""", re.DOTALL)
BLOCK_SCALAR = re.compile(r"[|>][-+]?\n ")
BRACKETED = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
BLOCK_COLLECTION = re.compile(r"\s*(-|\w[\w -]*:)\s")
ONE_WORD = re.compile(r"[-+]?[\w.][\w.+-]*")


@dataclass(frozen=True)
class Fragment:
    """Some keys of a configuration, and where they came from."""

    origin: str  # for messages: a file's path, `override optim.lr=1`, `stage warm-up`, …
    tree: dict[str, Any]  # nested sections, with interpolations still unresolved
    file_text: str = ""

    def locate(self, key: str) -> str:
        """Returns `file:line` for a dotted key, as far down as it can be followed, or else the origin alone."""
        if not self.file_text:
            return self.origin
        node = yaml.compose(self.file_text, yaml.SafeLoader)
        line = 1
        for name in re.sub(r"\[\d+\]", "", key).split("."):
            for name_node, value_node in _key_value_nodes(node):
                if name_node.value == name:
                    node = value_node
                    line = name_node.start_mark.line + 1
                    break
        return f"{self.origin}:{line}"


def _key_value_nodes(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    """Returns the pairs of a YAML mapping, or of every mapping in a YAML list."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [pair for item in items if isinstance(item, yaml.MappingNode) for pair in item.value]


def file_fragments(name: str, folder: Path = Path(), included_by: tuple[Path, ...] = ()) -> list[Fragment]:
    """Returns the fragments of a file or a bundled recipe: first those of its `base:` files, then its own."""
    path = _find_file(name, folder)
    if path.resolve() in included_by:
        raise UserError(f"{path} builds on itself through base:. Remove the loop")
    text = read_text(path)
    tree = _parse_file(path, text)

    fragments = []
    for base in as_list(tree.pop("base", None) or []):
        fragments += file_fragments(str(base), path.parent, (*included_by, path.resolve()))
    return [*fragments, Fragment(str(path), tree, text)]


def _find_file(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    recipes = {recipe.stem: recipe for recipe in sorted(BUNDLED.glob("*.yaml"))}
    if name in recipes:
        return recipes[name]
    raise UserError(f"{path} is neither a file nor a bundled recipe ({', '.join(recipes)})")


def _parse_file(path: Path, text: str) -> dict[Any, Any]:
    try:
        tree = restore_spelling(OmegaConf.to_container(OmegaConf.create(text)), text)
    except PARSE_ERRORS as error:
        origin = str(path)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            origin += f":{error.problem_mark.line + 1}"
            if text[error.problem_mark.index :].startswith("\t"):
                raise UserError(f"{origin}: not valid YAML (a tab). Indent with spaces") from None
            lines_read = "\n".join(text.split("\n")[: error.problem_mark.line + 1])
            for pattern, advice in PASTED.items():
                if found := pattern.search(lines_read):
                    line = text.count("\n", 0, found.start()) + 1
                    raise UserError(f"{path}:{line}: not valid YAML {advice}") from None
        raise _parse_error(origin, error) from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as model: and data:, not a list")
    return tree


def override_fragment(override: str) -> Fragment:
    """Returns the fragment of one `key=value` argument."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override. Write key=value, such as optim.lr=1e-4")
    origin = f"override {override}"
    if text == MISSING:  # merging would pass over it
        raise UserError(f"{origin}: {MISSING} stands for a value that is still missing. Give the value, or null")
    try:
        names = _names_in(key)
        value = _override_value(".".join(names), text)
    except PARSE_ERRORS as error:
        raise _parse_error(origin, error) from None
    return Fragment(origin, _nested(names, value))


def _nested(names: list[str], value: Any) -> dict[str, Any]:
    """Returns `{"a": {"b": value}}` for the names `a` and `b`."""
    first, *rest = names
    return {first: _nested(rest, value) if rest else value}


def _names_in(key: str) -> list[str]:
    """Returns the parts of a dotted key, by OmegaConf's rules, under which `data.filter[a.b]` has three."""
    tree: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}=null"]))
    names = []
    while isinstance(tree, dict):
        ((name, tree),) = tree.items()
        names.append(str(name))
    return names


def _override_value(key: str, text: str) -> Any:
    """Parses a value. The shell has said where it ends, so text needs no quotes, and a `#` starts no comment."""
    kind = value_kind(key)
    if kind is not ValueKind.NO_TEXT and not _is_meant_as_yaml(text, kind):
        return text
    tree: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return restore_spelling(tree["value"], text, key)


def _is_meant_as_yaml(text: str, kind: ValueKind) -> bool:
    if text in NULLS or QUOTED.fullmatch(text) or BLOCK_SCALAR.match(text):
        return True
    if kind is ValueKind.TEXT:
        return False
    if BRACKETED.fullmatch(text):
        return True
    if kind in (ValueKind.CELL, ValueKind.ANYTHING):
        return ONE_WORD.fullmatch(text) is not None  # which may be a number or a switch
    return BLOCK_COLLECTION.match(text) is not None


def _parse_error(origin: str, error: Exception) -> UserError:
    if isinstance(error, yaml.MarkedYAMLError):
        return UserError(f"{origin}: not valid YAML ({error.problem}). {QUOTE_IT}")
    fix = f". {ESCAPE_IT}" if isinstance(error, GrammarParseError) else ""
    return UserError(f"{origin}: not a valid configuration ({first_line(error)}){fix}")


def dotted_fragments(settings: dict[str, Any], origin: str) -> list[Fragment]:
    """Returns a fragment for each dotted key. The values are neither parsed nor interpolated."""
    values = {key: escaped(as_plain_data(value, key)) for key, value in settings.items()}
    return [Fragment(origin, _nested(key.split("."), value)) for key, value in values.items()]


def check_structure(fragment: Fragment) -> None:
    """Refuses unknown keys and wrong nesting. Drops from `fragment.tree` the sections that were left empty."""
    _check_value(fragment, "", fragment.tree, Config)


def _check_value(fragment: Fragment, key: str, value: Any, expected: Any) -> None:
    """Checks a value against `expected`, the type that the schema gives to the dotted `key`."""
    if expected is Any:
        return
    container = dict if is_dataclass(expected) else get_origin(expected)
    if container not in (dict, list):
        if isinstance(value, dict | list):
            fix = f". {QUOTE_IT}" if expected in TEXT_TYPES else ""
            raise UserError(f"{fragment.locate(key)}: {key} must be a single value, not {value!r}{fix}")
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
            raise UserError(f"{fragment.locate(key)}: unknown key {key}. {_fix_for(str(name), list(known), prefix)}")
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


def _fix_for(unknown: str, section_names: list[str], prefix: str) -> str:
    if "." in unknown:
        return "In a file, nest it under its section"
    unknown = unknown.lower()
    if not difflib.get_close_matches(unknown, section_names, n=1, cutoff=LIKELY_TYPO):
        for key in walk_keys(Config()):  # it may be the very name of another section's key, or of a subsection
            names = key.dotted.split(".")
            if unknown in names:
                return f"Did you mean {'.'.join(names[: names.index(unknown) + 1])}?"
    (closest,) = difflib.get_close_matches(unknown, section_names, n=1, cutoff=0)
    return f"Did you mean {prefix}{closest}?"
