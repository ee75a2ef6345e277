"""Builds the models of a job on its mesh."""

import math
import signal
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.data.dataset import Samples
from stillhouse.core.data.packing import Planner
from stillhouse.core.device import Stopwatch
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.graphs import can_graph
from stillhouse.core.logs import log
from stillhouse.core.model.flops import Flops
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.setup.sizing import Sizes, choose_sizes, sampling_demand, show_sizes
from stillhouse.core.teacher.cached import CachedTeacher, open_shards
from stillhouse.core.teacher.live import LiveTeacher, Scorer
from stillhouse.core.training.console import show_model
from stillhouse.core.training.evaluation import Evaluator
from stillhouse.core.training.generation import evaluate_answers
from stillhouse.core.training.inputs import Inputs
from stillhouse.core.training.metrics import Row
from stillhouse.core.training.objective import Objective
from stillhouse.core.training.speed import peak_flops
from stillhouse.core.training.teacher_inputs import teacher_degrees
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.mesh import Group, Mesh, open_mesh


@dataclass(frozen=True)
class Job:
    """What training and evaluation have in common. The student's weights are the caller's to load."""

    inputs: Inputs
    model: Transformer
    teacher: LiveTeacher | CachedTeacher | None
    objective: Objective
    planner: Planner
    decoder: Decoder | None  # if the job ever samples
    stopwatch: Stopwatch
    costs: list[Flops]  # the student's, then a live teacher's
    peak_flops: float  # of all ranks

    def flops(self, dataset: Samples, samples: Sequence[int], with_teacher: bool = True) -> float:
        lengths, targets = dataset.lengths[list(samples)], int(dataset.target_counts[list(samples)].sum())
        return sum(cost.count(lengths, targets) for cost in self.costs[: 1 + with_teacher])

    def evaluate(self, split: str, step: int = 0) -> Row:
        inputs, dataset = self.inputs, self.inputs.datasets[split]
        row: Row = Evaluator(self.objective, self.teacher, self.planner).run(split, dataset)
        if inputs.generates_on(split):
            assert self.decoder is not None
            row |= evaluate_answers(self.decoder, split, dataset, inputs.config, inputs.answerer, inputs.scoring, step)
        return row


def join_mesh(inputs: Inputs) -> AbstractContextManager[Mesh]:
    parallel = inputs.config.parallel
    timeout = timedelta(seconds=parallel.timeout_seconds)
    return open_mesh(inputs.device, parallel.tp, parallel.pp, parallel.sequence_parallel, timeout, parallel.ep)


@contextmanager
def stop_on_sigterm() -> Iterator[threading.Event]:
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield stop
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        yield stop
    finally:
        signal.signal(signal.SIGTERM, previous)


def _planner(inputs: Inputs, model: Transformer, micro_batch_tokens: int) -> Planner:
    config, mesh = inputs.config, model.mesh if model.spec.experts else replace(model.mesh, ep=Group())
    budget = micro_batch_tokens if config.data.packing else 0
    return Planner(mesh, budget, config.parallel.distributed_dataloading, inputs.answerer.sampling.read_pixels)


def _common_options(inputs: Inputs) -> dict[str, Any]:
    config, backend = inputs.config, "compile" if inputs.config.train.compile else "auto"
    return {"scored_rows": inputs.scored_rows, "dispatch": config.parallel.token_dispatch, "backend": backend}


def load_scorer(inputs: Inputs, mesh: Mesh, weights: Tensors, sizes: Sizes) -> Scorer:
    config, teacher = inputs.config, inputs.teacher
    assert teacher is not None and config.teacher.top_k is not None
    tp, ep = teacher_degrees(config, teacher.spec)
    if (tp, ep) != (mesh.tp.size, mesh.ep.size):
        mesh = mesh.regrouped(tp, ep, config.parallel.sequence_parallel)
    model = Transformer(
        teacher.spec,
        mesh,
        inputs.dtype,
        quantized=bool(config.teacher.quantize),
        attention=config.teacher.attention,
        **_common_options(inputs),
    )
    show_model("teacher", teacher.name, model)
    load_weights(model, weights)
    top_k = min(config.teacher.top_k, inputs.scored_rows)
    planner = _planner(inputs, model, sizes.teacher_micro_batch_tokens)
    return Scorer(model, planner, top_k, config.loss.temperature, config.rollout.mode != "none")


def _head_at_student_cuts(inputs: Inputs, teacher: Transformer, mesh: Mesh, weights: Tensors) -> VocabShard | None:
    needed = not inputs.config.teacher.top_k or inputs.datasets.keys() - {"train"}
    if not needed or not mesh.is_last_stage:
        return None
    if teacher.mesh.tp.size == mesh.tp.size:
        return teacher.vocab()
    spec, rows = teacher.spec, mesh.tp.share(inputs.scored_rows)
    head = torch.empty(len(rows), spec.hidden, dtype=inputs.dtype, device=mesh.device)
    weights[spec.head_name].read_into(head, (rows.start, 0))
    return VocabShard(head, rows.start, inputs.scored_rows, mesh.tp.handle, spec.logit_softcap)


def _load_teacher(
    inputs: Inputs, planner: Planner, weights: Tensors | None, sizes: Sizes
) -> LiveTeacher | CachedTeacher | None:
    if inputs.manifest is not None:
        folder = Path(str(inputs.config.teacher.cache)).expanduser()
        shards = open_shards(folder, inputs.manifest, inputs.datasets, planner.mesh)
        log.info("teacher: the top %d of %s, from %s", inputs.manifest.top_k, inputs.manifest.teacher_names[0], folder)
        return CachedTeacher(shards, inputs.manifest, planner)
    if weights is None:
        return None
    scorer = load_scorer(inputs, planner.mesh, weights, sizes)
    return LiveTeacher(scorer, planner, _head_at_student_cuts(inputs, scorer.model, planner.mesh, weights))


def build_model(inputs: Inputs, mesh: Mesh, trainable: Collection[str] = (), role: str = "model") -> Transformer:
    model = Transformer(
        inputs.student.spec,
        mesh,
        inputs.dtype,
        is_trainable=set(trainable).__contains__,
        stages=inputs.layers,
        recompute=inputs.config.model.recompute,
        offload=inputs.config.model.activation_offloading,
        offload_vision=inputs.config.model.visual_activation_offloading,
        quantized=bool(inputs.config.model.quantize),
        attention=inputs.config.model.attention,
        **_common_options(inputs),
    )
    show_model(role, inputs.student.name, model, list(trainable))
    return model


def build_job(inputs: Inputs, mesh: Mesh, teacher_weights: Tensors | None, trainable: Collection[str] = ()) -> Job:
    config = inputs.config
    degrees = (mesh.tp.size, mesh.pp.size, mesh.dp.size)
    log.info("%s in %s; tp %d, pp %d, dp %d, ep %d", mesh.device.type, config.run.precision, *degrees, mesh.ep.size)
    if (config.model.activation_offloading or config.model.visual_activation_offloading) and mesh.device.type == "cpu":
        log.warning("On the CPU, offloading copies activations but frees no memory")
    model = build_model(inputs, mesh, trainable)
    if config.rollout.mode == "colocated" and mesh.device.type == "cuda" and not can_graph(model):
        log.warning("These experts need the host on each pass, so decode steps are not replayed as CUDA graphs")
    demand = sampling_demand(inputs, mesh, rolls_out=config.rollout.mode == "colocated" and bool(trainable))
    sizes = choose_sizes(inputs, mesh, trainable, model, demand)
    show_sizes(sizes, inputs)
    planner = _planner(inputs, model, sizes.micro_batch_tokens)
    decoder = Decoder(model, sizes.decoder) if sizes.decoder else None
    teacher = _load_teacher(inputs, planner, teacher_weights, sizes)
    costs = [Flops.of(model.spec, trainable)]
    costs += [Flops.of(teacher.scorer.model.spec)] if isinstance(teacher, LiveTeacher) else []
    peak = peak_flops(config.run, mesh.device, inputs.dtype) * mesh.world.size if trainable else math.nan
    return Job(
        inputs, model, teacher, Objective.of(model, config), planner, decoder, Stopwatch(mesh.device), costs, peak
    )
