"""What the fused head's three parts say to each other.

A *head* (`SparseHead` or `DenseHead`) reduces a chunk of logits to a few named tensors per row. A *loss function* turns
those into a loss per row, in plain PyTorch. `run_head` lets autograd differentiate that small function, and has the
head spread the result over the logits. `LogitsHead` adds the whole rows, for a loss function that asks for them.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, Protocol

from torch import Tensor

from stillhouse.kernels.head.vocabulary import LogitChunk, VocabShard

# By name. The first dimension of each tensor is the row.
RowTensors = Mapping[str, Tensor]


class RowLosses(NamedTuple):
    loss: Tensor  # [rows], with every weight applied
    metrics: RowTensors  # each [rows]


# Gets a head's outputs, and the rows of the hidden states that they belong to.
LossFunction = Callable[[RowTensors, slice], RowLosses]


class ChunkReading(Protocol):
    """What a head has taken from one chunk of logits. It is the same on every rank of the vocabulary's group."""

    # The small tensors from which `outputs` follow, and at which autograd stops. The row is their first dimension.
    leaves: Sequence[Tensor]

    def outputs(self) -> RowTensors: ...

    def write_gradient(self, leaf_grads: Sequence[Tensor | None]) -> Tensor | None:
        """Overwrites the chunk's logits with their gradient. A leaf that the loss did not use has None.

        May return `[rows]` factors by which the rows have still to be multiplied. The caller moves those into the
        matmuls' small operands, which spares a pass over the logits.
        """


class Head(Protocol):
    @property
    def vocab(self) -> VocabShard: ...

    @property
    def passes(self) -> ModuleType: ...

    def read(self, chunk: LogitChunk, rows: slice, for_gradient: bool) -> ChunkReading:
        """Afterwards the logits are fit only for `write_gradient`. `for_gradient` says that it will be called."""
