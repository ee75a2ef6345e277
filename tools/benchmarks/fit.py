"""A rank's peak memory in a fake-tensor dry run of one training step, beside the planner's count. It needs no GPU."""

import argparse
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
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
from stillhouse.core.commands.plan import estimator_of
from stillhouse.core.config.loading import load_config
from stillhouse.core.config.schema import Config, DataConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import teachers_of
from stillhouse.core.planning.layout import Layout
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import GIB
from stillhouse.kernels.attention import flash_torch
from stillhouse.kernels.head import passes_torch, vocabulary
from stillhouse.kernels.layer import gate_torch
from stillhouse.parallel.groups import DEFAULT_TIMEOUT, Group, ProcessGroups
from stillhouse.parallel.mesh import Mesh, pipeline_mesh
from stillhouse.tools.benchmarks.harness import Options, Rows
from stillhouse.tools.benchmarks.jobs import start_stage, write_rows

IS_REPEATED = False
DEVICES = ["cpu"]
TOKEN = 5  # any will do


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
    """Pretends to have a tensor of every name, and reads nothing into any."""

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
def _gpu_block_sizes() -> Iterator[None]:
    """Makes the head take as many rows at a time as on a GPU. Small blocks would also make a dry run slow."""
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
    """Returns the most bytes that a rank's tensors take, from loading through the teacher's pass to the first update.

    The tensors have shapes and no memory, and PyTorch's fake process group answers every collective at once. The code
    that runs is the CPU's, so the kernels are the PyTorch twins of those on a GPU.
    """
    with _as_rank(rank, world):
        stage = plan_stages(config)[0]
        if any(teacher.has_local_weights and not teacher.native for teacher in stage.inputs.teachers):
            raise UserError("A dry run cannot take a teacher that transformers runs, which would load its weights")
        mesh = _fake_mesh(stage)
        teacher_weights = {teacher.name: _NoValues() for teacher in stage.inputs.teachers}
        tracker = _PeakTracker()
        try:
            # Attention's tiles would take most of the time, and on a GPU they take no memory.
            without_tiles = patch.object(flash_torch, "_tiles", lambda *_: ())
            with FakeTensorMode(allow_non_fake_inputs=True), without_tiles, tracker:
                start_stage(stage, mesh, StartingWeights(_NoValues(), teacher_weights, _NoValues)).step()
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UserError(
                f"A dry run has shapes and no values, and this job reads some, as experts do ({error.func})"
            ) from None
    return tracker.peak


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a recipe's name")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, required=True, metavar="N")


def _at_its_worst(config: Config, folder: Path) -> Config:
    """Returns the config on the CPU, with the planner's worst case: separate samples of full length, all targets."""
    length = config.model.max_seq_len
    row = {"input_ids": [TOKEN] * length} | ({"teacher": next(iter(config.teachers))} if config.teachers else {})
    rows = write_rows(folder / "rows.jsonl", [row])
    data = config.data
    evaluates = data.val or data.test or data.val_fraction  # for which a teacher may keep a copy of its head
    config.data = DataConfig(train=rows, val=rows if evaluates else None, packing=data.packing, share_prefixes=False)
    config.data.store_dir = str(folder / "tokens")

    precision = "bf16" if config.run.precision == AUTO else config.run.precision
    config.run = replace(config.run, dir=str(folder / "run"), device="cpu", precision=precision, peak_tflops=1)
    config.train = replace(config.train, steps=1, epochs=None)
    if config.train.micro_batch_tokens == AUTO:
        config.train.micro_batch_tokens = length
    for teacher in teachers_of(config).values():
        if teacher.parallel.micro_batch_tokens == AUTO:
            teacher.parallel.micro_batch_tokens = length
    return config


def compare(config: Config, gpus: int) -> Rows:
    """Yields a row for each pipeline stage. A stage's first rank has the largest shares, and so is its heaviest."""
    has_outside_teacher = any(teacher.url or teacher.cache for teacher in teachers_of(config).values())
    if config.stages or config.rollout.is_on_policy or config.loss.dpo_weight or has_outside_teacher:
        raise UserError("A dry run takes one stage of plain samples: no stages, rollouts, DPO, teacher.url or cache")
    with tempfile.TemporaryDirectory() as folder, _gpu_block_sizes():
        config = _at_its_worst(config, Path(folder))
        estimator = estimator_of(config)
        layout = Layout.of(estimator.job.config, gpus)
        for stage in range(layout.student.pp):
            rank = stage * gpus // layout.student.pp
            peak = peak_of_dry_run(config, gpus, rank)
            planned = sum(estimator.stage_memory(layout, stage).values())
            yield {"rank": rank, "dry_run_gib": peak / GIB, "planned_gib": planned / GIB, "ratio": planned / peak}


def run(options: Options) -> Rows:
    config = load_config(options.config, options.overrides)
    case = f"{options.config} on {options.gpus} ranks, {config.model.max_seq_len} tokens a sample"
    for row in compare(config, options.gpus):
        yield {"case": case} | row
