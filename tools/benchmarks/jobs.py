"""Builds training jobs as `stillhouse train` does, for benchmarks that take single steps."""

from typing import Any, NamedTuple

from stillhouse.core.build.job import Job, build_job
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.run.training import build_source, build_trainer, load_state
from stillhouse.core.training import loop
from stillhouse.core.training.batch_source import BatchSource
from stillhouse.core.training.state import TrainState
from stillhouse.parallel.mesh import Mesh


class Started(NamedTuple):
    """A run before its first step. It has no folder, and writes nothing."""

    stage: Stage
    job: Job
    trainer: loop.Trainer
    state: TrainState
    source: BatchSource

    def step(self) -> Metrics:
        metrics = loop.train_step(self.trainer, self.state, self.source, wants_stop=lambda: False).metrics
        assert metrics is not None
        return metrics


def quickstart_with(settings: dict[str, Any]) -> Config:
    return make_config(settings, base="quickstart")


def start_job(config: Config) -> Started:
    return start_stage(plan_stages(config)[0])


def start_stage(stage: Stage, mesh: Mesh | None = None) -> Started:
    inputs = stage.inputs
    job = build_job(inputs, mesh or Mesh(inputs.device), inputs.teacher_weights(), stage.rates, inputs.student.weights)
    state = load_state(job, stage, inputs.student.weights())
    return Started(stage, job, build_trainer(job, stage), state, build_source(job, stage))
