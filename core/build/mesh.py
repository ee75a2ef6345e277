"""Connects the ranks: `open_mesh` for a Python script, and `meet_ranks` and `connect` for a command."""

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from types import TracebackType
from typing import Any, Self
from weakref import WeakSet

import torch
import torch.distributed as dist

from stillhouse.core.build.keywords import Settings, section_settings
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config, ParallelConfig
from stillhouse.core.model.layout import check_layout
from stillhouse.core.training.engine import BaseEngine, check_same_call
from stillhouse.core.utils.device import select_device, select_precision
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log_to_console
from stillhouse.parallel import mesh as meshes
from stillhouse.parallel.init import rendezvous
from stillhouse.parallel.mesh import Mesh, launched_world_size


def meet_ranks(config: Config) -> AbstractContextManager[object]:
    """Returns a context in which a rank may download or tokenize at length, and is still told from a lost one."""
    can_meet = dist.is_initialized() or "MASTER_ADDR" in os.environ
    if launched_world_size() == 1 or not can_meet:
        return nullcontext()
    return rendezvous(select_device(config.run.device), timedelta(seconds=config.parallel.timeout_seconds))


def connect(parallel: ParallelConfig, device: torch.device) -> AbstractContextManager[Mesh]:
    """Returns the context in which the ranks form the mesh that `parallel` describes."""
    return meshes.open_mesh(
        device,
        tp=parallel.tp,
        pp=parallel.pp,
        cp=parallel.cp,
        ep=parallel.ep,
        sequence_parallel=parallel.sequence_parallel,
        timeout=timedelta(seconds=parallel.timeout_seconds),
    )


@dataclass
class _Resources:
    """What a mesh frees when it closes."""

    connection: ExitStack = field(default_factory=ExitStack)
    engines: WeakSet[BaseEngine] = field(default_factory=WeakSet)
    is_closed: bool = False


@dataclass(frozen=True, eq=False)
class OpenMesh(Mesh):
    """The mesh that `open_mesh` returns. Use it in a `with` block or, in a notebook, call `close`.

    `rank`, `is_main` and `device` say where this process is. `world`, `dp`, `tp`, `pp`, `cp` and `ep` are its groups,
    each with a `size` and this rank's `index`.
    """

    settings: Settings = field(default_factory=dict)
    resources: _Resources = field(default_factory=_Resources, repr=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        resources = self.resources
        if resources.is_closed:
            return
        resources.is_closed = True
        ending = resources.connection
        for engine in resources.engines:
            # After an error the other ranks may be gone, and no transfer with them would end.
            ending.callback(engine.close, ", since its mesh is", waits=error is None)
        if error is None:  # a rank that is still in one of the engine's calls learns that this one has left
            ending.callback(check_same_call, self.host, "mesh.close")
        ending.__exit__(kind, error, traceback)

    def close(self) -> None:
        """Frees the engines that run on this mesh, and its process groups. All ranks must call it together."""
        self.__exit__(None, None, None)


def checked_mesh(mesh: Any) -> OpenMesh:
    if not isinstance(mesh, OpenMesh):
        raise UserError(f"mesh must be what open_mesh() returns, not a {type(mesh).__name__}")
    if mesh.resources.is_closed:
        raise UserError("This mesh is closed. Open another with open_mesh(), and load the models on that")
    return mesh


def open_mesh(*, device: Any = "auto", precision: str = "auto", **parallel: Any) -> OpenMesh:
    """Joins the processes that `torchrun` started, or stands for this one alone. All ranks must call it together.

    Args:
        device: `cpu` or `cuda`, as `run.device`. By default it takes a GPU if there is one.
        precision: `bf16`, `fp16` or `fp32`, as `run.precision`. By default it is bf16 on CUDA and fp32 on the CPU.
        **parallel: The keys of the config's `parallel`, such as `tp`, `pp`, `cp`, `ep` and `zero`. Data parallelism
            takes the ranks that those leave.
    """
    log_to_console()
    settings = section_settings("parallel", parallel) | {"run.device": str(device), "run.precision": precision}
    config = make_config(settings | {"model.path": "none"})
    layout = config.parallel
    local_device = select_device(config.run.device)
    select_precision(config.run.precision, local_device)
    check_layout(launched_world_size(), layout.tp, layout.pp, layout.ep, layout.virtual_stages, {}, cp=layout.cp)
    resources = _Resources()
    mesh = resources.connection.enter_context(connect(layout, local_device))
    return OpenMesh(**vars(mesh), settings=settings, resources=resources)
