"""The device's peak FLOP/s, against which MFU is taken, and profiler traces.

MFU is model FLOPs utilization (Chowdhery et al., 2022, arXiv:2204.02311): a step's FLOPs per second, over the peak.
"""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from stillhouse.core.config.schema import RunConfig
from stillhouse.core.utils.device import synchronize
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.gpu_specs import find_device
from stillhouse.core.utils.logging import log
from stillhouse.kernels.matmul import linear
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.zero.buffers import GradientBuffers

MEASURING_SECONDS = 0.1  # a dozen matmuls or more, of which one escapes a busy neighbour. Step 1 waits for them


@cache
def _measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of the fastest of several large square matmuls."""
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)

    def multiply() -> None:
        linear(matrix, matrix)
        synchronize(device)

    multiply()  # the first call sets the library up
    seconds: list[float] = []
    while sum(seconds) < MEASURING_SECONDS:
        seconds.append(timeit.timeit(multiply, number=1))
    return 2 * size**3 / min(seconds)


def peak_flops(run: RunConfig, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the peak FLOP/s of one device: `run.peak_tflops`, or the data sheet's, or else a measured one."""
    if run.peak_tflops is not None:
        return run.peak_tflops * 1e12
    if device.type == "cuda" and dtype != torch.float32:
        listed = find_device(torch.cuda.get_device_name(device))
        if listed is not None:
            return listed.tflops * 1e12
    peak = _measured_peak(device, dtype if device.type == "cuda" else torch.float32)
    log.info("MFU is taken against %.3g TFLOP/s, which one large matmul reached here", peak / 1e12)
    return peak


@contextmanager
def tracing(run: RunConfig, step: int, mesh: Mesh, buffers: GradientBuffers) -> Iterator[None]:
    """Profiles the step if `run.profile_steps` lists it. Every rank writes a Chrome trace of its own."""
    if step not in run.profile_steps:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
        buffers.wait()  # a transfer that outlives the profiler can crash it
        synchronize(mesh.device)
    path = Path(run.dir).expanduser() / "profile" / f"step-{step}-rank-{mesh.rank}.json"
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
    log.info("Wrote %s", path)
