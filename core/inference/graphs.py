"""Replays decode steps as CUDA graphs. Launched one by one, their small kernels would wait for the host."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.core.model.transformer import Transformer

GRAPHED_DEVICES = ("cuda",)


def can_graph(model: Transformer) -> bool:
    """Returns whether the model's decode step needs no host sync, and so can be captured.

    Dispatching tokens between ranks needs the host. Under ZeRO-3 the weights change their addresses.
    """
    if model.mesh.device.type not in GRAPHED_DEVICES or model.sharded is not None:
        return False
    return model.spec.experts is None or model.mesh.ep.size == 1


class CapturedGraph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # which each replay writes again


class CudaGraphRunner:
    """Runs work of static shapes. A key's first call warms up, its second captures a graph, and the rest replay it.

    The work must read only tensors that stay where they are: a replay ignores the closure that it is given.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._pool: Any = None
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, CapturedGraph] = {}

    def _capture(self, work: Callable[[], Tensor]) -> CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        # Other threads go on preparing data and saving meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = work()
        self._pool = graph.pool()
        return CapturedGraph(graph.replay, result)

    def run(self, key: Hashable, work: Callable[[], Tensor]) -> Tensor:
        """Returns the result of `work`. The graphs share their memory, so it is valid only until the next call."""
        if not self.enabled:
            return work()
        if key not in self._warm:  # Triton compiles and NCCL connects on first use, which no graph can hold
            self._warm.add(key)
            return work()
        if key not in self._graphs:
            self._graphs[key] = self._capture(work)
        self._graphs[key].replay()
        return self._graphs[key].result
