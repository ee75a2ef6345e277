"""A live teacher's residual stream after chosen layers, brought to the ranks that have the student's layers.

The two models may differ in which pipeline stage has a layer, in which ranks have a sample, and in their
micro-batches. So the states are kept by sample, with a row for each target token, and each pair of layers whose ranks
differ costs one all-to-all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sequences
from stillhouse.core.model.batch import MicroBatch, joined, place
from stillhouse.core.model.observer import Observer
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.scorer import Scorer
from stillhouse.parallel.collectives import all_gather, all_to_all, gather_sequence
from stillhouse.parallel.mesh import Mesh

BySample = dict[int, Tensor]  # by step index: [targets, teacher hidden]


class LayerPair(NamedTuple):
    student: int
    teacher: int


@dataclass(frozen=True)
class LayerStates:
    """For one of the student's micro-batches. A rank has only the targets of its own part of the residual stream."""

    rows: Tensor  # [local targets]: where they lie in this rank's part of the residual stream
    by_layer: Mapping[int, Tensor]  # [local targets, teacher hidden], by the student's layers on this stage


def _target_rows(dataset: Sequences, batch: MicroBatch) -> np.ndarray:
    """As `MicroBatch.target_rows`, but of the whole pack, and on any stage."""
    return np.flatnonzero(joined(dataset.labels(sample) for sample in batch.samples) != NO_TARGET) - 1


def _stage_of(model: Transformer, layer: int) -> int:
    chunk = next(chunk for chunk, layers in enumerate(model.chunk_layers) if layer in layers)
    return chunk % model.mesh.pp.size


class _Recorder(Observer):
    """Keeps one teacher micro-batch's states. All ranks of a replica get all its samples."""

    def __init__(
        self, layers: Collection[int], rows: Tensor, batch: MicroBatch, mesh: Mesh, recorded: dict[int, BySample]
    ) -> None:
        self.layers = layers
        self._rows = rows
        self._batch = batch
        self._mesh = mesh
        self._recorded = recorded

    def layer_output(self, layer: int, before: Tensor, after: Tensor) -> Tensor:
        states = all_gather(gather_sequence(after, self._mesh), self._mesh.cp)[self._rows]
        if self._batch.samples:
            by_sample = states.split(self._batch.target_counts)
            self._recorded[layer].update(zip(self._batch.step_indices, by_sample, strict=True))
        return after


@dataclass(frozen=True)
class TeacherLayers:
    """Every rank makes each call."""

    pairs: Sequence[LayerPair]
    scorer: Scorer
    student: Transformer
    student_batcher: MicroBatcher

    @contextmanager
    def recording(self) -> Iterator[dict[int, BySample]]:
        """What the teacher's passes within the block leave on this rank, by the teacher's layer."""
        recorded: dict[int, BySample] = defaultdict(dict)
        mesh = self.scorer.model.mesh
        layers = {pair.teacher for pair in self.pairs}

        def observed(dataset: Sequences, batch: MicroBatch) -> MicroBatch:
            recorder = _Recorder(layers, place(_target_rows(dataset, batch), mesh), batch, mesh, recorded)
            return replace(batch, pack=replace(batch.pack, observer=recorder))

        with self.scorer.watched(observed):
            yield recorded

    def deliver(
        self,
        recorded: Mapping[int, BySample],
        dataset: Sequences,
        samples: Sequence[int],
        batches: Sequence[MicroBatch],
    ) -> list[LayerStates]:
        """`samples` are the whole step's, and `batches` the student's on this rank."""
        by_layer = {}
        for pair in self.pairs:
            arrived = self._send_to_student_ranks(pair, recorded[pair.teacher], dataset, samples)
            if _stage_of(self.student, pair.student) == self.student.mesh.pp.index:
                by_layer[pair.student] = arrived
        return [self._batch_states(by_layer, dataset, batch) for batch in batches]

    def _joined(self, states: BySample, step_indices: Sequence[int]) -> Tensor:
        teacher = self.scorer.model
        no_rows = torch.empty(0, teacher.spec.hidden, dtype=teacher.dtype, device=teacher.mesh.device)
        return torch.cat([no_rows, *(states[index] for index in step_indices)])

    def _batch_states(self, by_layer: Mapping[int, BySample], dataset: Sequences, batch: MicroBatch) -> LayerStates:
        mesh = self.student.mesh
        tokens = mesh.tp.share(batch.tokens) if mesh.sequence_parallel else range(batch.tokens)
        rows = _target_rows(dataset, batch) - batch.pack.local_rows.start
        first, stop = np.searchsorted(rows, [tokens.start, tokens.stop])
        return LayerStates(
            rows=place(rows[first:stop] - tokens.start, mesh),
            by_layer={  # copies, since a view would keep the other ranks' rows too
                layer: self._joined(states, batch.step_indices)[first:stop].clone()
                for layer, states in by_layer.items()
            },
        )

    def _send_to_student_ranks(
        self, pair: LayerPair, states: BySample, dataset: Sequences, samples: Sequence[int]
    ) -> BySample:
        mesh = self.student.mesh
        teacher_ranks = self.scorer.model.mesh.replica_size
        # The first ranks of the two stages.
        teacher_start = _stage_of(self.scorer.model, pair.teacher) * mesh.stage.size
        student_start = _stage_of(self.student, pair.student) * mesh.stage.size
        if teacher_start == student_start and teacher_ranks == mesh.replica_size:
            return states

        teacher_shares = self.scorer.batcher.shares(dataset, samples)
        student_shares = self.student_batcher.shares(dataset, samples)
        replica_of = {index: replica for replica, share in enumerate(teacher_shares) for index in share}
        # Step indices, by the rank of the world that they go to, or come from.
        sends: list[list[int]] = [[] for _ in mesh.world.ranks]
        receives: list[list[int]] = [[] for _ in mesh.world.ranks]
        for in_stage in range(mesh.stage.size):
            target = student_start + in_stage
            for index in student_shares[in_stage // mesh.replica_size]:
                origin = teacher_start + replica_of[index] * teacher_ranks + in_stage % teacher_ranks
                if origin == mesh.rank:
                    sends[target].append(index)
                if target == mesh.rank:
                    receives[origin].append(index)

        targets = dataset.target_counts[list(samples)]  # by step index
        incoming = all_to_all(
            self._joined(states, [index for share in sends for index in share]),
            send_counts=[int(targets[share].sum()) for share in sends],
            receive_counts=[int(targets[share].sum()) for share in receives],
            group=mesh.world,
        )
        received = [index for share in receives for index in share]
        return dict(zip(received, incoming.split(targets[received].tolist()), strict=True)) if received else {}
