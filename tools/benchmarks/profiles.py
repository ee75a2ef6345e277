"""Where the time of a piece of work goes, by PyTorch's profiler."""

import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType

from stillhouse.core.utils.device import synchronize
from stillhouse.tools.benchmarks.measure import Work

TOP_KERNELS = 24
NAME_LENGTH = 100  # a C++ kernel's name can run to thousands of characters


class Kernel(NamedTuple):
    name: str
    calls: int
    seconds: float


class Profile(NamedTuple):
    seconds: float  # of the whole work
    by_operation: dict[str, float]  # the device's seconds, by PyTorch's name for the operation
    kernels: list[Kernel]  # the longest first. On the CPU, these are the operations


def profile(work: Work, device: torch.device) -> Profile:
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


def profile_rows(case: str, measured: Profile) -> Iterator[dict[str, Any]]:
    """A table of the longest kernels, the other ones, and the time in which the device ran none."""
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
