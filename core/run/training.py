"""Builds what the loop takes for a stage: its engine, its batch source and its intervals."""

from dataclasses import replace
from pathlib import Path

import torch

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.checkpoint.index import CARRIED, Checkpoint
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.data.sample import Selection
from stillhouse.core.evaluation.evaluator import BestMetric
from stillhouse.core.model.flops import Flops
from stillhouse.core.monitoring.speed import peak_flops
from stillhouse.core.rollout.actors.heartbeat import Heartbeat
from stillhouse.core.rollout.episode_rows import EpisodeLogger
from stillhouse.core.rollout.on_policy import ColocatedSource, RolloutSteps
from stillhouse.core.run.actors import build_collector, start_learner
from stillhouse.core.run.stages import Stage
from stillhouse.core.training.batch_source import BatchSource, DatasetSource
from stillhouse.core.training.loop import LoopConfig, StepFlops, Trainer
from stillhouse.parallel.init import without_timeout
from stillhouse.parallel.mesh import Mesh


def start_engine(stage: Stage, mesh: Mesh, weights: StartingWeights, checkpoint: Checkpoint | None = None) -> Engine:
    """Makes the engine that trains a stage. The student starts from the checkpoint, and from `weights` for the rest."""
    inputs = stage.inputs
    if checkpoint is not None:
        projections = inputs.hidden_loss.projections(checkpoint) if inputs.hidden_loss else {}
        # Carried tensors are read again for each save, and by then this checkpoint may have been removed.
        trained = {name: tensor for name, tensor in checkpoint.weights.items() if not name.startswith(CARRIED)}
        weights = replace(weights, student=weights.student | trained | projections)
    torch.manual_seed(inputs.config.run.seed + mesh.rank)  # for the user's own functions
    engine = Engine.from_inputs(inputs, mesh, weights, stage.groups)
    if checkpoint is not None:
        with without_timeout(mesh.host):  # one node's disk may be far slower than the others'
            engine.parts.state.restore(checkpoint, stage.steps, stage.optimizer_steps)
    if engine.parts.state.uncalibrated is not None:
        rows = min(inputs.config.model.calibration_samples, sum(stage.order.sizes))
        engine.calibrate(Selection(stage.dataset, stage.order.at(range(rows))))
    return engine


def build_trainer(engine: Engine, stage: Stage, source: BatchSource) -> Trainer:
    inputs = stage.inputs
    mesh = engine.mesh
    teachers: dict[str | None, Flops | None] = {
        teacher.name: Flops.of(teacher.running_spec) if teacher.running_spec else None for teacher in inputs.teachers
    }
    peak = peak_flops(inputs.config.run, mesh.device, inputs.dtype) * mesh.world.size
    flops = StepFlops(Flops.of(inputs.student.spec, stage.groups), teachers, peak)
    keeps_gradient = any(callback.takes_engine for callback in inputs.callbacks)
    return Trainer(engine, source, stage.lr_scale, flops, keeps_gradient)


def build_loop_config(stage: Stage) -> LoopConfig:
    config = stage.inputs.config
    splits = set(stage.inputs.datasets) - {"train"}
    if config.eval.export_best:  # the test split describes the export, so it waits until the best is known
        splits.discard("test")
    return LoopConfig(
        last_step=stage.steps[-1],
        splits=splits,
        eval_first=config.train.eval_first,
        eval_every=config.train.eval_every,
        save_every=config.train.save_every,
        best_metric=BestMetric.of(config.eval),
    )


def _rollout_steps(inputs: Inputs, mesh: Mesh) -> RolloutSteps:
    config = inputs.config
    has_view = any(teacher.view is not None and teacher.kind == "live" for teacher in inputs.teachers)
    logger = EpisodeLogger(Path(config.run.dir).expanduser(), config.rollout.log_episodes, inputs.generator)
    return RolloutSteps(
        rewards=inputs.scoring.rewards,
        temperature=config.rollout.temperature,
        mask_truncated=config.loss.grpo.mask_truncated,
        terms=[term.name for term in inputs.losses.rollouts],
        needs_rows=has_view or len(inputs.teachers) > 1,
        logger=logger if mesh.is_main and logger.count else None,
    )


def build_source(
    engine: Engine, stage: Stage, saver: Saver | None = None, heartbeat: Heartbeat | None = None
) -> BatchSource:
    """Returns the source of a stage's samples. Only a learner needs `saver`, to publish with, and `heartbeat`."""
    inputs = stage.inputs
    parts = engine.parts
    if not inputs.kind.has_rollouts:
        return DatasetSource(stage.dataset, stage.order, parts.batches.prefetch)
    steps = _rollout_steps(inputs, engine.mesh)
    if inputs.kind.has_actors:
        assert saver is not None and heartbeat is not None
        return start_learner(engine, stage, steps, saver, heartbeat)
    return ColocatedSource(build_collector(engine, stage), steps, parts.stopwatch)
