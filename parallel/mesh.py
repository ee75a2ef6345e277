"""The device mesh: which ranks form each tensor-, context-, data-, expert- and pipeline-parallel group.

Ranks are ordered (pp, dp, cp, tp), as in Megatron, so that a tensor-parallel group shares a node. With 2 of each
but cp:

    tp groups  [0, 1] [2, 3] [4, 5] [6, 7]    hold the same layers and samples, and other heads or features
    dp groups  [0, 2] [1, 3] [4, 6] [5, 7]    hold the same weights, and other samples
    pp groups  [0, 4] [1, 5] [2, 6] [3, 7]    hold the same samples, and other layers

Context-parallel ranks hold the same weights and samples, and other tokens of them. To a weight they are no different
from data-parallel ranks, so ZeRO shards over dp × cp. Expert parallelism adds no ranks: it splits dp × cp into
(expert_dp, ep).
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.groups import (
    BACKENDS,
    DEFAULT_TIMEOUT,
    Group,
    ProcessGroups,
    connect_all_to_all,
    connect_collectives,
    connect_neighbours,
)
from stillhouse.parallel.init import rendezvous

ALONE = Group()


def _groups_along(grid: Tensor, axis: int) -> list[list[int]]:
    """Returns the groups of ranks whose places in `grid` differ only along `axis`."""
    return grid.movedim(axis, -1).flatten(0, -2).tolist()


@dataclass(frozen=True)
class Mesh:
    """The groups that this rank belongs to. The default is a single process on the CPU."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tp: Group = ALONE
    cp: Group = ALONE
    dp: Group = ALONE
    dp_cp: Group = ALONE  # all ranks that hold the same weights
    pp: Group = ALONE
    ep: Group = ALONE  # neighbours within dp_cp, which share out the experts
    expert_dp: Group = ALONE  # the ranks of dp_cp that hold the same experts
    pipeline_ends: Group = ALONE  # the first and last stage, which both hold a tied embedding
    stage: Group = ALONE  # all ranks of this pipeline stage; a live teacher or a mapped optimizer connects it
    world: Group = ALONE
    host: Group = ALONE  # the world again, over gloo, for Python objects
    saver: Group = ALONE  # and once more, for the thread that writes checkpoints
    sequence_parallel: bool = False  # tensor-parallel ranks each hold a share of the residual stream's tokens
    timeout: timedelta = DEFAULT_TIMEOUT
    process_groups: ProcessGroups | None = None  # None for one process, or a mesh that is only described

    @property
    def rank(self) -> int:
        return self.world.index

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.index == self.pp.size - 1

    @property
    def replica_size(self) -> int:
        """The number of neighbouring ranks of a pipeline stage that work on the same samples."""
        return self.cp.size * self.tp.size

    @property
    def speaks_for_replica(self) -> bool:
        """Whether this is the one rank of its replica that reports the results which all of them have."""
        return self.cp.index == 0 and self.tp.index == 0

    def describe_rank(self) -> str:
        cp = f"cp {self.cp.index}, " if self.cp.size > 1 else ""
        return f"rank {self.rank} (pp {self.pp.index}, dp {self.dp.index}, {cp}tp {self.tp.index})"

    def regrouped(self, tp: int, ep: int, sequence_parallel: bool, cp: int | None = None) -> "Mesh":
        """Returns the same ranks and stages, split anew between tp, cp, ep and dp. All ranks must call this.

        Without `cp`, it keeps as much of this mesh's as the new tp leaves room for.
        """
        grid = torch.arange(self.world.size).view(self.pp.size, -1, tp)  # [pp, dp * cp, tp]
        cp = cp or math.gcd(self.cp.size, grid.shape[1])
        context_grid = grid.unflatten(1, (-1, cp))  # [pp, dp, cp, tp]
        expert_grid = grid.unflatten(1, (-1, ep))  # [pp, expert_dp, ep, tp]
        # Under cp the weights' traffic goes over dp_cp, and dp only tells the replicas apart.
        dp_group = self._local_group("dp", _groups_along(context_grid, axis=1), connects=cp == 1)
        cp_group = self._local_group("cp", _groups_along(context_grid, axis=2))
        dp_cp_group = dp_group if cp == 1 else self._local_group("dp_cp", _groups_along(grid, axis=1))
        tp_group = self._local_group("tp", _groups_along(grid, axis=2))
        ep_group = self._local_group("ep", _groups_along(expert_grid, axis=2))
        expert_dp_group = dp_cp_group if ep == 1 else self._local_group("expert_dp", _groups_along(expert_grid, axis=1))
        connect_all_to_all(cp_group, self.device)
        connect_all_to_all(ep_group, self.device)
        return replace(
            self,
            tp=tp_group,
            cp=cp_group,
            dp=dp_group,
            dp_cp=dp_cp_group,
            ep=ep_group,
            expert_dp=expert_dp_group,
            sequence_parallel=sequence_parallel and tp > 1,
        )

    def split_tp(self, parts: Sequence[range]) -> Group:
        """Cuts every tensor-parallel group into `parts`, and returns this rank's. Every rank of the world must call."""
        first_ranks = range(0, self.world.size, self.tp.size)
        groups = [[first_rank + index for index in part] for first_rank in first_ranks for part in parts]
        return self._local_group("tp_part", groups)

    def tp_of_pipeline_ends(self) -> Group:
        """Returns this rank's tensor-parallel group, with its like at the pipeline's other end. All must call."""
        if self.pp.size == 1 or self.tp.size == 1:
            return self.tp if self.pp.size == 1 else self.pipeline_ends
        grid = torch.arange(self.world.size).view(self.pp.size, -1, self.tp.size)  # [pp, dp * cp, tp]
        return self._local_group("tp_of_ends", torch.cat([grid[0], grid[-1]], 1).tolist())

    def sampler_host(self) -> Group:
        """Returns the ranks that decode the same rows, over gloo: all of tp and pp. All ranks must call this."""
        if self.process_groups is None:
            return ALONE
        grid = torch.arange(self.world.size).view(self.pp.size, -1, self.tp.size)  # [pp, dp * cp, tp]
        groups = grid.transpose(0, 1).flatten(1).tolist()
        return self.process_groups.local_group("sampler_host", groups, "gloo", self.timeout)

    def _local_group(self, name: str, groups: list[list[int]], connects: bool = True) -> Group:
        """Returns the one of `groups` that this rank is in."""
        if self.process_groups is None:
            ranks = next(ranks for ranks in groups if self.rank in ranks)
            return Group(tuple(ranks), ranks.index(self.rank))
        group = self.process_groups.local_group(name, groups, BACKENDS[self.device.type], self.timeout)
        if connects:
            connect_collectives(group, self.device)
        return group


def launched_world_size() -> int:
    """Returns the number of processes that were started. It is known before there is a mesh."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def launched_rank() -> int:
    """Returns this process's global rank. It is known before there is a mesh."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def pipeline_mesh(device: torch.device, pp: int, timeout: timedelta, process_groups: ProcessGroups) -> Mesh:
    """Returns a mesh with the groups that do not depend on tp, cp and ep. A student and its teacher share those."""
    mesh = Mesh(device, timeout=timeout, process_groups=process_groups)
    create = mesh._local_group
    grid = torch.arange(launched_world_size()).view(pp, -1)  # [pp, ranks of a stage]
    pipelines = _groups_along(grid, axis=0)
    pp_group = create("pp", pipelines)
    connect_neighbours(pp_group, device)
    return replace(
        mesh,
        pp=pp_group,
        pipeline_ends=create("pipeline_ends", [sorted({ranks[0], ranks[-1]}) for ranks in pipelines]),
        stage=create("stage", _groups_along(grid, axis=1), connects=False),
        world=create("world", [grid.flatten().tolist()]),
        host=process_groups.on_host("host", timeout),
        saver=process_groups.on_host("saver", timeout),
    )


@contextmanager
def open_mesh(
    device: torch.device,
    tp: int = 1,
    pp: int = 1,
    sequence_parallel: bool = True,
    timeout: timedelta = DEFAULT_TIMEOUT,
    ep: int = 1,
    cp: int = 1,
) -> Iterator[Mesh]:
    """Joins the ranks that `torchrun` started, or those of a process group that the caller made. dp takes the rest.

    All ranks must open and close their meshes in the same order. Meshes may follow each other, nest or overlap.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if launched_world_size() == 1:
        yield Mesh(device, timeout=timeout)
        return
    with rendezvous(device, timeout) as ranks:
        ranks.end_preparations()
        yield pipeline_mesh(device, pp, timeout, ranks.groups).regrouped(tp, ep, sequence_parallel, cp)
