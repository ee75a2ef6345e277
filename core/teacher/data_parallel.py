"""Teachers that one rank can ask by itself, such as a transformers model or a server, and how ranks share a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stillhouse.core.checkpoint.hf.folders import Folder
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.data.packing import Prefetcher
from stillhouse.core.data.step_plan import spread
from stillhouse.core.teacher.live import LiveTeacher, SampleScores, StepScores
from stillhouse.core.teacher.view import SequenceScores, TeacherSequence, ViewedSamples
from stillhouse.core.utils.errors import on_every_rank
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.collectives import gather_objects


@dataclass(frozen=True)
class ScoreOptions:
    """What a run wants of a `SequenceScorer`. It is fixed when the scorer is made."""

    top_k: int  # 0: hidden states only
    temperature: float
    vocab_rows: int  # the head's first rows, over which scores are normalized. No id may be beyond them


@dataclass(frozen=True)
class ModelFiles:
    """The small files of a model that Stillhouse's layers do not run. Its architecture may be unknown here."""

    folder: Folder
    config: dict[str, Any]  # config.json; empty beside a tokenizer alone
    vocab: int  # the rows of its head
    stop_ids: list[int]

    def weights(self) -> Tensors:
        """Downloads the weights, and returns them lazily. A server's are not known."""
        return {}

    def stored(self) -> list[StoredTensor]:
        return list(self.weights().values())


class SequenceScorer(ABC):
    """A model that scores token sequences. It knows nothing of ranks, views or the student."""

    max_length: int | None = None  # the most tokens in a sequence, if there is a limit
    # With a head, it can give hidden states, and so the exact loss. It is whole, and has neither a bias nor a scale.
    head: VocabShard | None = None
    # One that leaves this rank's device alone scores on another thread, during the step before.
    runs_ahead = False
    probe: list[float] | None = None  # of one whose weights cannot be read: its scores of a fixed text

    @abstractmethod
    def score(self, sequences: Sequence[TeacherSequence], with_states: bool = False) -> list[SequenceScores]:
        """Returns each sequence's scores, with `label_logprobs` beside any top-k. Each sequence has a target.

        Calls never overlap. One gets all this rank's sequences of a step, to batch or to send in parallel. A failure is
        a `UserError`, which the caller passes on to the other ranks.
        """

    def close(self) -> None:  # noqa: B027
        """Makes a running `score` end soon. It may be called from another thread."""


@dataclass(kw_only=True, eq=False)
class DataParallelScorer(LiveTeacher):
    """A live teacher in which each rank of the last pipeline stage scores its own samples, as a replica of `mesh`."""

    scorer: SequenceScorer | None  # None on the other stages

    def __post_init__(self) -> None:
        super().__post_init__()
        self._scoring = Prefetcher(self._read_and_score, self.mesh.device)
        self.probe = gather_objects(self.scorer.probe if self.scorer else None, self.mesh.host)[-1]  # the last stage's

    def _shares(self, dataset: Any, samples: Sequence[int]) -> list[list[int]]:
        return spread(range(len(samples)), dataset.lengths[list(samples)], self.mesh.dp.size)

    def _score(self, viewed: ViewedSamples, with_states: bool) -> list[SampleScores]:
        assert self.scorer is not None
        scored = viewed.target_counts.nonzero()[0].tolist()
        found = self.scorer.score([viewed.sequences[index] for index in scored], with_states) if scored else []
        mapped = {index: viewed.to_student(index, scores) for index, scores in zip(scored, found, strict=True)}
        return [self.columns.select(mapped.get(index), with_states) for index in range(len(viewed.sequences))]

    def _read_and_score(self, dataset: Any, samples: Sequence[int]) -> list[SampleScores]:
        return self._score(self.reader.read(dataset, samples), with_states=False)

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        if self.scorer is not None:
            work = self._scoring if self.scorer.runs_ahead else self._viewing
            share = self._shares(dataset, samples)[self.mesh.dp.index]
            work.start(dataset, [samples[index] for index in share])

    def score_samples(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> StepScores:
        shares = self._shares(dataset, samples)

        def score_share() -> dict[int, SampleScores]:
            if self.scorer is None:
                return {}
            share = shares[self.mesh.dp.index]
            local_samples = [samples[index] for index in share]
            if self.scorer.runs_ahead:
                scores = self._scoring.take(dataset, local_samples)
            else:
                scores = self._score(self._viewing.take(dataset, local_samples), with_states)
            return dict(zip(share, scores, strict=True))

        return StepScores(on_every_rank(self.mesh.host, score_share), shares)

    def close(self) -> None:
        if self.scorer is not None:
            self.scorer.close()
