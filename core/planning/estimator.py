"""Estimates a rank's memory on any layout: the teachers' part, and its sum with the student's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import DEFAULT_TOP_K
from stillhouse.core.model.layout import split_layers
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.planning.layout import Layout
from stillhouse.core.planning.student_memory import StudentMemory, StudentPeak
from stillhouse.core.planning.weights import FP32_BYTES, ModelWeights, Sharding
from stillhouse.core.planning.workload import Workload

TOP_K_ENTRY_BYTES = 12  # an int64 id and an fp32 log-probability
PARTS = ("weights", "gradients", "optimizer", "activations", "head", "teacher")


class PlannedTeacher(NamedTuple):
    settings: TeacherConfig
    spec: ModelSpec | None  # None if Stillhouse's layers do not run it, as for a cache or a server
    shares_student: bool = False  # it runs in the student's layers: as the base under LoRA, or as a moving average

    def placed(self, layout: Layout) -> Layout:
        """Returns `layout` with this teacher where its own settings put it."""
        if self.shares_student or self.spec is None:
            return replace(
                layout,
                teacher_tp=layout.tp,
                teacher_ep=layout.ep,
                teacher_zero=layout.zero,
                teacher_micro_batch_tokens=layout.micro_batch_tokens,
            )
        given = self.settings.parallel
        return replace(
            layout,
            teacher_tp=given.tp or layout.tp,
            teacher_ep=given.ep or (layout.ep if self.spec.experts else 1),
            teacher_zero=given.zero,
        )


class TeacherMemory:
    """Counts one teacher's weights, passes and scores. A layout's `teacher_` fields are taken to be its own."""

    def __init__(self, teacher: PlannedTeacher, student: StudentMemory) -> None:
        self.teacher = teacher
        self.student = student
        self.job = student.job
        # A search asks for the same few of these thousands of times.
        self._weights = student.weights if teacher.shares_student else cache(self._count_weights)
        self._forward_bytes = cache(self._count_forward_bytes)

    def _count_weights(self, tp: int, ep: int) -> ModelWeights:
        assert self.teacher.spec is not None
        quantized = bool(self.teacher.settings.quantize)
        return ModelWeights.of(self.teacher.spec, tp=tp, ep=ep, dtype=self.job.dtype, trainable=(), quantized=quantized)

    def _count_forward_bytes(self, tp: int, cp: int, is_first_stage: bool) -> float:
        assert self.teacher.spec is not None
        return self.job.forward_bytes(self.teacher.spec, self.teacher.settings.attention, tp, cp, is_first_stage)

    def _sharding(self, layout: Layout) -> Sharding:
        return Sharding(layout.teacher_zero, self.job.gpus // (layout.teacher_tp * layout.pp), layout.teacher_ep)

    @property
    def _top_k(self) -> int:
        top_k = self.teacher.settings.top_k
        return DEFAULT_TOP_K if top_k is None else top_k

    @property
    def _gives_states(self) -> bool:
        return not self._top_k or self.job.takes("teacher_logits")

    @property
    def _state_bytes(self) -> int:
        """The bytes of one token's hidden state."""
        spec = self.teacher.spec or self.job.student  # of another engine's model, the width is not known
        return spec.hidden * self.job.dtype.itemsize

    def _head_copy_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of the head's copy, which the exact loss and evaluation need cut as the student's is."""
        teacher = self.teacher
        data = self.job.config.data
        is_needed = self._gives_states or data.val or data.test or data.val_fraction
        if teacher.spec is None or stage < layout.pp - 1 or not is_needed:
            return 0.0
        if teacher.shares_student:
            is_copied = teacher.settings.ema is not None
        else:
            is_copied = layout.teacher_tp != layout.tp or self._sharding(layout).gathers
        return teacher.spec.vocab / layout.tp * self._state_bytes if is_copied else 0.0

    def _averaged_elements(self, layout: Layout, stage: int) -> float:
        if self.teacher.settings.ema is None:
            return 0.0
        return self.student.sharding(layout).slice_of(self.student.on_stage(layout, stage)).trained

    def weight_bytes(self, layout: Layout, stage: int) -> float:
        spec = self.teacher.spec
        total = self._head_copy_bytes(layout, stage) + FP32_BYTES * self._averaged_elements(layout, stage)
        if spec is None or self.teacher.shares_student:
            return total
        weights = self._weights(layout.teacher_tp, layout.teacher_ep)
        held = weights.on_stage(split_layers(spec, layout.pp), stage, layout.pp)
        return total + self._sharding(layout).resident(held).weight_bytes

    def _score_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of one target's scores, which only the last stage has."""
        if stage < layout.pp - 1:
            return 0.0
        top_k_bytes = TOP_K_ENTRY_BYTES * self._top_k + FP32_BYTES if self._top_k else 0
        return top_k_bytes + (self._state_bytes if self._gives_states else 0)

    def _layer_state_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of one target's states for `loss.hidden_weight`."""
        return self.student.compared_on_stage(layout, stage) * self._state_bytes

    def _targets(self, dp: int) -> int:
        return self.job.local_samples(dp) * self.job.length

    def waiting_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of a step's scores and layer states, which wait for the student's passes."""
        scores = self._score_bytes(layout, stage)
        if not self._top_k:  # of hidden states, a context-parallel rank keeps only its share
            scores /= layout.cp
        stream_parts = layout.cp * (layout.tp if self.job.config.parallel.sequence_parallel else 1)
        layer_states = self._layer_state_bytes(layout, stage) / stream_parts
        return self._targets(layout.dp(self.job.gpus)) * (scores + layer_states)

    def _pass_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the fuller of two moments: in a layer, and in the head."""
        job = self.job
        teacher = self.teacher
        if teacher.spec is None:
            return 0.0
        budget = teacher.settings.parallel.micro_batch_tokens
        if budget == AUTO and teacher.shares_student:
            budget = job.config.train.micro_batch_tokens
        micro_batches = job.micro_batches(layout.teacher_dp(job.gpus), layout.teacher_micro_batch_tokens or budget)
        cp = layout.teacher_cp(job.gpus)
        tokens = micro_batches.tokens / cp

        # Beside the unit that runs, ZeRO-3 has gathered the next, even if that is another micro-batch's.
        weights = self._weights(layout.teacher_tp, layout.teacher_ep)
        units = weights.gathered_units(self._sharding(layout), stage, layout.pp)
        in_a_layer = tokens * self._forward_bytes(layout.teacher_tp, cp, stage == 0)
        in_a_layer += units.layer.weight_bytes + max(unit.weight_bytes for unit in units)
        if stage < layout.pp - 1:
            return in_a_layer
        in_the_head = units.head.weight_bytes + 2 * tokens * self._state_bytes
        if self._top_k:
            in_the_head += job.logit_bytes(tokens, layout.teacher_tp)
        if micro_batches.number > 1:
            in_the_head += max(units.embedding.weight_bytes, units.layer.weight_bytes)
        return max(in_a_layer, in_the_head)

    def peak(self, layout: Layout, stage: int) -> float:
        """Returns what it needs beyond its weights to score a step, and to send the scores to the student."""
        gpus = self.job.gpus
        # Every rank of a replica holds these for all the replica's targets.
        per_target = self._score_bytes(layout, stage) + self._layer_state_bytes(layout, stage)
        made = self._targets(layout.teacher_dp(gpus)) * per_target
        handing_over = self.waiting_bytes(layout, stage)
        if layout.teacher_dp(gpus) != layout.dp(gpus):  # they change ranks, from a copy that is made to be sent
            arrived = self._targets(layout.dp(gpus)) * per_target
            handing_over = arrived + max(arrived, handing_over)
        displaced_weights = self.job.dtype.itemsize * self._averaged_elements(layout, stage)  # the student's own
        return displaced_weights + made + max(self._pass_bytes(layout, stage), handing_over)


class Estimator(Workload):
    """Estimates the memory of a job's ranks.

    Args:
        teacher: The one under the config's `teacher`, which a layout's `teacher_` fields place.
        other_teachers: Those that their own settings place.
        **workload: As `Workload` takes them, like the other arguments.
    """

    def __init__(
        self,
        config: Config,
        student: ModelSpec,
        teacher: ModelSpec | None,
        gpus: int,
        per_node: int = 8,
        *,
        other_teachers: Sequence[PlannedTeacher] = (),
        **workload: Any,
    ) -> None:
        super().__init__(config, student, teacher, gpus, per_node, **workload)
        settings = self.config.teacher
        self._student = StudentMemory(self)
        self._placed_teacher = TeacherMemory(PlannedTeacher(settings, teacher), self._student) if teacher else None
        self.other_teachers = list(other_teachers)
        if (
            teacher is None and not other_teachers and (settings.path or settings.cache)
        ):  # at least its scores take room
            self.other_teachers.append(PlannedTeacher(settings, None))
        self._other_memory = [TeacherMemory(other, self._student) for other in self.other_teachers]

    def _teachers(self, layout: Layout) -> Iterator[tuple[TeacherMemory, Layout]]:
        if self._placed_teacher is not None:
            yield self._placed_teacher, layout
        for memory in self._other_memory:
            yield memory, memory.teacher.placed(layout)

    def _waiting_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of the waiting scores. At worst, all samples go to the teacher with the largest."""
        return max((teacher.waiting_bytes(placed, stage) for teacher, placed in self._teachers(layout)), default=0.0)

    def resident_bytes(self, layout: Layout, stage: int) -> dict[str, float]:
        """Returns what a rank of pipeline stage `stage` holds through the whole step."""
        weights = sum(teacher.weight_bytes(placed, stage) for teacher, placed in self._teachers(layout))
        return self._student.resident_bytes(layout, stage) | {"teacher": weights + self._waiting_bytes(layout, stage)}

    def student_peak(self, layout: Layout, stage: int) -> StudentPeak:
        """Returns what the student's passes need beyond the resident bytes."""
        return self._student.peak(layout, stage)

    def pinned_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the host memory that a rank's offloaded activations take."""
        return self._student.pinned_bytes(layout, stage)

    def teacher_peak(self, layout: Layout, stage: int) -> float:
        """Returns what the teachers need beyond the resident bytes. They take turns, before any scores wait."""
        fullest = max((teacher.peak(placed, stage) for teacher, placed in self._teachers(layout)), default=0.0)
        return fullest - self._waiting_bytes(layout, stage)

    def _kv_cache_bytes(self) -> float:
        """Returns the size of a KV cache that the config sets. An automatic one takes only what is spare."""
        rollout = self.config.rollout
        if not rollout.is_colocated or rollout.cache_gib == AUTO:
            return 0.0
        return float(rollout.cache_gib) * 2**30

    def stage_memory(self, layout: Layout, stage: int) -> dict[str, float]:
        """Returns the bytes of a rank of pipeline stage `stage` at its peak, by what takes them."""
        resident = self.resident_bytes(layout, stage)
        # The student, the teacher's pass and the sampler each need their room at another time.
        phases = [
            self.student_peak(layout, stage)._asdict(),
            {"teacher": self.teacher_peak(layout, stage)},
            {"activations": self._kv_cache_bytes()},
        ]
        fullest = max(phases, key=lambda phase: sum(phase.values()))
        return {part: resident.get(part, 0.0) + fullest.get(part, 0.0) for part in PARTS}
