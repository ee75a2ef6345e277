"""Goes through the layouts that a job could have, and ranks those that fit by their estimated step time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from stillhouse.core.model.layout import layout_error
from stillhouse.core.model.spec import DeltaNetSpec, ModelSpec
from stillhouse.core.planning.estimator import Estimator
from stillhouse.core.planning.job_time import JobTimer, StepTime
from stillhouse.core.planning.layout import USABLE, Layout

MAX_PP = 16
MAX_CP = 16


class MemorySaving(NamedTuple):
    recompute: tuple[str, ...]
    offload: bool = False


# The settings that the planner tries, the fastest first.
MEMORY_SAVINGS = [
    MemorySaving(recompute=()),
    MemorySaving(recompute=("norm", "mlp_act")),
    MemorySaving(recompute=("norm", "mlp")),
    MemorySaving(recompute=("layer",)),
    MemorySaving(recompute=("layer",), offload=True),
]


@dataclass(frozen=True)
class Candidate:
    """A layout that fits."""

    layout: Layout
    memory: dict[str, float]  # bytes of the fullest rank at its peak, by what takes them
    time: StepTime

    @property
    def seconds(self) -> float:
        return self.time.total.seconds


class _WithinStage(NamedTuple):
    """How one model is split over the ranks of a pipeline stage."""

    tp: int
    ep: int
    zero: int


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _splits(
    estimator: Estimator, spec: ModelSpec, role: str, *, pp: int, virtual_stages: int, quantized: bool
) -> list[_WithinStage]:
    """Returns the splits that fit a model. Tensor parallelism stays within a node, and a quantized model has none."""
    stage_ranks = estimator.gpus // pp
    max_tp = 1 if quantized else estimator.per_node
    eps = _divisors(stage_ranks) if spec.experts else [1]
    return [
        _WithinStage(tp, ep, zero)
        for tp, ep in product(_divisors(stage_ranks), eps)
        if tp <= max_tp and layout_error(estimator.gpus, tp, pp, ep, virtual_stages, {role: spec}) is None
        for zero in ((1, 3) if tp < stage_ranks else (1,))  # one rank has nobody to shard with
    ]


def _context_degrees(estimator: Estimator, tp: int, pp: int) -> list[int]:
    """Returns the degrees of cp that leave no rank without a head."""
    mixers = [layer.mixer for layer in estimator.student.layer_specs]
    heads = min(mixer.value_heads if isinstance(mixer, DeltaNetSpec) else mixer.heads for mixer in mixers)
    return [cp for cp in _divisors(estimator.gpus // (tp * pp)) if cp <= min(MAX_CP, heads // tp)]


def _student_layouts(estimator: Estimator, pp: int) -> Iterator[Layout]:
    quantized = bool(estimator.config.model.quantize)
    for virtual_stages in (1, 2) if pp > 1 else (1,):
        splits = _splits(
            estimator, estimator.student, "model", pp=pp, virtual_stages=virtual_stages, quantized=quantized
        )
        for split in splits:
            for cp in _context_degrees(estimator, split.tp, pp):
                yield Layout(tp=split.tp, pp=pp, ep=split.ep, virtual_stages=virtual_stages, cp=cp, zero=split.zero)


def _teacher_splits(estimator: Estimator, pp: int) -> list[_WithinStage]:
    if estimator.teacher is None:
        return [_WithinStage(tp=1, ep=1, zero=1)]
    quantized = bool(estimator.config.teacher.quantize)
    return _splits(estimator, estimator.teacher, "teacher", pp=pp, virtual_stages=1, quantized=quantized)


def _layouts(timer: JobTimer) -> Iterator[list[Layout]]:
    """Yields, for each layout of the student, its variants with each split of the teacher."""
    estimator = timer.estimator
    for pp in _divisors(estimator.gpus):
        if pp > MAX_PP:
            break
        splits = _teacher_splits(estimator, pp)
        for layout in filter(timer.suits_other_teachers, _student_layouts(estimator, pp)):
            yield [replace(layout, teacher_tp=tp, teacher_ep=ep, teacher_zero=zero) for tp, ep, zero in splits]


def most_pinned_bytes(estimator: Estimator, layout: Layout) -> float:
    """Returns the host memory of the rank that offloads the most."""
    return max(estimator.pinned_bytes(layout, stage) for stage in range(layout.pp))


def _savings(timer: JobTimer, layout: Layout) -> Iterator[Layout]:
    """Yields `layout` with each saving that the host has room for, the fastest first."""
    estimator = timer.estimator
    for saving in MEMORY_SAVINGS:
        saved = replace(layout, recompute=saving.recompute, offload=saving.offload)
        if not saved.offload or (estimator.on_gpu and most_pinned_bytes(estimator, saved) <= USABLE * timer.host_bytes):
            yield saved


def fullest_stage(estimator: Estimator, layout: Layout) -> dict[str, float]:
    """Returns the bytes of the fullest rank at its peak, by what takes them."""
    by_stage = (estimator.stage_memory(layout, stage) for stage in range(layout.pp))
    return max(by_stage, key=lambda parts: sum(parts.values()))


def _fits(estimator: Estimator, layout: Layout, room: float) -> bool:
    ends_first = dict.fromkeys([layout.pp - 1, *range(layout.pp)])  # where a layout is likeliest to fail
    return all(sum(estimator.stage_memory(layout, stage).values()) <= room for stage in ends_first)


def _with_least_recompute(timer: JobTimer, layout: Layout, room: float) -> Layout | None:
    estimator = timer.estimator
    savings = _savings(timer, layout)
    fastest = next(savings)
    if _fits(estimator, fastest, room):
        return fastest
    others = list(savings)
    if not _fits(estimator, others[-1], room):
        return None
    return next(other for other in others if _fits(estimator, other, room))


def _fastest(timer: JobTimer, variants: list[Layout], room: float) -> Candidate | None:
    """Returns the fastest of layouts that differ only in the teacher's split, or None if none fits."""
    times: dict[Layout, StepTime] = {}
    best_seconds = math.inf
    others_seconds = 0.0  # the least that all but the teacher can take, which is with unlimited memory
    for variant in sorted(variants, key=timer.least_teacher_seconds):
        teacher_seconds = timer.least_teacher_seconds(variant)
        if teacher_seconds + others_seconds >= best_seconds:
            break
        layout = _with_least_recompute(timer, variant, room)
        if layout is None:
            continue
        if not times:
            others_seconds = timer.step_time(variant, math.inf).total.seconds - teacher_seconds
        times[layout] = timer.step_time(layout, room)
        best_seconds = min(best_seconds, times[layout].total.seconds)
    if not times:
        return None
    best = min(times, key=lambda layout: times[layout].total.seconds)
    return Candidate(best, fullest_stage(timer.estimator, best), times[best])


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
    return any(_fits(timer.estimator, layout, room) for layout in _leanest_layouts(timer))


def least_bytes(timer: JobTimer) -> float:
    """Returns the least room in which some layout fits, which is infinite if the models allow none."""
    least = math.inf
    for layout in _leanest_layouts(timer):
        if _fits(timer.estimator, layout, least):
            least = sum(fullest_stage(timer.estimator, layout).values())
    return least
