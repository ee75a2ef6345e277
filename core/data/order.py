"""Which samples make up each step. That depends on the seed and the step alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stillhouse.core.config.schema import Config
from stillhouse.core.data.dataset import Dataset


def _permutation(size: int, seed: int | None, *stream: int) -> np.ndarray:
    # RandomState's stream is frozen, so a resumed run keeps its order under any later NumPy.
    return np.arange(size) if seed is None else np.random.RandomState([seed, *stream]).permutation(size)


@dataclass(frozen=True)
class SampleOrder:
    """Epochs follow one another without a gap. Only a run that is measured in epochs ends on a short step.

    An epoch has as many samples as all sources together. With weights, each source supplies its
    share of them, and goes through all its own samples before it repeats one.
    """

    sizes: tuple[int, ...]
    weights: tuple[float, ...] | None
    batch_size: int
    total_samples: int
    seed: int | None  # None: file order

    @staticmethod
    def for_run(config: Config, dataset: Dataset) -> "SampleOrder":
        train, seed = config.train, config.run.seed if config.data.shuffle else None
        total = train.steps * train.batch_size if train.steps else max(1, round((train.epochs or 1) * len(dataset)))
        weights = tuple(part.source.weight for part in dataset.parts if part.source.weight is not None)
        return SampleOrder(tuple(map(len, dataset.spans)), weights or None, train.batch_size, total, seed)

    @property
    def steps(self) -> int:
        return math.ceil(self.total_samples / self.batch_size)

    def samples(self, step: int) -> list[int]:
        """Steps count from 1."""
        positions = range((step - 1) * self.batch_size, min(step * self.batch_size, self.total_samples))
        places = (divmod(position, sum(self.sizes)) for position in positions)
        return [int(_epoch(self, epoch)[index]) for epoch, index in places]


def _draws_before(weights: tuple[float, ...], position: int) -> list[int]:
    """How many of the first `position` samples each source supplies. No count ever falls as `position` grows."""
    counts = []
    for index, weight in enumerate(weights):
        counts.append(round(position * weight / sum(weights[index:])))
        position -= counts[-1]
    return counts


@lru_cache(maxsize=2)
def _epoch(order: SampleOrder, epoch: int) -> np.ndarray:
    total = sum(order.sizes)
    if order.weights is None:
        return _permutation(total, order.seed, epoch)
    draws = zip(*(_draws_before(order.weights, total * done) for done in (epoch, epoch + 1)), strict=True)
    picks, moments = [], []
    for source, (size, (first, last)) in enumerate(zip(order.sizes, draws, strict=True)):
        laps = [_permutation(size, order.seed, lap, source + 1) for lap in range(first // size, last // size + 1)]
        picks.append(sum(order.sizes[:source]) + np.concatenate(laps)[first % size :][: last - first])
        moments.append((np.arange(last - first) + 0.5) / max(1, last - first))
    # Evenly interleaved, so that every step has close to the same mixture.
    return np.concatenate(picks)[np.argsort(np.concatenate(moments), kind="stable")]
