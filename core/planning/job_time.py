"""Puts a job's step together from its sampling, its teachers and its student, at the sizes that a run would choose."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stillhouse.core.config.settings import AUTO
from stillhouse.core.planning.estimator import Estimator
from stillhouse.core.planning.layout import (
    BUSY_TOKENS,
    CPU_MICRO_BATCH_TOKENS,
    FILLED_SHARE,
    GPU_MAX_ROWS,
    PINNED_SHARE,
    PIPELINE_MIN_TOKENS,
    PIPELINE_ROUNDS,
    Layout,
    ParallelDims,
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
from stillhouse.core.planning.work import ModelWork
from stillhouse.core.planning.workload import PlannedTeacher


class StepTime(NamedTuple):
    """The time of a step's three parts, which take turns."""

    sampling: TimeBreakdown
    teachers: TimeBreakdown  # with the reference model
    student: TimeBreakdown

    @property
    def total(self) -> TimeBreakdown:
        return self.sampling + self.teachers + self.student


class JobTimer:
    """Times `estimator`'s job on `cluster`. All teachers are taken to score equal shares of a step."""

    def __init__(self, estimator: Estimator, cluster: Cluster) -> None:
        self.estimator = estimator
        self.cluster = cluster
        self.job = estimator.job
        self.config = self.job.config
        self.host_bytes = cluster.device.host_memory * 2**30  # for each rank
        self._student = ModelWork(self.job.weights, self.config.parallel)
        self._teachers = {  # by name, for those that take time here
            memory.teacher.name: ModelWork(memory.weights, self.config.parallel)
            for memory in estimator.teachers
            if memory.weights is not None
        }
        # A search asks for the same few of these many times.
        self._forward_time = cache(forward_time)
        self._training_time = cache(training_time)

    # The sizes that a config leaves at `auto`, by the rules of `core/build/sizing.py`.

    def _packs(self, local_samples: int, pp: int, setting: int | str, fits: Callable[[int], bool] | None) -> Packs:
        """Returns the fewest micro-batches of which each `fits`, by its distinct tokens."""
        length = self.job.length
        rollout = self.config.rollout
        # Without the data, the only prefix that is known to be shared is a group's prompt.
        group = rollout.samples_per_prompt if rollout.is_on_policy and self.job.shares_prefixes else 1
        prompt = length - min(rollout.max_new_tokens, length - 1)

        def tokens_of(samples: int) -> int:
            return samples * (length - prompt) + math.ceil(samples / group) * prompt

        def most_samples(is_within: Callable[[int], bool]) -> int:
            return 1 + bisect_right(
                range(2, local_samples + 1), False, key=lambda count: not is_within(tokens_of(count))
            )

        if not self.config.data.packing:
            per_pack = 1
        elif not isinstance(setting, str):
            per_pack = most_samples(lambda tokens: tokens <= setting)
        elif not self.job.on_gpu:
            per_pack = most_samples(lambda tokens: tokens <= CPU_MICRO_BATCH_TOKENS)
        else:
            useful = tokens_of(local_samples)
            if pp > 1:
                useful = max(PIPELINE_MIN_TOKENS, useful // (PIPELINE_ROUNDS * pp))
            per_pack = most_samples(lambda tokens: tokens <= useful)
            if fits is not None and per_pack > 1 and not fits(tokens_of(per_pack)):
                per_pack = most_samples(lambda tokens: tokens <= useful and fits(tokens))
        number = math.ceil(local_samples / per_pack)
        tokens = max(tokens_of(local_samples) / number, prompt + local_samples / number * (length - prompt))
        return Packs(number, tokens, length)

    def _rollouts(self, dims: ParallelDims, spare: float) -> SamplingLoad:
        """Returns what a rank samples, if every answer has the most tokens that it may, and its prompt the rest."""
        rollout = self.config.rollout
        length = self.job.length
        new_tokens = min(rollout.max_new_tokens, length - 1)
        prompt_length = length - new_tokens
        samples = self.job.local_samples(dims.dp)
        prompt_tokens = math.ceil(samples / rollout.samples_per_prompt) * prompt_length
        prefills = math.ceil(prompt_tokens / max(BUSY_TOKENS, prompt_length))

        cache_room = spare if rollout.cache_gib == AUTO else rollout.cache_gib * 2**30
        own_tokens = new_tokens + math.ceil(prompt_length / rollout.samples_per_prompt)  # a group shares its prompt
        stages = self._student.stages(dims)
        row_bytes = max(self._student.cache_bytes(dims, stage, own_tokens, windowed=False) for stage in stages)
        most_rows = GPU_MAX_ROWS if rollout.max_batch == AUTO else rollout.max_batch
        rows = max(1, int(min(most_rows, cache_room / row_bytes)))
        return SamplingLoad(Packs(prefills, prompt_tokens / prefills, prompt_length), samples, rows, new_tokens)

    # The step.

    def teacher_time(
        self, teacher: PlannedTeacher | None, layout: Layout, fits: Callable[[int], bool] | None = None
    ) -> TimeBreakdown:
        """Returns one teacher's time. Without `fits`, memory does not limit its micro-batches."""
        if teacher is None or teacher.name not in self._teachers:
            return TimeBreakdown()
        dims = self.job.teacher_dims(teacher, layout)
        samples = self.job.local_samples(dims.dp * len(self.job.teachers))
        packs = self._packs(samples, dims.pp, teacher.settings.parallel.micro_batch_tokens, fits)
        return self._forward_time(self.cluster, self._teachers[teacher.name], dims, packs)

    def step_time(self, layout: Layout, room: float) -> StepTime:
        """Returns the time of a step on GPUs with `room` bytes to use."""
        estimator = self.estimator
        config = self.config
        cluster = self.cluster
        dims = layout.student
        spare = {  # for the stages at the two ends, one of which is the fullest
            stage: (room - sum(estimator.resident_bytes(layout, stage).values())) * FILLED_SHARE
            for stage in {0, dims.pp - 1}
        }

        def student_fits(tokens: int) -> bool:
            sized = replace(layout, micro_batch_tokens=tokens)
            if any(estimator.student.pinned_bytes(sized, stage) > PINNED_SHARE * self.host_bytes for stage in spare):
                return False
            return all(sum(estimator.student.peak(sized, stage)) <= size for stage, size in spare.items())

        def teacher_fits(tokens: int) -> bool:
            sized = replace(layout, teacher_micro_batch_tokens=tokens)
            return all(estimator.teacher_peak(sized, stage) <= size for stage, size in spare.items())

        packs = self._packs(self.job.local_samples(dims.dp), dims.pp, config.train.micro_batch_tokens, student_fits)
        student = self._training_time(cluster, self._student, dims, packs, layout.recompute, layout.offload)

        teachers = TimeBreakdown()
        for teacher in self.job.teachers:
            teachers += self.teacher_time(teacher, layout, teacher_fits)
        if self.job.has_reference:
            teachers += self._forward_time(cluster, self._student, dims, packs)

        sampling = TimeBreakdown()
        if config.rollout.is_colocated and config.rollout.url is None:
            sampler_dims = dims._replace(cp=1)
            rollouts = self._rollouts(sampler_dims, min(spare.values()))
            sampling = sampling_time(cluster, self._student, sampler_dims, rollouts)
        return StepTime(sampling, teachers, student)
