"""Which data rules a command gets: those of the run or the teacher cache that it goes on with, or else the current."""

import datetime
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.build.kind import Command
from stillhouse.core.checkpoint.checksums import DamagedError
from stillhouse.core.checkpoint.exports import read_note
from stillhouse.core.checkpoint.history import saved_steps, step_folder
from stillhouse.core.checkpoint.index import Checkpoint, is_checkpoint, open_checkpoint
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import teachers_of
from stillhouse.core.data.rules import CURRENT_RULES, DataRules
from stillhouse.core.teacher.cache.manifest import read_manifest
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_text
from stillhouse.core.utils.logging import log

EVALUATION_CURE = "evaluate a copy of the export as model.path, with a new run.dir"


class Stored(NamedTuple):
    """A run or a cache, with the rules that it was begun under."""

    rules: DataRules
    folder: Path
    name: str  # as in "the run in runs/example"
    cure: str  # how to do without it
    data_fingerprint: str | None = None  # a run's; a cache has none


@dataclass
class RulesChoice:
    """One for a whole command, so that its stages agree and the user is told only once."""

    run_config: Config  # with its stages
    stored: list[Stored] = field(default_factory=list)  # the first of them decides
    has_told_user: bool = False
    # For a chat template that prints the date, under version 1.
    has_sought_day: bool = False
    day: datetime.date | None = None
    has_images: bool | None = None  # in any stage. It is found out only for a model whose vision encoder is optional

    @property
    def rules(self) -> DataRules:
        return self.stored[0].rules if self.stored else CURRENT_RULES

    def tell_user(self, is_certain: bool) -> None:
        """That the current rules would give other samples, or may."""
        cures = dict.fromkeys(item.cure for item in self.stored if item.rules != CURRENT_RULES)
        log.warning(
            "A fresh start would %stokenize differently: an earlier release began %s, so this command keeps the ids "
            "and targets of that release. For the corrected ones, %s",
            "" if is_certain else "probably ",
            self.stored[0].name,
            " and ".join(cures),
        )
        self.has_told_user = True


def _known_rules(number: int, folder: Path) -> DataRules:
    if number > CURRENT_RULES:
        raise UserError(f"{folder} has data rules of version {number}; this release knows {CURRENT_RULES:d}. Upgrade")
    return DataRules(number)


def _newest_trained(folder: Path) -> Checkpoint | None:
    """A checkpoint, or the newest in a run's folder. None if no trained one can be read there."""
    candidates = [folder] if is_checkpoint(folder) else []
    for root in (folder / "checkpoints", folder):
        candidates += [step_folder(root, step) for step in reversed(saved_steps(root))]
    for candidate in candidates:
        with suppress(DamagedError):  # a resume reports it, and goes back to an older one
            checkpoint = open_checkpoint(candidate)
            if checkpoint.state:
                return checkpoint
    return None


def _finished_run_state(folder: Path) -> dict[str, Any] | None:
    """What is left of a checkpoint's state, in a run that has only its export. None if `folder` is no such run."""
    if not (folder / "final").is_dir() or not (folder / "config.yaml").is_file():
        return None
    if note := read_note(folder / "final"):
        return {"data_rules": note.data_rules}
    # A run's config lists every key, and this key came with version 2.
    return None if "accept_changed:" in read_text(folder / "config.yaml") else {}


def _stored_run(name: str | None, cure: str) -> list[Stored]:
    if name is None:
        return []
    folder = Path(name).expanduser()
    checkpoint = _newest_trained(folder)
    state = checkpoint.state if checkpoint else _finished_run_state(folder)
    if state is None:
        return []
    rules = _known_rules(state.get("data_rules", DataRules.V1), folder)
    return [Stored(rules, folder, f"the run in {name}", cure, state.get("data_fingerprint", ""))]


def _run_of_model(name: str | None) -> list[Stored]:
    """The run that wrote a model, if that is a checkpoint, or is still in the run's folder as `final` or a stage."""
    if name is None or not Path(name).expanduser().is_dir():
        return []
    folder = Path(name).expanduser()
    if folder.name == "final" or folder.name.startswith("final-step-"):
        folder = folder.parent
    elif folder.parent.name == "stages":
        folder = folder.parent.parent
    return _stored_run(str(folder), EVALUATION_CURE)


def _stored_caches(config: Config) -> list[Stored]:
    caches = []
    teachers = [teacher for stage in stage_configs(config) for teacher in teachers_of(stage).values()]
    for name in {teacher.cache for teacher in teachers if teacher.cache}:
        folder = Path(name).expanduser()
        manifest = read_manifest(folder)
        if manifest is not None:
            rules = _known_rules(manifest.data_rules, folder)
            caches.append(Stored(rules, folder, f"the teacher cache {name}", "score a new teacher.cache"))
    return sorted(caches)  # the earliest rules first


def _stored_inputs(config: Config, command: Command) -> list[Stored]:
    if command == "generate":  # it belongs to no run
        return []
    caches = _stored_caches(config)
    run = _stored_run(config.run.dir, "choose a new run.dir")
    if command == "eval":  # the model may be any, so `run.dir` counts only if nothing else does
        own_run = _run_of_model(config.model.lora.path) or _run_of_model(config.model.path)
        return (own_run + caches) or run
    return (run or _stored_run(config.run.branch_from, "unset run.branch_from")) + caches


def rules_of_run(folder: Path, rules: DataRules, run_config: Config) -> RulesChoice:
    """For evaluating a model of the run in `folder`, which is known to have been trained under `rules`."""
    checkpoint = _newest_trained(folder)
    fingerprint = checkpoint.state.get("data_fingerprint", "") if checkpoint else ""
    return RulesChoice(run_config, [Stored(rules, folder, f"the run in {folder}", EVALUATION_CURE, fingerprint)])


def choose_rules(config: Config, command: Command) -> RulesChoice:
    """`config` is the whole run's, with its stages."""
    stored = _stored_inputs(config, command)
    if command == "actor":  # its learner does the talking
        return RulesChoice(config, stored, has_told_user=True)
    for other in stored[1:]:
        if other.rules != stored[0].rules:
            log.warning(
                "The data rules of %s are version %d, but those of %s are version %d. The first hold, so the cache "
                "may lack samples. `stillhouse cache` with this config adds them",
                stored[0].name,
                stored[0].rules,
                other.name,
                other.rules,
            )
    return RulesChoice(config, stored)
