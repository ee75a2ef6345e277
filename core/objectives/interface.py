"""What a loss term is, and what a step gives it.

A `Term` is a function from named tensors, each with a row per target token, to a loss per token. The built-in ones and
a user's have the same form, and `user_terms.py` lists the names. An `AuxiliaryTerm` takes its loss anywhere else.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor

from stillhouse.core.data.sample import Sample
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.teacher.interface import TeacherScores
from stillhouse.core.teacher.layer_states import LayerStates
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.user_code import arguments_of

# A loss `[T]`, and metrics `[T]` by name.
TermResult = tuple[Tensor, dict[str, Tensor]]
CountName = Literal["targets", "policy_tokens", "gold_tokens", "pairs", "chosen_tokens", "skipped_targets"]
ROLLOUT_TENSORS = ("sampler_logprobs", "advantages", "policy_mask")  # a rollout brings these in its `tensors`
LOGITS = frozenset({"student_logits", "teacher_logits"})  # the inputs that have whole rows of the vocabulary


@dataclass(frozen=True)
class Counts:
    """Holds what the terms are divided by. It counts over all ranks, so the loss does not depend on the layout.

    `targets` leaves out those of gold samples, which are `gold_tokens`. `policy_tokens` are the targets that GRPO
    counts. The two samples of a pair share its 1 in `pairs`, by their targets. The targets of a sample that is not
    computed, since it has no advantage, are `skipped_targets` and not `targets`.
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
        return self.total("targets") + self.total("gold_tokens") + self.total("skipped_targets")

    def total(self, name: CountName) -> int:
        return round(float(self.by_sample[name].sum())) if name in self.by_sample else 0

    def divisor(self, name: CountName) -> int:
        return max(self.total(name), 1)


@dataclass(frozen=True)
class Term:
    """Describes a loss by token, which is taken through the fused head."""

    name: str  # of the metric that reports its mean, without the weight
    function: Callable[..., TermResult]
    weight: float  # at 0 it is only reported
    metrics: tuple[str, ...] = ()  # the names of those that `function` returns
    count: CountName = "targets"  # divides the sums of its loss and of its metrics
    grad_size: float = 1.0  # about the largest gradient that it gives a logit
    inputs: tuple[str, ...] = ()  # the tensors that the trainer makes for it; by default, those that `function` names
    sample_tensors: tuple[str, ...] = ()  # those that each sample brings in its `tensors`
    # For each metric that only some of the tokens have: the metric that says what share of the tokens that is.
    shares: Mapping[str, str] = field(default_factory=dict)
    # Whether it needs a sample whose advantages are all 0. GRPO's loss is 0 there, and a mere metric does without it.
    needs_every_sample: bool = True
    # Returns the term for one call's samples. A script's term has this, since its tensors depend on what they bring.
    for_samples: Callable[[Mapping[int, Sample]], "Term"] | None = None

    def __post_init__(self) -> None:
        names = self.inputs or (() if self.sample_tensors else arguments_of(self.function).named)
        of_rollouts = tuple(name for name in names if name in ROLLOUT_TENSORS)
        object.__setattr__(self, "inputs", tuple(name for name in names if name not in of_rollouts))
        object.__setattr__(self, "sample_tensors", self.sample_tensors + of_rollouts)

    def __call__(self, tensors: Mapping[str, Tensor], sample_tensors: Mapping[str, Tensor]) -> TermResult:
        """Calls the function. The two kinds of tensors are kept apart, so that a user's name hides none of ours."""
        given = {name: tensors[name] for name in self.inputs if name in tensors}
        return self.function(**given, **{name: sample_tensors[name] for name in self.sample_tensors})

    @property
    def is_gold(self) -> bool:
        """Says whether it scores the rows' own answers beside rollouts. No other term sees those."""
        return self.count == "gold_tokens"

    def check_samples(self, samples: Mapping[int, Sample]) -> None:
        """Refuses samples, by their places in a call, that lack its tensors. A missing `policy_mask` is all ones."""
        for name in self.sample_tensors:
            row_shape = None
            for index, sample in samples.items():
                if name == "policy_mask":
                    sample.tensors = {name: np.ones(len(sample.labels), np.float32), **sample.tensors}
                if name not in sample.tensors:
                    raise UserError(f"samples[{index}].tensors lacks {name!r}, which {self.name} takes")
                shape = list(sample.tensors[name].shape[1:])
                if row_shape not in (None, shape):
                    raise UserError(
                        f"samples[{index}].tensors[{name!r}] has rows of the shape {shape}, "
                        f"and earlier samples have {row_shape}"
                    )
                row_shape = shape


@dataclass(frozen=True)
class LossBatch:
    """Holds a micro-batch, with all that is known about its targets before the student's pass.

    Only the last pipeline stage has the teacher's scores and the tensors.
    """

    batch: MicroBatch
    teacher: TeacherScores = field(default_factory=TeacherScores)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # each [targets], for `Term.inputs`
    sample_tensors: Mapping[str, Tensor] = field(default_factory=dict)  # each [targets, ...], for `Term.sample_tensors`
    layer_states: LayerStates | None = None  # for the hidden-state loss; every stage has those of its layers
    is_gold: bool = False
    has_whole_pairs: bool = False  # if so, DPO must see both samples of a pair in one call

    def with_tensors(self, **tensors: Tensor) -> "LossBatch":
        return replace(self, tensors={**self.tensors, **tensors})


class AuxiliaryTerm(ABC):
    """Takes a loss or a metric that is no function of the head's outputs, such as one inside the model.

    Each rank adds up a few sums during a call. Those are reduced with the other terms' sums, and become metrics.
    """

    name: ClassVar[str]  # of its sums in `LossSums.others`
    needs_teacher_states: ClassVar[bool] = False  # the teacher's last hidden states, and its head
    needs_teacher_layers: ClassVar[bool] = False  # `LossBatch.layer_states`

    @property
    def needs_every_sample(self) -> bool:
        """Says the same as `Term.needs_every_sample`."""
        return True

    @abstractmethod
    def begin(self, batches: Sequence[LossBatch], counts: Counts, scale: float) -> Tensor:
        """Prepares this rank's micro-batches, and returns the sums, as float64 zeros. `scale` multiplies gradients."""

    def at_head(self, batch: LossBatch, hidden: Tensor, sums: Tensor) -> None:  # noqa: B027
        """Lets the term add to `sums` from the hidden states of a micro-batch's targets, `[targets, hidden]`."""

    def finish(self, batches: Sequence[LossBatch], sums: Tensor) -> Tensor:
        """Returns this rank's sums after the last pass. Tensor-parallel ranks must return the same."""
        return sums

    @abstractmethod
    def metrics(self, totals: np.ndarray, counts: Counts) -> dict[str, float]:
        """Returns its metrics, from the sums of all ranks. `loss`, if it has one, is its weighted part of the loss."""


@dataclass(frozen=True)
class LossSums:
    """Holds what the micro-batches of all ranks add up to. Every rank has the same."""

    counts: Counts
    terms: np.ndarray  # [samples, metric names]: the sums over each sample's tokens
    others: dict[str, np.ndarray]  # those of the auxiliary terms, by name

    @staticmethod
    def joined(calls: Sequence["LossSums"]) -> "LossSums":
        """Returns the sums of several calls with one loss, as if they had been one call."""
        counts = {
            name: np.concatenate([call.counts.by_sample[name] for call in calls]) for name in calls[0].counts.by_sample
        }
        others = {name: np.sum([call.others[name] for call in calls], 0) for name in calls[0].others}
        return LossSums(Counts(counts), np.concatenate([call.terms for call in calls]), others)
