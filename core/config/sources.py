"""Reads `data.train`, `data.val` and `data.test` as lists of sources."""

import codecs
import math
import re
from dataclasses import asdict, fields
from pathlib import PurePath
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stillhouse.core.config.schema import DataConfig, RowConfig, SourceConfig
from stillhouse.core.errors import UserError, first_line

FORMATS = ("json", "parquet", "csv", "text", "hub")
GO_TOGETHER = "prompt_key (or prompt_template) and response_key (or response_template) go together"
CUTS = ("none", "random", "response")
PROMPT_KEYS, RESPONSE_KEYS = ("prompt_key", "prompt_template"), ("response_key", "response_template")


def _typed(key: str, name: str, value: Any) -> Any:
    is_plain_text = isinstance(value, str) and (name == "path" or "${" in value)
    if is_plain_text or name in ("filter", "chat_template_kwargs", "options", "shots_from"):
        return value
    try:
        return OmegaConf.merge(OmegaConf.structured(SourceConfig), {name: value})[name]  # type: ignore[index]
    except OmegaConfBaseException as error:
        raise UserError(f"{key}.{name} has the wrong type. {first_line(error)}") from None


def _source(data: DataConfig, split: str, given: Any) -> SourceConfig:
    key = f"data.{split}"
    own = given if isinstance(given, dict) else {"path": str(given)}
    if not own.get("path"):
        raise UserError(f"{key} needs a path: a file, a folder, a glob or a hub id")
    settings = {item.name: getattr(data, item.name) for item in fields(RowConfig)}
    if split != "train":
        settings["max_samples"] = None
    # A source's own way of finding its text replaces the section's other ways.
    for chosen in (PROMPT_KEYS, RESPONSE_KEYS):
        if own.keys() & {*chosen, "text_key"}:
            settings |= dict.fromkeys((*chosen, "text_key"))
    if own.get("chat_template") == "none":
        settings["chat_template_kwargs"] = {}
    source = SourceConfig(**settings | {name: _typed(key, name, value) for name, value in own.items()})
    stem = PurePath(source.path.removeprefix("task:")).name.split(".")[0]
    source.name = source.name or re.sub(r"[^\w-]+", "_", stem).strip("_") or "data"
    _check(source, key, split)
    return source


def _check(source: SourceConfig, key: str, split: str) -> None:
    values = asdict(source)
    for name, choices in (("train_on", ("response", "all")), ("format", FORMATS), ("cut", CUTS)):
        if values[name] not in (None, *choices):
            raise UserError(f"{key}: {name} cannot be {values[name]!r}. Choose from: {', '.join(choices)}")
    for name in ("max_samples", "weight", "window", "prompt_tokens"):
        if values[name] is not None and not 0 < values[name] < math.inf:
            raise UserError(f"{key}: {name} must be positive, not {values[name]}")
    if source.weight is not None and split != "train":
        raise UserError(f"{key}: only training sources have a weight; evaluation counts each sample once")
    prompts, responses = ([name for name in keys if values[name] is not None] for keys in (PROMPT_KEYS, RESPONSE_KEYS))
    for chosen in (prompts, responses):
        if chosen and len(both := chosen + ["text_key"] * (source.text_key is not None)) > 1:
            raise UserError(f"{key}: {' and '.join(both)} are both set. Keep one")
    if responses and not prompts:
        raise UserError(f"{key}: {GO_TOGETHER}")
    if not isinstance(source.options, dict) or (source.options and not source.path.startswith("task:")):
        raise UserError(f"{key}: options are the settings of a built-in task, such as task:sort")
    if source.shots < 0 or (source.shots and not (isinstance(source.shots_from, dict) and source.shots_from)):
        raise UserError(f"{key}: shots is a count, and needs shots_from, such as {{path: dev.jsonl}} or {{split: dev}}")
    if stray := set(source.shots_from or ()) - set(values):
        raise UserError(f"{key}: shots_from takes the keys of a source, and {min(stray)} is not one")
    if not isinstance(source.filter, str | dict | None):
        raise UserError(f"{key}: filter must be an expression, or columns with the values to keep")
    try:
        codecs.lookup(source.encoding or "utf-8")
    except LookupError:
        raise UserError(f"{key}: {source.encoding!r} is not an encoding. Try utf-8 or cp1252") from None


def sources_of(data: DataConfig, split: str) -> list[SourceConfig]:
    """Each with the section's settings filled in, and a name of its own."""
    given = getattr(data, split)
    if given is None:
        return []
    if given == []:
        raise UserError(f"data.{split} is an empty list. Name a source, or set it to null")
    sources = [_source(data, split, item) for item in (given if isinstance(given, list) else [given])]
    if len({source.weight is None for source in sources}) > 1:
        raise UserError(f"data.{split}: give every source a weight, or none")
    names = [source.name for source in sources]
    for number, source in enumerate(sources, 1):
        if names.count(source.name) > 1:
            source.name = f"{source.name}-{number}"
    return sources
