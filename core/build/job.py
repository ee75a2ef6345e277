"""Builds the parts that training and evaluation have in common."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.losses import needs_reference
from stillhouse.core.build.models import build_batcher, build_model, load_reference
from stillhouse.core.build.sizing import choose_sizes, sampling_demand, show_sizes
from stillhouse.core.build.teacher_models import load_teachers
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import AUTO
from stillhouse.core.config.teacher_rules import DEFAULT_TOP_K
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.evaluation.evaluator import Evaluator
from stillhouse.core.evaluation.generation import GenerationMetrics, evaluation_answerer
from stillhouse.core.evaluation.held_out import HeldOutLoss
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.graphs import can_graph
from stillhouse.core.inference.rollout_engine import LocalEngine, RolloutEngine
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.dpo import PairPreparer
from stillhouse.core.objectives.objective import Objective
from stillhouse.core.objectives.preparation import Preparer, Reference, SamplePreparer
from stillhouse.core.objectives.routed import RoutedPreparer, with_teachers
from stillhouse.core.teacher.average import MovingAverage
from stillhouse.core.teacher.interface import Teacher
from stillhouse.core.training.out_of_memory import MemoryRetry
from stillhouse.core.utils.device import Stopwatch
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class Job:
    """The student's weights are the caller's to load."""

    model: Transformer
    batcher: MicroBatcher
    teachers: dict[str, Teacher]  # by name, all but those that the actors run
    averages: list[MovingAverage]  # those that teach. They begin once the weights are loaded
    reference: Reference | None
    engine: RolloutEngine | None  # if the job ever samples
    evaluator: Evaluator
    memory_retry: MemoryRetry
    stopwatch: Stopwatch

    @property
    def teacher(self) -> Teacher | None:
        """The one under `teacher`."""
        return self.teachers.get("")

    def release(self) -> None:
        for teacher in self.teachers.values():
            teacher.close()
        if self.engine is not None:
            self.engine.release()


def overlap_k(inputs: Inputs) -> int:
    """The k of the metric `topk_overlap`."""
    return min(inputs.scored_rows, *(teacher.top_k(inputs.scored_rows) or DEFAULT_TOP_K for teacher in inputs.teachers))


def with_pairs(inputs: Inputs, preparer: SamplePreparer | RoutedPreparer, model: Transformer) -> Preparer:
    return PairPreparer(preparer, preparer.batcher, model) if inputs.kind.steps == "pairs" else preparer


def _show_layout(inputs: Inputs, mesh: Mesh) -> None:
    config = inputs.config
    degrees = f"tp {mesh.tp.size}, pp {mesh.pp.size}, dp {mesh.dp.size}, ep {mesh.ep.size}"
    if mesh.cp.size > 1:
        degrees += f", cp {mesh.cp.size}"
    log.info("%s in %s; %s", mesh.device.type, config.run.precision, degrees)
    if mesh.cp.size > 1 and inputs.student.spec.dropout.attention and inputs.kind.command == "train":
        log.warning("With attention dropout, each context-parallel rank runs all of attention, to draw the same masks")
    if (config.model.activation_offloading or config.model.visual_activation_offloading) and mesh.device.type == "cpu":
        log.warning("On the CPU, offloading copies activations but frees no memory")


def _build_evaluator(
    inputs: Inputs,
    model: Transformer,
    batcher: MicroBatcher,
    teachers: dict[str, Teacher],
    reference: Reference | None,
    engine: RolloutEngine | None,
) -> Evaluator:
    config = inputs.config
    losses = inputs.losses
    compares_with_teacher = bool(teachers) and all(teacher.gives_states for teacher in teachers.values())
    preparer = SamplePreparer(
        batcher,
        reference=reference if needs_reference(losses.evaluation) else None,
        with_teacher_states=compares_with_teacher,
    )
    held_out = HeldOutLoss(
        Objective(model, losses.evaluation, losses.distillation),
        with_pairs(inputs, with_teachers(preparer, teachers), model),
        batch_size=config.train.batch_size * inputs.kind.samples_per_row,
        adapters=config.eval.adapters,
        comparison_k=overlap_k(inputs) if compares_with_teacher else 0,
    )
    generation = None
    if engine is not None:
        answerer = evaluation_answerer(inputs.answerer, config.eval)
        generation = GenerationMetrics(engine, answerer, inputs.scoring, config.eval, model.mesh, config.run.seed)
    datasets = {split: dataset for split, dataset in inputs.datasets.items() if split != "train"}
    return Evaluator(datasets, held_out, generation, inputs.generated_splits)


def build_job(
    inputs: Inputs,
    mesh: Mesh,
    teacher_weights: Mapping[str, Tensors],
    trainable: Collection[str] = (),
    starting_weights: Callable[[], Tensors] | None = None,
) -> Job:
    """Without `trainable`, the job only evaluates. `starting_weights` gives the reference's, if a term needs one."""
    config = inputs.config
    kind = inputs.kind
    _show_layout(inputs, mesh)
    model = build_model(inputs, mesh, trainable)
    rolls_out = kind.steps == "colocated" and config.rollout.url is None
    if rolls_out and mesh.device.type == "cuda" and not can_graph(model):
        cause = "ZeRO-3 gathers the weights" if model.sharded else "These experts need the host"
        log.warning("%s on each pass, so decode steps are not replayed as CUDA graphs", cause)
    demand = sampling_demand(inputs, mesh, rolls_out=rolls_out and bool(trainable))
    sizes = choose_sizes(inputs, mesh, trainable, model, demand)
    show_sizes(sizes, inputs)
    batcher = build_batcher(inputs, model, sizes.micro_batch_tokens)
    resizable = {"train.micro_batch_tokens": batcher} if config.train.micro_batch_tokens == AUTO else {}

    teachers = load_teachers(inputs, model, batcher, sizes, teacher_weights, trains=bool(trainable))

    reference = None
    if needs_reference(inputs.losses.training if trainable else inputs.losses.evaluation):
        reference = Reference(load_reference(inputs, model, starting_weights), inputs.losses.sampler_temperature)

    decoder = Decoder(model, sizes.decoder) if sizes.decoder else None
    engine = LocalEngine(decoder) if decoder else None
    shortest_sample = min(int(dataset.lengths.min()) for dataset in inputs.datasets.values())
    return Job(
        model=model,
        batcher=batcher,
        teachers=teachers.by_name,
        averages=teachers.averages,
        reference=reference,
        engine=engine,
        evaluator=_build_evaluator(inputs, model, batcher, teachers.by_name, reference, engine),
        memory_retry=MemoryRetry(mesh, resizable | teachers.resizable, decoder, shortest_sample),
        stopwatch=Stopwatch(mesh.device),
    )
