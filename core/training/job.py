"""Builds the models of a job on its mesh."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta

from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.data.packing import Planner
from stillhouse.core.logs import log
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.live import LiveTeacher
from stillhouse.core.training.console import show_model
from stillhouse.core.training.evaluation import evaluate_split
from stillhouse.core.training.inputs import Inputs
from stillhouse.core.training.objective import Objective, loss_options
from stillhouse.parallel.mesh import Mesh, open_mesh


@dataclass(frozen=True)
class Job:
    """What training and evaluation have in common. The student's weights are the caller's to load."""

    inputs: Inputs
    model: Transformer
    teacher: LiveTeacher | None
    objective: Objective
    planner: Planner

    def micro_batches(self, samples: list[int]) -> list[MicroBatch]:
        """This rank's share of a training step, with the teacher's scores."""
        batches = self.planner.micro_batches(self.inputs.datasets["train"], samples)
        if self.teacher is not None:
            self.teacher.score(batches)
        return batches

    def evaluate(self, split: str) -> dict[str, float]:
        dataset, batch_size = self.inputs.datasets[split], self.inputs.config.train.batch_size
        return evaluate_split(split, dataset, self.objective, self.teacher, self.planner, batch_size)


def join_mesh(inputs: Inputs) -> AbstractContextManager[Mesh]:
    parallel = inputs.config.parallel
    timeout = timedelta(seconds=parallel.timeout_seconds)
    return open_mesh(inputs.device, parallel.tp, parallel.pp, parallel.sequence_parallel, timeout)


def _load_teacher(inputs: Inputs, mesh: Mesh, weights: Tensors) -> LiveTeacher:
    assert inputs.teacher is not None and inputs.config.teacher.top_k is not None
    model = Transformer(inputs.teacher.spec, mesh, inputs.dtype, scored_rows=inputs.scored_rows)
    show_model("teacher", inputs.teacher.name, model)
    load_weights(model, weights)
    return LiveTeacher(model, min(inputs.config.teacher.top_k, inputs.scored_rows), inputs.config.loss.temperature)


def build_job(inputs: Inputs, mesh: Mesh, teacher_weights: Tensors | None, trainable: Collection[str] = ()) -> Job:
    config = inputs.config
    log.info(
        "%s in %s; tp %d, pp %d, dp %d",
        *(mesh.device.type, config.run.precision, mesh.tp.size, mesh.pp.size, mesh.dp.size),
    )
    if config.model.activation_offloading and mesh.device.type == "cpu":
        log.warning("On the CPU, model.activation_offloading copies activations but frees no memory")
    model = Transformer(
        inputs.student.spec,
        mesh,
        inputs.dtype,
        is_trainable=set(trainable).__contains__,
        stages=inputs.stages,
        scored_rows=inputs.scored_rows,
        recompute=config.model.recompute,
        offload=config.model.activation_offloading,
    )
    show_model("model", inputs.student.name, model, list(trainable))
    teacher = None if teacher_weights is None else _load_teacher(inputs, mesh, teacher_weights)
    assert config.train.micro_batch_tokens is not None
    budget = config.train.micro_batch_tokens if config.data.packing else 0
    planner = Planner(mesh, budget, config.parallel.distributed_dataloading)
    return Job(inputs, model, teacher, Objective(model, loss_options(config.loss), teacher is not None), planner)
