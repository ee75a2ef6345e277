"""Where a step's samples come from. Each kind of training is one of these and an objective, never a second loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.sample import Selection
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.utils.errors import UserError


@dataclass(frozen=True)
class Step:
    """The samples of one step, which are the same on every rank, and the metrics that their source adds."""

    samples: Selection
    metrics: Metrics = field(default_factory=dict)


class BatchSource(ABC):
    """Gives the samples of each step. All ranks must call it together."""

    exhausted = False  # it has ended before the stage's last step
    fault: UserError | None = None  # to be raised once the run has been saved

    @abstractmethod
    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step | None:
        """Returns a step's samples, or None if the source has ended, has failed, or was stopped while it waited."""

    def after_step(self, step: int) -> None:
        """Does what follows an update of the weights, such as publishing them."""
        return

    def close(self) -> None:
        return


class NoSteps(BatchSource):
    """The source of a stage that has only its last evaluation left."""

    def take(self, step: int, wants_stop: Callable[[], bool]) -> None:
        return None


@dataclass
class DatasetSource(BatchSource):
    """Gives the rows of `data.train`, as they are."""

    dataset: Dataset
    order: SampleOrder
    prefetch: Callable[[Selection], None]  # starts to pack and score samples, on other threads

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step:
        samples = Selection(self.dataset, self.order.samples(step))
        self.prefetch(samples)  # the step before has done that, unless this is the first
        self.prefetch(Selection(self.dataset, self.order.samples(step + 1)))
        return Step(samples)
