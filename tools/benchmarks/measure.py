"""What the benchmarks share: timing, memory, profiles, and fresh processes to measure in."""

import gc
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.autograd import DeviceType

from stillhouse.core.utils.device import synchronize
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.kernels.head.memory import spare_scratch
from stillhouse.parallel.groups import BACKENDS

T = TypeVar("T")
Work = Callable[[], object]  # one round of one contender


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def time_in_turns(works: Mapping[str, Work], device: torch.device, repeats: int) -> dict[str, list[float]]:
    """Returns each contender's seconds by round. They take turns, so that a drifting machine affects them alike."""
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
    """Returns the median over the rounds of a contender's time, divided by the baseline's in the same round."""
    return statistics.median(ours / theirs for ours, theirs in zip(seconds, baseline, strict=True))


def skip_reason(error: Exception, max_length: int) -> str:
    """Returns why another library's contender could not run, short enough for a table's cell."""
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    return first_line(error)[:max_length]


class _MemoryUse(NamedTuple):
    """Counts the bytes of tensors, beyond those that existed before."""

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
    """Adds up the profiler's allocations and frees, since the CPU's allocator keeps no statistics."""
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


def profile_rows(case: str, measured: Profile) -> Iterator[dict[str, Any]]:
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


def _call_as_rank(function: Callable[[torch.device], T], device_type: str, ranks: int, store: Path, rank: int) -> T:
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group(BACKENDS[device_type], init_method=store.as_uri(), rank=rank, world_size=ranks)
    result = function(torch.device("cpu") if device_type == "cpu" else torch.device("cuda", rank))
    dist.destroy_process_group()
    return result


def on_new_ranks(function: Callable[[torch.device], T], ranks: int, device: torch.device) -> list[T]:
    """Calls `function` with each rank's device, in fresh processes that form a process group."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        return list(pool.map(partial(_call_as_rank, function, device.type, ranks, Path(folder, "store")), range(ranks)))


def check_gpu_count(option: str, ranks: int, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.device_count() < ranks:
        raise UserError(f"{option} {ranks} needs as many GPUs, and there are {torch.cuda.device_count()}")


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a fresh process, so that the peak memory there is the function's alone."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
