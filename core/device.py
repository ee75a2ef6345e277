"""The choice of device and precision, and the few calls that differ between CPU and CUDA."""

import ctypes
import gc
import os
import re
import resource
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("run.device is cuda, but PyTorch sees no GPU. Set run.device=cpu, or install a CUDA build")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    processes = max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), index + 1)
    if processes > count:
        raise UserError(f"{processes} processes were started on a node with {count} GPUs. Lower --nproc-per-node")
    return torch.device("cuda", index)


def select_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        name = "bf16" if device.type == "cuda" else "fp32"
    if name == "bf16" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise UserError("This GPU has no bf16 arithmetic. Set run.precision=fp16")
    return name


def use_device(device: torch.device) -> None:
    """Each thread has its own current GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from the host without waiting for the work that is queued on the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_memory(device: torch.device) -> int:
    """The most that this process has held: allocated GPU memory, or resident host memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, TypeError):  # getrusage would count the peak of the process that started this one, too
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024  # type: ignore[index]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_gpu_memory(device: torch.device) -> int | None:
    """The bytes that this process could still allocate there. None for the CPU."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)


class HostLink:
    """Copies between the device and pinned host memory beside the computation.

    Each copy waits for the work queued before it and returns an event. Until `wait` has been called
    on that event, both of its tensors must stay alive and its result must not be read.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def to_host(self, tensor: Tensor) -> tuple[Tensor, object]:
        return self._copy(torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._stream is not None), tensor)

    def to_device(self, tensor: Tensor) -> tuple[Tensor, object]:
        # Allocated on the compute stream, which is the one that will use and free it.
        return self._copy(torch.empty_like(tensor, device=self.device), tensor)

    def _copy(self, target: Tensor, source: Tensor) -> tuple[Tensor, object]:
        if self._stream is None:
            return target.copy_(source), None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return target, self._stream.record_event()

    def wait(self, event: object) -> None:
        """Makes later computation wait for a copy. The host does not wait."""
        if isinstance(event, torch.cuda.Event):
            torch.cuda.current_stream(self.device).wait_event(event)


class Stopwatch:
    """Splits time among named parts, by the device's own clock and without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: deque[tuple[str, Any]] = deque()
        self.lap("")

    def lap(self, name: str) -> None:
        """The time since the last lap was spent on `name`."""
        mark = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if isinstance(mark, torch.cuda.Event):
            mark.record()
        self._marks.append((name, mark))

    def read(self) -> dict[str, float]:
        """Seconds by name, for the laps that the device has finished since the last reading."""
        seconds: Counter[str] = Counter()
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            start, (name, end) = self._marks.popleft()[1], self._marks[0]
            seconds[name] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return dict(seconds)


def release_memory(device: torch.device) -> None:
    gc.collect()  # a model's hooks form cycles
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps the holes in its heap resident
        trim(0)
