"""Chooses the samples of each step. They depend only on the seed and on how many rows have been read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stillhouse.core.config.schema import Config
from stillhouse.core.data.dataset import Dataset


class Start(NamedTuple):
    """The point from which an order continues: the step after `step` begins with the row after the first `rows`."""

    step: int
    rows: int


BEGINNING = Start(step=0, rows=0)


@dataclass(frozen=True)
class SampleOrder:
    """The endless, shuffled stream of a dataset's rows, cut into steps. A position is a place in that stream.

    A row is one sample, a chat with a sample for each turn, a prompt of a run with rollouts, or a preference pair.

    Epochs follow one another without a gap, and only a run that is measured in epochs ends on a short step.
    An epoch has as many rows as all sources together. With weights, each source supplies its
    share of them, and goes through all its own rows before it repeats one.
    """

    sizes: tuple[int, ...]  # rows in each source
    weights: tuple[float, ...] | None  # of the sources in the mixture
    batch_size: int  # rows in a step
    total_rows: int  # the position at which the last step ends
    seed: int | None  # None: file order
    steps_before: int = 0  # those of earlier stages, on other data
    row_starts: np.ndarray | None = field(default=None, compare=False)  # the dataset's. None: each row is one sample
    start: Start = BEGINNING  # earlier steps may have had another batch size

    @staticmethod
    def for_run(config: Config, dataset: Dataset, sizes: tuple[int, ...] | None = None) -> "SampleOrder":
        """Returns the order of a run on `dataset`. A dry run gives the `sizes` that it expects of the sources."""
        train = config.train
        sizes = sizes or tuple(part.rows for part in dataset.parts)
        weights = tuple(part.source.weight for part in dataset.parts if part.source.weight is not None)
        batch_size = train.batch_size
        if config.rollout.is_on_policy:  # train.batch_size counts the completions
            batch_size //= config.rollout.samples_per_prompt
        epochs = train.epochs or 1
        total_rows = train.steps * batch_size if train.steps else max(1, round(epochs * sum(sizes)))
        return SampleOrder(
            sizes=sizes,
            weights=weights or None,
            batch_size=batch_size,
            total_rows=total_rows,
            seed=config.run.seed if config.data.shuffle else None,
            row_starts=dataset.row_starts,
        )

    @property
    def steps(self) -> int:
        """The number of the last step."""
        return self.start.step + math.ceil(max(0, self.total_rows - self.start.rows) / self.batch_size)

    def positions(self, step: int) -> range:
        """Returns the positions of a step's rows. Steps count from 1, and this one must come after `start`."""
        return range(self.rows_read(step - 1), self.rows_read(step))

    def rows_read(self, step: int) -> int:
        """Returns the position that `step` has reached when it is done."""
        rows = self.start.rows + (step - self.start.step) * self.batch_size
        return min(rows, max(self.total_rows, self.start.rows))

    def at(self, positions: Iterable[int]) -> list[int]:
        """Returns the dataset's indices at these positions. A pair gives its chosen sample, then its rejected one."""
        epoch_size = sum(self.sizes)
        samples: list[int] = []
        for position in positions:
            epoch, offset = divmod(position, epoch_size)
            row = int(_epoch_rows(self, epoch)[offset])
            samples.extend([row] if self.row_starts is None else range(*self.row_starts[row : row + 2]))
        return samples

    def samples(self, step: int) -> list[int]:
        """Returns the dataset's indices of a step's samples."""
        return self.at(self.positions(step))


@lru_cache(maxsize=2)  # a step may straddle two epochs
def _epoch_rows(order: SampleOrder, epoch: int) -> np.ndarray:
    """Returns the dataset's rows in the order in which an epoch visits them, `[epoch size]`."""
    epoch_size = sum(order.sizes)
    if order.weights is None:
        return _permutation(epoch_size, order.seed, stream=[epoch])

    drawn_before = _draws_per_source(order.weights, epoch * epoch_size)
    drawn_after = _draws_per_source(order.weights, (epoch + 1) * epoch_size)
    rows = []
    times = []  # when each row is due, as a fraction of the epoch
    for source in range(len(order.sizes)):
        draws = range(drawn_before[source], drawn_after[source])
        rows.append(_source_rows(order, source, draws))
        # Evenly spaced, so that every step has close to the same mixture.
        times.append((np.arange(len(draws)) + 0.5) / max(1, len(draws)))
    return np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")]


def _draws_per_source(weights: tuple[float, ...], total: int) -> list[int]:
    """Returns how many of the stream's first `total` rows each source supplies. No count falls as `total` grows."""
    counts = []
    remaining = total
    for source, weight in enumerate(weights):
        count = round(remaining * weight / sum(weights[source:]))
        counts.append(count)
        remaining -= count
    return counts


def _source_rows(order: SampleOrder, source: int, draws: range) -> np.ndarray:
    """Returns the dataset's rows for these draws from one source. Each lap through the source is shuffled anew."""
    size = order.sizes[source]
    laps = range(draws.start // size, draws.stop // size + 1)
    shuffled = np.concatenate([_permutation(size, order.seed, stream=[lap, source + 1]) for lap in laps])
    start = draws.start % size
    first_row = sum(order.sizes[:source])
    return first_row + shuffled[start : start + len(draws)]


def _permutation(size: int, seed: int | None, stream: list[int]) -> np.ndarray:
    if seed is None:
        return np.arange(size)
    # RandomState's stream is frozen, so a resumed run keeps its order under any later NumPy.
    return np.random.RandomState([seed, *stream]).permutation(size)
