"""Where the documents of a pack lie. Attention, the convolution and the delta rule start again with each one."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = 2**30  # tokens, as one side of a window


class Queries(NamedTuple):
    """Says how many of each document's last tokens have a query. The tokens before them only give keys and values."""

    lengths: list[int]  # each at least 1
    cu_seqlens: Tensor  # [documents + 1] in int32


def _paired_ranges(own_bounds: Tensor, other_bounds: Tensor, count: int, before: int, after: int) -> Tensor:
    """Returns `[count, 2]` in int32: for each query or key, the start and the stop of the others that it meets.

    The bounds are the two sides' `cu_seqlens`. A document's queries and its keys end on the same token.
    """
    by_document = torch.stack([other_bounds[:-1], other_bounds[1:], other_bounds[1:] - own_bounds[1:]], 1)
    start, stop, shift = by_document.repeat_interleave(own_bounds.diff(), 0, output_size=count).split(1, 1)
    same_token = torch.arange(count, dtype=torch.int32, device=own_bounds.device)[:, None] + shift
    return torch.cat([same_token - before, same_token + after + 1], 1).clamp(start, stop)


@dataclass
class Documents:
    """Describes documents that lie end to end. The host reads `lengths` and kernels the tensors, so neither waits."""

    lengths: list[int]
    positions: Tensor  # [tokens], from 0 in each document
    cu_seqlens: Tensor  # [documents + 1] in int32: where each document starts, and where the last one ends
    causal: bool = True  # of attention
    last_queries: Queries | None = None  # None: every token has a query
    _ranges: dict[tuple[bool, int | None], Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def queries(self) -> Queries:
        return self.last_queries or Queries(self.lengths, self.cu_seqlens)

    def ranges(self, window: int | None, of_keys: bool) -> Tensor:
        """Returns the range of keys that each query sees or, `of_keys`, the range of queries that see each key.

        It is `[queries or keys, 2]`, and neither column ever falls. All layers share it.
        """
        if (of_keys, window) not in self._ranges:
            queries = self.queries
            before = min(window or UNBOUNDED, UNBOUNDED) - 1
            after = 0 if self.causal else UNBOUNDED
            if of_keys:  # seen from a key, the two sides of the window change places
                ranges = _paired_ranges(self.cu_seqlens, queries.cu_seqlens, sum(self.lengths), after, before)
            else:
                ranges = _paired_ranges(queries.cu_seqlens, self.cu_seqlens, sum(queries.lengths), before, after)
            self._ranges[of_keys, window] = ranges
        return self._ranges[of_keys, window]
