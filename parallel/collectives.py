"""Collectives on a `Group`, and the mappings into and out of a tensor-parallel region.

Between regions lies the residual stream. With tensor parallelism alone (Shoeybi et al., 2019, arXiv:1909.08053), every
tensor-parallel rank holds all of it. With sequence parallelism (Korthikanti et al., 2022, arXiv:2205.05198), each holds
an equal share of the tokens. Inside a region, a rank holds all tokens, and only its own heads or features.

    mapping                       sequence  forward         backward        Megatron's name
                                  parallel
    enter_tensor_parallel_region  no        identity        all-reduce      copy_to_tensor_model_parallel_region
                                  yes       all-gather      reduce-scatter  gather_from_sequence_parallel_region
    leave_tensor_parallel_region  no        all-reduce      identity        reduce_from_tensor_model_parallel_region
                                  yes       reduce-scatter  all-gather      reduce_scatter_to_sequence_parallel_region

Only those two and the `…Collective` classes are differentiable. Every member of a group must make the same calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the names that 2.11 has.
all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Returns the sum over the group. It works in place if `tensor` is contiguous."""
    if group.size > 1:
        tensor = tensor.contiguous()  # gloo reduces a strided tensor wrongly, and silently
        dist.all_reduce(tensor, group=group.handle)
    return tensor


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> Tensor:
    """Gives every rank the values of the group's member `source`, in place."""
    if group.size > 1:
        dist.broadcast(tensor, src=group.ranks[source], group=group.handle)
    return tensor


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Gathers each rank's `[rows, ...]` into `[ranks * rows, ...]`, in the order of the ranks."""
    if group.size == 1:
        return tensor
    gathered = tensor.new_empty(group.size * len(tensor), *tensor.shape[1:])
    all_gather_into(gathered, tensor.contiguous(), group=group.handle)
    return gathered


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """Sums the ranks' `[ranks * rows, ...]`, and returns this rank's `[rows, ...]` of the sum."""
    local_sum = tensor.new_empty(len(tensor) // group.size, *tensor.shape[1:])
    reduce_scatter_into(local_sum, tensor.contiguous(), group=group.handle)
    return local_sum


def all_to_all(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> Tensor:
    """Exchanges rows, which are in the order of the ranks that they go to or came from. The counts are by rank."""
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group.handle)
    return received


def gather_objects(value: T, group: Group) -> list[T]:
    """Returns every rank's Python `value`, in the order of the ranks."""
    gathered = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(gathered, value, group=group.handle)
    return gathered


def gather_sequence(tokens: Tensor, mesh: Mesh) -> Tensor:
    """Gathers this rank's part of the residual stream, `[local tokens, hidden]`, into `[tokens, hidden]`."""
    if mesh.sequence_parallel:
        return all_gather(tokens, mesh.tp)
    return tokens


def reduce_partials(partial: Tensor, mesh: Mesh) -> Tensor:
    """Sums the ranks' `[tokens, hidden]`, and returns this rank's `[local tokens, hidden]`. May overwrite `partial`."""
    if mesh.sequence_parallel:
        return reduce_scatter(partial, mesh.tp)
    return all_reduce(partial, mesh.tp)


class DifferentiableCollective(torch.autograd.Function):
    """Runs `collective(tensor, over)` forward and `adjoint(grad, over)` backward. `over` is a group or a mesh."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, over: Group | Mesh, collective: Callable, adjoint: Callable) -> Tensor:
        ctx.over = over
        ctx.adjoint = adjoint
        return collective(tensor, over)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.adjoint(grad, ctx.over), None, None, None


def enter_tensor_parallel_region(tokens: Tensor, mesh: Mesh) -> Tensor:
    """Takes the residual stream into a tensor-parallel region: `[local tokens, hidden]` to `[tokens, hidden]`.

    Each rank's gradient comes only from its own heads or features, so backward sums them.
    """
    if mesh.tp.size == 1:
        return tokens
    return DifferentiableCollective.apply(tokens, mesh, gather_sequence, reduce_partials)


def leave_tensor_parallel_region(partial: Tensor, mesh: Mesh) -> Tensor:
    """Sums the ranks' terms back into the residual stream: `[tokens, hidden]` to `[local tokens, hidden]`.

    Each rank gives its term of the sum, and so needs every token's gradient in backward.
    """
    if mesh.tp.size == 1:
        return partial
    return DifferentiableCollective.apply(partial, mesh, reduce_partials, gather_sequence)


# The asynchronous forms start now and are waited for later, so that matmuls run beside them.


class ReplayComplete(Exception):
    """Ends the replay of a recomputed part once it has made all that is needed. Its transfers must still finish."""


class AsyncTensor(NamedTuple):
    """Holds the result of a transfer, which must not be touched before `wait`. Without `work`, it is here already."""

    tensor: Tensor
    work: dist.Work | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


Launch = Callable[[Tensor], AsyncTensor]


def launch_all_to_all(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> AsyncTensor:
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    work = dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group.handle, async_op=True)
    return AsyncTensor(received, work)


def launch_all_gather(rows: Tensor, group: Group) -> AsyncTensor:
    gathered = rows.new_empty(group.size * len(rows), *rows.shape[1:])
    return AsyncTensor(gathered, all_gather_into(gathered, rows.contiguous(), group=group.handle, async_op=True))


def launch_reduce_scatter(rows: Tensor, group: Group) -> AsyncTensor:
    local_sum = rows.new_empty(len(rows) // group.size, *rows.shape[1:])
    return AsyncTensor(local_sum, reduce_scatter_into(local_sum, rows.contiguous(), group=group.handle, async_op=True))


class AsyncCollective:
    """Runs a differentiable collective beside other work, in the forward pass and in the backward pass.

    Its start and its finish are separate autograd nodes. Autograd runs nodes in the reverse of the order that made
    them. So in backward the finish launches the adjoint, the start waits for it, and the same work lies in between.

    Args:
        tensor: The input.
        collective: Is launched on `tensor` at once.
        adjoint: Is launched on the result's gradient.
    """

    def __init__(self, tensor: Tensor, collective: Launch, adjoint: Launch) -> None:
        self.adjoint = adjoint
        self.in_flight: AsyncTensor | None = collective(tensor.detach())
        self._ticket = _Start.apply(tensor, self)

    def wait(self) -> Tensor:
        """Returns the result of whichever direction is in flight, outside autograd."""
        assert self.in_flight is not None
        in_flight, self.in_flight = self.in_flight, None
        return in_flight.wait()

    def finish(self) -> Tensor:
        ticket = self._ticket
        del self._ticket  # its node refers back to this object
        return _Finish.apply(ticket, self)


class _Start(torch.autograd.Function):
    """Returns an empty tensor, which only links this node to `_Finish`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transfer: AsyncCollective) -> Tensor:
        ctx.transfer = transfer
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, transfer: AsyncCollective) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.in_flight = ctx.transfer.adjoint(grad)
        return grad.new_empty(0), None


def start_gather_sequence(tokens: Tensor, mesh: Mesh) -> AsyncTensor:
    """Starts `gather_sequence`: `[local tokens, hidden]` to `[tokens, hidden]`."""
    if not mesh.sequence_parallel:
        return AsyncTensor(tokens)
    return launch_all_gather(tokens, mesh.tp)


def start_reduce_partials(partial: Tensor, mesh: Mesh) -> AsyncTensor:
    """Starts `reduce_partials`: `[tokens, hidden]` to `[local tokens, hidden]`. May overwrite `partial`."""
    if mesh.tp.size == 1:
        return AsyncTensor(partial)
    if mesh.sequence_parallel:
        return launch_reduce_scatter(partial, mesh.tp)
    partial = partial.contiguous()
    return AsyncTensor(partial, dist.all_reduce(partial, group=mesh.tp.handle, async_op=True))
