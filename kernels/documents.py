"""Where the documents of a pack lie. Attention, the convolution and the delta rule start again with each one."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass
class Documents:
    """Describes documents that lie end to end. The host reads `lengths` and kernels the tensors, so neither waits."""

    lengths: list[int]
    positions: Tensor  # [tokens], from 0 in each document
    cu_seqlens: Tensor  # [documents + 1] in int32: where each document starts, and where the last one ends
    causal: bool = True  # of attention

    @cached_property
    def bounds(self) -> Tensor:
        """Returns `[tokens, 2]` in int32: where each token's document starts, and where it stops."""
        by_document = self.cu_seqlens.unfold(0, 2, 1)
        return by_document.repeat_interleave(self.cu_seqlens.diff(), 0, output_size=len(self.positions))
