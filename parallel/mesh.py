"""The device mesh: which ranks form each tensor, data and pipeline group."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


@dataclass(frozen=True)
class Group:
    """Ranks that communicate. A group of one has no process group, and its collectives do nothing."""

    ranks: tuple[int, ...] = (0,)  # global ranks
    index: int = 0  # this rank's place among them
    handle: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def share(self, total: int) -> range:
        return split_evenly(total, self.size)[self.index]


def split_evenly(total: int, parts: int) -> list[range]:
    """Consecutive ranges that cover `total`; the first ones take the remainder."""
    sizes = (total // parts + (part < total % parts) for part in range(parts))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. Ranks are ordered (pp, dp, tp), so that a tensor-parallel group shares a node."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tp: Group = Group()
    dp: Group = Group()
    pp: Group = Group()
    ep: Group = Group()  # neighbours within dp, which share out the experts
    expert_dp: Group = Group()  # the ranks of dp that hold the same experts
    pipeline_ends: Group = Group()  # the first and last stage, which both hold a tied embedding
    stage: Group = Group()  # all ranks of this pipeline stage
    world: Group = Group()
    host: Group = Group()  # the world again, over gloo, for Python objects
    saver: Group = Group()  # and once more, for the thread that writes checkpoints
    sequence_parallel: bool = False
    timeout: timedelta = timedelta(minutes=10)

    @property
    def rank(self) -> int:
        return self.world.index

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.index == self.pp.size - 1

    def regrouped(self, tp: int, ep: int, sequence_parallel: bool) -> "Mesh":
        """The same ranks and stages, split anew between tp, ep and dp. Every rank of the world must call this."""
        grid = torch.arange(self.world.size).view(self.pp.size, -1, ep, tp)
        dp = self._own(grid.flatten(1, 2).transpose(1, 2).flatten(0, 1).tolist())
        return replace(
            self,
            tp=self._own(grid.flatten(0, 2).tolist()),
            dp=dp,
            ep=self._own(grid.transpose(2, 3).flatten(0, 2).tolist()),
            expert_dp=dp if ep == 1 else self._own(grid.movedim(1, 3).flatten(0, 2).tolist()),
            sequence_parallel=sequence_parallel and tp > 1,
        )

    def _own(self, candidates: list[list[int]]) -> Group:
        if self.world.handle is None:  # one process, or a mesh that is only described
            ranks = next(ranks for ranks in candidates if self.rank in ranks)
            return Group(tuple(ranks), ranks.index(self.rank))
        return _own_group(candidates, self.rank, self.timeout, BACKENDS[self.device.type])

    def describe_rank(self) -> str:
        return f"rank {self.rank} (pp {self.pp.index}, dp {self.dp.index}, tp {self.tp.index})"

    def split_tp(self, parts: Sequence[range]) -> Group:
        """Cuts every tensor-parallel group into `parts`. Every rank of the world must call this."""
        starts = range(0, self.world.size, self.tp.size)
        return self._own([[start + index for index in part] for start in starts for part in parts])


def _own_group(candidates: list[list[int]], rank: int, timeout: timedelta, backend: str) -> Group:
    own = Group((rank,))
    for ranks in candidates:
        if len(ranks) > 1:
            # A group does not inherit the world's timeout. All ranks create all groups, in one order.
            handle = dist.new_group(ranks, timeout=timeout, backend=backend)
            if rank in ranks:
                own = Group(tuple(ranks), ranks.index(rank), handle)
    return own


def launched_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def launched_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


@contextmanager
def open_mesh(
    device: torch.device,
    tp: int = 1,
    pp: int = 1,
    sequence_parallel: bool = True,
    timeout: timedelta = timedelta(minutes=10),
    ep: int = 1,
) -> Iterator[Mesh]:
    """Joins the ranks that `torchrun` started, or those of a process group that the caller made."""
    size, rank = launched_world_size(), launched_rank()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield Mesh(device, timeout=timeout)
        return
    ours = not dist.is_initialized()
    backend = BACKENDS[device.type]
    if ours:
        dist.init_process_group(backend, timeout=timeout)
    stages = torch.arange(size).view(pp, -1)
    pipelines, everyone = stages.T.tolist(), [list(range(size))]
    mesh = Mesh(
        device,
        pp=_own_group(pipelines, rank, timeout, backend),
        pipeline_ends=_own_group([sorted({ranks[0], ranks[-1]}) for ranks in pipelines], rank, timeout, backend),
        stage=_own_group(stages.tolist(), rank, timeout, backend),
        world=_own_group(everyone, rank, timeout, backend),
        host=_own_group(everyone, rank, timeout, "gloo"),
        saver=_own_group(everyone, rank, timeout, "gloo"),
        timeout=timeout,
    ).regrouped(tp, ep, sequence_parallel)
    yield mesh
    # Not after an error: tearing down waits for peers, which may be gone or inside another collective.
    dist.barrier(mesh.host.handle)
    if ours:
        dist.destroy_process_group()
