"""What scores a step's samples on some layout of the ranks. A live teacher, a cache and an actor each use one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from stillhouse.core.teacher.sequences import SequenceScores
from stillhouse.kernels.head.topk import TopK
from stillhouse.parallel.mesh import Mesh

# One sample's scores, by the names of `ScoreColumns`. Each tensor has a row per target token of the student.
SampleScores = dict[str, Tensor]


@dataclass(frozen=True)
class ScoreColumns:
    """The tensors that a scorer gives. Every rank knows their shapes, also one that scores nothing."""

    top_k: int  # 0: hidden states only
    scores_labels: bool  # whether a top-k comes with each label's own log-probability
    hidden: int  # the width of the hidden states
    dtype: torch.dtype  # theirs
    device: torch.device
    metrics: Sequence[str] = ()  # a view's

    def names(self, with_states: bool = False) -> list[str]:
        names: list[str] = []
        if self.top_k:
            names.extend(TopK._fields)
        if self.top_k and self.scores_labels:
            names.append("label_logprobs")
        if with_states:
            names.append("hidden")
        return [*names, *self.metrics]

    def no_rows(self, name: str) -> Tensor:
        shape, dtype = {
            "hidden": ((0, self.hidden), self.dtype),
            "ids": ((0, self.top_k), torch.long),
            "logprobs": ((0, self.top_k), torch.float32),
        }.get(name, ((0,), torch.float32))
        return torch.empty(shape, dtype=dtype, device=self.device)

    def split(self, scores: SequenceScores | None, with_states: bool) -> SampleScores:
        """As tensors on this rank's device. None stands for a sample without targets."""
        empty = {name: self.no_rows(name) for name in self.names(with_states)}
        if scores is None:
            return empty
        given: dict[str, Any] = {"label_logprobs": scores.label_logprobs, "hidden": scores.hidden, **scores.metrics}
        if scores.top is not None:
            given |= scores.top._asdict()
        return {name: given[name].to(like) for name, like in empty.items()}

    def join(self, scores: SampleScores) -> SequenceScores:
        top = TopK(scores["ids"], scores["logprobs"], scores["tail_logprob"]) if self.top_k else None
        metrics = {name: scores[name] for name in self.metrics}
        return SequenceScores(top, scores.get("label_logprobs"), scores.get("hidden"), metrics)


class StepScorer(Protocol):
    """`dataset` holds `Samples`. Every rank makes each call, with all the step's samples."""

    @property
    def mesh(self) -> Mesh:
        """Its data-parallel ranks score different samples, and all ranks of a replica end with the same scores."""

    @property
    def columns(self) -> ScoreColumns: ...

    def prefetch(self, dataset: Any, samples: Sequence[int]) -> None:
        """May start on samples that `run` will be asked for."""

    def run(self, dataset: Any, samples: Sequence[int], with_states: bool = False) -> "StepScores": ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class StepScores:
    local: dict[int, SampleScores]  # by step index: this rank's share, on the last pipeline stage
    shares: list[list[int]]  # the step indices of each data-parallel rank of the scorer's mesh
