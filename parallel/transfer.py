"""A differentiable collective that runs beside other work, in the forward pass and in the backward pass.

Its start and its finish are separate autograd nodes. Autograd runs nodes in the reverse of the order that made them. So
in backward the finish launches the adjoint collective, the start waits for it, and the same work lies in between.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.collectives import all_gather_into, reduce_scatter_into
from stillhouse.parallel.groups import Group


class ReplayComplete(Exception):
    """Ends the replay of a recomputed part once it has made all that is needed. Its transfers must still finish."""


class InFlight(NamedTuple):
    result: Tensor  # holds nothing until `work` has been waited for
    work: dist.Work


Launch = Callable[[Tensor], InFlight]


def launch_all_to_all(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> InFlight:
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    work = dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group.handle, async_op=True)
    return InFlight(received, work)


def launch_all_gather(rows: Tensor, group: Group) -> InFlight:
    gathered = rows.new_empty(group.size * len(rows), *rows.shape[1:])
    return InFlight(gathered, all_gather_into(gathered, rows.contiguous(), group=group.handle, async_op=True))


def launch_reduce_scatter(rows: Tensor, group: Group) -> InFlight:
    local_sum = rows.new_empty(len(rows) // group.size, *rows.shape[1:])
    return InFlight(local_sum, reduce_scatter_into(local_sum, rows.contiguous(), group=group.handle, async_op=True))


class Transfer:
    """Launches `collective` on `tensor` at once. `adjoint` is its backward pass."""

    def __init__(self, tensor: Tensor, collective: Launch, adjoint: Launch) -> None:
        self.adjoint = adjoint
        self.in_flight: InFlight | None = collective(tensor.detach())
        self._ticket = _Start.apply(tensor, self)

    def wait(self) -> Tensor:
        """The result of whichever direction is in flight, outside autograd."""
        assert self.in_flight is not None
        result, work = self.in_flight
        self.in_flight = None
        work.wait()
        return result

    def finish(self) -> Tensor:
        ticket = self._ticket
        del self._ticket  # its node refers back to this object
        return _Finish.apply(ticket, self)


class _Start(torch.autograd.Function):
    """Its result is empty, and only links the two nodes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transfer: Transfer) -> Tensor:
        ctx.transfer = transfer
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, transfer: Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.in_flight = ctx.transfer.adjoint(grad)
        return grad.new_empty(0), None
