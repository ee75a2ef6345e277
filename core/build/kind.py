"""The kind of run that a config and a command describe. It is decided here, once; no other part works it out."""

from dataclasses import dataclass, replace
from typing import Literal

from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.teacher_rules import actors_score, teachers_of

# "engine" stands for a Python script, which gives the engine its samples.
Command = Literal["train", "engine", "eval", "cache", "actor", "generate", "inspect"]
# A remote teacher is another process's to run. In an async run, a top-k one is the actors', an exact one the learner's.
TeacherKind = Literal["live", "cache", "remote"]
# What samples this process's rollouts: the built-in sampler, or the server at `rollout.url`. A learner makes none.
RolloutEngineKind = Literal["none", "local", "server"]


@dataclass(frozen=True)
class RunKind:
    """What this process does in its run."""

    command: Command  # never "inspect", which is a dry run of "train"
    is_dry_run: bool  # it only reads and checks, perhaps on another machine than the run's
    trains: bool
    has_pairs: bool  # a step is made of the dataset's preference pairs
    has_rollouts: bool  # a step is made of answers to the dataset's prompts
    has_actors: bool  # they sample those answers, and not the training ranks
    rollout_engine: RolloutEngineKind
    runs_teacher: bool  # this process runs a teacher, or asks its server
    evaluates_with_teacher: bool

    @property
    def rows_are_prompts(self) -> bool:
        """Whether the model writes the answers, so that a row need have none."""
        return self.has_rollouts or self.command == "generate"

    @property
    def samples_per_row(self) -> int:
        return 2 if self.has_pairs else 1


def teacher_kind(teacher: TeacherConfig, config: Config, command: Command) -> TeacherKind:
    """Returns the kind of one of the teachers of `config`."""
    if command == "cache" and teacher.path is not None:
        return "live" if teacher.cache is not None else "remote"
    if teacher.cache is not None:
        return "cache"
    command_without_teacher = "train" if actors_score(config) else "actor"
    return "remote" if config.rollout.has_actors and command == command_without_teacher else "live"


def decide_kind(config: Config, command: Command) -> RunKind:
    """Returns the kind of a run whose `config` is resolved."""
    if command == "inspect":
        return replace(decide_kind(config, "train"), is_dry_run=True)
    rollout = config.rollout
    teachers = {teacher_kind(teacher, config, command) for teacher in teachers_of(config).values()}
    rollout_engine: RolloutEngineKind = "none"
    if (command == "train" and rollout.is_colocated) or (command == "actor" and rollout.has_actors):
        rollout_engine = "local" if rollout.url is None else "server"
    return RunKind(
        command=command,
        is_dry_run=False,
        trains=command in ("train", "engine"),
        has_pairs=bool(config.loss.dpo_weight) and command != "generate",
        has_rollouts=rollout.is_on_policy,
        has_actors=rollout.has_actors,
        rollout_engine=rollout_engine,
        runs_teacher="live" in teachers,
        evaluates_with_teacher="live" in teachers or "cache" in teachers,
    )
