"""Estimates a rank's memory on any layout, from the student's part and the teachers'."""

from collections.abc import Collection, Iterator, Sequence

from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import AUTO
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.planning.layout import Layout
from stillhouse.core.planning.student_memory import StudentMemory, StudentPeak
from stillhouse.core.planning.teacher_memory import PlannedTeacher, TeacherMemory
from stillhouse.core.planning.workload import Workload

PARTS = ("weights", "gradients", "optimizer", "activations", "head", "teacher")


class Estimator(Workload):
    """A layout places `teacher`, which is the one under the config's `teacher`. `other_teachers` place themselves."""

    def __init__(
        self,
        config: Config,
        student: ModelSpec,
        teacher: ModelSpec | None,
        gpus: int,
        per_node: int = 8,
        *,
        other_teachers: Sequence[PlannedTeacher] = (),
        length: int | None = None,
        trainable: Collection[str] | None = None,
        has_images: bool = True,
        has_reference: bool | None = None,
        term_inputs: Sequence[Collection[str]] | None = None,
    ) -> None:
        super().__init__(
            config,
            student,
            teacher,
            gpus,
            per_node,
            length=length,
            trainable=trainable,
            has_images=has_images,
            has_reference=has_reference,
            term_inputs=term_inputs,
        )
        settings = self.config.teacher
        self._student = StudentMemory(self)
        self._placed_teacher = TeacherMemory(PlannedTeacher(settings, teacher), self._student) if teacher else None
        others = list(other_teachers)
        if teacher is None and not others and (settings.path or settings.cache):  # at least its scores take room
            others.append(PlannedTeacher(settings, None))
        self._other_teachers = [TeacherMemory(other, self._student) for other in others]

    def _teachers(self, layout: Layout) -> Iterator[tuple[TeacherMemory, Layout]]:
        if self._placed_teacher is not None:
            yield self._placed_teacher, layout
        for memory in self._other_teachers:
            yield memory, memory.teacher.placed(layout)

    def _waiting_bytes(self, layout: Layout, stage: int) -> float:
        """A sample has one teacher, so at worst all go to the one with the largest scores."""
        return max((teacher.waiting_bytes(placed, stage) for teacher, placed in self._teachers(layout)), default=0.0)

    def resident_bytes(self, layout: Layout, stage: int) -> dict[str, float]:
        """What a rank of pipeline stage `stage` holds through the whole step."""
        weights = sum(teacher.weight_bytes(placed, stage) for teacher, placed in self._teachers(layout))
        return self._student.resident_bytes(layout, stage) | {"teacher": weights + self._waiting_bytes(layout, stage)}

    def student_peak(self, layout: Layout, stage: int) -> StudentPeak:
        """What the student's passes need beyond the resident bytes."""
        return self._student.peak(layout, stage)

    def pinned_bytes(self, layout: Layout, stage: int) -> float:
        """The host memory that a rank's offloaded activations take."""
        return self._student.pinned_bytes(layout, stage)

    def teacher_peak(self, layout: Layout, stage: int) -> float:
        """What the teachers need beyond the resident bytes. They take turns, and at first no scores are waiting."""
        fullest = max((teacher.peak(placed, stage) for teacher, placed in self._teachers(layout)), default=0.0)
        return fullest - self._waiting_bytes(layout, stage)

    def _kv_cache_bytes(self) -> float:
        """A cache of a given size. An automatic one takes only what is spare."""
        rollout = self.config.rollout
        if rollout.mode != "colocated" or rollout.cache_gib == AUTO:
            return 0.0
        return float(rollout.cache_gib) * 2**30

    def stage_memory(self, layout: Layout, stage: int) -> dict[str, float]:
        """The bytes of a rank of pipeline stage `stage` at its peak, by what takes them."""
        resident = self.resident_bytes(layout, stage)
        # The student, the teacher's pass and the sampler each need their room at another time.
        phases = [
            self.student_peak(layout, stage)._asdict(),
            {"teacher": self.teacher_peak(layout, stage)},
            {"activations": self._kv_cache_bytes()},
        ]
        fullest = max(phases, key=lambda phase: sum(phase.values()))
        return {part: resident.get(part, 0.0) + fullest.get(part, 0.0) for part in PARTS}
