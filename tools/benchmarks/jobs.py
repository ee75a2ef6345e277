"""Builds training jobs as `stillhouse train` does, for benchmarks that take single steps."""

from typing import Any

from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.training.job import Job, build_job
from stillhouse.core.training.on_policy import OnPolicySource
from stillhouse.core.training.run import load_state
from stillhouse.core.training.sources import Source
from stillhouse.core.training.stages import Stage, plan_stages
from stillhouse.core.training.state import TrainState
from stillhouse.parallel.mesh import Mesh


def quickstart_with(settings: dict[str, Any]) -> Config:
    return make_config(settings, base="quickstart")


def start_job(config: Config) -> tuple[Job, TrainState, Source]:
    return start_stage(plan_stages(config)[0])


def start_stage(stage: Stage) -> tuple[Job, TrainState, Source]:
    job = build_job(stage.inputs, Mesh(stage.inputs.device), stage.inputs.teacher_weights(), stage.rates)
    source = Source(job, stage) if stage.inputs.config.rollout.mode == "none" else OnPolicySource(job, stage, None)
    return job, load_state(job, stage, stage.inputs.student.weights()), source
