"""What a loss term is, and what a step gives it.

A term is a function from named tensors, each with a row per target token, to a loss per token. The built-in ones and a
user's have the same form; docs/extending.md lists the names.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.teacher.interface import TeacherScores
from stillhouse.core.teacher.layer_states import LayerStates
from stillhouse.core.utils.user_code import named_arguments

# A loss `[T]`, and metrics `[T]` by name.
TermResult = tuple[Tensor, dict[str, Tensor]]
CountName = Literal["targets", "policy_tokens", "gold_tokens", "pairs", "chosen_tokens"]
ROLLOUT_TENSORS = ("sampler_logprobs", "advantages", "policy_mask")


@dataclass(frozen=True)
class Counts:
    """What the terms are divided by. The counts are over all ranks, so the loss does not depend on the layout.

    `targets` leaves out those of gold samples, which are `gold_tokens`. `policy_tokens` are the targets that GRPO
    counts. The two samples of a pair share its 1 in `pairs`, by their targets.
    """

    by_sample: Mapping[str, np.ndarray]  # by `CountName`, each [samples]

    @staticmethod
    def of_one_sample(**counts: int) -> "Counts":
        return Counts({name: np.array([count]) for name, count in counts.items()})

    @property
    def samples(self) -> int:
        return len(self.by_sample["targets"])

    @property
    def all_targets(self) -> int:
        return self.total("targets") + self.total("gold_tokens")

    def total(self, name: CountName) -> int:
        return round(float(self.by_sample[name].sum())) if name in self.by_sample else 0

    def divisor(self, name: CountName) -> int:
        return max(self.total(name), 1)


@dataclass(frozen=True)
class Term:
    name: str  # of the metric that reports its mean, without the weight
    function: Callable[..., TermResult]
    weight: float  # 0: it is only reported
    metrics: tuple[str, ...] = ()  # the names of those that `function` returns
    count: CountName = "targets"  # divides the sums of its loss and of its metrics
    grad_size: float = 1.0  # about the largest gradient that it gives a logit
    inputs: tuple[str, ...] = ()  # the tensors that it is given; by default, those that `function` names
    sample_tensors: tuple[str, ...] = ()  # those of `inputs` that each sample must bring in its `tensors`
    # For each metric that only some of the tokens have: the metric that says what share of the tokens that is.
    shares: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.inputs:
            object.__setattr__(self, "inputs", tuple(named_arguments(self.function)))
        of_rollouts = (name for name in ROLLOUT_TENSORS if name in self.inputs and name not in self.sample_tensors)
        object.__setattr__(self, "sample_tensors", (*self.sample_tensors, *of_rollouts))

    @property
    def is_gold(self) -> bool:
        """Whether it scores the rows' own answers beside rollouts. No other term sees those."""
        return self.count == "gold_tokens"


@dataclass(frozen=True)
class LossBatch:
    """A micro-batch, with all that is known about its targets before the student's pass.

    Only the last pipeline stage has the teacher's scores and the tensors.
    """

    batch: MicroBatch
    teacher: TeacherScores = field(default_factory=TeacherScores)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # each [targets], by the name that a term asks for
    layer_states: LayerStates | None = None  # for the hidden-state loss; every stage has those of its layers
    is_gold: bool = False
    has_whole_pairs: bool = False  # if so, a term must see both samples of a pair in one call

    def with_tensors(self, **tensors: Tensor) -> "LossBatch":
        return replace(self, tensors={**self.tensors, **tensors})


@dataclass(frozen=True)
class LossSums:
    """What the micro-batches of all ranks add up to. Every rank has the same."""

    counts: Counts
    terms: np.ndarray  # [samples, metric names]: the sums over each sample's tokens
    others: dict[str, np.ndarray]  # those of the routers, the hidden states, the exact KL and the overlap

    @staticmethod
    def joined(calls: Sequence["LossSums"]) -> "LossSums":
        """Returns the sums of several calls with one loss, as if they had been one call."""
        counts = {
            name: np.concatenate([call.counts.by_sample[name] for call in calls]) for name in calls[0].counts.by_sample
        }
        others = {name: np.sum([call.others[name] for call in calls], 0) for name in calls[0].others}
        return LossSums(Counts(counts), np.concatenate([call.terms for call in calls]), others)
