"""The inputs of a forward pass.

A `MicroBatch` holds samples laid end to end, with their ids and targets. Its `Pack` gives the bounds of those
documents, and a `ForwardContext` adds what all layers of one pass share. Activations are `[tokens, features]`, with no
batch axis.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.observer import NO_OBSERVER, Observer
from stillhouse.core.model.spec import Rope
from stillhouse.core.utils.device import to_device
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.layer.ops import Kernels
from stillhouse.parallel.collectives import all_to_all
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.groups import Group, split_evenly
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class Image:
    """Describes an image in a sample. Its tokens are a grid, row by row from `start`."""

    path: str
    digest: str  # of its content and its preprocessing
    height: int  # in tokens
    width: int  # in tokens
    start: int = 0  # the position of its first token

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


@dataclass(frozen=True)
class PackImages:
    """Holds the images among this rank's tokens. Each tensor-parallel rank encodes some of them.

    Rows count from the first of those tokens. An image that two context-parallel ranks share reaches beyond them.
    """

    covered: Tensor  # [image tokens]: the rows that the images of all tensor-parallel ranks take
    local_images: list[Image]  # the images that this rank encodes. Each `start` is a row
    pixels: Tensor | None  # [patches, values of a patch] of this rank's images, or None if it has none


@dataclass
class Routing:
    """Carries the router losses' weights into a pass, and each layer's metrics out. A recompute rewrites those."""

    shares: Tensor  # [documents]: each one's share of the step's targets
    real_tokens: int  # the rest of the pack is filler
    balance_scale: float  # what each layer's balance loss is multiplied by, for backward
    z_scale: float  # the same for its z-loss
    # By layer, [2 + experts]: the balance loss, the z-loss, and how many tokens each expert got.
    metrics: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class Pack(Documents):
    """Describes documents that lie end to end and do not attend to each other, and how a pass treats them.

    It covers all the tokens, also under context parallelism, where a rank's activations have only `local_rows`.
    """

    coordinates: Tensor | None = None  # [tokens] or [axes, tokens]: rope's positions, where images make them differ
    images: PackImages | None = None
    mode: ForwardMode = field(default_factory=ForwardMode)  # whether dropout and the adapters are on
    routing: Routing | None = None  # while training a model with experts
    cache: Prefill | Decode | None = None  # while sampling
    observer: Observer = NO_OBSERVER  # sees the activations
    cp: Group = field(default_factory=Group)  # the ranks that hold equal shares of the tokens. Not while sampling
    cp_filler: int = 0  # the tokens that were added only to make those shares equal

    @property
    def local_rows(self) -> range:
        return self.cp.share(sum(self.lengths))

    def local(self, by_token: Tensor) -> Tensor:
        """Returns this context-parallel rank's rows of `[tokens, ...]`, as a view."""
        return by_token if self.cp.size == 1 else by_token.chunk(self.cp.size)[self.cp.index]


Attend = Callable[[Tensor, Tensor, Tensor, Pack, ScoreSettings], Tensor]


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """Holds what all layers of one forward pass share."""

    pack: Pack
    rope_tables: Mapping[Rope, Tensor]  # [tokens, 2, pairs] for each distinct rope of the layers
    attend: Attend
    saved_tensors: SavedTensors
    kernels: Kernels


def _overlap(first: range, second: range) -> int:
    return max(0, min(first.stop, second.stop) - max(first.start, second.start))


@dataclass(frozen=True)
class TargetShare:
    """Spreads a micro-batch's targets evenly over the context-parallel ranks, which each run the head on a share.

    Without it the last rank could have all targets, since they follow a long prompt. Targets are numbered in the order
    of the pack. The default is for a pack that is not split.
    """

    cp: Group = field(default_factory=Group)
    held: tuple[range, ...] = ()  # by rank: the targets whose hidden states its tokens give
    scored: tuple[range, ...] = ()  # by rank: those for which it runs the head

    @staticmethod
    def of(target_rows: np.ndarray, tokens: int, cp: Group) -> "TargetShare":
        """Returns the shares of `target_rows`, which are rising rows of a pack of `tokens` tokens."""
        bounds = np.searchsorted(target_rows, np.arange(cp.size + 1) * (tokens // cp.size)).tolist()
        held = tuple(range(start, stop) for start, stop in pairwise(bounds))
        return TargetShare(cp, held, scored=tuple(split_evenly(len(target_rows), cp.size)))

    @property
    def is_split(self) -> bool:
        return self.cp.size > 1

    @property
    def rows(self) -> slice:
        """Returns the slice that takes this rank's share from any `[targets, ...]`."""
        if not self.is_split:
            return slice(None)
        local = self.scored[self.cp.index]
        return slice(local.start, local.stop)

    def _move(self, values: Tensor, before: tuple[range, ...], after: tuple[range, ...]) -> Tensor:
        if not self.is_split or not self.scored[0]:  # the first share is empty only if all are
            return values
        send_counts = [_overlap(before[self.cp.index], share) for share in after]
        receive_counts = [_overlap(share, after[self.cp.index]) for share in before]
        return all_to_all(values, send_counts, receive_counts, self.cp)

    def to_head(self, values: Tensor) -> Tensor:
        """Sends each target's row from the rank that has its token to the rank that scores it."""
        return self._move(values, self.held, self.scored)

    def from_head(self, values: Tensor) -> Tensor:
        return self._move(values, self.scored, self.held)

    def gather(self, values: Tensor) -> Tensor:
        """Gathers the rows of all ranks' shares into `[targets, ...]`, on every rank."""
        if not self.is_split or not self.scored[0]:
            return values
        copies = values.repeat(self.cp.size, *[1] * (values.ndim - 1))
        return all_to_all(copies, [len(values)] * self.cp.size, [len(share) for share in self.scored], self.cp)


@dataclass(frozen=True)
class MicroBatch:
    """Holds samples laid end to end. Only the first pipeline stage has the ids, and only the last the targets.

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
        """Returns the number of tokens on this context-parallel rank."""
        return len(self.pack.local_rows)


def to_mesh_device(array: np.ndarray, mesh: Mesh, dtype: torch.dtype = torch.long) -> Tensor:
    """Returns the array as a tensor on this rank's device."""
    return to_device(torch.from_numpy(array).to(dtype), mesh.device)


def concatenate_ints(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenates any number of arrays. An expert-parallel rank may have a micro-batch without samples."""
    return np.concatenate([np.empty(0, np.int64), *arrays])


def image_coordinates(length: int, images: Sequence[Image]) -> np.ndarray:
    """Returns `[3, length]`: each token's time, row and column, for M-RoPE (Wang et al., 2024, arXiv:2409.12191).

    After an image, text resumes from the largest of the image's coordinates.
    """
    coordinates = np.tile(np.arange(length), (3, 1))
    for image in images:
        image_tokens = image.stop - image.start
        rows, columns = np.divmod(np.arange(image_tokens), image.width)
        offsets = np.stack([np.zeros_like(rows), rows, columns])
        coordinates[:, image.start : image.stop] = coordinates[0, image.start] + offsets
        coordinates[:, image.stop :] -= image_tokens - max(image.height, image.width)
    return coordinates


def _pack_images(in_pack: list[Image], rows: range, mesh: Mesh, read_pixels: Callable[[Image], Tensor]) -> PackImages:
    """Reads the images that reach into `rows`. Tensor-parallel ranks take turns at them, largest first."""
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
    covered = concatenate_ints(np.arange(max(image.start, 0), min(image.stop, len(rows))) for image in images)
    return PackImages(to_mesh_device(covered, mesh), local_images, pixels)


def pack_documents(
    lengths: list[int],
    mesh: Mesh,
    images: Sequence[Sequence[Image]] = (),
    read_pixels: Callable[[Image], Tensor] | None = None,
    is_split: bool = False,
) -> Pack:
    """Returns the pack of documents with these `lengths` and `images`. Only the first stage opens the images.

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
    pack = Pack(
        lengths, to_mesh_device(positions, mesh), to_mesh_device(cu_seqlens, mesh, torch.int32), cp=cp, cp_filler=filler
    )
    if not any(images):
        return pack

    images = [*images, *[()] * (len(lengths) - len(images))]  # the filler has none
    coordinates = [image_coordinates(length, in_document) for length, in_document in zip(lengths, images, strict=True)]
    pack.coordinates = to_mesh_device(np.concatenate(coordinates, 1), mesh)
    if mesh.pp.index == 0:
        assert read_pixels is not None
        in_pack = [
            replace(image, start=image.start + int(document_start))
            for in_document, document_start in zip(images, cu_seqlens[:-1], strict=True)
            for image in in_document
        ]
        pack.images = _pack_images(in_pack, pack.local_rows, mesh, read_pixels)
    return pack


def pack_ids(documents: list[np.ndarray], pack: Pack, mesh: Mesh) -> Tensor:
    """Returns this rank's ids, `[local tokens]`, with 0 for the pack's filler."""
    ids = concatenate_ints(documents)
    ids = np.pad(ids, (0, sum(pack.lengths) - len(ids)))
    rows = pack.local_rows
    return to_mesh_device(ids[rows.start : rows.stop], mesh)
