"""Stands in for `torch.cuda`, NCCL, Triton and CUDA graphs, so that the product takes its GPU's branches."""

import copyreg
import functools
import importlib
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from stillhouse.core.inference import graphs
from stillhouse.core.model.attention.paths import PATHS
from stillhouse.kernels import backends
from stillhouse.kernels.documents import Documents
from tests.support.fake_gpu.marks import GPU, Functions, GpuGenerator, is_on_device, marking, tensors_in
from tests.support.fake_gpu.rules import WrongDevice
from tests.support.graphs import Recorder
from tests.support.traffic import DESCRIBERS

MEMORY = 80 * 2**30
NAME = "NVIDIA H100 80GB HBM3"


def _require_on_device(values, taker):
    for tensor in tensors_in(values):
        if not is_on_device(tensor):
            raise WrongDevice(f"{taker} got a tensor {list(tensor.shape)} on the host")


class _Event:
    def __init__(self, enable_timing=False):
        self.record()

    def record(self, stream=None):
        self.seconds = time.perf_counter()

    def query(self):
        return True

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


class _Stream:
    """All its work is done at once."""

    def __init__(self, device=None):
        self.wait_stream = self.wait_event = lambda other: None
        self.synchronize = lambda: None
        self.record_event = _Event


def _giving(value):
    return lambda *arguments, **keywords: value


def _fake_torch_cuda(patch):
    properties = SimpleNamespace(name=NAME, total_memory=MEMORY, major=9, minor=0, multi_processor_count=132)
    results = {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "get_device_properties": properties,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "current_stream": _Stream(),
        "stream": nullcontext(),
        "is_current_stream_capturing": False,
        "set_device": None,
        "synchronize": None,
        "empty_cache": None,
    }
    for name, result in results.items():
        patch.setattr(torch.cuda, name, _giving(result))
    patch.setattr(torch.accelerator, "empty_host_cache", _giving(None), raising=False)
    patch.setattr(torch.cuda, "Event", _Event)
    patch.setattr(torch.cuda, "Stream", _Stream)
    patch.setattr(torch.backends.cuda, "can_use_flash_attention", _giving(False))
    patch.setenv("LOCAL_RANK", "0")  # each rank has a node to itself

    # Random numbers without a generator all come from the CPU's.
    patch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
    patch.setattr(torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state())
    patch.setattr(torch.cuda, "set_rng_state", lambda state, device=None: torch.set_rng_state(state))
    host_generator = torch.Generator

    class Generator(host_generator):
        def __new__(cls, device="cpu"):
            return GpuGenerator() if torch.device(device).type == "cuda" else host_generator()

    patch.setattr(torch, "Generator", Generator)


def _mark_in_backward_and_in_threads(patch):
    """A function mode is off within the calls that it handles, and both modes belong to one thread."""
    run_backward = torch.autograd._engine_run_backward
    patch.setattr(torch.autograd, "_engine_run_backward", _within(Functions, run_backward))
    patch.setattr(threading.Thread, "_bootstrap_inner", _within(marking, threading.Thread._bootstrap_inner))


def _within(context, function):
    def wrapped(*arguments, **keywords):
        with context():
            return function(*arguments, **keywords)

    return wrapped


def _fake_nccl(patch):
    """gloo runs every group. NCCL's take only the device's tensors, and the rest only the host's."""
    nccl_groups = [dist.group.WORLD]
    new_group = dist.new_group

    def new_gloo_group(ranks, backend, **options):
        group = new_group(ranks, backend="gloo", **options)
        if backend == "nccl":
            nccl_groups.append(group)
        return group

    def checked(name):
        collective = getattr(dist.ProcessGroup, name)

        def run(group, *arguments, **keywords):
            if group in nccl_groups:
                _require_on_device(arguments, f"NCCL's {name}")
            elif any(map(is_on_device, tensors_in(arguments))):
                raise WrongDevice(f"gloo's {name} got a tensor on the device")
            return collective(group, *arguments, **keywords)

        return run

    def pickle_on_host(tensor):
        if is_on_device(tensor):  # another rank would load it onto this rank's GPU
            raise WrongDevice("pickle got a tensor on the device")
        return tensor.__reduce_ex__(2)

    patch.setattr(dist, "new_group", new_gloo_group)
    for name in DESCRIBERS:
        if hasattr(dist.ProcessGroup, name):
            patch.setattr(dist.ProcessGroup, name, checked(name))
    patch.setitem(copyreg.dispatch_table, torch.Tensor, pickle_on_host)


class _Kernels:
    """A module of Triton kernels, played by its twin. A kernel takes no host tensor, not even a scalar or an index."""

    def __init__(self, twin):
        self._twin = twin

    def __getattr__(self, name):
        function = getattr(self._twin, name)
        if not callable(function):
            return function

        def launch(*arguments, **keywords):
            bounds = [
                (each.positions, each.cu_seqlens, each.queries.cu_seqlens)
                for each in arguments
                if isinstance(each, Documents)
            ]
            _require_on_device([arguments, keywords, bounds], f"The Triton kernel behind {self._twin.__name__}.{name}")
            with torch._C.DisableTorchFunction():  # what the twin makes lies beside its arguments
                return function(*arguments, **keywords)

        return launch


def _fake_kernels(patch):
    @functools.cache
    def import_twin(name, backend, device):
        twin = importlib.import_module(f"stillhouse.kernels.{name}_torch")
        return _Kernels(twin) if backend == "triton" else twin

    def attend_to_pack(q, k, v, pack, scores):
        _require_on_device([q, k, v, pack.cu_seqlens, pack.queries.cu_seqlens, scores.sinks], "Attention over a pack")
        return PATHS["maths"](q, k, v, pack, scores)

    patch.setattr(backends, "_import_twin", import_twin)
    patch.setitem(PATHS, "varlen", attend_to_pack)


class _Capture(Recorder):
    """A graph would hold a host tensor's address or value as they were at its capture."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        _require_on_device([arguments, keywords], f"In a CUDA graph, {function}")
        return super().__torch_dispatch__(function, types, arguments, keywords)


def _capture(runner, work):
    with _Capture() as capture:
        result = work()
    return graphs.CapturedGraph(_within(torch._C.DisableTorchFunction, capture.replay), result)


@contextmanager
def fake_gpu():
    """For a process of its own, as `run_ranks` starts: the product's caches would keep what was made here."""
    with pytest.MonkeyPatch.context() as patch:
        _fake_torch_cuda(patch)
        _mark_in_backward_and_in_threads(patch)
        _fake_nccl(patch)
        _fake_kernels(patch)
        patch.setattr(graphs.CudaGraphRunner, "_capture", _capture)
        if dist.is_initialized():  # gloo's collectives cannot be replayed
            patch.setattr(graphs, "GRAPHED_DEVICES", ())
        with marking():
            yield GPU
