"""Loads and saves a configuration. Its fragments are merged over the schema's defaults, and a later one wins."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException

from stillhouse.core.config.fragments import (
    BUNDLED,
    ESCAPE_IT,
    Fragment,
    check_structure,
    dotted_fragments,
    file_fragments,
    override_fragment,
)
from stillhouse.core.config.schema import SPLITS, Config, TrainConfig
from stillhouse.core.config.settings import parse_sizes
from stillhouse.core.config.trees import escaped, flatten, is_within
from stillhouse.core.config.validation import check_losses_have_samples, resolve
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import write_text

Overrides = Sequence[str] | Mapping[str, Any]

# The keys, and whole sections, that no stage can change.
RUN_WIDE_KEYS = (
    # Where the run goes, and how long it is.
    "run",
    "parallel",
    "stages",
    "train.steps",
    "train.epochs",
    "train.stage_mode",
    # Which model and adapter it trains.
    "model.path",
    "model.revision",
    "model.family",
    "model.init",
    "model.config",
    "model.quantize",
    "model.tokenizer",
    "model.add_tokens",
    "model.pad_token",
    "model.lora.rank",
    "model.lora.alpha",
    "model.lora.targets",
    "model.lora.experts",
    "model.lora.tokens",
    "model.lora.path",
    # How its best checkpoint is chosen.
    "eval.best_metric",
    "eval.best_mode",
    "eval.export_best",
)
# These decide what state the optimizer has, so they are run-wide too when all stages share one optimizer.
OPTIMIZER_STATE_KEYS = ("model.freeze", "optim.name")

# `${bundled:NAME}` is the path of a sample data file, wherever the package is installed.
# OmegaConf 2.4 warns that this function has a new name, but in 2.3 that name is another function's.
with warnings.catch_warnings(action="ignore"):
    OmegaConf.register_new_resolver("bundled", lambda name: str(BUNDLED / "data" / name), replace=True)


def load_config(source: str | Path, overrides: Overrides = ()) -> Config:
    """Returns a checked configuration.

    Args:
        source: A YAML file, or the name of a bundled recipe.
        overrides: A list of `key=value` strings, or a dict by dotted key. In a dict, terms, rewards, callbacks and
            optimizers may be callables, as in `{"loss.terms": [focal]}`.
    """
    return checked_config(file_fragments(str(source)) + _override_fragments(overrides), origin=str(source))


def _override_fragments(overrides: Overrides) -> list[Fragment]:
    if isinstance(overrides, Mapping):
        return dotted_fragments(dict(overrides), "overrides")
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list of key=value strings: pass [{overrides!r}]")
    return [override_fragment(override) for override in overrides]


def checked_config(fragments: Sequence[Fragment], origin: str) -> Config:
    """Merges the fragments over the defaults, and checks every stage."""
    config = _merge(fragments, origin)
    # It is resolved only to check it. The defaults that depend on other keys must stay open, for each stage to fill in.
    for stage_config in stage_configs(config):
        check_losses_have_samples(stage_config)
        resolve(stage_config)
    return config


def make_config(settings: dict[str, Any], overrides: Overrides = (), base: str | None = None) -> Config:
    """Returns a checked configuration from dotted keys, whose values are taken as they are, over the file `base`."""
    origin = "the arguments"
    fragments = file_fragments(base) if base else []
    fragments += dotted_fragments(settings, origin)
    fragments += _override_fragments(overrides)
    config = _merge(fragments, origin)
    resolve(config)  # only to check it
    return config


def stage_configs(config: Config) -> list[Config]:
    """Returns the run's configuration with each stage's overrides. A run without stages is one stage."""
    _check_stages(config)
    if not config.stages:
        return [config]
    # A stage has no stages of its own, and so no `stage_mode`.
    train = replace(config.train, stage_mode=TrainConfig().stage_mode)
    run_tree = escaped(asdict(replace(config, train=train, stages=[])))
    configs = []
    for stage in config.stages:
        origin = f"stage {stage.name}"
        overrides = dotted_fragments(stage.overrides | {"train.steps": stage.steps}, origin)
        configs.append(_merge([Fragment(origin, run_tree), *overrides], origin))
    return configs


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that also quotes the text `1e3`, which is a number to OmegaConf, though not to PyYAML."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789"))


def save_config(config: Config, path: Path, header: str = "") -> None:
    """Writes every key, as YAML that `load_config` reads back to the same values."""
    text = yaml.dump(escaped(asdict(config)), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    write_text(path, header + text)


@cache
def _defaults() -> DictConfig:
    """Returns the schema's defaults. Copying them is four times as quick as reading the schema for each stage."""
    return OmegaConf.structured(Config)


def _merge(fragments: Sequence[Fragment], origin: str) -> Config:
    """Merges the fragments over the defaults. `origin` is where the user should add a required key."""
    merged: Any = copy.deepcopy(_defaults())
    for fragment in fragments:
        check_structure(fragment)
        try:
            _prepare_splits(merged, fragment)
            merged = OmegaConf.unsafe_merge(merged, fragment.tree)  # unsafe only in that it does not copy `merged`
        except GrammarParseError as error:
            raise UserError(f"{fragment.origin}: {first_line(error)}. {ESCAPE_IT}") from None
        except OmegaConfBaseException as error:
            key = str(error.full_key or "")
            raise UserError(f"{fragment.locate(key)}: {key} has the wrong type. {first_line(error)}") from None

    try:
        config = cast(Config, OmegaConf.to_object(merged))  # resolves the interpolations
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is not set. Add it to {origin}, or pass {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. {ESCAPE_IT}") from None
    parse_sizes(config)
    return config


def _prepare_splits(merged: DictConfig, fragment: Fragment) -> None:
    """Reshapes the splits that `fragment` sets, so that OmegaConf's merge follows this rule.

    Keys for a split add to its one source, as in `data.train.max_samples=100`. Anything else replaces the split.
    """
    new_data = fragment.tree.get("data")
    if not isinstance(new_data, dict):
        return
    old_data = cast(dict[str, Any], OmegaConf.to_container(merged.data))
    for split in SPLITS:
        if split not in new_data:
            continue
        old = old_data[split]
        if not isinstance(new_data[split], dict) or isinstance(old, list):
            merged.data[split] = None
        elif isinstance(old, str):
            merged.data[split] = {"path": old}


def _check_stages(config: Config) -> None:
    if config.stages and (config.train.steps or config.train.epochs):
        raise UserError("With stages, each has its own steps. Set train.steps and train.epochs to null")
    shares_optimizer = config.train.stage_mode == "continuous"
    run_wide = RUN_WIDE_KEYS + OPTIMIZER_STATE_KEYS if shares_optimizer else RUN_WIDE_KEYS
    run_optimizers = _named_optimizers([asdict(group) for group in config.optim.groups])
    folders = [stage.name.lower() for stage in config.stages]  # some file systems ignore case
    for stage in config.stages:
        if not re.fullmatch(r"\w[\w.-]*", stage.name) or folders.count(stage.name.lower()) > 1:
            raise UserError(f"stages: {stage.name!r} will name a folder, so it must be a plain word, used once")
        for key in flatten(stage.overrides):
            if is_within(key, run_wide):
                raise UserError(f"stage {stage.name}: {key} holds for the whole run. Set it outside the stages")
        groups = flatten(stage.overrides).get("optim.groups")
        if shares_optimizer and groups is not None and _named_optimizers(groups) != run_optimizers:
            raise UserError(
                f"stage {stage.name}: all stages share one optimizer, so optim.groups must name the same optimizers "
                "for the same patterns as outside the stages. Or set train.stage_mode=fresh"
            )


def _named_optimizers(groups: list[dict[str, Any]]) -> list[tuple[Any, Any]]:
    return [(group.get("pattern"), group["name"]) for group in groups if group.get("name")]
