"""What every benchmark is built on: its options, its rows, and timing contenders in turns."""

import argparse
import resource
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.utils.device import synchronize
from stillhouse.core.utils.errors import first_line

Row = dict[str, Any]  # by column. Its `case` is the heading of its table
Rows = Iterator[Row]
Work = Callable[[], Any]
OURS = "stillhouse"
REASON_LENGTH = 100  # the most that a table's cell should hold


class Options(argparse.Namespace):
    """Holds a benchmark's own command-line options, beside these."""

    device: torch.device
    repeats: int  # timed rounds
    folder: Path  # a temporary one


def median_ratio(values: list[float], baseline: list[float]) -> float:
    """Returns the median over the rounds of a contender's value, divided by the baseline's in the same round."""
    return statistics.median(value / base for value, base in zip(values, baseline, strict=True))


def failure_of(error: Exception) -> str:
    return "not installed" if isinstance(error, ModuleNotFoundError) else first_line(error)[:REASON_LENGTH]


def _cpu_time() -> float:
    """Returns the CPU seconds of this process's threads, and of its child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@dataclass
class Timing:
    """Records a contender's time in each round, and what it computed."""

    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # those of the warm-up too
    failure: str | None = None  # why it could not run

    @contextmanager
    def round(self, device: torch.device) -> Iterator[None]:
        """Times the block, with all the work that it queues on the device."""
        synchronize(device)
        cpu_began = _cpu_time()
        began = time.perf_counter()
        yield
        synchronize(device)
        self.seconds.append(time.perf_counter() - began)
        self.cpu_seconds.append(_cpu_time() - cpu_began)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def ratio_to(self, baseline: "Timing") -> float:
        return median_ratio(self.seconds, baseline.seconds)


Timings = dict[str, Timing]  # by contender


def time_in_turns(
    works: Mapping[str, Work],
    device: torch.device,
    repeats: int,
    *,
    warm_ups: int = 1,
    calls: int = 1,
    may_fail: Collection[str] = (),
) -> Timings:
    """Times the contenders a round of each in turn, so that a machine whose speed drifts affects them alike.

    A round is `calls` calls with no sync between them, so that the host runs ahead of a GPU as it does in training.
    """
    timings = {name: Timing() for name in works}
    for _ in range(warm_ups + repeats):
        for name, timing in timings.items():
            if timing.failure:
                continue
            try:
                with timing.round(device):
                    results = [works[name]() for _ in range(calls)]
                timing.results.append(results[-1])
            except Exception as error:
                if name not in may_fail:
                    raise
                timing.failure = failure_of(error)
    for timing in timings.values():
        del timing.seconds[:warm_ups], timing.cpu_seconds[:warm_ups]
    return timings
