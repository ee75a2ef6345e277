"""The head for losses that read whole rows of logits. Autograd then works on `[rows, V]`, so its chunks are smaller."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

from torch import Tensor

from stillhouse.kernels.head.dense import DenseHead, DenseReading
from stillhouse.kernels.head.interface import RowTensors
from stillhouse.kernels.head.passes_torch import apply_cap, cap_derivative
from stillhouse.kernels.head.sparse import SparseHead
from stillhouse.kernels.head.vocabulary import LogitBuffer, LogitChunk, VocabShard
from stillhouse.kernels.matmul import accumulation_dtype

CHUNK_DIVISOR = 4  # a chunk of this head has so many times fewer rows than another's


@dataclass(frozen=True)
class LogitsHead:
    """Adds these to the outputs of `inner`, each `[rows, V]` in fp32 and after the soft cap:

    - with `gives_student`: `student_logits`.
    - with `teacher_hidden`: `teacher_logits`, which has no gradient.

    Every rank of the vocabulary's group gets the whole rows, and takes the gradient of its own columns.
    """

    inner: SparseHead | DenseHead
    gives_student: bool = True
    teacher_hidden: Tensor | None = None  # [T, teacher D]
    teacher_vocab: VocabShard | None = None  # cut at the same rows as `vocab`

    @property
    def vocab(self) -> VocabShard:
        return self.inner.vocab

    @property
    def passes(self) -> ModuleType:
        return self.inner.passes

    @cached_property
    def teacher_buffer(self) -> LogitBuffer:
        assert self.teacher_hidden is not None and self.teacher_vocab is not None
        return LogitBuffer(self.teacher_vocab, len(self.teacher_hidden))

    def read(self, chunk: LogitChunk, rows: slice, for_gradient: bool) -> "_LogitsReading":
        return _LogitsReading(self, chunk, rows, for_gradient)


def _whole_rows(local_logits: Tensor, vocab: VocabShard) -> Tensor:
    """Returns a copy of all ranks' logits, `[rows, V]`, capped and in at least fp32."""
    whole = local_logits
    if vocab.group is not None:  # the shards may be uneven, which a sum takes and a gather does not
        whole = local_logits.new_zeros(len(local_logits), int(vocab.total))
        whole[:, vocab.start : vocab.start + vocab.width] = local_logits
        whole = vocab.all_reduce(whole)
    return apply_cap(whole.to(accumulation_dtype(whole.dtype), copy=True), vocab.softcap)


class _LogitsReading:
    def __init__(self, head: LogitsHead, chunk: LogitChunk, rows: slice, for_gradient: bool) -> None:
        self.vocab = head.vocab
        self.chunk = chunk
        # The copy comes first, since the inner head overwrites the logits.
        self.student = _whole_rows(chunk.logits, head.vocab) if head.gives_student else None
        self.inner = head.inner.read(chunk, rows, for_gradient)
        self.leaves: Sequence[Tensor] = self.inner.leaves
        self.whole: dict[str, Tensor] = {}
        if self.student is not None:
            self.whole["student_logits"] = self.student
            self.leaves = *self.inner.leaves, self.student
        if head.teacher_hidden is not None and head.teacher_vocab is not None:
            if isinstance(self.inner, DenseReading):  # which has made them already
                local_logits = self.inner.teacher_logits
            else:
                local_logits = head.teacher_buffer.project(head.teacher_hidden[rows]).logits
            self.whole["teacher_logits"] = _whole_rows(local_logits, head.teacher_vocab)

    def outputs(self) -> RowTensors:
        return {**self.inner.outputs(), **self.whole}

    def write_gradient(self, leaf_grads: Sequence[Tensor | None]) -> Tensor | None:
        vocab = self.vocab
        inner_grads = leaf_grads[: len(self.inner.leaves)]
        grad_whole = leaf_grads[-1]
        if self.student is None or grad_whole is None:
            return self.inner.write_gradient(inner_grads)

        columns = slice(vocab.start, vocab.start + vocab.width)
        gradient = grad_whole[:, columns]  # [rows, local V]
        if vocab.softcap is not None:
            gradient = gradient * cap_derivative(self.student[:, columns], vocab.softcap)
        logits = self.chunk.logits
        if any(grad is not None for grad in inner_grads):
            row_factors = self.inner.write_gradient(inner_grads)
            gradient = gradient + (logits if row_factors is None else logits * row_factors[:, None])
        logits.copy_(gradient)
        return None
