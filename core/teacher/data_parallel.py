"""Teachers that one rank can ask by itself, such as a transformers model or a server, and how ranks share a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from stillhouse.core.data.packing import MicroBatcher, Prefetcher, spread
from stillhouse.core.teacher.live import LiveTeacher, SampleScores, ScoreColumns, StepScores
from stillhouse.core.teacher.view import SequenceScores, TeacherSequence, ViewedSamples, ViewReader
from stillhouse.core.utils.errors import on_every_rank
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class ScoreOptions:
    """What a run wants of a `SequenceScorer`. It is fixed when the scorer is made."""

    top_k: int  # 0: hidden states only
    temperature: float
    vocab_rows: int  # the head's first rows, over which scores are normalized. No id may be beyond them


@dataclass(frozen=True)
class PlainHead:
    """A head whose logits are `softcap(hidden @ weight.T)`. A scale or a bias is folded into the two."""

    weight: Tensor  # [vocab_rows, hidden]
    softcap: float | None = None


class SequenceScorer(ABC):
    """A model that scores token sequences. It knows nothing of ranks, views or the student."""

    max_length: int | None = None  # the most tokens in a sequence, if there is a limit
    head: PlainHead | None = None  # with one, it can give hidden states, and so the exact loss
    # One that leaves this rank's device alone scores on another thread, during the step before.
    runs_ahead = False

    @abstractmethod
    def score(self, sequences: Sequence[TeacherSequence], with_states: bool = False) -> list[SequenceScores]:
        """Returns each sequence's scores, with `label_logprobs` beside any top-k. Each sequence has a target.

        Calls never overlap. One gets all this rank's sequences of a step, to batch or to send in parallel. A failure is
        a `UserError`, which the caller passes on to the other ranks.
        """

    def close(self) -> None:  # noqa: B027
        """Makes a running `score` end soon. It may be called from another thread."""


class DataParallelScorer(LiveTeacher):
    """A live teacher in which each rank of the last pipeline stage scores its own samples with a `SequenceScorer`.

    Args:
        scorer: This rank's, or None on the other stages.
        reader: Reads the samples through the teacher's view.
        mesh: The student's.
        columns, head, student_batcher: As `LiveTeacher` takes them.
    """

    def __init__(
        self,
        scorer: SequenceScorer | None,
        reader: ViewReader,
        mesh: Mesh,
        columns: ScoreColumns,
        head: Callable[[], VocabShard] | None,
        student_batcher: MicroBatcher | None,
    ) -> None:
        super().__init__(
            replace(mesh, dp=mesh.stage, cp=Group(), tp=Group(), ep=Group()), columns, head, student_batcher
        )
        self._scorer = scorer
        self._reader = reader
        self._viewing = Prefetcher(reader.read, mesh.device)
        self._scoring = Prefetcher(self._read_and_score, mesh.device)

    def _shares(self, dataset: Any, samples: Sequence[int]) -> list[list[int]]:
        return spread(range(len(samples)), dataset.lengths[list(samples)], self.mesh.dp.size)

    def _local_samples(self, shares: list[list[int]], samples: Sequence[int]) -> list[int]:
        return [samples[index] for index in shares[self.mesh.dp.index]]

    def _score(self, viewed: ViewedSamples, with_states: bool) -> list[SampleScores]:
        assert self._scorer is not None
        scored = viewed.target_counts.nonzero()[0].tolist()
        found = self._scorer.score([viewed.sequences[index] for index in scored], with_states) if scored else []
        mapped = {index: viewed.to_student(index, scores) for index, scores in zip(scored, found, strict=True)}
        return [self.columns.split(mapped.get(index), with_states) for index in range(len(viewed.sequences))]

    def _read_and_score(self, dataset: Any, samples: Sequence[int]) -> list[SampleScores]:
        return self._score(self._reader.read(dataset, samples), with_states=False)

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        if self._scorer is not None:
            work = self._scoring if self._scorer.runs_ahead else self._viewing
            work.start(dataset, self._local_samples(self._shares(dataset, samples), samples))

    def score_samples(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> StepScores:
        shares = self._shares(dataset, samples)

        def score_share() -> dict[int, SampleScores]:
            if self._scorer is None:
                return {}
            local_samples = self._local_samples(shares, samples)
            if self._scorer.runs_ahead:
                scores = self._scoring.take(dataset, local_samples)
            else:
                scores = self._score(self._viewing.take(dataset, local_samples), with_states)
            return dict(zip(shares[self.mesh.dp.index], scores, strict=True))

        return StepScores(on_every_rank(self.mesh.host, score_share), shares)

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()
