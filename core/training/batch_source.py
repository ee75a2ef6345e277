"""Where a step's samples come from. Each kind of training is one of these and an objective, never a second loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.inference.groups import Rollouts
from stillhouse.core.model.spec.flops import Flops
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.preparation import Preparer, training_modes
from stillhouse.core.teacher.routing import route
from stillhouse.core.utils.errors import UserError


@dataclass(frozen=True)
class Step:
    batches: list[LossBatch]  # this rank's; the other fields are over all ranks
    counts: Counts
    tokens: int
    flops: float
    metrics: Metrics = field(default_factory=dict)


@dataclass(frozen=True)
class StepFlops:
    """The arithmetic that MFU counts."""

    student: Flops
    teachers: Mapping[
        str, Flops | None
    ]  # by name; None for one that does not run in Stillhouse's layers on these ranks

    def count(self, dataset: Dataset | Rollouts, samples: Sequence[int], with_teacher: bool = True) -> float:
        lengths = dataset.lengths[list(samples)]
        targets = dataset.target_counts[list(samples)]
        flops = self.student.count(lengths, int(targets.sum()))
        if with_teacher and self.teachers:
            for name, places in route(dataset, samples, self.teachers).items():
                if teacher := self.teachers[name]:
                    flops += teacher.count(lengths[places], int(targets[places].sum()))
        return flops


class BatchSource(ABC):
    """Every rank makes each call."""

    exhausted = False  # it has ended before the stage's last step
    fault: UserError | None = None  # to be raised once the run has been saved

    @abstractmethod
    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step | None:
        """None if the source has ended, has failed, or was asked to stop while it waited."""

    def after_step(self, step: int) -> None:
        """The weights have been updated."""
        return

    def close(self) -> None:
        return


class NoSteps(BatchSource):
    """For a stage that has only its last evaluation left."""

    def take(self, step: int, wants_stop: Callable[[], bool]) -> None:
        return None


@dataclass
class DatasetSource(BatchSource):
    """The rows of `data.train`, as they are."""

    dataset: Dataset
    order: SampleOrder
    preparer: Preparer
    flops: StepFlops
    seed: int
    dp_index: int

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step:
        samples = self.order.samples(step)
        batches, counts = self.preparer.prepare(self.dataset, samples, training_modes(self.seed, step, self.dp_index))
        self.preparer.prefetch(self.dataset, self.order.samples(step + 1))
        tokens = int(self.dataset.lengths[samples].sum())
        return Step(batches, counts, tokens, self.flops.count(self.dataset, samples))
