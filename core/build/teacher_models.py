"""Loads a job's teachers on its mesh, whatever their kinds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.models import build_batcher, build_model, shared_options
from stillhouse.core.build.sizing import Sizes
from stillhouse.core.build.teacher import TeacherContext, TeacherInputs
from stillhouse.core.checkpoint.index import is_checkpoint, open_checkpoint
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import about_teacher, section_of
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.objective import takes
from stillhouse.core.teacher.average import MovingAverage, stored_average
from stillhouse.core.teacher.interface import BaseTeacher
from stillhouse.core.teacher.native import NativeTeacher
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh


def load_teacher(
    inputs: Inputs,
    teacher: TeacherInputs,
    mesh: Mesh,
    sizes: Sizes,
    weights: Tensors,
    student: Transformer | None = None,
    student_batcher: MicroBatcher | None = None,
    trains: bool = False,
) -> BaseTeacher:
    """Loads one teacher. `stillhouse cache` has no `student`."""
    tokens = teacher.settings.parallel.micro_batch_tokens
    tree_tokens = 0
    if tokens == AUTO:
        tokens = sizes.teacher_micro_batch_tokens if teacher.has_own_layers else sizes.micro_batch_tokens
        tree_tokens = sizes.teacher_tree_tokens if teacher.has_own_layers else sizes.tree_tokens
    command = inputs.kind.command
    # A rollout record holds the labels' scores, and the sampled reverse KL of a script's rollouts reads them.
    script_reads_labels = command == "engine" and takes(inputs.losses.rollouts, "teacher_logprobs")
    evaluates = command in ("train", "eval") and any(split != "train" for split in inputs.datasets)
    term_takes_logits = takes(inputs.losses.training, "teacher_logits")
    context = TeacherContext(
        mesh=mesh,
        dtype=inputs.dtype,
        scored_rows=inputs.scored_rows,
        weights=weights,
        micro_batch_tokens=tokens,
        scores_labels=inputs.kind.has_rollouts or script_reads_labels,
        needs_head=not teacher.is_mapped and (evaluates or term_takes_logits or not teacher.settings.top_k),
        term_takes_logits=term_takes_logits,
        trains=trains,
        data=inputs.teachers_data,
        student=student,
        student_batcher=student_batcher,
        model_options=shared_options(inputs),
        build_batcher=partial(build_batcher, inputs, tree_tokens=tree_tokens),
        build_student=partial(build_model, inputs, mesh, role=teacher.role),
    )
    with about_teacher(teacher.name):
        return teacher.load(context)


@dataclass(frozen=True)
class LoadedTeachers:
    """The teachers that run here, are asked from here, or are read from a cache."""

    by_name: dict[str, BaseTeacher] = field(default_factory=dict)
    averages: list[MovingAverage] = field(default_factory=list)
    resizable: dict[str, MicroBatcher] = field(default_factory=dict)  # by config key, where that is `auto`


def load_teachers(
    inputs: Inputs,
    student: Transformer,
    batcher: MicroBatcher,
    sizes: Sizes,
    weights: Mapping[str, Tensors],
    trains: bool,
) -> LoadedTeachers:
    """Loads an engine's teachers. `batcher` is the student's, and `weights` are by the teacher's name."""
    teachers = LoadedTeachers()
    for teacher in inputs.teachers:
        if teacher.kind == "remote":
            continue
        name = teacher.name
        loaded = load_teacher(inputs, teacher, student.mesh, sizes, weights[name], student, batcher, trains)
        teachers.by_name[name] = loaded
        if isinstance(loaded, NativeTeacher) and teacher.settings.parallel.micro_batch_tokens == AUTO:
            teachers.resizable[f"{section_of(name)}.parallel.micro_batch_tokens"] = loaded.batcher
        if isinstance(loaded, NativeTeacher) and loaded.average is not None:
            teachers.averages.append(loaded.average)
    return teachers


def evaluated_teacher_weights(inputs: Inputs, student: Tensors, checkpoint: Path) -> dict[str, Tensors]:
    """Returns the teachers' weights for evaluating the trained `student`. An EMA is read from its checkpoint."""
    weights = inputs.teacher_weights()
    for teacher in inputs.teachers:
        if teacher.settings.ema is None:
            continue
        average = stored_average(open_checkpoint(checkpoint).tensors, teacher.name) if is_checkpoint(checkpoint) else {}
        if not average:
            log.warning("%s held the moving average and is gone, so the teacher is the model itself", checkpoint)
        weights[teacher.name] = student | average
    return weights
