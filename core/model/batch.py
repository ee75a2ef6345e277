"""A micro-batch, as the model and the head take it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.device import to_device
from stillhouse.core.model.attention import Pack
from stillhouse.kernels.policy import Policy
from stillhouse.kernels.sparse import TopK
from stillhouse.kernels.vocabulary import VocabShard
from stillhouse.parallel.mesh import Mesh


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
    teacher_logprobs: Tensor | None = None  # [targets]: of the labels
    policy: Policy | None = None  # for the student's own samples

    @property
    def tokens(self) -> int:
        return sum(self.pack.lengths)


def place(array: np.ndarray, mesh: Mesh, dtype: torch.dtype = torch.long) -> Tensor:
    return to_device(torch.from_numpy(array).to(dtype), mesh.device)


def pack_documents(lengths: list[int], mesh: Mesh) -> Pack:
    # Sequence parallelism needs equal shares. One-token documents without targets make them up.
    lengths = lengths + [1] * (-sum(lengths) % mesh.tp.size if mesh.sequence_parallel else 0)
    positions = np.concatenate([np.arange(length) for length in lengths])
    return Pack(lengths, place(positions, mesh), place(np.cumsum([0, *lengths]), mesh, torch.int32))


def pack_ids(documents: list[np.ndarray], pack: Pack, mesh: Mesh) -> Tensor:
    ids = np.concatenate(documents)
    return place(np.pad(ids, (0, sum(pack.lengths) - len(ids))), mesh)
