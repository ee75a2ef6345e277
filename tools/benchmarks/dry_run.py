"""Takes one rank of a large job through a real training step, with tensors that have shapes and no memory.

The other ranks do not exist: PyTorch's fake process group answers every collective at once. The code that runs is the
CPU's, so the kernels are the PyTorch twins of those on a GPU.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.checkpoint.tensors import StoredTensor
from stillhouse.core.config.schema import Config
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.utils.errors import UserError
from stillhouse.kernels.attention import flash_torch
from stillhouse.kernels.head import passes_torch, vocabulary
from stillhouse.kernels.layer import gate_torch
from stillhouse.parallel.groups import DEFAULT_TIMEOUT, Group, ProcessGroups
from stillhouse.parallel.mesh import Mesh, pipeline_mesh
from stillhouse.tools.benchmarks.jobs import start_stage


class _PeakTracker(TorchDispatchMode):
    """Adds up the storages that are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live = 0
        self._sizes: dict[int, int] = {}  # by the storage's id

    def _forget(self, key: int) -> None:
        self._live -= self._sizes.pop(key)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0  # the step's losses and gradient norm. With any finite value, the update is applied
        result = function(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._live += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self.peak = max(self.peak, self._live)
        return result


class _NoValues(dict[str, StoredTensor]):
    """Has a tensor of every name, and reads nothing into any."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> StoredTensor:
        return StoredTensor((), torch.float32, pieces=())

    def __ror__(self, other: Any) -> Any:
        return self


class _FakeGroups(ProcessGroups):
    def local_group(self, name: str, groups: Sequence[Sequence[int]], backend: str, timeout: timedelta) -> Group:
        return super().local_group(name, groups, "fake", timeout)

    def on_host(self, name: str, timeout: timedelta) -> Group:
        return Group()  # there is nobody to wait for


class _FakeMesh(Mesh):
    def regrouped(self, tp: int, ep: int, sequence_parallel: bool, cp: int | None = None) -> Mesh:
        with _disable_current_modes():  # a teacher's groups are read off a tensor of ranks
            return super().regrouped(tp, ep, sequence_parallel, cp)


@contextmanager
def gpu_block_sizes() -> Iterator[None]:
    """The head takes as many rows at a time as on a GPU. The CPU's small blocks would also make a dry run slow."""
    block_elements = passes_torch.BLOCK_ELEMENTS["cuda"]
    with (
        patch.dict(vocabulary.CHUNK_ROWS, cpu=vocabulary.CHUNK_ROWS["cuda"]),
        patch.dict(passes_torch.BLOCK_ELEMENTS, cpu=block_elements),
        patch.object(gate_torch, "BLOCK_ELEMENTS", block_elements),
    ):
        yield


@contextmanager
def _as_rank(rank: int, world: int) -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # the import registers the backend

    dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _fake_mesh(stage: Stage) -> Mesh:
    parallel = stage.inputs.config.parallel
    mesh = pipeline_mesh(stage.inputs.device, parallel.pp, DEFAULT_TIMEOUT, _FakeGroups())
    return _FakeMesh(**vars(mesh)).regrouped(parallel.tp, parallel.ep, parallel.sequence_parallel, parallel.cp)


def peak_of_dry_run(config: Config, world: int, rank: int) -> int:
    """The most bytes that the rank's tensors take, from loading through the teacher's pass to the first update."""
    with _as_rank(rank, world):
        stage = plan_stages(config)[0]
        if any(teacher.engine == "transformers" for teacher in stage.inputs.teachers):
            raise UserError("A dry run cannot take a teacher that transformers runs, which would load its weights")
        mesh = _fake_mesh(stage)
        tracker = _PeakTracker()
        try:
            # Attention's tiles would take most of the time, and on a GPU they take no memory.
            without_tiles = patch.object(flash_torch, "_tiles", lambda *_: ())
            with FakeTensorMode(allow_non_fake_inputs=True), without_tiles, tracker:
                start_stage(stage, mesh, StartingWeights(_NoValues(), defaultdict(_NoValues), _NoValues)).step()
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UserError(
                f"A dry run has shapes and no values, and this job reads some, as experts do ({error.func})"
            ) from None
    return tracker.peak
