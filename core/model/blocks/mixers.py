"""What a layer asks of its token mixer: the block through which tokens see each other."""

from typing import Protocol

from torch import Tensor

from stillhouse.core.model.context import Context
from stillhouse.parallel.layers import RowParallelLinear


class Mixer(Protocol):
    """A mixer runs as `out(mix(*project(x)))`, in three parts that can each be recomputed."""

    layer: int  # the index of its layer, under which the sampler keeps its state
    out: RowParallelLinear

    def project(self, context: Context, x: Tensor) -> tuple[Tensor, ...]:
        """From the residual stream to the inputs of `mix`, for this rank's heads."""

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        """`[tokens, local features]`. While sampling, this also writes and reads `context.pack.cache`."""

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """What the sampler keeps of this layer: by page, one for each token, or by slot, one for each sequence."""
