"""Reads `data.train`, `data.val` and `data.test` as lists of sources."""

import codecs
import re
from collections import Counter
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stillhouse.core.config.schema import MAX_TASK_ROWS, DataConfig, RowConfig, SourceConfig
from stillhouse.core.config.settings import as_list, walk_keys
from stillhouse.core.config.spelling import TEXT_TYPES
from stillhouse.core.config.trees import escaped
from stillhouse.core.utils.errors import UserError, first_line

GO_TOGETHER = "prompt_key (or prompt_template) and response_key (or response_template) go together"
PROMPT_KEYS = ("prompt_key", "prompt_template")
RESPONSE_KEYS = ("response_key", "response_template")
FREE_FORM_KEYS = ("filter", "chat_template_kwargs", "options", "shots_from")  # their contents have no schema
TEXT_KEYS = {source_field.name for source_field in fields(SourceConfig) if source_field.type in TEXT_TYPES}


def sources_of(data: DataConfig, split: str) -> list[SourceConfig]:
    """Returns a split's checked sources, each with the `data` section's settings and a name of its own."""
    given = getattr(data, split)
    if given is None:
        return []
    if given == []:
        raise UserError(f"data.{split} is an empty list. Name a source, or set it to null")
    sources = [_read_source(data, split, entry) for entry in as_list(given)]

    has_weight = [source.weight is not None for source in sources]
    if any(has_weight) and not all(has_weight):
        raise UserError(f"data.{split}: give every source a weight, or none")

    name_counts = Counter(source.name for source in sources)
    for number, source in enumerate(sources, start=1):
        if name_counts[source.name] > 1:
            source.name = f"{source.name}-{number}"
    return sources


def _read_source(data: DataConfig, split: str, entry: Any) -> SourceConfig:
    """Reads one entry of a split, which is a path or the keys of a source."""
    split_key = f"data.{split}"
    given = entry if isinstance(entry, dict) else {"path": str(entry)}
    if not given.get("path"):
        raise UserError(f"{split_key} needs a path: a file, a folder, a glob or a hub id")

    values = _inherited_values(data, split, given)
    for name, value in given.items():
        values[name] = _to_field_type(split_key, name, value)
    source = SourceConfig(**values)
    source.name = source.name or _default_name(source.path)

    if source.weight is not None and split != "train":
        raise UserError(f"{split_key}: only training sources have a weight; evaluation counts each sample once")
    _check_values(source, split_key)
    _check_columns(source, split_key)
    shots_key = f"{split_key}.shots_from"
    source.shots_from = {name: _to_field_type(shots_key, name, value) for name, value in source.shots_from.items()}
    return source


def _inherited_values(data: DataConfig, split: str, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the `data` section's row settings, as they apply to a source that sets the keys `given` itself."""
    values = {row_field.name: getattr(data, row_field.name) for row_field in fields(RowConfig)}
    if split != "train":
        values["max_samples"] = None
    # A source's own way of finding its text replaces the section's other ways.
    for keys in (PROMPT_KEYS, RESPONSE_KEYS):
        alternatives = (*keys, "text_key")
        if any(name in given for name in alternatives):
            values |= dict.fromkeys(alternatives, None)
    if given.get("chat_template") == "none":
        values["chat_template_kwargs"] = {}
    return values


def _to_field_type(split_key: str, name: str, value: Any) -> Any:
    """Converts a source's value to its field's type. OmegaConf has not done so, since a split is `Any` to it."""
    if name in FREE_FORM_KEYS or (name in TEXT_KEYS and isinstance(value, str)):
        return value
    try:
        # Interpolations were resolved on loading, so a `${` that is left is literal, and must not be read again.
        return OmegaConf.merge(OmegaConf.structured(SourceConfig), {name: escaped(value)})[name]  # type: ignore[index]
    except OmegaConfBaseException as error:
        raise UserError(f"{split_key}.{name} has the wrong type. {first_line(error)}") from None


def _default_name(path: str) -> str:
    """Returns `my_chats` for `data/my chats.jsonl.gz`, and `sort` for `task:sort`."""
    file_name = PurePath(path.removeprefix("task:")).name
    stem = file_name.split(".")[0]
    return re.sub(r"[^\w-]+", "_", stem).strip("_") or "data"


def _check_columns(source: SourceConfig, split_key: str) -> None:
    """Refuses a source that has two ways to find its prompt or its response. Plain text has neither."""

    def those_set(*names: str) -> list[str]:
        return [name for name in names if getattr(source, name) is not None]

    for keys in (PROMPT_KEYS, RESPONSE_KEYS):
        alternatives = those_set(*keys, "text_key")
        if len(alternatives) > 1:
            raise UserError(f"{split_key}: {' and '.join(alternatives)} are both set. Keep one")
    if those_set(*RESPONSE_KEYS) and not those_set(*PROMPT_KEYS):
        raise UserError(f"{split_key}: {GO_TOGETHER}")


def _check_values(source: SourceConfig, split_key: str) -> None:
    for key in walk_keys(source):
        key.setting.check(f"{split_key}: {key.name}", key.value)

    is_task = source.path.startswith("task:")
    if not isinstance(source.options, dict) or (source.options and not is_task):
        raise UserError(f"{split_key}: options are the settings of a built-in task, such as task:sort")
    if is_task and (source.max_samples or 0) > MAX_TASK_ROWS:
        raise UserError(f"{split_key}: a built-in task makes at most {MAX_TASK_ROWS:,} rows. Lower max_samples")

    for name in ("shots_from", "chat_template_kwargs"):
        if not isinstance(getattr(source, name), dict):
            raise UserError(f"{split_key}: {name} must be a section of keys, not {getattr(source, name)!r}")
    if source.shots and not source.shots_from:
        raise UserError(f"{split_key}: shots needs shots_from, such as {{path: dev.jsonl}} or {{split: dev}}")
    unknown = set(source.shots_from) - {source_field.name for source_field in fields(SourceConfig)}
    if unknown:
        raise UserError(f"{split_key}: shots_from takes the keys of a source, and {min(unknown)} is not one")

    if not isinstance(source.filter, str | dict | None):
        raise UserError(f"{split_key}: filter must be an expression, or columns with the values to keep")
    try:
        codecs.lookup(source.encoding or "utf-8")
    except LookupError:
        raise UserError(f"{split_key}: {source.encoding!r} is not an encoding. Try utf-8 or cp1252") from None
