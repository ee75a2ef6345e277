"""Which samples make up each step. That depends on the seed and the step alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stillhouse.core.config.schema import Config


@lru_cache(maxsize=32)
def permutation(size: int, *seed: int) -> np.ndarray:
    # RandomState's stream is frozen, so a resumed run keeps its order under any later NumPy.
    return np.random.RandomState(seed).permutation(size)


@dataclass(frozen=True)
class SampleOrder:
    """Epochs follow one another without a gap. Only a run that is measured in epochs ends on a short step."""

    size: int
    batch_size: int
    total_samples: int
    seed: int | None  # None: file order

    @staticmethod
    def for_run(config: Config, size: int) -> "SampleOrder":
        train = config.train
        total = train.steps * train.batch_size if train.steps else max(1, round((train.epochs or 1) * size))
        return SampleOrder(size, train.batch_size, total, config.run.seed if config.data.shuffle else None)

    @property
    def steps(self) -> int:
        return math.ceil(self.total_samples / self.batch_size)

    def samples(self, step: int) -> list[int]:
        """Steps count from 1."""
        positions = range((step - 1) * self.batch_size, min(step * self.batch_size, self.total_samples))
        places = [divmod(position, self.size) for position in positions]
        if self.seed is None:
            return [index for _, index in places]
        return [int(permutation(self.size, self.seed, epoch)[index]) for epoch, index in places]
