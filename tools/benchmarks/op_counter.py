"""Counts what the host would ask of a GPU, by following the GPU's path on the meta device.

Meta tensors have shapes and no values, so a model of any size runs in no memory. Triton launches and CUDA graphs
are counted and not run. What the host reads back is all zeros.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stillhouse.core.inference import graphs

# Operations, by the name that ATen or the Triton kernel has.
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
GATHERS = {"index", "index_select", "gather", "embedding"}  # read as much as they write, however large the source
SCATTERS = {"index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}  # touch only part of their target
OVERWRITES = {"copy_", "fill_", "zero_"}  # do not read their target
FILLS = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}  # do not read their input
# These take a state by slot and the slots, as their first two tensors. They read and write only those slots.
SLOT_UPDATES = {"conv_step_kernel", "rule_step_kernel"}
# How many times a Triton kernel goes over its first tensor, where that is not once. The search is for bf16 logits.
PASSES = {
    "sparse_gradient_kernel": 2,
    "exponentials_kernel": 2,
    "dense_gradient_kernel": 2,
    "cutoff_kernel": 8,
    "draw_kernel": 0,
}


@dataclass
class OpCounts:
    """Counts what one piece of work asked of the device."""

    kernels: int = 0  # that the device runs, with copies
    host_launches: int = 0  # a replayed graph is one
    moved_bytes: int = 0  # read and written outside the matmuls and attention
    syncs: int = 0  # times that the host waited for a value from the device
    captures: int = 0  # of CUDA graphs
    host_seconds: float = 0.0  # without the time that counting took


def _on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


def _bytes(tensors: list[Tensor]) -> int:
    """Returns the tensors' total size. A broadcast tensor counts as its storage, which is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _moved_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Returns an operation's memory traffic. Matmuls and attention count as 0, because arithmetic bounds them."""
    if name in MATMULS or any(word in name for word in ("matmul", "attention", "attn")):
        return 0
    if name in GATHERS:
        return 2 * _bytes(outputs)
    if name in SCATTERS:
        return 2 * _bytes(inputs[1:])
    if name in SLOT_UPDATES:
        state, slots, *others = inputs
        return 2 * len(slots) * state.nbytes // len(state) + _bytes(others)
    if name in OVERWRITES or name in FILLS:
        return _bytes(inputs[1:] + outputs)
    return PASSES.get(name, 1) * _bytes(inputs[:1]) + _bytes(inputs[1:] + outputs)


class OpCounter(TorchDispatchMode):
    """Sees every PyTorch operation, and stands in for Triton's launcher and for CUDA graphs."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = OpCounts()
        self._overhead_seconds = 0.0  # spent here and on working out shapes, which a GPU run does in C++

    def _count(self, name: str, inputs: Any, outputs: Any) -> None:
        self.counts.kernels += 1
        self.counts.host_launches += 1
        self.counts.moved_bytes += _moved_bytes(name, _on_device(inputs), _on_device(outputs))

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._overhead_seconds += time.perf_counter() - began

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with self._off_the_clock():
            name = function.overloadpacket.__name__
            keywords = keywords or {}
            if name == "_local_scalar_dense" and arguments[0].is_meta:  # .item()
                self.counts.syncs += 1
                return 0
            if name == "_to_copy" and arguments[0].is_meta and str(keywords.get("device")) == "cpu":
                self.counts.syncs += 1
                return torch.zeros(arguments[0].shape, dtype=keywords.get("dtype") or arguments[0].dtype)
            if name == "addmm" and "out" in keywords:  # into fp32, which has no meta kernel
                self._count(name, (), ())
                return keywords["out"]
            result = function(*arguments, **keywords)
            if not function.is_view and name not in NO_KERNEL and _on_device(result):
                self._count(name, arguments, result)
            return result

    def _launch(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        with self._off_the_clock():
            self._count(kernel.fn.__name__, arguments, ())

    def _capture(self, work: Callable[[], Tensor]) -> graphs.CapturedGraph:
        """Stands in for a capture: `work` is counted apart, and each replay adds that count."""
        outer = self.counts
        self.counts = OpCounts()
        result = work()
        captured = self.counts
        self.counts = outer
        if captured.syncs:
            raise RuntimeError("A CUDA graph cannot hold a host sync")
        self.counts.captures += 1

        def replay() -> None:
            self.counts.kernels += captured.kernels
            self.counts.moved_bytes += captured.moved_bytes
            self.counts.host_launches += 1

        return graphs.CapturedGraph(replay, result)

    def count(self, work: Callable[[], object]) -> OpCounts:
        """Runs `work` and returns its counts. Graphs that it captures can be replayed in later calls."""
        from triton.runtime.jit import KernelInterface

        self.counts = OpCounts()
        self._overhead_seconds = 0.0
        with (
            patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(self._launch, kernel)),
            patch.object(graphs, "GRAPHED_DEVICES", ("meta",)),
            patch.object(graphs.CudaGraphRunner, "_capture", self._capture),
            self,
        ):
            began = time.perf_counter()
            work()
            self.counts.host_seconds = time.perf_counter() - began - self._overhead_seconds
        return self.counts
