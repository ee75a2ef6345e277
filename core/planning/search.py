"""Goes through the layouts that a job could have, and ranks those that fit by their estimated step time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from stillhouse.core.model.layout import layout_error
from stillhouse.core.model.spec import DeltaNetSpec, MixerSpec, ShortConvSpec
from stillhouse.core.planning.job_time import JobTimer, StepTime
from stillhouse.core.planning.layout import USABLE, Layout, ParallelDims
from stillhouse.core.planning.weights import ModelWeights

MAX_PP = 16
MAX_CP = 16
# The values of `model.recompute` that the planner tries, the fastest first.
RECOMPUTE = [(), ("norm", "mlp_act"), ("norm", "mlp"), ("layer",)]


class Candidate(NamedTuple):
    """A layout that fits."""

    layout: Layout
    time: StepTime

    @property
    def seconds(self) -> float:
        return self.time.total.seconds


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _suits(model: ModelWeights, role: str, dims: ParallelDims) -> bool:
    if model.quantized and dims.tp > 1:
        return False
    return layout_error(dims.gpus, dims.tp, dims.pp, dims.ep, dims.virtual_stages, {role: model.spec}) is None


def _splits(timer: JobTimer, model: ModelWeights, role: str, pp: int, virtual_stages: int) -> Iterator[ParallelDims]:
    """Yields the dims without cp that suit a model. Tensor parallelism stays within a node."""
    cluster = timer.cluster
    stage_ranks = cluster.gpus // pp
    eps = _divisors(stage_ranks) if model.spec.experts else [1]
    for tp, ep in product(_divisors(stage_ranks), eps):
        dims = ParallelDims(cluster.gpus, tp, pp=pp, ep=ep, virtual_stages=virtual_stages)
        if tp <= cluster.per_node and _suits(model, role, dims):
            yield dims
            if tp < stage_ranks:  # one rank has nobody to shard with
                yield dims._replace(zero=3)


def _heads_of(mixer: MixerSpec) -> int:
    """Returns into how many parts context parallelism can split a mixer."""
    if isinstance(mixer, ShortConvSpec):
        return mixer.width
    return mixer.value_heads if isinstance(mixer, DeltaNetSpec) else mixer.heads


def _student_layouts(timer: JobTimer, pp: int) -> Iterator[Layout]:
    heads = min(_heads_of(layer.mixer) for layer in timer.job.student.layer_specs)
    for virtual_stages in (1, 2) if pp > 1 else (1,):
        for dims in _splits(timer, timer.job.weights, "model", pp, virtual_stages):
            for cp in _divisors(dims.dp_cp):
                if cp <= min(MAX_CP, heads // dims.tp):  # no rank may be left without a head
                    yield Layout(dims._replace(cp=cp))


def _layouts(timer: JobTimer) -> Iterator[list[Layout]]:
    """Yields, for each layout of the student, its variants with each split of the largest teacher."""
    job = timer.job
    largest = None
    others = []  # they keep their settings, so a layout must suit those
    for memory in timer.estimator.teachers:
        if memory.teacher is job.teacher:
            largest = memory.weights
        elif memory.weights is not None and not memory.teacher.shares_student:
            others.append((memory.weights, memory.teacher))
    for pp in _divisors(timer.cluster.gpus):
        if pp > MAX_PP:
            break
        splits = list(_splits(timer, largest, "teacher", pp, 1)) if largest else []
        for layout in _student_layouts(timer, pp):
            if all(_suits(weights, "teacher", job.teacher_dims(other, layout)) for weights, other in others):
                yield [replace(layout, teacher=dims.beside(layout.student)) for dims in splits] if largest else [layout]


def _savings(timer: JobTimer, layout: Layout) -> Iterator[Layout]:
    """Yields `layout` with each saving, the fastest first. The last is offloading, if the host has room for it."""
    for recompute in RECOMPUTE:
        yield replace(layout, recompute=recompute)
    offloaded = replace(layout, recompute=("layer",), offload=True)
    if timer.job.on_gpu and timer.estimator.most_pinned_bytes(offloaded) <= USABLE * timer.host_bytes:
        yield offloaded


def _with_least_recompute(timer: JobTimer, layout: Layout, room: float) -> Layout | None:
    estimator = timer.estimator
    savings = _savings(timer, layout)
    fastest = next(savings)
    if estimator.fits(fastest, room):
        return fastest
    others = list(savings)
    if not estimator.fits(others[-1], room):
        return None
    return next(other for other in others if estimator.fits(other, room))


def _fastest(timer: JobTimer, variants: list[Layout], room: float) -> Candidate | None:
    """Returns the fastest of layouts that differ only in the teacher's split, or None if none fits."""
    least_seconds = {variant: timer.teacher_time(timer.job.teacher, variant).seconds for variant in variants}
    best = None
    others_seconds = 0.0  # the least that all but the teacher can take, which is with unlimited memory
    for variant in sorted(variants, key=least_seconds.__getitem__):
        if best is not None and least_seconds[variant] + others_seconds >= best.seconds:
            break
        layout = _with_least_recompute(timer, variant, room)
        if layout is None:
            continue
        if best is None:
            others_seconds = timer.step_time(variant, math.inf).total.seconds - least_seconds[variant]
        candidate = Candidate(layout, timer.step_time(layout, room))
        if best is None or candidate.seconds < best.seconds:
            best = candidate
    return best


def ranked_layouts(timer: JobTimer, room: float) -> list[Candidate]:
    """Returns the student's layouts that fit in `room` bytes, fastest first, each with its best teacher's split."""
    candidates = (_fastest(timer, variants, room) for variants in _layouts(timer))
    return sorted(filter(None, candidates), key=lambda candidate: candidate.seconds)


def _leanest_layouts(timer: JobTimer) -> Iterator[Layout]:
    for variants in _layouts(timer):
        for layout in variants:
            *_, leanest = _savings(timer, layout)
            yield leanest


def any_fits(timer: JobTimer, room: float) -> bool:
    return any(timer.estimator.fits(layout, room) for layout in _leanest_layouts(timer))


def least_bytes(timer: JobTimer) -> float:
    """Returns the least room in which some layout fits, which is infinite if the models allow none."""
    least = math.inf
    for layout in _leanest_layouts(timer):
        if timer.estimator.fits(layout, least):
            least = sum(timer.estimator.fullest_stage(layout).values())
    return least
