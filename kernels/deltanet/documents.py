"""Where the documents of a pack lie. The convolution and the delta rule start again with each one."""

from typing import NamedTuple

from torch import Tensor


class Documents(NamedTuple):
    """Gives the documents' bounds three times. The host reads the first and kernels the others, so neither waits."""

    lengths: list[int]
    positions: Tensor  # [tokens], from 0 in each document
    cu_seqlens: Tensor  # [documents + 1] in int32: where each document starts, and where the last one ends
