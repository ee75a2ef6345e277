"""An export's model card: a README.md that names the base, the teacher, the data and the settings.

A card is meant to be published. So it has only the last part of a path, and no setting that may hold a credential.
"""

import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

import yaml

from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import SPLITS, Config, SourceConfig
from stillhouse.core.config.settings import as_single_teachers_key
from stillhouse.core.config.teacher_rules import teachers_of
from stillhouse.core.config.trees import flatten, is_within
from stillhouse.core.config.validation import resolve
from stillhouse.core.utils.names import is_hub_id
from stillhouse.core.utils.redaction import is_secret_field, redacted

CARD_FILE = "README.md"
# These are listed even at their defaults.
MAIN_KEYS = ("run.seed", "model.max_seq_len", "optim.name", "optim.lr", "train.batch_size")
# These say where a run was kept and watched, or are described apart.
UNLISTED_KEYS = (
    "run.dir", "run.log_to", "run.tracker", "data.store_dir", "data.workers", "train.callbacks", "stages",
    "teacher.url", "rollout.url",
    *(f"data.{split}" for split in SPLITS),
)  # fmt: skip
URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^\s?#]*)\S*")  # the groups leave out a login and a query


def public_name(text: str) -> str:
    """Returns `text` without the folders of an absolute path, and without a URL's login and query."""
    if text.startswith(("/", "~", "../")) and "\n" not in text:
        return PurePath(text).name or text
    return redacted(URL.sub(r"\1\2", text))


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if not is_secret_field(key)}
    if isinstance(value, list):
        return [_public(item) for item in value]
    return public_name(value) if isinstance(value, str) else value


def _can_link(name: str) -> bool:
    """Returns whether the card's metadata may name this, which takes a hub id with its owner."""
    return "/" in name and is_hub_id(name)


def _model_name(name: str, revision: str | None = None) -> str:
    """Returns a model's name for the card. Every run's export is called `final`, so that gets its run's name too."""
    path = PurePath(name)
    shown = f"{path.parent.name}/final" if path.is_absolute() and path.name == "final" else public_name(name)
    return f"`{shown}`" + (f" at `{revision}`" if revision else "")


def _source_line(source: SourceConfig, config: Config) -> str:
    """Returns the source's name, and those of its keys that it does not have from the `data` section."""
    inherited = asdict(SourceConfig()) | asdict(config.data)
    own = {key: value for key, value in asdict(source).items() if value not in (inherited[key], None)}
    details = [f"{key}: {value}" for key, value in _public(own).items() if key not in ("path", "name")]
    line = f"`{public_name(source.path)}`"
    return f"{line} ({', '.join(details)})" if details else line


def _listed_settings(config: Config) -> dict[str, Any]:
    """Returns the main settings, and the others that are not at their defaults."""
    defaults = flatten(asdict(Config()))
    settings = {}
    for key, value in flatten(asdict(config)).items():
        single = as_single_teachers_key(key)
        if not is_within(single, UNLISTED_KEYS) and (single in MAIN_KEYS or value != defaults.get(single)):
            settings[key] = value
    return _public(settings)


def _stage_lines(config: Config, cached_teacher: str | None) -> list[str]:
    lines = []
    for own_name, teacher in teachers_of(config).items():
        if name := teacher.path or cached_teacher:
            described = _model_name(name, teacher.revision)
        else:
            described = f"that of the cache `{public_name(str(teacher.cache))}`"
        lines.append(f"- Teacher {own_name}: {described}" if own_name else f"- Teacher: {described}")
    for split in SPLITS:
        lines += [f"- Data ({split}): {_source_line(source, config)}" for source in sources_of(config.data, split)]
    settings = yaml.safe_dump(_listed_settings(resolve(config)), allow_unicode=True)
    return [*lines, "", "Settings, where all others had their defaults:", "", "```yaml", settings.rstrip(), "```", ""]


def _front_matter(library: str, base: str | None, datasets: Iterable[str] = ()) -> str:
    """Returns the card's metadata. It names only hub ids, since the Hub refuses a card whose base is anything else."""
    metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation"}
    if base is not None and _can_link(base):
        metadata["base_model"] = base
    if linked := [name for name in dict.fromkeys(datasets) if _can_link(name)]:
        metadata["datasets"] = linked
    metadata["tags"] = ["stillhouse"]
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n"


def model_card(config: Config, adapter_base: str | None, cached_teacher: str | None = None) -> str:
    """Returns the card of the run that has `config`. `adapter_base` is None unless it trains an adapter.

    `cached_teacher` is the name that a cache has for a teacher which the config does not name.
    """
    stages = stage_configs(config)
    model = config.model
    is_from_scratch = model.init == "random"
    base = adapter_base or model.path
    paths = [source.path for stage in stages for source in sources_of(stage.data, "train")]
    front_matter = _front_matter("peft" if adapter_base else "transformers", None if is_from_scratch else base, paths)

    origin = _model_name(base, model.revision if base == model.path else None)
    if is_from_scratch:
        origin = f"none; it began with random weights, in the shape of {origin}"
    lines = [f"# {Path(config.run.dir).name}", ""]
    lines += [f"{'A LoRA adapter' if adapter_base else 'A language model'}, trained with Stillhouse.", ""]
    lines.append(f"- Base model: {origin}")
    for number, stage in enumerate(stages):
        if config.stages:
            lines += ["", f"## Stage {number + 1}: {config.stages[number].name}", ""]
        lines += _stage_lines(stage, cached_teacher)
    return front_matter + "\n" + "\n".join(lines)


def merged_card(adapter_card: str, adapter: str, base: str) -> str:
    """Returns the card of an adapter that was merged into its base. It quotes the adapter's own, if any."""
    body = re.sub(r"\A---\n.*?\n---\n", "", adapter_card, flags=re.DOTALL)
    summary = f"The adapter {_model_name(adapter)}, merged into its base model {_model_name(base)}."
    return f"{_front_matter('transformers', base)}\n{summary}\n{body}"
