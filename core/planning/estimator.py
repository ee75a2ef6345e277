"""Estimates a rank's memory on any layout: the teachers' part, and its sum with the student's."""

from functools import cache

from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import DEFAULT_TOP_K
from stillhouse.core.planning.layout import Layout
from stillhouse.core.planning.student_memory import StudentMemory
from stillhouse.core.planning.weights import FP32_BYTES, ModelWeights
from stillhouse.core.planning.workload import PlannedTeacher, Workload

TOP_K_ENTRY_BYTES = 12  # an int64 id and an fp32 log-probability
PARTS = ("weights", "gradients", "optimizer", "activations", "head", "teacher")


class TeacherMemory:
    """Counts the weights, the passes and the scores of `teacher`, which is one of `job`'s."""

    def __init__(self, job: Workload, teacher: PlannedTeacher) -> None:
        self.job = job
        self.teacher = teacher
        settings = teacher.settings
        self.weights = job.weights if teacher.shares_student else None  # None if it does not run here
        if teacher.spec is not None and not teacher.shares_student:
            self.weights = ModelWeights(teacher.spec, job.dtype, quantized=bool(settings.quantize))
        self._top_k = DEFAULT_TOP_K if settings.top_k is None else settings.top_k
        self._gives_states = not self._top_k or job.takes("teacher_logits")
        self._spec = teacher.spec or job.student  # of another engine's model, the width is not known
        self._state_bytes = self._spec.hidden * job.dtype.itemsize  # of one token
        self._forward_bytes = cache(self._count_forward_bytes)  # a search asks for the same few thousands of times

    def _count_forward_bytes(self, tp: int, cp: int, is_first_stage: bool) -> float:
        return self.job.forward_bytes(self._spec, self.teacher.settings.attention, tp, cp, is_first_stage)

    def _averaged_elements(self, layout: Layout, stage: int) -> float:
        if self.teacher.settings.ema is None:
            return 0.0
        return self.job.weights.on_stage(layout.student, stage).zero_slice(layout.student).trained

    def weight_bytes(self, layout: Layout, stage: int) -> float:
        if self.weights is None:
            return 0.0
        dims = self.job.teacher_dims(self.teacher, layout)
        if self.teacher.shares_student:
            total = FP32_BYTES * self._averaged_elements(layout, stage)
            copies_head = self.teacher.settings.ema is not None
        else:
            total = self.weights.resident(dims, stage).weight_bytes
            copies_head = dims.tp != layout.student.tp or dims.shards_weights
        # The exact loss and evaluation need the head, cut as the student's is.
        data = self.job.config.data
        needs_head = self._gives_states or data.val or data.test or data.val_fraction
        if needs_head and copies_head and stage == dims.pp - 1:
            total += self._spec.vocab / layout.student.tp * self._state_bytes
        return total

    def _score_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of one target's scores, which only the last stage has."""
        if stage < layout.student.pp - 1:
            return 0.0
        top_k_bytes = TOP_K_ENTRY_BYTES * self._top_k + FP32_BYTES if self._top_k else 0
        return top_k_bytes + (self._state_bytes if self._gives_states else 0)

    def _layer_state_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of one target's states for `loss.hidden_weight`."""
        compared = set(self.job.compared_layers).intersection(self.job.weights.layers_on(layout.student, stage))
        return len(compared) * self._state_bytes

    def _targets(self, dp: int) -> int:
        return self.job.local_samples(dp) * self.job.length

    def waiting_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of a step's scores and layer states, which wait for the student's passes."""
        student = layout.student
        scores = self._score_bytes(layout, stage)
        if not self._top_k:  # of hidden states, a context-parallel rank keeps only its share
            scores /= student.cp
        stream_parts = student.cp * (student.tp if self.job.config.parallel.sequence_parallel else 1)
        layer_states = self._layer_state_bytes(layout, stage) / stream_parts
        return self._targets(student.dp) * (scores + layer_states)

    def _pass_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the fuller of two moments: in a layer, and in the head."""
        if self.weights is None:
            return 0.0
        job = self.job
        dims = job.teacher_dims(self.teacher, layout)
        budget = self.teacher.settings.parallel.micro_batch_tokens
        if budget == AUTO and self.teacher.shares_student:
            budget = layout.micro_batch_tokens or job.config.train.micro_batch_tokens
        elif budget == AUTO:
            budget = layout.teacher_micro_batch_tokens or budget
        micro_batches = job.micro_batches(dims.dp, budget)
        tokens = micro_batches.tokens / dims.cp

        # Beside the unit that runs, ZeRO-3 has gathered the next, even if that is another micro-batch's.
        units = self.weights.gathered_units(dims, stage)
        in_a_layer = tokens * self._forward_bytes(dims.tp, dims.cp, stage == 0)
        in_a_layer += units.layer.weight_bytes + max(unit.weight_bytes for unit in units)
        if stage < dims.pp - 1:
            return in_a_layer
        targets = job.most_targets(dims.dp, micro_batches.tokens) / dims.cp
        in_the_head = units.head.weight_bytes + (tokens + targets) * self._state_bytes
        if self._top_k:
            in_the_head += job.logit_bytes(targets, dims.tp)
        if micro_batches.number > 1:
            in_the_head += max(units.embedding.weight_bytes, units.layer.weight_bytes)
        return max(in_a_layer, in_the_head)

    def peak(self, layout: Layout, stage: int) -> float:
        """Returns what it needs beyond its weights to score a step, and to send the scores to the student."""
        dp = self.job.teacher_dims(self.teacher, layout).dp
        # Every rank of a replica holds these for all the replica's targets.
        per_target = self._score_bytes(layout, stage) + self._layer_state_bytes(layout, stage)
        made = self._targets(dp) * per_target
        handing_over = self.waiting_bytes(layout, stage)
        if dp != layout.student.dp:  # they change ranks, from a copy that is made to be sent
            arrived = self._targets(layout.student.dp) * per_target
            handing_over = arrived + max(arrived, handing_over)
        displaced_weights = self.job.dtype.itemsize * self._averaged_elements(layout, stage)  # the student's own
        return displaced_weights + made + max(self._pass_bytes(layout, stage), handing_over)


class Estimator:
    """Estimates the memory of `job`'s ranks. A method's `stage` is a pipeline stage, and it counts one rank of that."""

    def __init__(self, job: Workload) -> None:
        self.job = job
        self.student = StudentMemory(job)
        self.teachers = [TeacherMemory(job, teacher) for teacher in job.teachers]

    def _waiting_bytes(self, layout: Layout, stage: int) -> float:
        """Returns the bytes of the waiting scores. At worst, all samples go to the teacher with the largest."""
        return max((teacher.waiting_bytes(layout, stage) for teacher in self.teachers), default=0.0)

    def resident_bytes(self, layout: Layout, stage: int) -> dict[str, float]:
        """Returns what a rank holds through the whole step."""
        weights = sum(teacher.weight_bytes(layout, stage) for teacher in self.teachers)
        return self.student.resident_bytes(layout, stage) | {"teacher": weights + self._waiting_bytes(layout, stage)}

    def teacher_peak(self, layout: Layout, stage: int) -> float:
        """Returns what the teachers need beyond the resident bytes. They take turns, before any scores wait."""
        fullest = max((teacher.peak(layout, stage) for teacher in self.teachers), default=0.0)
        return fullest - self._waiting_bytes(layout, stage)

    def stage_memory(self, layout: Layout, stage: int) -> dict[str, float]:
        """Returns the bytes of a rank at its peak, by what takes them."""
        resident = self.resident_bytes(layout, stage)
        # The student, the teacher's pass and the sampler each need their room at another time.
        phases = [self.student.peak(layout, stage)._asdict(), {"teacher": self.teacher_peak(layout, stage)}]
        rollout = self.job.config.rollout
        if rollout.is_colocated and rollout.cache_gib != AUTO:  # an automatic KV cache takes only what is spare
            phases.append({"activations": float(rollout.cache_gib) * 2**30})
        fullest = max(phases, key=lambda phase: sum(phase.values()))
        return {part: resident.get(part, 0.0) + fullest.get(part, 0.0) for part in PARTS}

    def fullest_stage(self, layout: Layout) -> dict[str, float]:
        """Returns the bytes of the fullest rank at its peak, by what takes them."""
        by_stage = (self.stage_memory(layout, stage) for stage in range(layout.student.pp))
        return max(by_stage, key=lambda parts: sum(parts.values()))

    def most_pinned_bytes(self, layout: Layout) -> float:
        """Returns the host memory of the rank that offloads the most."""
        return max(self.student.pinned_bytes(layout, stage) for stage in range(layout.student.pp))

    def fits(self, layout: Layout, room: float) -> bool:
        pp = layout.student.pp
        ends_first = dict.fromkeys([pp - 1, *range(pp)])  # where a layout is likeliest to fail
        return all(sum(self.stage_memory(layout, stage).values()) <= room for stage in ends_first)
