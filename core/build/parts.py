"""Builds an engine's parts from a command's inputs, and evaluates a split on an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.models import build_batcher, build_model, load_reference
from stillhouse.core.build.sizing import SamplerCapacity, choose_sizes, sampler_capacity, show_sizes
from stillhouse.core.build.teacher_models import load_teachers
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import DEFAULT_TOP_K
from stillhouse.core.data.sample import SampleChecker
from stillhouse.core.evaluation.evaluator import answer_and_score, generation_metrics, held_out_metrics
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.graphs import can_graph
from stillhouse.core.inference.sampler import LocalEngine
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.monitoring.console import show_memory
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.objectives.auxiliary_terms import (
    ExactComparison,
    RouterLosses,
    TopKOverlap,
    selection_bias_updates,
)
from stillhouse.core.objectives.interface import AuxiliaryTerm
from stillhouse.core.objectives.objective import Objective, needs_reference
from stillhouse.core.objectives.step_loss import Loss
from stillhouse.core.optim.loss_scaler import LossScaler
from stillhouse.core.optim.optimizer import DistributedOptimizer
from stillhouse.core.optim.param_groups import ParamGroup
from stillhouse.core.rollout.actors.learner import RecordedTeacher
from stillhouse.core.training.batches import BatchBuilder
from stillhouse.core.training.engine import BaseEngine, EngineParts
from stillhouse.core.training.out_of_memory import MemoryRetry
from stillhouse.core.training.state import TrainState
from stillhouse.core.utils.device import Stopwatch
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class StartingWeights:
    """The lazy weights that an engine's models are loaded with."""

    student: Tensors
    teachers: Mapping[str, Tensors] = field(default_factory=dict)  # by name, for those that run here
    reference: Callable[[], Tensors] | None = None  # is called only if a term needs a reference model

    @staticmethod
    def of(inputs: Inputs) -> "StartingWeights":
        """Returns those that the config names. It downloads them."""
        return StartingWeights(inputs.student.weights(), inputs.teacher_weights(), inputs.student.weights)


def _overlap_k(inputs: Inputs) -> int:
    """Returns the k of the metric `topk_overlap`."""
    return min(inputs.scored_rows, *(teacher.top_k(inputs.scored_rows) or DEFAULT_TOP_K for teacher in inputs.teachers))


def _show_layout(inputs: Inputs, mesh: Mesh) -> None:
    config = inputs.config
    degrees = f"tp {mesh.tp.size}, pp {mesh.pp.size}, dp {mesh.dp.size}, ep {mesh.ep.size}"
    if mesh.cp.size > 1:
        degrees += f", cp {mesh.cp.size}"
    log.info("%s in %s; %s", mesh.device.type, config.run.precision, degrees)


def _training_losses(inputs: Inputs, model: Transformer, trains: bool) -> tuple[Loss, Loss]:
    """Returns the loss on fixed samples, and that on rollouts."""
    settings = inputs.config.loss
    terms = inputs.losses
    auxiliary: list[AuxiliaryTerm] = []
    if model.spec.experts:
        weights = (settings.router_balance_weight, settings.router_z_weight)
        auxiliary.append(RouterLosses(model.spec.experts, model.mesh, *weights, bool(settings.router_bias_rate)))
    if inputs.hidden_loss and trains:
        auxiliary.append(inputs.hidden_loss.loss(model))
    overlap = [TopKOverlap(model, _overlap_k(inputs))] if inputs.teachers else []
    fixed = Objective(model, terms.training, terms.distillation)
    on_rollouts = Objective(model, terms.rollouts, terms.distillation, terms.sampler_temperature)
    return Loss(fixed, auxiliary), Loss(on_rollouts, [*overlap, *auxiliary])


def _sample_checker(inputs: Inputs) -> SampleChecker:
    max_length = inputs.config.model.max_seq_len
    natives = [teacher.native for teacher in inputs.teachers if teacher.native and not teacher.view]
    for model in (inputs.student, *natives):
        if model.spec.names.positions:  # a learned table, which has no more rows
            max_length = min(max_length, model.spec.max_positions)
    sees_images = inputs.student.spec.vision is not None
    return SampleChecker(inputs.scored_rows, max_length, list(inputs.config.teachers), sees_images, inputs.text_format)


def build_parts(
    inputs: Inputs,
    mesh: Mesh,
    weights: StartingWeights,
    groups: dict[str, ParamGroup],
    capacity: SamplerCapacity | None,
) -> EngineParts:
    """Builds and loads the models. `groups` name the trainable weights, and without any the engine only runs them.

    `capacity` sizes the sampler of a command that only samples. Otherwise it follows from the rollouts and evaluation.
    """
    config = inputs.config
    trains = bool(groups)
    _show_layout(inputs, mesh)
    model = build_model(inputs, mesh, groups)
    rolls_out = inputs.kind.rollout_engine == "local" and (trains or inputs.kind.command == "actor")
    if rolls_out and mesh.device.type == "cuda" and not can_graph(model):
        cause = "ZeRO-3 gathers the weights" if model.sharded else "These experts need the host"
        log.warning("%s on each pass, so decode steps are not replayed as CUDA graphs", cause)
    sizes = choose_sizes(inputs, mesh, groups, model, capacity or sampler_capacity(inputs, mesh, rolls_out))
    show_sizes(sizes, inputs)
    has_router_losses = bool(model.spec.experts) and inputs.kind.trains
    batcher = build_batcher(inputs, model, sizes.micro_batch_tokens, sizes.tree_tokens, has_router_losses)

    teachers = load_teachers(inputs, model, batcher, sizes, weights.teachers, trains)
    by_name = teachers.by_name
    if trains:  # the others are run by the actors, whose records bring their scores
        by_name = {teacher.name: by_name.get(teacher.name) or RecordedTeacher(mesh) for teacher in inputs.teachers}
    reference = None
    if needs_reference(inputs.losses.training if trains else inputs.losses.evaluation):
        reference = load_reference(inputs, model, weights.reference)

    hidden_loss = inputs.hidden_loss if trains else None
    student_weights = weights.student
    if hidden_loss is not None:
        student_weights = hidden_loss.initial_projections | student_weights
    optimizer = DistributedOptimizer(model, config.optim, groups, student_weights, inputs.optimizers)
    show_memory(mesh, "loading")
    for average in teachers.averages:
        average.begin(optimizer.buffers)
    bias_updates = selection_bias_updates(model, config.loss.router_bias_rate, config.model.freeze) if trains else []

    decoder = Decoder(model, sizes.decoder) if sizes.decoder else None
    resizable = {"train.micro_batch_tokens": batcher} if config.train.micro_batch_tokens == AUTO else {}
    shortest_sample = min((int(dataset.lengths.min()) for dataset in inputs.datasets.values()), default=1)
    stopwatch = Stopwatch(mesh.device)
    teacher_layers = hidden_loss.teacher_layers(by_name[""], model) if hidden_loss else None
    fixed_loss, rollout_loss = _training_losses(inputs, model, trains)
    state = TrainState(
        optimizer,
        LossScaler.for_precision(config.run.precision),
        averages=teachers.averages,
        uncalibrated=student_weights if model.rounded else None,
    )
    return EngineParts(
        state=state,
        batches=BatchBuilder(model, batcher, stopwatch, by_name, teacher_layers, reference),
        checker=_sample_checker(inputs),
        fixed_loss=fixed_loss,
        rollout_loss=rollout_loss,
        optim=config.optim,
        after_update=[*bias_updates, *(average.update for average in teachers.averages)],
        sampler=LocalEngine(decoder) if decoder else None,
        memory_retry=MemoryRetry(mesh, resizable | teachers.resizable, decoder, shortest_sample),
        stopwatch=stopwatch,
        seed=config.run.seed,
        calibration_samples=config.model.calibration_samples,
    )


def evaluate_split(inputs: Inputs, engine: BaseEngine, split: str, step: int) -> Metrics:
    """Returns a split's metrics. All ranks must call it together, and all get the same."""
    config = inputs.config
    parts = engine.parts
    teachers = parts.batches.teachers if inputs.kind.evaluates_with_teacher else {}
    compares_with_teacher = bool(teachers) and all(teacher.gives_states for teacher in teachers.values())
    model = engine.model
    comparisons: list[AuxiliaryTerm] = []
    if compares_with_teacher:
        comparisons = [ExactComparison(model), TopKOverlap(model, _overlap_k(inputs), stride=1)]
    loss = Loss(Objective(model, inputs.losses.evaluation, inputs.losses.distillation), comparisons)
    measure = partial(engine.measure, adapters=config.eval.adapters, with_teachers=bool(teachers))
    dataset = inputs.datasets[split]
    metrics = held_out_metrics(dataset, loss, measure, config.train.batch_size * inputs.kind.samples_per_row)
    if parts.sampler is not None and split in inputs.generated_splits:
        scored = answer_and_score(dataset, parts.sampler, inputs.generator, inputs.scoring, config, step, engine.mesh)
        metrics |= generation_metrics(dataset, scored, inputs.scoring, config.eval, engine.mesh)
    return {f"{split}_{name}": value for name, value in metrics.items()}
