"""Puts a job's step together from its sampling, its teachers and its student, at the sizes that a run would choose."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from stillhouse.core.config.settings import AUTO
from stillhouse.core.model.layout import layout_error
from stillhouse.core.planning.estimator import Estimator, PlannedTeacher
from stillhouse.core.planning.layout import (
    BUSY_TOKENS,
    CPU_MICRO_BATCH_TOKENS,
    FILLED_SHARE,
    GPU_MAX_ROWS,
    PINNED_SHARE,
    PIPELINE_MIN_TOKENS,
    PIPELINE_ROUNDS,
    Layout,
)
from stillhouse.core.planning.step_time import (
    Cluster,
    Packs,
    SamplingLoad,
    TimeBreakdown,
    forward_time,
    sampling_time,
    training_time,
)
from stillhouse.core.planning.work import ModelWork, ParallelDims
from stillhouse.core.utils.gpu_specs import GpuSpec


class StepTime(NamedTuple):
    """The time of a step's three parts, which take turns."""

    sampling: TimeBreakdown
    teachers: TimeBreakdown  # with the reference model
    student: TimeBreakdown

    @property
    def total(self) -> TimeBreakdown:
        return self.sampling + self.teachers + self.student


class JobTimer:
    """Times `estimator`'s job on GPUs like `device`. All teachers are taken to score equal shares of a step."""

    def __init__(self, estimator: Estimator, device: GpuSpec) -> None:
        config = estimator.config
        others = estimator.other_teachers
        self.estimator = estimator
        self.config = config
        self.cluster = Cluster(device, estimator.gpus, estimator.per_node)
        self.host_bytes = device.host_memory * 2**30  # for each rank
        self.others = [other for other in others if other.spec is not None]  # those that take time here
        self.samples = config.train.batch_size * (2 if config.loss.dpo_weight else 1)  # a pair is two
        teacher_count = len(others) + (estimator.teacher is not None)
        self.teacher_samples = math.ceil(self.samples / max(1, teacher_count))
        # A search asks for the same few of these many times.
        self._forward_time = cache(forward_time)
        self._training_time = cache(training_time)

    # Each model's counts. A search that only asks whether anything fits needs none.

    @cached_property
    def student(self) -> ModelWork:
        estimator = self.estimator
        config = self.config
        quantized = bool(config.model.quantize)
        return ModelWork(estimator.student, config.parallel, estimator.dtype.itemsize, estimator.trainable, quantized)

    def _frozen(self, teacher: PlannedTeacher) -> ModelWork:
        if teacher.shares_student:
            return self.student
        assert teacher.spec is not None
        quantized = bool(teacher.settings.quantize)
        return ModelWork(teacher.spec, self.config.parallel, self.estimator.dtype.itemsize, quantized=quantized)

    @cached_property
    def _teacher(self) -> ModelWork:
        return self._frozen(PlannedTeacher(self.config.teacher, self.estimator.teacher))

    @cached_property
    def _other_work(self) -> list[ModelWork]:
        return [self._frozen(other) for other in self.others]

    # How each model is spread.

    def student_split(self, layout: Layout) -> ParallelDims:
        gpus = self.cluster.gpus
        return ParallelDims(gpus, layout.tp, layout.cp, layout.pp, layout.ep, layout.zero, layout.virtual_stages)

    def teacher_split(self, layout: Layout) -> ParallelDims:
        gpus = self.cluster.gpus
        cp = layout.teacher_cp(gpus)
        return ParallelDims(gpus, layout.teacher_tp, cp, layout.pp, layout.teacher_ep, layout.teacher_zero)

    def _other_split(self, other: PlannedTeacher, layout: Layout) -> ParallelDims:
        return self.student_split(layout) if other.shares_student else self.teacher_split(other.placed(layout))

    def suits_other_teachers(self, layout: Layout) -> bool:
        for other in self.others:
            if other.spec is None or other.shares_student:
                continue
            split = self._other_split(other, layout)
            if layout_error(split.gpus, split.tp, split.pp, split.ep, 1, {"teacher": other.spec}):
                return False
            if other.settings.quantize and split.tp > 1:
                return False
        return True

    # The sizes that a config leaves at `auto`, by the rules of `core/build/sizing.py`.

    def _packs(
        self, samples: int, split: ParallelDims, setting: int | str, fits: Callable[[int], bool] | None = None
    ) -> Packs:
        """Returns the fewest micro-batches of which each `fits`, by its tokens."""
        length = self.estimator.length
        local_samples = math.ceil(samples / split.dp)
        if not self.config.data.packing:
            per_pack = 1
        elif not isinstance(setting, str):
            per_pack = setting // length
        elif not self.estimator.on_gpu:
            per_pack = CPU_MICRO_BATCH_TOKENS // length
        else:
            per_pack = local_samples
            if split.pp > 1:
                per_pack = max(PIPELINE_MIN_TOKENS // length, local_samples // (PIPELINE_ROUNDS * split.pp))
            if fits is not None and per_pack > 1 and not fits(per_pack * length):
                per_pack = 1 + bisect_right(range(2, per_pack), False, key=lambda count: not fits(count * length))
        number = math.ceil(local_samples / max(1, per_pack))
        return Packs(number, tokens=local_samples * length / number, length=length)

    def _spare_bytes(self, layout: Layout, room: float) -> dict[int, float]:
        """Returns the spare bytes of the stages at the two ends, one of which is the fullest."""
        return {
            stage: (room - sum(self.estimator.resident_bytes(layout, stage).values())) * FILLED_SHARE
            for stage in {0, layout.pp - 1}
        }

    def _rollouts(self, split: ParallelDims, spare: float) -> SamplingLoad:
        """Returns what a rank samples, if every answer has the most tokens that it may, and its prompt the rest."""
        rollout = self.config.rollout
        length = self.estimator.length
        new_tokens = min(rollout.max_new_tokens, length - 1)
        prompt_length = length - new_tokens
        samples = math.ceil(self.samples / split.dp)
        prompt_tokens = math.ceil(samples / rollout.samples_per_prompt) * prompt_length
        prefills = math.ceil(prompt_tokens / max(BUSY_TOKENS, prompt_length))

        cache_room = spare if rollout.cache_gib == AUTO else rollout.cache_gib * 2**30
        own_tokens = new_tokens + math.ceil(prompt_length / rollout.samples_per_prompt)  # a group shares its prompt
        stages = self.student.stages(split)
        row_bytes = max(self.student.cache_bytes(split, stage, own_tokens, windowed=False) for stage in stages)
        most_rows = GPU_MAX_ROWS if rollout.max_batch == AUTO else rollout.max_batch
        rows = max(1, int(min(most_rows, cache_room / row_bytes)))
        return SamplingLoad(Packs(prefills, prompt_tokens / prefills, prompt_length), samples, rows, new_tokens)

    # The step.

    def _teacher_time(self, layout: Layout, fits: Callable[[int], bool] | None) -> TimeBreakdown:
        if self.estimator.teacher is None:
            return TimeBreakdown()
        split = self.teacher_split(layout)
        packs = self._packs(self.teacher_samples, split, self.config.teacher.parallel.micro_batch_tokens, fits)
        return self._forward_time(self.cluster, self._teacher, split, packs)

    def least_teacher_seconds(self, layout: Layout) -> float:
        """Returns the placed teacher's time, if memory did not limit its micro-batches."""
        return self._teacher_time(layout, fits=None).seconds

    def step_time(self, layout: Layout, room: float) -> StepTime:
        """Returns the time of a step on GPUs with `room` bytes to use."""
        estimator = self.estimator
        config = self.config
        cluster = self.cluster
        spare = self._spare_bytes(layout, room)

        def student_fits(tokens: int) -> bool:
            sized = replace(layout, micro_batch_tokens=tokens)
            if any(estimator.pinned_bytes(sized, stage) > PINNED_SHARE * self.host_bytes for stage in spare):
                return False
            return all(sum(estimator.student_peak(sized, stage)) <= size for stage, size in spare.items())

        def teacher_fits(tokens: int) -> bool:
            sized = replace(layout, teacher_micro_batch_tokens=tokens)
            return all(estimator.teacher_peak(sized, stage) <= size for stage, size in spare.items())

        split = self.student_split(layout)
        packs = self._packs(self.samples, split, config.train.micro_batch_tokens, student_fits)
        student = self._training_time(cluster, self.student, split, packs, layout.recompute, layout.offload)

        teachers = self._teacher_time(layout, teacher_fits)
        for other, work in zip(self.others, self._other_work, strict=True):
            own_split = self._other_split(other, layout)
            setting = other.settings.parallel.micro_batch_tokens
            own_packs = self._packs(self.teacher_samples, own_split, setting, teacher_fits)
            teachers += self._forward_time(cluster, work, own_split, own_packs)
        if estimator.has_reference:
            teachers += self._forward_time(cluster, self.student, split, packs)

        sampling = TimeBreakdown()
        if config.rollout.is_colocated and config.rollout.url is None:
            sampler_split = split._replace(cp=1)
            rollouts = self._rollouts(sampler_split, min(spare.values()))
            sampling = sampling_time(cluster, self.student, sampler_split, rollouts)
        return StepTime(sampling, teachers, student)
