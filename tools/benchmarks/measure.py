"""Timing and memory measurements that the benchmarks share."""

import gc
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
from typing import Any, NamedTuple, TypeVar

import torch

from stillhouse.core.utils.device import synchronize
from stillhouse.core.utils.errors import first_line
from stillhouse.kernels.head.memory import spare_scratch

T = TypeVar("T")
Work = Callable[[], object]  # one round of one contender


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
    """The median over the rounds of a contender's time, divided by the baseline's in the same round."""
    return statistics.median(ours / theirs for ours, theirs in zip(seconds, baseline, strict=True))


def skip_reason(error: Exception, max_length: int) -> str:
    """Why another library's contender could not run, short enough for a table's cell."""
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    return first_line(error)[:max_length]


class _MemoryUse(NamedTuple):
    """Bytes of tensors, beyond those that existed before."""

    peak: int
    retained: int  # while the work's result is still held


def _cuda_memory_use(work: Work, device: torch.device) -> _MemoryUse:
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    _result = work()
    return _MemoryUse(
        peak=torch.cuda.max_memory_allocated(device) - before,
        retained=torch.cuda.memory_allocated(device) - before,
    )


def _cpu_memory_use(work: Work) -> _MemoryUse:
    """The CPU's allocator keeps no statistics, so this adds up the profiler's allocations and frees."""
    spare_scratch.clear()  # so that the head's scratch is counted
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = work()
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    allocated = list(accumulate((event.nbytes() for event in events), initial=0))  # a free's size is negative
    return _MemoryUse(peak=max(allocated), retained=allocated[-1])


def _memory_use(work: Work, device: torch.device) -> _MemoryUse:
    gc.collect()  # or earlier garbage might be freed meanwhile, and count against the work
    return _cuda_memory_use(work, device) if device.type == "cuda" else _cpu_memory_use(work)


def peak_bytes(work: Work, device: torch.device) -> int:
    return _memory_use(work, device).peak


def retained_bytes(work: Work, device: torch.device) -> int:
    return _memory_use(work, device).retained


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if "model name" in line:
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": _device_name(device),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": version("torch"),
    }


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a fresh process, so that the peak memory there is the function's alone."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
