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
    steps_before: int = 0  # those of earlier stages, on other data

    @staticmethod
    def for_run(config: Config, dataset: Dataset) -> "SampleOrder":
        """With rollouts, the samples are the prompts."""
        train, seed = config.train, config.run.seed if config.data.shuffle else None
        size = train.batch_size // (1 if config.rollout.mode == "none" else config.rollout.samples_per_prompt)
        total = train.steps * size if train.steps else max(1, round((train.epochs or 1) * len(dataset)))
        weights = tuple(part.source.weight for part in dataset.parts if part.source.weight is not None)
        return SampleOrder(tuple(map(len, dataset.spans)), weights or None, size, total, seed)

    @property
    def steps(self) -> int:
        """The number of the last step."""
        return self.steps_before + math.ceil(self.total_samples / self.batch_size)

    def positions(self, step: int) -> range:
        """A step's place in the stream of samples. Steps count from 1."""
        start = (step - 1 - self.steps_before) * self.batch_size
        return range(start, min(start + self.batch_size, self.total_samples))

    def at(self, positions: range) -> list[int]:
        places = (divmod(position, sum(self.sizes)) for position in positions)
        return [int(_epoch(self, epoch)[index]) for epoch, index in places]

    def samples(self, step: int) -> list[int]:
        return self.at(self.positions(step))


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
