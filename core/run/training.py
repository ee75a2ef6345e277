"""Builds what the loop takes for a stage: its state, its trainer, its batch source and its cadence."""

from typing import Any

import torch

from stillhouse.core.build.job import Job, overlap_k, with_pairs
from stillhouse.core.build.served_rollouts import build_served_engine
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.evaluation.evaluator import BestMetric
from stillhouse.core.model.spec.flops import Flops
from stillhouse.core.monitoring.console import show_memory
from stillhouse.core.monitoring.speed import peak_flops
from stillhouse.core.objectives.objective import Objective
from stillhouse.core.objectives.preparation import Preparer, SamplePreparer
from stillhouse.core.objectives.routed import with_teachers
from stillhouse.core.objectives.router_losses import RouterLosses
from stillhouse.core.objectives.selection_bias import selection_bias_updates
from stillhouse.core.objectives.step_loss import TrainingLoss
from stillhouse.core.optim.loss_scaler import LossScaler
from stillhouse.core.optim.optimizer import MappedOptimizer
from stillhouse.core.rollout.actors.recorded_teacher import RecordedTeacher
from stillhouse.core.rollout.on_policy import ColocatedSource, RolloutSteps
from stillhouse.core.rollout.served.engine import ServedSource
from stillhouse.core.run.actors import build_collector, start_learner
from stillhouse.core.run.stages import Stage
from stillhouse.core.training.batch_source import BatchSource, DatasetSource, StepFlops
from stillhouse.core.training.loop import Cadence, Trainer
from stillhouse.core.training.state import TrainState

# With rollouts the terms differ in the tokens that they count. By term: the metric that says how many, and its count.
TOKEN_METRICS = {
    "ce_loss": ("ce_tokens", "targets"),
    "kd_loss": ("kd_tokens", "targets"),
    "policy_loss": ("policy_tokens", "policy_tokens"),
    "gold_ce_loss": ("gold_ce_tokens", "gold_tokens"),
}


def load_state(job: Job, stage: Stage, weights: Tensors, checkpoint: Checkpoint | None = None) -> TrainState:
    """Loads the student's weights into the optimizer's buffers: the checkpoint's, and `weights` for any others."""
    if checkpoint is not None:
        weights = weights | checkpoint.weights
    if stage.inputs.hidden_loss is not None:
        weights = weights | stage.inputs.hidden_loss.projections(checkpoint)
    config = stage.inputs.config
    mesh = job.model.mesh
    torch.manual_seed(config.run.seed + mesh.rank)
    optimizer = MappedOptimizer(job.model, config.optim, stage.rates)
    load_weights(job.model, weights)
    show_memory(mesh, "loading")
    optimizer.allocate_state()
    # From the files, which may hold more digits than the training precision does.
    load_boxes(weights, optimizer.views(masters=True, moments=False))
    show_memory(mesh, "making the optimizer")
    loss_scaler = LossScaler.for_precision(config.run.precision)
    for average in job.averages:
        average.begin(optimizer.buffers)
    return TrainState(optimizer, loss_scaler, averages=job.averages)


def build_trainer(job: Job, stage: Stage) -> Trainer:
    inputs = stage.inputs
    config = inputs.config
    losses = inputs.losses
    model = job.model
    mesh = model.mesh
    router_losses = None
    if model.spec.experts:
        router_losses = RouterLosses(
            model.spec.experts,
            mesh,
            balance_weight=config.loss.router_balance_weight,
            z_weight=config.loss.router_z_weight,
        )
    loss = TrainingLoss(
        Objective(model, losses.training, losses.distillation, losses.sampler_temperature),
        router_losses,
        overlap_k=overlap_k(inputs) if inputs.kind.has_rollouts and inputs.kind.has_teacher else 0,
        hidden_loss=inputs.hidden_loss.loss(model) if inputs.hidden_loss else None,
    )
    bias_updates = selection_bias_updates(model, config.loss.router_bias_rate, config.model.freeze)
    return Trainer(
        model=model,
        loss=loss,
        lr=config.optim.lr,
        lr_scale=stage.lr_scale,
        max_grad_norm=config.optim.max_grad_norm,
        stopwatch=job.stopwatch,
        peak_flops=peak_flops(config.run, mesh.device, inputs.dtype) * mesh.world.size,
        after_update=[*bias_updates, *(average.update for average in job.averages)],
    )


def build_cadence(stage: Stage) -> Cadence:
    config = stage.inputs.config
    splits = set(stage.inputs.datasets) - {"train"}
    if config.eval.export_best:  # the test split describes the export, so it waits until the best is known
        splits.discard("test")
    return Cadence(
        last_step=stage.steps[-1],
        splits=splits,
        eval_first=config.train.eval_first,
        eval_every=config.train.eval_every,
        save_every=config.train.save_every,
        best_metric=BestMetric.of(config.eval),
    )


def _step_flops(stage: Stage) -> StepFlops:
    inputs = stage.inputs
    teachers = {
        teacher.name: Flops.of(teacher.native.spec) if teacher.native and teacher.kind == "live" else None
        for teacher in inputs.teachers
    }
    return StepFlops(Flops.of(inputs.student.spec, stage.rates), teachers)


def _with_layer_states(preparer: Preparer, job: Job, stage: Stage) -> Preparer:
    plan = stage.inputs.hidden_loss
    return preparer if plan is None else plan.preparer(preparer, job.teachers[""], job.model)


def _rollout_steps(job: Job, stage: Stage) -> RolloutSteps:
    inputs = stage.inputs
    mesh = job.model.mesh
    teachers = {teacher.name: job.teachers.get(teacher.name) or RecordedTeacher(mesh) for teacher in inputs.teachers}
    preparer = with_teachers(SamplePreparer(job.batcher, reference=job.reference, lap=job.stopwatch.lap), teachers)
    return RolloutSteps(
        preparer=_with_layer_states(preparer, job, stage),
        gold_preparer=SamplePreparer(job.batcher, lap=job.stopwatch.lap),
        rewards=inputs.scoring.rewards,
        mask_truncated=inputs.config.loss.grpo.mask_truncated,
        count_metrics=dict(TOKEN_METRICS[term.name] for term in inputs.losses.training if term.name in TOKEN_METRICS),
        flops=_step_flops(stage),
        mesh=mesh,
        seed=inputs.config.run.seed,
    )


def build_source(
    job: Job, stage: Stage, steps_done: int = 0, saver: Saver | None = None, source_state: dict[str, Any] | None = None
) -> BatchSource:
    """Only a learner needs the last three: it publishes its first weights, and notes what it trains on."""
    inputs = stage.inputs
    mesh = job.model.mesh
    if inputs.kind.steps == "async":
        assert saver is not None and source_state is not None
        return start_learner(job, stage, _rollout_steps(job, stage), steps_done, saver, source_state)
    if inputs.kind.steps == "colocated" and inputs.config.rollout.url is not None:
        collector = build_collector(stage, build_served_engine(inputs, job.model, is_trained=True), mesh)
        return ServedSource(collector, stage.order, _rollout_steps(job, stage), job.stopwatch)
    if inputs.kind.steps == "colocated":
        assert job.engine is not None
        collector = build_collector(stage, job.engine, mesh)
        return ColocatedSource(collector, stage.order, _rollout_steps(job, stage), job.stopwatch)
    preparer = with_teachers(SamplePreparer(job.batcher, reference=job.reference, lap=job.stopwatch.lap), job.teachers)
    return DatasetSource(
        dataset=inputs.datasets["train"],
        order=stage.order,
        preparer=_with_layer_states(with_pairs(inputs, preparer, job.model), job, stage),
        flops=_step_flops(stage),
        seed=inputs.config.run.seed,
        dp_index=mesh.dp.index,
    )
