"""What a loss term is, and what a step gives it.

A term is a function from named tensors, each with a row per target token, to a loss per token. The built-in ones and a
user's have the same form; docs/extending.md lists the names.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.teacher.interface import TeacherScores
from stillhouse.core.teacher.layer_states import LayerStates
from stillhouse.core.utils.user_code import named_arguments

# A loss `[T]`, and metrics `[T]` by name.
TermResult = tuple[Tensor, dict[str, Tensor]]
CountName = Literal["targets", "policy_tokens", "gold_tokens", "pairs", "chosen_tokens"]


@dataclass(frozen=True)
class Counts:
    """A whole step's, over all ranks. Each term is divided by one of them, so it does not depend on the layout."""

    targets: int  # with rollouts, the sampled tokens
    policy_tokens: int = 0  # those of them that the policy loss counts
    gold_tokens: int = 0  # with rollouts, the targets of the rows' own answers
    pairs: int = 0
    chosen_tokens: int = 0

    def divisor(self, name: CountName) -> int:
        return max(getattr(self, name), 1)


@dataclass(frozen=True)
class Term:
    name: str  # of the metric that reports its mean, without the weight
    function: Callable[..., TermResult]
    weight: float  # 0: it is only reported
    metrics: tuple[str, ...] = ()  # the names of those that `function` returns
    count: CountName = "targets"  # divides the sums of its loss and of its metrics
    grad_size: float = 1.0  # about the largest gradient that it gives a logit
    inputs: tuple[str, ...] = ()  # the tensors that it is given; by default, those that `function` names
    # For each metric that only some of the tokens have: the metric that says what share of the tokens that is.
    shares: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.inputs:
            object.__setattr__(self, "inputs", tuple(named_arguments(self.function)))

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
