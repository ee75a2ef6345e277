"""Takes tokens to the ranks that hold their experts, and the results back. No token is dropped."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.parallel.collectives import Pair, exchange_rows, gather_rows, scatter_sum
from stillhouse.parallel.mesh import Group


class Dispatch(Protocol):
    """Made from `chosen` `[tokens, k]`. Rows reach this rank sorted by expert, and `ends` bounds each one's."""

    ends: Tensor

    def send(self, x: Tensor) -> Tensor: ...

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor: ...


def count_values(values: Tensor, limit: int) -> Tensor:
    """`bincount` without its host sync."""
    return values.new_zeros(limit).index_add_(0, values, torch.ones_like(values))


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return rows.index_select(0, order.argsort())


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None].to(rows.dtype) @ rows.unflatten(0, weights.shape))[:, 0]


class AllToAll:
    """Sends each token once for each of its experts. Best when k is small beside the number of ranks."""

    def __init__(self, chosen: Tensor, experts: int, ep: Group) -> None:
        self._ep, self._k, self._order = ep, chosen.shape[1], chosen.flatten().argsort(stable=True)
        counts = count_values(chosen.flatten(), experts).view(ep.size, -1)
        if ep.size > 1:
            sent, counts = counts, exchange_rows(counts, [1] * ep.size, [1] * ep.size, ep)  # [source, own expert]
            self._splits = torch.stack([sent.sum(1), counts.sum(1)]).tolist()  # the one host sync
            own = torch.arange(counts.shape[1], device=counts.device).repeat(ep.size)
            self._arrival = own.repeat_interleave(counts.flatten(), output_size=sum(self._splits[1])).argsort(
                stable=True
            )
        self.ends = counts.sum(0).cumsum(0).int()

    def _out(self, rows: Tensor, ep: Group) -> Tensor:
        return exchange_rows(rows, self._splits[0], self._splits[1], ep)

    def _back(self, rows: Tensor, ep: Group) -> Tensor:
        return exchange_rows(rows, self._splits[1], self._splits[0], ep)

    def send(self, x: Tensor) -> Tensor:
        rows = x.index_select(0, self._order // self._k)
        return (
            rows
            if self._ep.size == 1
            else Pair.apply(rows, self._ep, self._out, self._back).index_select(0, self._arrival)
        )

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        if self._ep.size > 1:
            rows = Pair.apply(_unsorted(rows, self._arrival), self._ep, self._back, self._out)
        return _weighted_sum(_unsorted(rows, self._order), weights)


class AllGather:
    """Sends every token to every rank once, whatever k is."""

    def __init__(self, chosen: Tensor, experts: int, ep: Group) -> None:
        self._ep, (self._tokens, self._k), own = ep, chosen.shape, ep.share(experts)
        self._longest = int(gather_rows(chosen.new_full((1,), self._tokens), ep).max())
        local = gather_rows(self._padded(chosen, -1), ep).flatten() - own.start
        local = local.masked_fill((local < 0) | (local >= len(own)), len(own))  # all others sort to the end
        self.ends = count_values(local, len(own) + 1)[:-1].cumsum(0).int()
        self._order = local.argsort(stable=True)[: int(self.ends[-1])]

    def _padded(self, x: Tensor, value: int = 0) -> Tensor:
        return F.pad(x, (0, 0, 0, self._longest - self._tokens), value=value)

    def _everyones(self, x: Tensor) -> Tensor:
        return Pair.apply(self._padded(x), self._ep, gather_rows, scatter_sum)

    def send(self, x: Tensor) -> Tensor:
        return self._everyones(x).index_select(0, self._order // self._k)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        rows = rows * self._everyones(weights).flatten().index_select(0, self._order)[:, None].to(rows.dtype)
        sums = rows.new_zeros(self._longest * self._ep.size, rows.shape[1], dtype=torch.float32)
        sums = sums.index_put((self._order // self._k,), rows.float(), accumulate=True).to(rows.dtype)
        return Pair.apply(sums, self._ep, scatter_sum, gather_rows)[: self._tokens]


def plan_dispatch(method: str, chosen: Tensor, experts: int, ep: Group) -> Dispatch:
    return AllGather(chosen, experts, ep) if method == "allgather" and ep.size > 1 else AllToAll(chosen, experts, ep)
