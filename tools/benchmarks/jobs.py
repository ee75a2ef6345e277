"""Builds training jobs as `stillhouse train` does, for benchmarks that take single steps."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stillhouse.core.config.loading import load_config
from stillhouse.core.config.schema import Config
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.logs import log
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.training.inputs import read_inputs
from stillhouse.core.training.job import Job, build_job
from stillhouse.core.training.optimizer import assign_rates
from stillhouse.core.training.run import load_state
from stillhouse.core.training.state import TrainState
from stillhouse.parallel.mesh import Mesh


def quickstart_with(settings: Mapping[str, Any]) -> Config:
    return load_config("quickstart", [f"{key}={json.dumps(value)}" for key, value in settings.items()])


@contextmanager
def only_warnings() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


def start_job(config: Config) -> tuple[Job, TrainState, SampleOrder]:
    inputs = read_inputs(config, ["train"])
    config, spec = inputs.config, inputs.student.spec
    trainable = trainable_names(spec, config.model.freeze)
    job = build_job(inputs, Mesh(inputs.device), inputs.teacher.weights() if inputs.teacher else None, trainable)
    state = load_state(job, assign_rates(spec, trainable, config.optim), inputs.student.weights(), None)
    return job, state, SampleOrder.for_run(config, inputs.datasets["train"])
