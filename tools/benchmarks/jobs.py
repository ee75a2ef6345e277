"""Starts training jobs on the engine as `stillhouse train` does, and makes their configs and data."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.api import Engine
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.run.training import build_source, build_trainer, start_engine
from stillhouse.core.training import loop
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.harness import Options
from stillhouse.tools.benchmarks.models import with_quick_weights

Settings = dict[str, Any]  # by dotted config key
FEWEST_IDS = 50  # that any model has
QUICKSTART_KEYS = {"model": "model.path", "teacher": "teacher.path", "data": "data.train"}  # by option


class StartedRun(NamedTuple):
    """Holds a run before its first step. It has no folder, and writes nothing."""

    stage: Stage
    engine: Engine
    trainer: loop.Trainer

    def step(self) -> Metrics:
        metrics = loop.train_step(self.trainer, wants_stop=lambda: False).metrics
        assert metrics is not None
        return metrics


def start_job(config: Config) -> StartedRun:
    return start_stage(plan_stages(config)[0])


def start_stage(stage: Stage, mesh: Mesh | None = None, weights: StartingWeights | None = None) -> StartedRun:
    inputs = stage.inputs
    engine = start_engine(stage, mesh or Mesh(inputs.device), weights or StartingWeights.of(inputs))
    return StartedRun(stage, engine, build_trainer(engine, stage, build_source(engine, stage)))


def benchmark_stage(config: Config) -> Stage:
    """Returns the config's first stage, in which the named sizes draw their weights on the device."""
    stage = plan_stages(config)[0]
    inputs = stage.inputs
    student = with_quick_weights(inputs.student, inputs.device)
    teachers = [
        replace(teacher, model=with_quick_weights(teacher.native, inputs.device)) if teacher.native else teacher
        for teacher in inputs.teachers
    ]
    return replace(stage, inputs=replace(inputs, student=student, teachers=teachers))


def add_quickstart_arguments(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", help=f"default: the quickstart's {QUICKSTART_KEYS[name]}")


def quickstart(options: Options, settings: Settings) -> Config:
    """Returns the quickstart on the given models and data, with no evaluation, for a warm-up and the timed steps."""
    given = {key: getattr(options, name) for name, key in QUICKSTART_KEYS.items() if getattr(options, name, None)}
    usual = {
        "run.device": options.device.type,
        "data.val": None,
        "train.eval_first": False,
        "train.steps": 1 + options.repeats,
    }
    return make_config(given | usual | settings, base="quickstart")


def model_settings(section: str, name: str) -> Settings:
    """Returns the settings of the student or the teacher. A named size starts from random weights."""
    return {f"{section}.path": name, f"{section}.init": "random" if name in SIZES else "pretrained"}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    """Writes a file of JSON Lines, and returns its path as a config takes it."""
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)
