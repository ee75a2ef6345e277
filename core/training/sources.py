"""Where a step's samples come from."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stillhouse.core.errors import UserError
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.training.job import Job
from stillhouse.core.training.metrics import Row
from stillhouse.core.training.objective import Counts
from stillhouse.core.training.stages import Stage


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]  # this rank's, with all the scores that the objective needs
    tokens: int  # over all ranks
    flops: float
    counts: Counts
    metrics: Row = field(default_factory=dict)


class Source:
    """The dataset itself. Rollouts are other sources."""

    def __init__(self, job: Job, stage: Stage) -> None:
        self.job, self.stage = job, stage
        self.exhausted = False  # it has ended before the stage's last step
        self.fault: UserError | None = None  # to be raised once the run has been saved

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step | None:
        """None if the source has ended, has failed, or was asked to stop while it waited."""
        job, order = self.job, self.stage.order
        dataset, samples = job.inputs.datasets["train"], order.samples(step)
        batches = job.planner.micro_batches(dataset, samples)
        job.planner.prefetch(dataset, order.samples(step + 1))
        job.stopwatch.lap("data")
        if job.teacher is not None:
            job.teacher.score(dataset, samples, batches)
            job.teacher.prefetch(dataset, order.samples(step + 1))
            job.stopwatch.lap("teacher")
        counts = Counts(int(dataset.target_counts[samples].sum()))
        return Step(batches, int(dataset.lengths[samples].sum()), job.flops(dataset, samples), counts)

    def after_step(self, step: int) -> None:
        pass

    def close(self) -> None:
        pass
