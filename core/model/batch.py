"""A micro-batch, as the model and the head take it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.device import to_device
from stillhouse.core.model.pack import Image, Pack, Pictures
from stillhouse.kernels.head.policy import Policy
from stillhouse.kernels.head.sparse import TopK
from stillhouse.kernels.head.vocabulary import VocabShard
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
    target_counts: list[int] = field(default_factory=list)  # by sample; every stage has these

    @property
    def tokens(self) -> int:
        return sum(self.pack.lengths)


def place(array: np.ndarray, mesh: Mesh, dtype: torch.dtype = torch.long) -> Tensor:
    return to_device(torch.from_numpy(array).to(dtype), mesh.device)


def image_coordinates(length: int, images: Sequence[Image]) -> np.ndarray:
    """`[3, length]`: time, row and column. Text goes on after an image from the largest of them."""
    coordinates = np.tile(np.arange(length), (3, 1))
    for image in images:
        rows, columns = np.divmod(np.arange(image.stop - image.start), image.width)
        coordinates[:, image.start : image.stop] = coordinates[0, image.start] + np.stack([rows * 0, rows, columns])
        coordinates[:, image.stop :] -= len(rows) - max(image.height, image.width)
    return coordinates


def pack_documents(
    lengths: list[int],
    mesh: Mesh,
    images: Sequence[Sequence[Image]] = (),
    read_pixels: Callable[[Image], Tensor] | None = None,
) -> Pack:
    """`images` are by document. Only the first stage opens them."""
    # One-token documents without targets fill an empty pack, and make sequence parallelism's shares equal.
    lengths = lengths or [1]
    lengths = lengths + [1] * (-sum(lengths) % mesh.tp.size if mesh.sequence_parallel else 0)
    positions, bounds = np.concatenate([np.arange(length) for length in lengths]), np.cumsum([0, *lengths])
    pack = Pack(lengths, place(positions, mesh), place(bounds, mesh, torch.int32))
    if any(images):
        documents = zip_longest(lengths, images, fillvalue=())
        pack.coordinates = place(np.concatenate([image_coordinates(*document) for document in documents], 1), mesh)  # type: ignore[arg-type]
    if any(images) and mesh.pp.index == 0:
        assert read_pixels is not None
        moved = [
            replace(image, start=image.start + int(at))
            for own, at in zip(images, bounds, strict=False)
            for image in own
        ]
        own = sorted(moved, key=lambda image: image.start - image.stop)[mesh.tp.index :: mesh.tp.size]
        pixels = to_device(torch.cat(list(map(read_pixels, own))), mesh.device) if own else None
        covered = np.concatenate([np.arange(image.start, image.stop) for image in moved])
        pack.pictures = Pictures(place(covered, mesh), own, pixels)
    return pack


def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Of no arrays, too: an expert-parallel rank may have a micro-batch without samples."""
    return np.concatenate([np.empty(0, np.int64), *arrays])


def pack_ids(documents: list[np.ndarray], pack: Pack, mesh: Mesh) -> Tensor:
    ids = joined(documents)
    return place(np.pad(ids, (0, sum(pack.lengths) - len(ids))), mesh)
