"""The kind of run that a config and a command describe. It is decided here, once; no other part works it out."""

from dataclasses import dataclass, replace
from typing import Literal

from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.teacher_rules import actors_score, teachers_of

# "engine" stands for a Python script, which gives the engine its samples.
Command = Literal["train", "engine", "eval", "cache", "actor", "generate", "inspect"]
# What a step is made of: the dataset's samples, its preference pairs, or answers to its prompts, which this process
# samples (colocated) or actors do (async).
StepKind = Literal["samples", "pairs", "colocated", "async"]
# A remote teacher is another process's to run. In an async run, a top-k one is the actors', an exact one the learner's.
TeacherKind = Literal["none", "live", "cache", "remote"]
# What samples this process's rollouts: the built-in sampler, or the server at `rollout.url`. A learner makes none.
RolloutEngineKind = Literal["none", "local", "server"]


@dataclass(frozen=True)
class RunKind:
    """What this process does in its run."""

    command: Command  # never "inspect", which is a dry run of "train"
    steps: StepKind
    teacher: TeacherKind  # of several, live if any is
    rollout_engine: RolloutEngineKind
    is_dry_run: bool = False  # it only reads and checks, perhaps on another machine than the run's

    @property
    def trains(self) -> bool:
        return self.command in ("train", "engine")

    @property
    def has_rollouts(self) -> bool:
        return self.steps in ("colocated", "async")

    @property
    def has_actors(self) -> bool:
        return self.steps == "async"

    @property
    def rows_are_prompts(self) -> bool:
        """Whether the model writes the answers, so that a row need have none."""
        return self.has_rollouts or self.command == "generate"

    @property
    def samples_per_row(self) -> int:
        return 2 if self.steps == "pairs" else 1

    @property
    def runs_teacher(self) -> bool:
        """Whether this process runs a teacher, or asks its server."""
        return self.teacher == "live"

    @property
    def evaluates_with_teacher(self) -> bool:
        return self.teacher in ("live", "cache")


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
    kinds = [teacher_kind(teacher, config, command) for teacher in teachers_of(config).values()]
    teacher: TeacherKind = "live" if "live" in kinds else next(iter(kinds), "none")
    steps: StepKind = "pairs" if config.loss.dpo_weight and command != "generate" else "samples"
    if config.rollout.is_on_policy:
        steps = "async" if config.rollout.has_actors else "colocated"
    rollout_engine: RolloutEngineKind = "none"
    if (command, steps) in (("train", "colocated"), ("actor", "async")):
        rollout_engine = "local" if config.rollout.url is None else "server"
    return RunKind(command, steps, teacher, rollout_engine)
