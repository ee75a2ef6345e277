"""The device's peak, against which MFU is taken, and profiler traces."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from stillhouse.core.config.schema import RunConfig
from stillhouse.core.device import synchronize
from stillhouse.core.files import writing
from stillhouse.core.logs import log
from stillhouse.kernels.matmul import linear
from stillhouse.parallel.buffers import GradientBuffers
from stillhouse.parallel.mesh import Mesh

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that the device's contains decides.
PEAK_TFLOPS = {"H100 PCIe": 756.0, "H100 NVL": 835.0, "H100": 989.0, "H200 NVL": 835.0, "H200": 989.0, "A100": 312.0}


@cache
def _measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    size, fastest = 4096 if device.type == "cuda" else 768, float("inf")
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)
    linear(matrix, matrix)  # the first call sets the library up
    end = time.perf_counter() + 0.5  # long enough to outlast a busy neighbour
    while fastest == float("inf") or time.perf_counter() < end:
        synchronize(device)
        began = time.perf_counter()
        linear(matrix, matrix)
        synchronize(device)
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * size**3 / fastest


def peak_flops(run: RunConfig, device: torch.device, dtype: torch.dtype) -> float:
    """Of one rank."""
    if run.peak_tflops is not None:
        return run.peak_tflops * 1e12
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype != torch.float32 else ""
    if known := next((tflops for key, tflops in PEAK_TFLOPS.items() if key in name), None):
        return known * 1e12
    peak = _measured_peak(device, dtype if device.type == "cuda" else torch.float32)
    log.info("MFU is taken against %.3g TFLOP/s, which one large product reached here", peak / 1e12)
    return peak


@contextmanager
def tracing(run: RunConfig, step: int, mesh: Mesh, buffers: GradientBuffers) -> Iterator[None]:
    if step not in run.profile_steps:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
        buffers.wait()  # a transfer that ends after the profiler has can crash it
        synchronize(mesh.device)
    path = Path(run.dir).expanduser() / "profile" / f"step-{step}-rank-{mesh.rank}.json"
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
    log.info("Wrote %s", path)
