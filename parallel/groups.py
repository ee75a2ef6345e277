"""A group of ranks, and the life of the process groups behind it: made once, connected early, destroyed at the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
DEFAULT_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Group:
    """Lists ranks that communicate. A group of one has no process group, and its collectives do nothing."""

    ranks: tuple[int, ...] = (0,)  # global ranks
    index: int = 0  # this rank's place among them
    handle: dist.ProcessGroup | None = None
    timeout: timedelta = DEFAULT_TIMEOUT  # of its collectives

    @property
    def size(self) -> int:
        return len(self.ranks)

    def share(self, total: int) -> range:
        """Returns this rank's part of `range(total)`, when the group splits that evenly."""
        return split_evenly(total, self.size)[self.index]


def split_evenly(total: int, parts: int) -> list[range]:
    """Returns consecutive ranges that cover `total`. The first ones take the remainder."""
    sizes = (total // parts + (1 if part < total % parts else 0) for part in range(parts))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


class ProcessGroups:
    """Holds the process groups of one mesh. Every rank of the world makes the same calls, in the same order."""

    def __init__(self) -> None:
        self._world = dist.group.WORLD
        self._local_groups: dict[tuple, Group] = {}

    def local_group(self, name: str, groups: Sequence[Sequence[int]], backend: str, timeout: timedelta) -> Group:
        """Returns the one of `groups` that this rank is in, or else this rank alone. `name` shows in NCCL's logs.

        Each stage of a run builds its models anew, and gets the groups of the stage before: every one holds GPU memory.
        """
        key = (name, tuple(map(tuple, groups)), backend, timeout)
        if key not in self._local_groups:
            rank = dist.get_rank()
            local_group = Group((rank,))
            for ranks in groups:  # torch requires that all ranks create all groups
                if len(ranks) > 1:
                    # A group would not inherit the world's timeout.
                    handle = dist.new_group(list(ranks), timeout=timeout, backend=backend, group_desc=name)
                    if rank in ranks:
                        local_group = Group(tuple(ranks), ranks.index(rank), handle, timeout)
            self._local_groups[key] = local_group
        return self._local_groups[key]

    def on_host(self, name: str, timeout: timedelta) -> Group:
        """Returns the group of all ranks, over gloo."""
        return self.local_group(name, [range(dist.get_world_size())], "gloo", timeout)

    def destroy(self) -> None:
        # If the caller has destroyed its own process group since, these went with it.
        are_alive = self._world is dist.group.WORLD
        while self._local_groups:
            _, group = self._local_groups.popitem()
            if group.handle is not None and are_alive:
                dist.destroy_process_group(group.handle)


# NCCL makes a communicator at its first use, and the buffers of an algorithm or a peer at theirs. It takes that memory
# past PyTorch's allocator, so in the first backward pass it may find none left. These make the first use a tiny one.


def connect_collectives(group: Group, device: torch.device) -> None:
    if group.handle is not None:
        value = torch.zeros(1, device=device)
        dist.all_reduce(value, group=group.handle)  # a small one takes the tree
        dist.broadcast(value, group.ranks[0], group.handle)  # the ring, as all-gather and reduce-scatter do


def connect_all_to_all(group: Group, device: torch.device) -> None:
    if group.handle is not None:
        values = torch.zeros(group.size, device=device)
        dist.all_to_all_single(torch.empty_like(values), values, group=group.handle)


def connect_neighbours(group: Group, device: torch.device) -> None:
    """Connects the group as a ring, for sends both ways. Each pair of ranks gets a communicator of its own."""
    if group.handle is None:
        return
    value = torch.zeros(1, device=device)
    for member in range(group.size):
        following = (member + 1) % group.size
        for sender, receiver in ((member, following), (following, member)):
            if group.index == sender:
                dist.send(value, group.ranks[receiver], group.handle)
            elif group.index == receiver:
                dist.recv(value, group.ranks[sender], group.handle)
