"""The settings in a run's `config.yaml`: which of them may differ at a resume, and where their paths lead."""

import copy
from dataclasses import asdict, fields
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from stillhouse.core.config.effects import ASYNC_KEYS
from stillhouse.core.config.schema import Config, DataConfig, EvalConfig, GroupConfig
from stillhouse.core.config.settings import all_keys, as_single_teachers_key
from stillhouse.core.config.trees import escaped, flatten, is_within, without_object_places
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_text

Settings = dict[str, Any]  # one stage's, by dotted key. `stage` is its name

# These change only how a run is carried out or watched. The data and the adapter are compared by content.
FREE_KEYS = (
    "run.dir", "run.device", "run.log_to", "run.tracker", "model.recompute", "model.activation_offloading",
    "model.trust_remote_code", "parallel", "teacher.parallel", "train.micro_batch_tokens", "train.eval_every",
    "train.eval_first", "train.save_every", "train.keep_last", "run.peak_tflops", "run.profile_steps", "train.compile",
    "model.visual_activation_offloading", "rollout.max_batch", "rollout.cache_gib", "model.attention",
    "teacher.attention", "train.callbacks", "run.accept_changed", "run.branch_from",
    "teacher.engine", "teacher.trust_remote_code", "teacher.url", "teacher.api_key_env",
    "rollout.url", "rollout.api_key_env", "model.lora.experts", "model.lora.tokens",
    "rollout.log_episodes", "rollout.max_concurrent_calls", "rollout.tool_timeout_seconds",
    "rollout.drain_threshold", *(f"rollout.{name}" for name in ASYNC_KEYS),
    *(f"eval.{item.name}" for item in fields(EvalConfig) if not item.name.startswith("best_")),
    *(f"data.{item.name}" for item in fields(DataConfig) if item.name != "shuffle"),
)  # fmt: skip
# The data continues from the next unread sample when these change.
LENGTH_KEYS = ("train.steps", "train.epochs", "train.batch_size", "model.max_seq_len")
# These say where an input is, which is then compared by content. The tokenizer's shows in the data.
LOCATION_KEYS = {
    "model.path": "model",
    "model.revision": "model",
    "model.lora.path": "model",
    "model.tokenizer": "data",
    "teacher.path": "teacher",
    "teacher.revision": "teacher",
    "teacher.cache": "cache",
}
# Each holds a path, a `file.py:function`, an entry with one of those, or a list of any of them.
PATH_KEYS = (
    "model.path", "model.tokenizer", "model.lora.path", "teacher.path", "teacher.cache", "data.train", "data.val",
    "data.test", "data.chat_template", "loss.terms", "rollout.rewards", "eval.metrics", "model.family",
    "teacher.family", "rollout.tools", "rollout.environment",
)  # fmt: skip


def _by_stage(tree: dict[str, Any]) -> list[Settings]:
    tree = without_object_places(tree)
    # A saved config lists every key, so a default that has changed since shows as a conflict. A key that it lacks came
    # with a later release, and that key's default is what earlier runs did.
    run: Settings = flatten(asdict(Config())) | flatten(tree) | {"stage": None}
    run["optim.groups"] = [asdict(GroupConfig()) | group for group in run["optim.groups"]]
    stages = run.pop("stages")
    own = [flatten(stage["overrides"]) | {"stage": stage["name"], "train.steps": stage["steps"]} for stage in stages]
    return [run | settings for settings in own] or [run]


def settings_of(config: Config) -> list[Settings]:
    return _by_stage(escaped(asdict(config)))


def read_settings(path: Path) -> list[Settings]:
    """Returns each stage's settings in a `config.yaml`. They are not checked, so an earlier release's open too."""
    try:
        return _by_stage(yaml.safe_load(read_text(path)))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{path} is a damaged config.yaml. Restore it, or choose another run.dir") from None


def changed_settings(old: Settings, new: Settings) -> list[str]:
    return [key for key in sorted(old.keys() | new.keys()) if old.get(key, {}) != new.get(key, {})]


def decides_results(key: str) -> bool:
    """Returns whether `key` changes what a run computes, so that all ranks must have the same value."""
    return not is_within(as_single_teachers_key(key), (*FREE_KEYS, *LOCATION_KEYS))


def stage_ends(stages: list[Settings]) -> list[int]:
    """Returns the last step of each stage. For a run in epochs the list is empty, since its data decides."""
    return list(accumulate(stage["train.steps"] for stage in stages if stage["train.steps"]))


def conflicts(saved: list[Settings], present: list[Settings], step: int) -> list[str]:
    """Returns a phrase for each change that makes `present` a different run from the one that has reached `step`."""
    phrases = []
    for old, new in zip(saved, present, strict=False):  # stages that are still to come may be added or removed
        for key in changed_settings(old, new):
            if decides_results(key) and key not in LENGTH_KEYS:
                phrases.append(f"{key} was {old.get(key)!r} and is now {new.get(key)!r}")
    for old, old_end, new_end in zip(saved[:-1], stage_ends(saved), stage_ends(present), strict=False):
        if min(old_end, step) != min(new_end, step):
            phrases.append(f"stage {old['stage']} ran to step {min(old_end, step)} and now ends at {new_end}")
    if len(present) > len(saved) and saved[-1]["stage"] and stage_ends(present)[len(saved) - 1] < step:
        phrases.append(f"stage {saved[-1]['stage']} has run to step {step}, past its present end")
    return list(dict.fromkeys(phrases))


def _anchored(value: Any, root: Path) -> Any:
    """Returns a setting's value with `root` before each relative path that exists there."""
    if isinstance(value, list):
        return [_anchored(item, root) for item in value]
    if isinstance(value, dict):
        keys = ("path", "chat_template") if "path" in value else ("name",)  # a source's name is no path
        return value | {key: _anchored(value[key], root) for key in keys if key in value}
    if not isinstance(value, str):
        return value
    name = value.rpartition(":")[0] if ".py:" in value else value
    is_found = (root / name).exists() or ("*" in name and not Path(name).is_absolute() and any(root.glob(name)))
    return str(root / value) if is_found else value


def with_paths_of_run(config: Config, folder: Path) -> Config:
    """Returns the `config` of the run in `folder`, with its relative paths taken from where that run was started."""
    given = Path(config.run.dir).expanduser()
    folder = folder.resolve()
    root = next((place for place in (folder, *folder.parents) if place / given == folder), None)
    if given.is_absolute() or root is None or root == Path.cwd():
        return config
    config = copy.deepcopy(config)
    for key in all_keys(config):
        if as_single_teachers_key(key.dotted) in PATH_KEYS:
            setattr(key.section, key.name, _anchored(key.value, root))
    return config
