"""Timing and memory measurements that the benchmarks share."""

import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import torch

from stillhouse.core.device import synchronize
from stillhouse.kernels.head.memory import spare_scratch

T = TypeVar("T")
Work = Callable[[], object]


def time_in_turns(works: Mapping[str, Work], device: torch.device, repeats: int) -> dict[str, list[float]]:
    """Seconds per round. The contenders take turns, so that a drifting machine affects them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            synchronize(device)
            began = time.perf_counter()
            work()
            synchronize(device)
            seconds[name].append(time.perf_counter() - began)
    return seconds


def median_ratio(seconds: list[float], baseline: list[float]) -> float:
    return statistics.median(ours / theirs for ours, theirs in zip(seconds, baseline, strict=True))


def _memory_use(work: Work, device: torch.device) -> tuple[int, int]:
    """Tensor memory beyond what existed before: the peak, and what is left while the result is held."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        _result = work()
        return torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before
    spare_scratch.clear()  # so that the head's scratch is counted
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = work()
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    levels = list(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))
    return max(levels), levels[-1]


def peak_bytes(work: Work, device: torch.device) -> int:
    return _memory_use(work, device)[0]


def retained_bytes(work: Work, device: torch.device) -> int:
    return _memory_use(work, device)[1]


def describe_machine(device: torch.device) -> dict[str, Any]:
    name, info = platform.machine(), Path("/proc/cpuinfo")
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif info.exists():
        names = (line.partition(":")[2].strip() for line in info.read_text().splitlines() if "model name" in line)
        name = next(names, name)
    return {"device": name, "cores": os.cpu_count(), "threads": torch.get_num_threads(), "torch": version("torch")}


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
