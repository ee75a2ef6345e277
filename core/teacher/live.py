"""A teacher that scores each step before the student sees it, and brings the scores to the student's ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.sample import Samples
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.teacher.interface import TeacherScores, TeacherStates
from stillhouse.core.teacher.step_scorer import SampleScores, StepScorer, StepScores
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.collectives import all_to_all
from stillhouse.parallel.groups import connect_all_to_all


class _Routes(NamedTuple):
    """Step indices, for each rank of the last pipeline stage."""

    sends: list[list[int]]  # those that this rank sends it
    receives: list[list[int]]  # those that this rank gets from it


@dataclass(frozen=True)
class LiveTeacher:
    scorer: StepScorer
    student_batcher: MicroBatcher
    # Gives the teacher's head, cut as the student's is, on the last stage. None for a teacher without hidden states.
    head: Callable[[], VocabShard] | None

    def __post_init__(self) -> None:
        mesh = self.student_batcher.mesh
        if mesh.is_last_stage:  # where the scores change ranks
            connect_all_to_all(mesh.stage, mesh.device)

    @property
    def gives_states(self) -> bool:
        return self.head is not None

    def prefetch(self, dataset: Samples, samples: Sequence[int]) -> None:
        self.scorer.prefetch(dataset, samples)

    def score(
        self, dataset: Samples, samples: Sequence[int], batches: Sequence[MicroBatch], with_states: bool = False
    ) -> list[TeacherScores]:
        student_mesh = self.student_batcher.mesh
        with_states = with_states or not self.scorer.columns.top_k
        found = self.scorer.run(dataset, samples, with_states)
        if not student_mesh.is_last_stage:
            return []
        names = self.scorer.columns.names(with_states)
        scores = found.local
        student_shares = self.student_batcher.shares(dataset, samples)
        # With equal replicas and equal shares, each rank has scored what it will train on.
        if self.scorer.mesh.replica_size != student_mesh.replica_size or found.shares != student_shares:
            scores = self._send_to_student_ranks(dataset, samples, found, student_shares, names)
        head = self.head() if with_states and self.head else None
        return [self._batch_scores(batch, scores, names, head) for batch in batches]

    def close(self) -> None:
        self.scorer.close()

    def _joined(self, scores: dict[int, SampleScores], step_indices: list[int], name: str) -> Tensor:
        return torch.cat([self.scorer.columns.no_rows(name), *(scores[index][name] for index in step_indices)])

    def _batch_scores(
        self, batch: MicroBatch, scores: dict[int, SampleScores], names: list[str], head: VocabShard | None
    ) -> TeacherScores:
        rows = self.scorer.columns.join({name: self._joined(scores, batch.step_indices, name) for name in names})
        states = None
        if rows.hidden is not None:
            assert head is not None
            share = batch.target_share
            states = TeacherStates(rows.hidden[share.rows].clone() if share.is_split else rows.hidden, head)
        return TeacherScores(rows.top, rows.label_logprobs, states, rows.metrics)

    def _routes(self, teacher_shares: list[list[int]], student_shares: list[list[int]]) -> _Routes:
        stage = self.student_batcher.mesh.stage
        student_ranks = self.student_batcher.mesh.replica_size
        teacher_ranks = self.scorer.mesh.replica_size
        scored_by = {index: replica for replica, share in enumerate(teacher_shares) for index in share}
        routes = _Routes(sends=[[] for _ in stage.ranks], receives=[[] for _ in stage.ranks])
        for target in range(stage.size):
            for index in student_shares[target // student_ranks]:
                # All of a teacher replica's ranks hold its scores. This picks the target itself if it is one of them.
                origin = scored_by[index] * teacher_ranks + target % teacher_ranks
                if origin == stage.index:
                    routes.sends[target].append(index)
                if target == stage.index:
                    routes.receives[origin].append(index)
        return routes

    def _send_to_student_ranks(
        self,
        dataset: Samples,
        samples: Sequence[int],
        found: StepScores,
        student_shares: list[list[int]],
        names: list[str],
    ) -> dict[int, SampleScores]:
        """From the scores that this rank made to those that it will train on: one all-to-all for each column."""
        stage = self.student_batcher.mesh.stage
        if stage.size == 1:  # the shares differ only in their order
            return found.local
        routes = self._routes(found.shares, student_shares)
        target_counts = dataset.target_counts[list(samples)]  # by step index
        sent_counts = [int(target_counts[share].sum()) for share in routes.sends]
        received_counts = [int(target_counts[share].sum()) for share in routes.receives]
        sent = [index for share in routes.sends for index in share]
        received = [index for share in routes.receives for index in share]

        arrived: dict[int, SampleScores] = {index: {} for index in received}
        for name in names:
            incoming = all_to_all(self._joined(found.local, sent, name), sent_counts, received_counts, stage)
            if received:
                for index, rows in zip(received, incoming.split(target_counts[received].tolist()), strict=True):
                    arrived[index][name] = rows
        return arrived
