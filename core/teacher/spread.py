"""Shares a step out among scorers that each work alone: copies of a transformers model, or a server's clients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stillhouse.core.data.packing import Prefetcher, spread
from stillhouse.core.teacher.readings import Reader, Readings
from stillhouse.core.teacher.sequences import SequenceScorer
from stillhouse.core.teacher.step_scorer import SampleScores, ScoreColumns, StepScores
from stillhouse.core.utils.errors import on_every_rank
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh


class SpreadScorer:
    """Each rank of the last pipeline stage has a scorer, and samples of its own. The other stages have neither."""

    def __init__(self, scorer: SequenceScorer | None, reader: Reader, columns: ScoreColumns, mesh: Mesh) -> None:
        self.mesh = replace(mesh, dp=mesh.stage, cp=Group(), tp=Group(), ep=Group())
        self.columns = columns
        self._scorer = scorer
        self._reader = reader
        self._reading = Prefetcher(reader.read, mesh.device)
        self._scoring = Prefetcher(self._read_and_score, mesh.device)

    def _shares(self, dataset: Any, samples: Sequence[int]) -> list[list[int]]:
        return spread(range(len(samples)), dataset.lengths[list(samples)], self.mesh.dp.size)

    def _local_samples(self, shares: list[list[int]], samples: Sequence[int]) -> list[int]:
        return [samples[index] for index in shares[self.mesh.dp.index]]

    def _score(self, readings: Readings, with_states: bool) -> list[SampleScores]:
        assert self._scorer is not None
        scored = readings.target_counts.nonzero()[0].tolist()
        found = self._scorer.score([readings.sequences[index] for index in scored], with_states) if scored else []
        mapped = {index: readings.to_student(index, scores) for index, scores in zip(scored, found, strict=True)}
        return [self.columns.split(mapped.get(index), with_states) for index in range(len(readings.sequences))]

    def _read_and_score(self, dataset: Any, samples: Sequence[int]) -> list[SampleScores]:
        return self._score(self._reader.read(dataset, samples), with_states=False)

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        if self._scorer is not None:
            work = self._scoring if self._scorer.runs_ahead else self._reading
            work.start(dataset, self._local_samples(self._shares(dataset, samples), samples))

    def run(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> StepScores:
        shares = self._shares(dataset, samples)

        def score_share() -> dict[int, SampleScores]:
            if self._scorer is None:
                return {}
            local_samples = self._local_samples(shares, samples)
            if self._scorer.runs_ahead:
                scores = self._scoring.take(dataset, local_samples)
            else:
                scores = self._score(self._reading.take(dataset, local_samples), with_states)
            return dict(zip(shares[self.mesh.dp.index], scores, strict=True))

        return StepScores(on_every_rank(self.mesh.host, score_share), shares)

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()
