"""Builds training jobs as `stillhouse train` does, for benchmarks that take single steps."""

from typing import Any, NamedTuple

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.run.training import build_source, build_trainer, start_engine
from stillhouse.core.training import loop
from stillhouse.parallel.mesh import Mesh


class Started(NamedTuple):
    """A run before its first step. It has no folder, and writes nothing."""

    stage: Stage
    engine: Engine
    trainer: loop.Trainer

    def step(self) -> Metrics:
        metrics = loop.train_step(self.trainer, wants_stop=lambda: False).metrics
        assert metrics is not None
        return metrics


def quickstart_with(settings: dict[str, Any]) -> Config:
    return make_config(settings, base="quickstart")


def start_job(config: Config) -> Started:
    return start_stage(plan_stages(config)[0])


def start_stage(stage: Stage, mesh: Mesh | None = None, weights: StartingWeights | None = None) -> Started:
    inputs = stage.inputs
    engine = start_engine(stage, mesh or Mesh(inputs.device), weights or StartingWeights.of(inputs))
    return Started(stage, engine, build_trainer(engine, stage, build_source(engine, stage)))
