"""A gather of rows that may repeat. Its gradient is summed in fp32 and in a fixed order, so a step repeats exactly."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gather:
    """Takes the rows `index` of any `[source_rows, ...]`."""

    index: Tensor  # [gathered rows]
    source_rows: int

    def __call__(self, x: Tensor) -> Tensor:
        return _GatherFunction.apply(x, self)

    @cached_property
    def _by_source(self) -> tuple[Tensor, Tensor]:
        """The gathered rows in the order of their sources, and where each source's begin among them."""
        sources, order = self.index.sort(stable=True)
        return order, torch.searchsorted(sources, torch.arange(self.source_rows, device=sources.device))

    def add_up(self, gathered: Tensor) -> Tensor:
        """Returns `[source_rows, ...]`: the sum of each row's copies in `gathered`. This is the gather's adjoint."""
        shape = (self.source_rows, *gathered.shape[1:])
        if not len(gathered):
            return gathered.new_zeros(shape)
        order, starts = self._by_source
        return F.embedding_bag(order, gathered.reshape(len(gathered), -1), starts, mode="sum").view(shape)


class _GatherFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gather: Gather) -> Tensor:
        ctx.gather = gather
        return x.index_select(0, gather.index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gather.add_up(grad), None
