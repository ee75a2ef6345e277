"""Measures the memory of a piece of work, and profiles where its time goes."""

import gc
import os
import time
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.autograd import DeviceType

from stillhouse.core.utils.device import synchronize
from stillhouse.kernels.head.memory import spare_scratch
from stillhouse.tools.benchmarks.harness import Rows, Work

TOP_KERNELS = 24
NAME_LENGTH = 100  # a C++ kernel's name can run to thousands of characters


def _peak_and_retained(work: Work, device: torch.device) -> tuple[int, int]:
    gc.collect()  # or earlier garbage might be freed meanwhile, and count against the work
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        _result = work()
        return torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before

    # The CPU's allocator keeps no statistics, so this adds up the profiler's allocations and frees.
    spare_scratch.clear()  # so that the head's scratch is counted
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        _result = work()
    assert profiler is not None and profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    allocated = list(accumulate((event.nbytes() for event in events), initial=0))  # a free's size is negative
    return max(allocated), allocated[-1]


def peak_bytes(work: Work, device: torch.device) -> int:
    """Returns the most bytes that tensors take during `work`, beyond those that existed before."""
    return _peak_and_retained(work, device)[0]


def retained_bytes(work: Work, device: torch.device) -> int:
    """Returns the bytes of the new tensors that are alive after `work`, while its result is still held."""
    return _peak_and_retained(work, device)[1]


class Kernel(NamedTuple):
    name: str
    calls: int
    seconds: float


class Profile(NamedTuple):
    seconds: float  # of the whole work
    by_operation: dict[str, float]  # the device's seconds, by PyTorch's name for the operation
    kernels: list[Kernel]  # the longest first. On the CPU, these are the operations


def profile(work: Work, device: torch.device) -> Profile:
    """Returns where the time of `work` goes, by PyTorch's profiler."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce its start and stop
    with torch.profiler.profile(acc_events=True) as profiler:
        began = time.perf_counter()
        work()
        synchronize(device)
        seconds = time.perf_counter() - began

    on_cpu = device.type == "cpu"
    by_operation = {}
    kernels = []
    for event in profiler.key_averages():
        spent = (event.self_cpu_time_total if on_cpu else event.self_device_time_total) / 1e6
        is_operation = event.device_type == DeviceType.CPU
        if is_operation:
            by_operation[event.key] = spent
        if on_cpu or not is_operation:
            kernels.append(Kernel(event.key, event.count, spent))
    return Profile(seconds, by_operation, sorted(kernels, key=lambda kernel: -kernel.seconds))


def profile_rows(case: str, measured: Profile) -> Rows:
    """Yields a table of the longest kernels, the other ones, and the time in which the device ran none."""
    others = measured.kernels[TOP_KERNELS:]
    busy_seconds = sum(kernel.seconds for kernel in measured.kernels)
    lines = [
        *measured.kernels[:TOP_KERNELS],
        Kernel("the others", sum(kernel.calls for kernel in others), sum(kernel.seconds for kernel in others)),
        Kernel("no kernel, under the profiler", 0, measured.seconds - busy_seconds),
    ]
    for kernel in lines:
        yield {
            "case": f"{case}: the profile",
            "name": kernel.name.removeprefix("void ").replace("at::native::", "")[:NAME_LENGTH],
            "calls": kernel.calls,
            "milliseconds": 1000 * kernel.seconds,
            "share": kernel.seconds / measured.seconds,
        }
