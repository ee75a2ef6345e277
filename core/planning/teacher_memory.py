"""The bytes that a teacher takes on one rank: its weights, its passes, and the scores that it leaves."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stillhouse.core.config.schema import TeacherConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import DEFAULT_TOP_K
from stillhouse.core.model.layout import split_layers
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.planning.layout import Layout
from stillhouse.core.planning.student_memory import StudentMemory
from stillhouse.core.planning.weights import FP32_BYTES, ModelWeights, Sharding

TOP_K_ENTRY_BYTES = 12  # an int64 id and an fp32 log-probability


class PlannedTeacher(NamedTuple):
    settings: TeacherConfig
    spec: ModelSpec | None  # None if Stillhouse's layers do not run it, as for a cache or a server
    shares_student: bool = False  # it runs in the student's layers: as the base under LoRA, or as a moving average

    def placed(self, layout: Layout) -> Layout:
        """`layout`, with this teacher where its own settings put it."""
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
    """The `teacher_` fields of a layout are taken to be this teacher's."""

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
        """Of one token's hidden state."""
        spec = self.teacher.spec or self.job.student  # of another engine's model, the width is not known
        return spec.hidden * self.job.dtype.itemsize

    def _head_copy_bytes(self, layout: Layout, stage: int) -> float:
        """The exact loss and evaluation need its head during the student's passes, cut as the student's is."""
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
        """Per target. Only the last stage has scores."""
        if stage < layout.pp - 1:
            return 0.0
        top_k_bytes = TOP_K_ENTRY_BYTES * self._top_k + FP32_BYTES if self._top_k else 0
        return top_k_bytes + (self._state_bytes if self._gives_states else 0)

    def _layer_state_bytes(self, layout: Layout, stage: int) -> float:
        """Per target, for `loss.hidden_weight`."""
        return self.student.compared_on_stage(layout, stage) * self._state_bytes

    def _targets(self, dp: int) -> int:
        return self.job.local_samples(dp) * self.job.length

    def waiting_bytes(self, layout: Layout, stage: int) -> float:
        """A whole step's scores and layer states, which wait for the student's passes."""
        scores = self._score_bytes(layout, stage)
        if not self._top_k:  # of hidden states, a context-parallel rank keeps only its share
            scores /= layout.cp
        stream_parts = layout.cp * (layout.tp if self.job.config.parallel.sequence_parallel else 1)
        layer_states = self._layer_state_bytes(layout, stage) / stream_parts
        return self._targets(layout.dp(self.job.gpus)) * (scores + layer_states)

    def _pass_bytes(self, layout: Layout, stage: int) -> float:
        """The fuller of two moments: in a layer, and in the head."""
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
        """All that it needs beyond its weights while it scores a step, and hands the scores to the student's ranks."""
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
