"""Token sequences as a teacher reads them, their scores, and a scorer that one rank can ask by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.model.batch import Image
from stillhouse.kernels.head.topk import TopK


@dataclass(frozen=True)
class TeacherSequence:
    """What a teacher reads, in its own vocabulary."""

    ids: np.ndarray  # [length]
    labels: np.ndarray  # [length], unshifted: the token to score at each position, or NO_TARGET. Never the first
    images: Sequence[Image] = ()

    @property
    def targets(self) -> np.ndarray:
        """[targets] the positions to score. Each is predicted from the tokens before it."""
        return np.flatnonzero(self.labels != NO_TARGET)


@dataclass(frozen=True)
class SequenceScores:
    """A row for each target of one sequence, in fp32 and on any device. Log-probabilities are at the temperature."""

    top: TopK | None  # [targets, top_k], most likely first; an empty slot has id -1 and -inf. None if `top_k` is 0
    label_logprobs: Tensor | None = None  # [targets], whether or not the label is in the top k
    hidden: Tensor | None = None  # [targets, hidden] in the model's dtype: what its head reads
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # each [targets]; a step reports their means


@dataclass(frozen=True)
class ScoreOptions:
    """What a run wants of a scorer. It is fixed when the scorer is made."""

    top_k: int  # 0: hidden states only
    temperature: float
    vocab_rows: int  # the head's first rows, over which scores are normalized. No id may be beyond them


@dataclass(frozen=True)
class PlainHead:
    """A head whose logits are `softcap(hidden @ weight.T)`. A scale or a bias is folded into the two."""

    weight: Tensor  # [vocab_rows, hidden]
    softcap: float | None = None


class SequenceScorer(Protocol):
    """A teacher that needs no other rank: a transformers model, or a server. It knows nothing of the student."""

    @property
    def max_length(self) -> int | None:
        """The most tokens in a sequence, if there is a limit."""

    @property
    def runs_ahead(self) -> bool:
        """Whether it leaves this rank's device alone. `score` then runs on another thread, during the step before."""

    @property
    def head(self) -> PlainHead | None:
        """With one, it can give hidden states, and so the exact loss."""

    def score(self, sequences: Sequence[TeacherSequence], with_states: bool = False) -> list[SequenceScores]:
        """In the same order, with `label_logprobs` beside any top-k. Each sequence has a target.

        Calls never overlap. One gets all this rank's sequences of a step, to batch or to send in parallel. A failure is
        a `UserError`, which the caller passes on to the other ranks.
        """

    def close(self) -> None:
        """May come from another thread during `score`, which should then end soon."""
