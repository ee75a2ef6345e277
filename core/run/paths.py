"""Finds the files that a run's settings name by relative paths, from another working directory than the run had."""

import copy
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import walk_keys

# Each holds a path, a `file.py:function`, an entry with one of those, or a list of any of them.
PATH_KEYS = (
    "model.path", "model.tokenizer", "model.lora.path", "teacher.path", "teacher.cache", "data.train", "data.val",
    "data.test", "data.chat_template", "loss.terms", "rollout.rewards", "eval.metrics",
)  # fmt: skip


def _working_directory(given: Path, folder: Path) -> Path | None:
    """The one in which the `run.dir` that was `given` is `folder`. An absolute one does not tell."""
    depth = len(given.parts)
    if given.is_absolute() or folder.parts[len(folder.parts) - depth :] != given.parts:
        return None
    return Path(*folder.parts[: len(folder.parts) - depth])


def _anchored(value: Any, root: Path) -> Any:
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
    """`config` is of the run in `folder`. What is not found where the run was started is left as it is."""
    root = _working_directory(Path(config.run.dir).expanduser(), folder.resolve())
    if root is None or root == Path.cwd():
        return config
    config = copy.deepcopy(config)
    keys = list(walk_keys(config))
    for teacher in config.teachers.values():
        keys += walk_keys(teacher, "teacher.")
    for key in keys:
        if key.dotted in PATH_KEYS:
            setattr(key.section, key.name, _anchored(key.value, root))
    return config
