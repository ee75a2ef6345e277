"""A live teacher's residual stream after chosen layers, brought to the ranks that have the student's layers.

The two models may differ in which pipeline stage has a layer, in which ranks have a sample, and in their
micro-batches. So the states are kept by sample, with a row for each target token, and each pair of layers whose ranks
differ costs one all-to-all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.packing import predicting_rows
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import MicroBatch, to_mesh_device
from stillhouse.core.model.observer import Observer
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.live import SampleExchange, SamplePlacement, joined_rows
from stillhouse.core.teacher.native import NativeTeacher
from stillhouse.parallel.collectives import all_gather, gather_sequence
from stillhouse.parallel.mesh import Mesh

BySample = dict[int, Tensor]  # by step index: [targets, teacher hidden]


class LayerPair(NamedTuple):
    """The indices of two layers whose outputs are compared."""

    student: int
    teacher: int


@dataclass(frozen=True)
class LayerStates:
    """The teacher's states for one of the student's micro-batches, at the targets that this rank has."""

    rows: Tensor  # [local targets]: where they lie in this rank's part of the residual stream
    by_layer: Mapping[int, Tensor]  # [local targets, teacher hidden], by the student's layers on this stage


def _stage_of(model: Transformer, layer: int) -> int:
    chunk = next(chunk for chunk, layers in enumerate(model.chunk_layers) if layer in layers)
    return chunk % model.mesh.pp.size


@dataclass(kw_only=True, eq=False)
class _LayerRecorder(Observer):
    """Keeps one teacher micro-batch's states. All ranks of a replica get all its samples."""

    layers: Collection[int]
    rows: Tensor  # [targets], in the whole pack
    batch: MicroBatch
    mesh: Mesh
    recorded: dict[int, BySample]

    def layer_output(self, layer: int, before: Tensor, after: Tensor) -> Tensor:
        states = all_gather(gather_sequence(after, self.mesh), self.mesh.cp)[self.rows]
        self.recorded[layer].update(zip(self.batch.step_indices, states.split(self.batch.target_counts), strict=True))
        return after


@dataclass(frozen=True)
class TeacherLayers:
    """Records the teacher's layers of `pairs`, and delivers them. All ranks must call each method together."""

    pairs: Sequence[LayerPair]
    teacher: NativeTeacher
    student: Transformer

    @contextmanager
    def recording(self) -> Iterator[dict[int, BySample]]:
        """Yields what the teacher's passes within the block leave on this rank, by the teacher's layer."""
        recorded: dict[int, BySample] = defaultdict(dict)
        mesh = self.teacher.mesh
        layers = {pair.teacher for pair in self.pairs}

        def recorder(dataset: Samples, batch: MicroBatch) -> Observer:
            rows = to_mesh_device(predicting_rows(dataset, batch.samples, batch.token_rows), mesh)
            return _LayerRecorder(layers=layers, rows=rows, batch=batch, mesh=mesh, recorded=recorded)

        self.teacher.observer_of = recorder
        try:
            yield recorded
        finally:
            self.teacher.observer_of = None

    def deliver(
        self,
        recorded: Mapping[int, BySample],
        dataset: Samples,
        samples: Sequence[int],
        batches: Sequence[MicroBatch],
    ) -> list[LayerStates]:
        """Returns the states for each of `batches`, the student's on this rank. `samples` are the whole step's."""
        teacher = self.teacher
        mesh = self.student.mesh
        assert teacher.student_batcher is not None
        teacher_shares = teacher.batcher.shares(dataset, samples)
        student_shares = teacher.student_batcher.shares(dataset, samples)
        by_layer = {}
        for pair in self.pairs:
            teacher_stage = _stage_of(teacher.model, pair.teacher)
            student_stage = _stage_of(self.student, pair.student)
            exchange = SampleExchange(
                source=SamplePlacement(teacher_shares, teacher.mesh.replica_size, teacher_stage * mesh.stage.size),
                target=SamplePlacement(student_shares, mesh.replica_size, student_stage * mesh.stage.size),
                row_counts=dataset.target_counts[list(samples)],
                group=mesh.world,
            )
            arrived = exchange.run(recorded[pair.teacher], self._no_rows())
            if student_stage == mesh.pp.index:
                by_layer[pair.student] = arrived
        return [self._batch_states(by_layer, dataset, batch) for batch in batches]

    def _no_rows(self) -> Tensor:
        model = self.teacher.model
        return torch.empty(0, model.spec.hidden, dtype=model.dtype, device=model.mesh.device)

    def _batch_states(
        self, by_layer: Mapping[int, Mapping[int, Tensor]], dataset: Samples, batch: MicroBatch
    ) -> LayerStates:
        mesh = self.student.mesh
        tokens = mesh.tp.share(batch.tokens) if mesh.sequence_parallel else range(batch.tokens)
        rows = predicting_rows(dataset, batch.samples, batch.token_rows) - batch.pack.local_rows.start
        held = np.flatnonzero((rows >= tokens.start) & (rows < tokens.stop))
        targets = to_mesh_device(held, mesh)
        return LayerStates(
            rows=to_mesh_device(rows[held] - tokens.start, mesh),
            by_layer={
                layer: joined_rows(states, batch.step_indices, self._no_rows())[targets]
                for layer, states in by_layer.items()
            },
        )
