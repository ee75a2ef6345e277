"""A teacher that scores each step's samples before the student sees them, on a layout of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.core.data.dataset import Samples
from stillhouse.core.data.packing import Planner
from stillhouse.core.model.batch import MicroBatch, TeacherStates
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.head.sparse import TopK, score_rows
from stillhouse.kernels.head.vocabulary import VocabShard, select_passes
from stillhouse.parallel.collectives import exchange_rows

Rows = dict[int, Tensor]  # by sample: a row per target token


@dataclass(frozen=True)
class Scorer:
    """The teacher's forward pass over its own micro-batches."""

    model: Transformer
    planner: Planner
    top_k: int  # 0: hidden states only
    temperature: float
    scores_labels: bool = False  # whether a top-k comes with each label's own log-probability

    @property
    def sparse_names(self) -> list[str]:
        return [*TopK._fields, *["label_logprobs"] * self.scores_labels] if self.top_k else []

    def run(self, dataset: Samples, samples: Sequence[int], with_states: bool = False) -> dict[str, Rows]:
        """This data-parallel rank's results, on the last stage: `sparse_names`, and `hidden`."""
        results: dict[str, Rows] = {}

        def keep(batch: MicroBatch, hidden: Tensor) -> None:
            found = {"hidden": hidden} if with_states else {}
            if self.top_k:
                settings = self.top_k, self.temperature, select_passes("auto", hidden)
                top, own = score_rows(
                    hidden, self.model.vocab(), *settings, batch.labels if self.scores_labels else None
                )
                found |= top._asdict() | ({} if own is None else {"label_logprobs": own})
            for name, rows in found.items() if batch.samples else ():
                results.setdefault(name, {}).update(zip(batch.samples, rows.split(batch.target_counts), strict=True))

        forward_only(self.model, self.planner.micro_batches(dataset, samples), keep)
        return results

    def no_rows(self, name: str) -> Tensor:
        """A result's shape and dtype, for a rank that scored nothing."""
        shape, dtype = {
            "hidden": ((0, self.model.spec.hidden), self.model.dtype),
            "ids": ((0, self.top_k), torch.long),
            "logprobs": ((0, self.top_k), torch.float32),
            "tail_logprob": ((0,), torch.float32),
            "label_logprobs": ((0,), torch.float32),
        }[name]
        return torch.empty(shape, dtype=dtype, device=self.model.mesh.device)


@dataclass(frozen=True)
class LiveTeacher:
    scorer: Scorer
    student_planner: Planner
    head: VocabShard | None  # the teacher's, cut as the student's is; only the exact loss and evaluation need it

    def prefetch(self, dataset: Samples, samples: Sequence[int]) -> None:
        """Only its micro-batches can be made ahead: the teacher needs the devices that the student is using."""
        self.scorer.planner.prefetch(dataset, samples)

    def score(
        self, dataset: Samples, samples: Sequence[int], batches: Sequence[MicroBatch], exact: bool = False
    ) -> None:
        """Leaves the scores on the student's micro-batches. With `exact`, hidden states too."""
        with_states = exact or not self.scorer.top_k
        results = self.scorer.run(dataset, samples, with_states)
        if not self.student_planner.mesh.is_last_stage:
            return
        names = [*self.scorer.sparse_names, *["hidden"] * with_states]
        rows = {name: results.get(name, {}) for name in names}
        if self.scorer.model.mesh.tp.size != self.student_planner.mesh.tp.size:
            routes = self._routes(dataset, samples)
            rows = {name: self._exchange(dataset, rows[name], self.scorer.no_rows(name), *routes) for name in names}
        for batch in batches:
            joined = {
                name: torch.cat([self.scorer.no_rows(name), *(rows[name][n] for n in batch.samples)]) for name in names
            }
            if with_states:
                assert self.head is not None
                batch.teacher_states = TeacherStates(joined.pop("hidden"), self.head)
            if joined:
                batch.teacher_logprobs = joined.pop("label_logprobs", None)
                batch.teacher_top = TopK(**joined)

    def _routes(self, dataset: Samples, samples: Sequence[int]) -> tuple[list[list[int]], list[list[int]]]:
        """For each rank of the last stage: the samples that this rank sends it, and those that it gets from it."""
        stage, student_tp = self.student_planner.mesh.stage, self.student_planner.mesh.tp.size
        teacher_tp, scored = self.scorer.model.mesh.tp.size, self.scorer.planner.shares(dataset, samples)
        scored_by = {sample: replica for replica, share in enumerate(scored) for sample in share}
        needs = self.student_planner.shares(dataset, samples)
        sends, receives = [[] for _ in stage.ranks], [[] for _ in stage.ranks]  # type: ignore[var-annotated]
        for target in range(stage.size):
            for sample in dict.fromkeys(needs[target // student_tp]):
                # All of a teacher replica's ranks hold its results. This picks the target itself if it is one.
                origin = scored_by[sample] * teacher_tp + target % teacher_tp
                if origin == stage.index:
                    sends[target].append(sample)
                if target == stage.index:
                    receives[origin].append(sample)
        return sends, receives

    def _exchange(
        self, dataset: Samples, rows: Rows, empty: Tensor, sends: list[list[int]], receives: list[list[int]]
    ) -> Rows:
        outgoing = torch.cat([empty, *(rows[sample] for share in sends for sample in share)])
        counts = ([int(dataset.target_counts[share].sum()) for share in side] for side in (sends, receives))
        incoming = exchange_rows(outgoing, next(counts), next(counts), self.student_planner.mesh.stage)
        arrived = [sample for share in receives for sample in share]
        return dict(
            zip(arrived, incoming.split(dataset.target_counts[arrived].tolist()) if arrived else (), strict=True)
        )
