"""A micro-batch, as the model and the head take it."""

from dataclasses import dataclass

from torch import Tensor

from stillhouse.core.model.attention import Pack
from stillhouse.kernels.sparse import TopK
from stillhouse.kernels.vocabulary import VocabShard


@dataclass(frozen=True)
class TeacherStates:
    """All that the exact loss needs to rebuild the teacher's logits."""

    hidden: Tensor  # [targets, teacher hidden]
    vocab: VocabShard


@dataclass
class MicroBatch:
    """A pipeline stage gets only the fields that it uses."""

    samples: list[int]  # indices into the dataset
    pack: Pack
    ids: Tensor | None = None  # [tokens]
    target_rows: Tensor | None = None  # [targets]: the positions whose next token is a target
    labels: Tensor | None = None  # [targets]
    teacher_top: TopK | None = None
    teacher_states: TeacherStates | None = None

    @property
    def tokens(self) -> int:
        return sum(self.pack.lengths)
