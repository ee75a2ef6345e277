"""Sets up `loss.hidden_weight`: which layers are compared, and how the projections start."""

import math
from dataclasses import dataclass, replace

import torch

from stillhouse.core.build.teacher import TeacherInputs
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.initial import uniform
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import hidden_layers_of
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.auxiliary_terms import HiddenStateLoss, compared_layers, layer_index
from stillhouse.core.pruning.record import PruningRecord, read_record
from stillhouse.core.teacher.interface import BaseTeacher
from stillhouse.core.teacher.layer_states import LayerPair, TeacherLayers
from stillhouse.core.teacher.native import NativeTeacher
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

ROWS_PER_PIECE = 256


@dataclass(frozen=True)
class HiddenLossPlan:
    """What the hidden-state loss needs, as far as that is known before any model is built."""

    weight: float
    pairs: list[LayerPair]
    student: Pretrained  # its spec has the projections, and its weights do not
    initial_projections: Tensors

    def projections(self, checkpoint: Checkpoint | None) -> Tensors:
        """Returns the checkpoint's projections. Those that it lacks start anew, as in a first stage with this loss."""
        saved = checkpoint.tensors if checkpoint else {}
        return {name: saved.get(name, initial) for name, initial in self.initial_projections.items()}

    def loss(self, student: Transformer) -> HiddenStateLoss:
        return HiddenStateLoss(student, len(self.pairs), self.weight)

    def teacher_layers(self, teacher: BaseTeacher, student: Transformer) -> TeacherLayers:
        assert isinstance(teacher, NativeTeacher)
        return TeacherLayers(self.pairs, teacher, student)


def _record_of_pruning(student: Pretrained, teacher: ModelSpec) -> PruningRecord | None:
    """Returns the record of the student's pruning, if it was pruned from a model of the teacher's shape."""
    record = read_record(student.folder.path) if student.folder else None
    if record is None:
        return None
    for sizes, spec in ((record.sizes, student.spec), (record.original_sizes, teacher)):
        if (sizes["layers"], sizes["hidden"]) != (spec.layers, spec.hidden):
            return None
    return record


def _corresponding_layers(student: ModelSpec, teacher: ModelSpec, record: PruningRecord | None) -> list[int]:
    """Returns the teacher's layer for each of the student's.

    A pruned student's layer should give what the next one that stayed used to read. Otherwise they go by depth.
    """
    if record is not None:
        return [following - 1 for following in [*record.kept_layers[1:], teacher.layers]]
    return [math.ceil((layer + 1) * teacher.layers / student.layers) - 1 for layer in range(student.layers)]


def _pair_layers(config: Config, student: ModelSpec, teacher: ModelSpec, corresponding: list[int]) -> list[LayerPair]:
    entries = hidden_layers_of(config)
    if not entries:
        return [LayerPair(layer, corresponding[layer]) for layer in compared_layers(config, student)]
    teacher_layers: dict[int, int] = {}  # by the student's
    for entry in entries:
        layer = layer_index(entry.student, student, "student")
        if layer in teacher_layers:
            raise UserError(f"loss.hidden_layers has the student's layer {layer} twice. Give each one teacher's layer")
        wanted = corresponding[layer] if entry.teacher is None else entry.teacher
        teacher_layers[layer] = layer_index(wanted, teacher, "teacher")
    return [LayerPair(*pair) for pair in sorted(teacher_layers.items())]


def _back_to_original_channels(kept: list[int], teacher_hidden: int) -> StoredTensor:
    """Returns the matrix that puts each of a pruned student's channels where it was."""

    def make(rows: range) -> torch.Tensor:
        return (torch.arange(rows.start, rows.stop)[:, None] == torch.tensor(kept)).float()

    return StoredTensor.computed((teacher_hidden, len(kept)), torch.float32, make, ROWS_PER_PIECE)


def plan_hidden_loss(config: Config, student: Pretrained, teacher_inputs: TeacherInputs) -> HiddenLossPlan:
    if teacher_inputs.native is None:
        raise UserError(
            f"loss.hidden_weight needs the hidden states of a live teacher's layers, but {config.teacher.path} runs "
            "through transformers, which gives only the last. Use a supported family, or set loss.hidden_weight=0"
        )
    teacher = teacher_inputs.native.spec
    record = _record_of_pruning(student, teacher)
    pairs = _pair_layers(config, student.spec, teacher, _corresponding_layers(student.spec, teacher, record))
    hidden = student.spec.hidden
    widths = {pair.student: teacher.hidden for pair in pairs} if hidden != teacher.hidden else {}
    spec = replace(student.spec, stream_projections=widths)

    projections = {}
    for name in map(spec.stream_projection_name, widths):
        if record is not None:
            projections[name] = _back_to_original_channels(record.kept_hidden, teacher.hidden)
        else:  # as `nn.Linear` starts
            projections[name] = uniform(name, (teacher.hidden, hidden), config.run.seed, bound=hidden**-0.5)
    log.info(
        "hidden-state loss: student's and teacher's layers %s%s%s",
        ", ".join(f"{pair.student} and {pair.teacher}" for pair in pairs),
        f"; projected from {hidden} to {teacher.hidden}" if widths else "",
        "; following pruning.json" if record else "",
    )
    return HiddenLossPlan(config.loss.hidden_weight, pairs, replace(student, spec=spec), projections)
