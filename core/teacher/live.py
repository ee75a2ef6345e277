"""A teacher that scores each step's samples before the student sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stillhouse.core.model.batch import MicroBatch, TeacherStates
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.sparse import find_topk
from stillhouse.kernels.vocabulary import select_passes


@dataclass(frozen=True)
class LiveTeacher:
    model: Transformer
    top_k: int  # 0: keep hidden states, for the exact loss
    temperature: float

    def score(self, batches: Sequence[MicroBatch], keep_states: bool = False) -> None:
        """Leaves the scores on the micro-batches of the last stage, where the student's head runs."""

        def attach(batch: MicroBatch, hidden: Tensor) -> None:
            vocab = self.model.vocab()
            if self.top_k:
                passes = select_passes("auto", vocab.weight)
                batch.teacher_top = find_topk(hidden, vocab, self.top_k, self.temperature, passes)
            if keep_states or not self.top_k:
                batch.teacher_states = TeacherStates(hidden, vocab)

        forward_only(self.model, batches, attach)
