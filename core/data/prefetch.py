"""Prepares a step's samples on a thread of its own, while the step before runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from stillhouse.core.data.sample import Sequences
from stillhouse.core.utils.device import use_device

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Started(Generic[T]):
    dataset: Sequences
    samples: list[int]
    future: Future[T]


class Prefetcher(Generic[T]):
    """`prepare` gets a dataset and a step's samples. It only ever runs on the one thread, so it needs no lock."""

    def __init__(self, prepare: Callable[[Any, Sequence[int]], T], device: torch.device) -> None:
        self._prepare = prepare
        self._thread = ThreadPoolExecutor(1, initializer=use_device, initargs=(device,))
        self._started: list[_Started[T]] = []  # a step with several teachers comes in as many parts

    def start(self, dataset: Sequences, samples: Sequence[int]) -> _Started[T]:
        """Starts nothing twice."""
        for started in self._started:
            if started.dataset is dataset and started.samples == list(samples):
                return started
        self._started.append(_Started(dataset, list(samples), self._thread.submit(self._prepare, dataset, samples)))
        return self._started[-1]

    def discard(self) -> None:
        self._started.clear()

    def take(self, dataset: Sequences, samples: Sequence[int]) -> T:
        """What was started for these samples, or else it is prepared now."""
        started = self.start(dataset, samples)
        self._started.remove(started)
        return started.future.result()
