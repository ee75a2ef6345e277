"""Reads a configuration: a YAML file or bundled recipe, its `base:` files, and `key=value` overrides."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, cast, get_args, get_origin, get_type_hints

import omegaconf
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from stillhouse.core.config.schema import SPLITS, Config, RewardConfig, SourceConfig, escaped
from stillhouse.core.config.validation import check_stages, resolve, settle_sizes
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.files import read_text, write_text

BUNDLED = Path(__file__).parents[2] / "configs"  # beside core/, in a checkout and when installed


def _register_bundled() -> None:
    """`${bundled:NAME}` is the path of a sample data file, wherever the package is installed."""
    # OmegaConf 2.4 renamed the function and gave 2.3's older one's name to it.
    renamed = tuple(map(int, omegaconf.__version__.split(".")[:2])) >= (2, 4)
    register = getattr(OmegaConf, "register_resolver" if renamed else "register_new_resolver")
    register("bundled", lambda name: str(BUNDLED / "data" / name), replace=True)


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The checked configuration from a YAML file or a recipe's name, with `key=value` overrides on top."""
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list of key=value strings: pass [{overrides!r}]")
    _register_bundled()
    config = _merge([*_file_layers(_find(str(source), Path()), ()), *map(_override_layer, overrides)], str(source))
    for stage in stage_configs(config):
        resolve(stage)
    return config


def make_config(settings: dict[str, Any], overrides: Sequence[str] = (), base: str | None = None) -> Config:
    """From dotted keys whose values are taken as they are."""
    _register_bundled()
    layers = [*(_file_layers(_find(base, Path()), ()) if base else ()), *_setting_layers(settings, "the arguments")]
    config = _merge([*layers, *map(_override_layer, overrides)], "the arguments")
    resolve(config)
    return config


def _setting_layers(settings: dict[str, Any], origin: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for key, value in escaped(settings).items():
        yield origin, "", reduce(lambda tree, name: {name: tree}, reversed(key.split(".")), value)


def stage_configs(config: Config) -> list[Config]:
    """A configuration for each stage. A run without stages is its own only one."""
    check_stages(config)
    base, configs = escaped(asdict(replace(config, stages=[]))), []
    for stage in config.stages:
        origin, own = f"stage {stage.name}", stage.overrides | {"train.steps": stage.steps}
        configs.append(_merge([(origin, "", base), *_setting_layers(own, origin)], origin))
    return configs or [config]


def save_config(config: Config, path: Path, header: str = "") -> None:
    write_text(path, header + yaml.safe_dump(escaped(asdict(config)), sort_keys=False, allow_unicode=True))


def _merge(layers: Sequence[tuple[str, str, dict[str, Any]]], source: str) -> Config:
    merged = OmegaConf.structured(Config)
    for origin, text, tree in layers:
        _check_keys(tree, Config, "", origin, text)
        try:
            _make_room_for_sources(merged, tree)
            merged = OmegaConf.unsafe_merge(merged, tree)  # which only spares a copy of `merged`
        except OmegaConfBaseException as error:
            key = str(error.full_key or "")
            raise UserError(f"{_locate(origin, text, key)}: {key} has the wrong type. {first_line(error)}") from None
    try:
        config = cast(Config, OmegaConf.to_object(merged))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is not set. Add it to {source}, or pass {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. Write \\${{ for a literal ${{") from None
    settle_sizes(config)
    return config


def _make_room_for_sources(merged: Any, tree: dict[str, Any]) -> None:
    """Keys for a split add to its one source, as in `data.train.max_samples=100`. Anything else replaces it."""
    before = cast(dict[str, Any], OmegaConf.to_container(merged.data))
    for split in SPLITS:
        if isinstance(tree.get("data"), dict) and split in tree["data"]:
            given, old = tree["data"][split], before[split]
            if not isinstance(given, dict) or isinstance(old, list):
                merged.data[split] = None
            elif isinstance(old, str):
                merged.data[split] = {"path": old}


def _find(name: str, folder: Path) -> Path:
    recipes = {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if name in recipes:
        return recipes[name]
    raise UserError(f"{path} is neither a file nor a bundled recipe ({', '.join(recipes)})")


def _parse(text: str, origin: str, with_lines: bool) -> Any:
    try:
        parsed = OmegaConf.create(text) if with_lines else OmegaConf.from_dotlist([text])
        return OmegaConf.to_container(parsed)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if with_lines and error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError) as error:
        raise UserError(f"{origin}: not a valid configuration ({first_line(error)})") from None


def _file_layers(path: Path, parents: tuple[Path, ...]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The origin, text and contents of `path`'s bases and then of itself."""
    if path.resolve() in parents:
        raise UserError(f"{path} builds on itself through base:. Remove the loop")
    text = read_text(path)
    tree = _parse(text, str(path), with_lines=True)
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as model: and data:, not a list")
    bases = tree.pop("base", None) or []
    for base in bases if isinstance(bases, list) else [bases]:
        yield from _file_layers(_find(str(base), path.parent), (*parents, path.resolve()))
    yield str(path), text, tree


def _override_layer(override: str) -> tuple[str, str, dict[str, Any]]:
    if "=" not in override:
        raise UserError(f"{override!r} is not an override. Write key=value, such as optim.lr=1e-4")
    return f"override {override}", "", _parse(override, f"override {override}", with_lines=False)


def _all_keys(section: type, prefix: str = "") -> Iterator[str]:
    for name, kind in get_type_hints(section).items():
        yield prefix + name
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _all_keys(kind, f"{prefix}{name}.")


def _nearest(key: str, section: type, prefix: str) -> str:
    """The closest key of the section, unless another section has that very name."""
    own = list(get_type_hints(section))
    close = difflib.get_close_matches(key.lower(), own, 1, 0.75)
    elsewhere = [full for full in _all_keys(Config) if f".{full}".endswith(f".{key.lower()}")]
    if elsewhere and not close:
        return elsewhere[0]
    return prefix + (close or difflib.get_close_matches(key.lower(), own, 1, 0))[0]


def _check_keys(tree: Any, kind: Any, path: str, origin: str, text: str) -> None:
    """Refuses unknown keys and wrong nesting, and drops sections that were left empty."""
    if kind is Any:
        if path in (f"data.{split}" for split in SPLITS):
            for source in tree if isinstance(tree, list) else [tree]:
                _check_keys(source, SourceConfig if isinstance(source, dict) else str, path, origin, text)
        elif path == "rollout.rewards":
            _check_keys(tree, RewardConfig if isinstance(tree, dict) else str, path, origin, text)
        return
    container = dict if is_dataclass(kind) else get_origin(kind)
    if container in (dict, list) and not isinstance(tree, container) and not str(tree).startswith("${"):
        wanted = "a list, such as [a, b]" if container is list else "a section of keys"
        raise UserError(f"{_locate(origin, text, path)}: {path} must be {wanted}, not {tree!r}")
    if container is list and isinstance(tree, list):
        for item in tree:
            _check_keys(item, get_args(kind)[0], path, origin, text)
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(tree, dict):
        kinds, prefix = get_type_hints(kind), f"{path}." if path else ""
        for key, value in list(tree.items()):
            if key not in kinds:
                cure = f"Did you mean {_nearest(str(key), kind, prefix)}?"
                if "." in str(key):
                    cure = "In a file, nest it under its section"
                raise UserError(f"{_locate(origin, text, f'{prefix}{key}')}: unknown key {prefix}{key}. {cure}")
            if value is None and is_dataclass(kinds[key]):
                del tree[key]
            else:
                _check_keys(value, kinds[key], prefix + key, origin, text)
    elif container not in (dict, list) and isinstance(tree, dict | list):
        raise UserError(f"{_locate(origin, text, path)}: {path} must be a single value, not {tree!r}")


def _locate(origin: str, text: str, key: str) -> str:
    """`file:line` of a dotted key, as far down as it can be followed."""
    if not text:
        return origin
    node, line = yaml.compose(text, yaml.SafeLoader), 1
    for part in re.sub(r"\[\d+\]", "", key).split("."):
        mappings = node.value if isinstance(node, yaml.SequenceNode) else [node]
        pairs = [pair for mapping in mappings if isinstance(mapping, yaml.MappingNode) for pair in mapping.value]
        for name, value in pairs:
            if name.value == part:
                node, line = value, name.start_mark.line + 1
                break
    return f"{origin}:{line}"
