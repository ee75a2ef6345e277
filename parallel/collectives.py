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

Only those two and `DifferentiableCollective` are differentiable. Every member of a group must make the same calls.
"""

from collections.abc import Callable
from typing import Any, TypeVar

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
    """Every rank gets the sum over the group, in place if `tensor` is contiguous."""
    if group.size > 1:
        tensor = tensor.contiguous()  # gloo reduces a strided tensor wrongly, and silently
        dist.all_reduce(tensor, group=group.handle)
    return tensor


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> Tensor:
    """Every rank gets the values of the group's member `source`, in place."""
    if group.size > 1:
        dist.broadcast(tensor, src=group.ranks[source], group=group.handle)
    return tensor


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """All-gather. Each rank gives `[rows, ...]`, and all get `[ranks * rows, ...]`, in the order of the ranks."""
    if group.size == 1:
        return tensor
    gathered = tensor.new_empty(group.size * len(tensor), *tensor.shape[1:])
    all_gather_into(gathered, tensor.contiguous(), group=group.handle)
    return gathered


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """Reduce-scatter. Each rank gives `[ranks * rows, ...]`, and gets its own `[rows, ...]` of the sum."""
    local_sum = tensor.new_empty(len(tensor) // group.size, *tensor.shape[1:])
    reduce_scatter_into(local_sum, tensor.contiguous(), group=group.handle)
    return local_sum


def all_to_all(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> Tensor:
    """All-to-all. Rows are in the order of the ranks that they go to, or came from. The counts are by rank."""
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(
        received,
        rows.contiguous(),
        output_split_sizes=receive_counts,
        input_split_sizes=send_counts,
        group=group.handle,
    )
    return received


def gather_objects(value: T, group: Group) -> list[T]:
    """All-gather of Python objects. Every rank gets every rank's `value`, in the order of the ranks."""
    gathered = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(gathered, value, group=group.handle)
    return gathered


def gather_sequence(tokens: Tensor, mesh: Mesh) -> Tensor:
    """From this rank's part of the residual stream, `[local tokens, hidden]`, to all of it, `[tokens, hidden]`."""
    if mesh.sequence_parallel:
        return all_gather(tokens, mesh.tp)
    return tokens


def reduce_partials(partial: Tensor, mesh: Mesh) -> Tensor:
    """From each rank's term of a sum, `[tokens, hidden]`, to this rank's part of the sum, `[local tokens, hidden]`.

    May overwrite `partial`.
    """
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
    """From the residual stream into a tensor-parallel region: `[local tokens, hidden]` to `[tokens, hidden]`.

    Each rank's gradient comes only from its own heads or features, so backward sums them.
    """
    if mesh.tp.size == 1:
        return tokens
    return DifferentiableCollective.apply(tokens, mesh, gather_sequence, reduce_partials)


def leave_tensor_parallel_region(partial: Tensor, mesh: Mesh) -> Tensor:
    """From a tensor-parallel region back to the residual stream: `[tokens, hidden]` to `[local tokens, hidden]`.

    Each rank gives its term of the sum, and so needs every token's gradient in backward.
    """
    if mesh.tp.size == 1:
        return partial
    return DifferentiableCollective.apply(partial, mesh, reduce_partials, gather_sequence)
