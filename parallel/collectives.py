"""Collectives on a `Group`, and the two autograd pairs that bracket a tensor-parallel block."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.mesh import Group, Mesh

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the names that 2.11 has.
all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the group, in place if `tensor` is contiguous."""
    if group.size > 1:
        tensor = tensor.contiguous()  # gloo reduces a strided tensor wrongly, and silently
        dist.all_reduce(tensor, group=group.handle)
    return tensor


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> Tensor:
    """In place, from the group's member `source`."""
    if group.size > 1:
        dist.broadcast(tensor, group.ranks[source], group.handle)
    return tensor


def gather_rows(tensor: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return tensor
    gathered = tensor.new_empty(group.size * len(tensor), *tensor.shape[1:])
    all_gather_into(gathered, tensor.contiguous(), group=group.handle)
    return gathered


def scatter_sum(tensor: Tensor, group: Group) -> Tensor:
    """This rank's equal share of the rows, summed over the group."""
    own = tensor.new_empty(len(tensor) // group.size, *tensor.shape[1:])
    reduce_scatter_into(own, tensor.contiguous(), group=group.handle)
    return own


def exchange_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> Tensor:
    """All-to-all. Rows are in the order of the ranks that they go to, or came from."""
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group=group.handle)
    return received


def gather_objects(value: T, group: Group) -> list[T]:
    gathered = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(gathered, value, group=group.handle)
    return gathered


def whole_sequence(tokens: Tensor, mesh: Mesh) -> Tensor:
    """Every token of the pack, from this rank's part of the residual stream."""
    return gather_rows(tokens, mesh.tp) if mesh.sequence_parallel else tokens


def sum_partials(partial: Tensor, mesh: Mesh) -> Tensor:
    """Sums the ranks' partial results into this rank's part of the residual stream. May overwrite `partial`."""
    return scatter_sum(partial, mesh.tp) if mesh.sequence_parallel else all_reduce(partial, mesh.tp)


class Pair(torch.autograd.Function):
    """One collective forward and its adjoint backward. Both get the tensor and `over`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, over: Any, forward: Callable, backward: Callable) -> Tensor:
        ctx.over, ctx.backward_collective = over, backward
        return forward(tensor, over)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backward_collective(grad, ctx.over), None, None, None


def enter_shards(tokens: Tensor, mesh: Mesh) -> Tensor:
    """From the residual stream into sharded work: gathers forward, sums backward."""
    return tokens if mesh.tp.size == 1 else Pair.apply(tokens, mesh, whole_sequence, sum_partials)


def leave_shards(partial: Tensor, mesh: Mesh) -> Tensor:
    """From sharded work back to the residual stream: sums forward, gathers backward."""
    return partial if mesh.tp.size == 1 else Pair.apply(partial, mesh, sum_partials, whole_sequence)
