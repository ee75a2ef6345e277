"""A micro-batch, as the model and the head take it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.pack import Image, Pack, Pictures
from stillhouse.core.model.target_share import TargetShare
from stillhouse.core.utils.device import to_device
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class MicroBatch:
    """Samples laid end to end. Only the first pipeline stage has the ids, and only the last has the targets.

    Context-parallel ranks have the same micro-batch, but for `ids` and `target_rows`, which are of their own tokens.
    """

    samples: list[int]  # indices into the dataset
    pack: Pack
    ids: Tensor | None = None  # [tokens]
    target_rows: Tensor | None = None  # [targets]: the positions whose next token is a target
    labels: Tensor | None = None  # [targets]
    target_counts: list[int] = field(default_factory=list)  # by sample
    step_indices: list[int] = field(default_factory=list)  # by sample: its place among all the step's samples
    target_share: TargetShare = field(default_factory=TargetShare)  # the targets for which this rank runs the head

    @property
    def tokens(self) -> int:
        """On this context-parallel rank."""
        return len(self.pack.local_rows)


def place(array: np.ndarray, mesh: Mesh, dtype: torch.dtype = torch.long) -> Tensor:
    """The array on this rank's device."""
    return to_device(torch.from_numpy(array).to(dtype), mesh.device)


def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Their concatenation. There may be none: an expert-parallel rank may have a micro-batch without samples."""
    return np.concatenate([np.empty(0, np.int64), *arrays])


def image_coordinates(length: int, images: Sequence[Image]) -> np.ndarray:
    """`[3, length]`: each token's time, row and column, for M-RoPE (Wang et al. 2024, arXiv 2409.12191).

    After an image, text goes on from the largest of its coordinates.
    """
    coordinates = np.tile(np.arange(length), (3, 1))
    for image in images:
        image_tokens = image.stop - image.start
        rows, columns = np.divmod(np.arange(image_tokens), image.width)
        offsets = np.stack([np.zeros_like(rows), rows, columns])
        coordinates[:, image.start : image.stop] = coordinates[0, image.start] + offsets
        coordinates[:, image.stop :] -= image_tokens - max(image.height, image.width)
    return coordinates


def _pictures(in_pack: list[Image], rows: range, mesh: Mesh, read_pixels: Callable[[Image], Tensor]) -> Pictures:
    """Those that reach into `rows`. Tensor-parallel ranks take turns, largest first, and each reads only its own."""
    images = [
        replace(image, start=image.start - rows.start)
        for image in in_pack
        if image.start < rows.stop and image.stop > rows.start
    ]
    largest_first = sorted(images, key=lambda image: image.start - image.stop)
    local_images = largest_first[mesh.tp.index :: mesh.tp.size]
    pixels = None
    if local_images:
        pixels = to_device(torch.cat([read_pixels(image) for image in local_images]), mesh.device)
    covered = joined(np.arange(max(image.start, 0), min(image.stop, len(rows))) for image in images)
    return Pictures(place(covered, mesh), local_images, pixels)


def pack_documents(
    lengths: list[int],
    mesh: Mesh,
    images: Sequence[Sequence[Image]] = (),
    read_pixels: Callable[[Image], Tensor] | None = None,
    is_split: bool = False,
) -> Pack:
    """`images` are by document. Only the first pipeline stage opens them.

    With `is_split`, the context-parallel ranks share out the tokens. Without it, each may have a pack of its own.
    """
    cp = mesh.cp if is_split else Group()
    sequence_shares = mesh.tp.size if mesh.sequence_parallel else 1
    # One-token documents without targets fill an empty pack, and make the ranks' shares equal.
    lengths = lengths or [1]
    lengths = lengths + [1] * (-sum(lengths) % sequence_shares)
    filler = -sum(lengths) % (sequence_shares * cp.size)
    lengths = lengths + [1] * filler
    positions = np.concatenate([np.arange(length) for length in lengths])
    cu_seqlens = np.cumsum([0, *lengths])
    pack = Pack(lengths, place(positions, mesh), place(cu_seqlens, mesh, torch.int32), cp=cp, cp_filler=filler)
    if not any(images):
        return pack

    images = [*images, *[()] * (len(lengths) - len(images))]  # the filler has none
    coordinates = [image_coordinates(length, in_document) for length, in_document in zip(lengths, images, strict=True)]
    pack.coordinates = place(np.concatenate(coordinates, 1), mesh)
    if mesh.pp.index == 0:
        assert read_pixels is not None
        in_pack = [
            replace(image, start=image.start + int(document_start))
            for in_document, document_start in zip(images, cu_seqlens[:-1], strict=True)
            for image in in_document
        ]
        pack.pictures = _pictures(in_pack, pack.local_rows, mesh, read_pixels)
    return pack


def pack_ids(documents: list[np.ndarray], pack: Pack, mesh: Mesh) -> Tensor:
    """`[local tokens]`, with 0 for the pack's filler."""
    ids = joined(documents)
    ids = np.pad(ids, (0, sum(pack.lengths) - len(ids)))
    rows = pack.local_rows
    return place(ids[rows.start : rows.stop], mesh)
