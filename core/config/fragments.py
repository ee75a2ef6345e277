"""Reads the fragments that a configuration is merged from: YAML files, `key=value` overrides and dotted settings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from stillhouse.core.config.settings import as_list
from stillhouse.core.config.spelling import Takes, as_typed, spellings_in, what_key_takes
from stillhouse.core.config.trees import as_plain_data, escaped
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import read_text

BUNDLED = Path(__file__).parents[2] / "configs"  # beside core/, in a checkout and when installed
# OmegaConf lets PyYAML's errors through, and asserts that a document is a mapping or a list.
PARSE_ERRORS = (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError, RecursionError)
QUOTE_IT = "Put quotes around text that has brackets, braces, a colon or a #"
ESCAPE_IT = "Write \\${ for a literal ${"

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
        """`file:line` of a dotted key, as far down as it can be followed. Outside a file, the origin alone."""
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
    """The pairs of a YAML mapping, or of every mapping in a YAML list."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [pair for item in items if isinstance(item, yaml.MappingNode) for pair in item.value]


def file_fragments(name: str, folder: Path = Path(), included_by: tuple[Path, ...] = ()) -> list[Fragment]:
    """The fragments of a file or a bundled recipe: first those of its `base:` files, then its own."""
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
        tree = as_typed(OmegaConf.to_container(OmegaConf.create(text)), spellings_in(text))
    except PARSE_ERRORS as error:
        origin = str(path)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            origin += f":{error.problem_mark.line + 1}"
            if text[error.problem_mark.index :].startswith("\t"):
                raise UserError(f"{origin}: not valid YAML (a tab). Indent with spaces") from None
        raise _parse_error(origin, error) from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as model: and data:, not a list")
    return tree


def override_fragment(override: str) -> Fragment:
    """The fragment of one `key=value` argument."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override. Write key=value, such as optim.lr=1e-4")
    origin = f"override {override}"
    if text == MISSING:  # merging would pass over it
        raise UserError(f"{origin}: {MISSING} stands for a value that is still missing. Give the value, or null")
    try:
        names = _names_in(key)
        tree = _override_value(".".join(names), text)
    except PARSE_ERRORS as error:
        raise _parse_error(origin, error) from None
    for name in reversed(names):
        tree = {name: tree}
    return Fragment(origin, tree)


def _names_in(key: str) -> list[str]:
    """The parts of a dotted key, by OmegaConf's rules, under which `data.filter[a.b]` has three."""
    tree: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}=null"]))
    names = []
    while isinstance(tree, dict):
        ((name, tree),) = tree.items()
        names.append(str(name))
    return names


def _override_value(key: str, text: str) -> Any:
    """The shell has already said where the value ends, so text needs no quotes, and a `#` starts no comment."""
    takes = what_key_takes(key)
    if takes is not Takes.NO_TEXT and not _is_meant_as_yaml(text, takes):
        return text
    tree: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return as_typed(tree["value"], spellings_in(text), key)


def _is_meant_as_yaml(text: str, takes: Takes) -> bool:
    if text in NULLS or QUOTED.fullmatch(text) or BLOCK_SCALAR.match(text):
        return True
    if takes is Takes.TEXT:
        return False
    if BRACKETED.fullmatch(text):
        return True
    if takes in (Takes.CELL, Takes.ANYTHING):
        return ONE_WORD.fullmatch(text) is not None  # which may be a number or a switch
    return BLOCK_COLLECTION.match(text) is not None


def _parse_error(origin: str, error: Exception) -> UserError:
    if isinstance(error, yaml.MarkedYAMLError):
        return UserError(f"{origin}: not valid YAML ({error.problem}). {QUOTE_IT}")
    cure = f". {ESCAPE_IT}" if isinstance(error, GrammarParseError) else ""
    return UserError(f"{origin}: not a valid configuration ({first_line(error)}){cure}")


def dotted_fragments(settings: dict[str, Any], origin: str) -> list[Fragment]:
    """A fragment for each dotted key. The values are taken as they are, with no parsing and no interpolation."""
    fragments = []
    for key, value in settings.items():
        tree = escaped(as_plain_data(value, key))
        for name in reversed(key.split(".")):
            tree = {name: tree}
        fragments.append(Fragment(origin, tree))
    return fragments
