"""The inputs of a forward pass.

A `MicroBatch` holds samples, with their ids and targets. Its `Pack` lays their distinct tokens end to end, and a
`ForwardContext` adds what all layers of one pass share. Activations are `[tokens, features]`, with no batch axis.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.observer import NO_OBSERVER, Observer
from stillhouse.core.model.spec import Rope
from stillhouse.core.model.tree import Tree
from stillhouse.core.utils.device import to_device
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.layer.ops import Kernels
from stillhouse.parallel.collectives import all_to_all, enter_tensor_parallel_region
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

    # Each of this rank's tokens counts once for each sample that has it. Those pairs are in the order of the tokens.
    pair_samples: Tensor  # [pairs]
    pair_rows: Tensor  # [pairs]
    first_pairs: Tensor  # [local tokens]: where each token's pairs begin. Filler has none
    lengths: Tensor  # [samples]
    shares: Tensor  # [samples]: each one's share of the step's targets
    balance_scale: float  # what each layer's balance loss is multiplied by, for backward
    z_scale: float  # the same for its z-loss
    # By layer, [2 + experts]: the balance loss, the z-loss, and how many tokens each expert got.
    metrics: dict[int, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(
        token_rows: Sequence[np.ndarray],
        shares: np.ndarray,
        local: range,
        mesh: Mesh,
        balance_scale: float,
        z_scale: float,
    ) -> "Routing":
        """Returns the routing of samples with these rows in the whole pack, on a rank that has the `local` ones."""
        lengths = [len(rows) for rows in token_rows]
        rows = concatenate_ints(token_rows) - local.start
        samples = np.arange(len(lengths)).repeat(lengths)
        pairs = np.flatnonzero((rows >= 0) & (rows < len(local)))
        pairs = pairs[rows[pairs].argsort(kind="stable")]
        return Routing(
            pair_samples=to_mesh_device(samples[pairs], mesh),
            pair_rows=to_mesh_device(rows[pairs], mesh),
            first_pairs=to_mesh_device(np.searchsorted(rows[pairs], np.arange(len(local))), mesh),
            # One more sample, of no weight, keeps the tables of an empty micro-batch from being empty.
            lengths=to_mesh_device(np.array([*lengths, 1]), mesh),
            shares=to_mesh_device(np.append(shares, 0), mesh, torch.float32),
            balance_scale=balance_scale,
            z_scale=z_scale,
        )


@dataclass(frozen=True)
class OutputRows:
    """Lists the tokens whose last hidden states are read. The last layer skips the others, but for their keys."""

    rows: Tensor  # [outputs]: among this context-parallel rank's tokens. Tensor-parallel ranks can share them evenly
    query_counts: tuple[int, ...]  # by chain: how many of its last tokens cover all ranks' outputs
    query_rows: Tensor  # [queries]: those tokens, in the whole pack
    mesh: Mesh

    def of_stream(self, x: Tensor) -> Tensor:
        """Returns this rank's outputs, from its part of the residual stream."""
        mesh = self.mesh
        if not mesh.sequence_parallel:
            return x.index_select(0, self.rows)
        # The outputs are shared out anew, since the rank with a long prompt would have none.
        return enter_tensor_parallel_region(x, mesh).index_select(0, self.rows.chunk(mesh.tp.size)[mesh.tp.index])


@dataclass
class Pack(Documents):
    """Describes documents that lie end to end, and how a pass treats them.

    They do not attend to each other, unless the pack `has_prefixes`. They are then the chains of its `tree`, and only
    `attention/branches.py` may hand them to a kernel. A pack covers all the tokens, also under context parallelism,
    where a rank's activations have only `local_rows`.
    """

    tree: Tree | None = None  # None in a decode step
    whole_lengths: list[int] | None = None  # of the tree's sequences, with any ends that are not computed
    outputs: OutputRows | None = None  # None: the pass returns every token's hidden state
    coordinates: Tensor | None = None  # [tokens] or [axes, tokens]: rope's positions, where images make them differ
    images: PackImages | None = None
    mode: ForwardMode = field(default_factory=ForwardMode)  # whether dropout and the adapters are on
    routing: Routing | None = None  # while training a model with experts
    cache: Prefill | Decode | None = None  # while sampling
    observer: Observer = NO_OBSERVER  # sees the activations
    cp: Group = field(default_factory=Group)  # the ranks that hold equal shares of the tokens. Not while sampling
    cp_filler: int = 0  # the tokens that were added only to make those shares equal

    @property
    def has_prefixes(self) -> bool:
        return self.tree is not None and self.tree.has_prefixes

    @property
    def longest(self) -> int:
        return max(self.whole_lengths or self.lengths)

    def whole_lengths_by_token(self) -> np.ndarray:
        """Returns `[tokens]`: the length of the sequence that added each."""
        added = [len(span) for span in self.tree.spans] if self.tree else self.lengths
        return np.repeat(self.whole_lengths or self.lengths, added)

    @property
    def local_rows(self) -> range:
        return self.cp.share(sum(self.lengths))

    def local(self, by_token: Tensor) -> Tensor:
        """Returns this context-parallel rank's rows of `[tokens, ...]`, as a view."""
        return by_token if self.cp.size == 1 else by_token.chunk(self.cp.size)[self.cp.index]


Attend = Callable[[Tensor, Tensor, Tensor, Documents, ScoreSettings], Tensor]


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """Holds what all layers of one forward pass share."""

    pack: Pack
    rope_tables: Mapping[Rope, Tensor]  # [tokens, 2, pairs] for each distinct rope of the layers
    attend: Attend
    saved_tensors: SavedTensors
    kernels: Kernels
    outputs: OutputRows | None = None  # the pack's, in the last layer alone

    def output_rows_of(self, x: Tensor) -> Tensor:
        """Returns the rows of `[local tokens, ...]` that this layer goes on with after its mixer."""
        return x if self.outputs is None else self.outputs.of_stream(x)


@dataclass(frozen=True)
class TargetShare:
    """Spreads a micro-batch's targets evenly over the context-parallel ranks, which each run the head on a share.

    Without it the last rank could have all targets, since they follow a long prompt. Targets are numbered sample by
    sample. The default is for a pack that is not split.
    """

    cp: Group = field(default_factory=Group)
    scored: tuple[range, ...] = ()  # by rank: the targets for which it runs the head
    sent: Sequence[int] = ()  # by rank: how many of the targets that this rank's tokens predict it scores
    received: Sequence[int] = ()  # by rank: how many of the targets that this rank scores its tokens predict
    arrival: Tensor | None = None  # [scored targets]: which of them each arriving row is

    @staticmethod
    def of(holders: np.ndarray, mesh: Mesh) -> "TargetShare":
        """Returns the shares. `holders` `[targets]` are the ranks whose tokens predict them."""
        cp = mesh.cp
        if cp.size == 1:
            return TargetShare()
        scored = tuple(split_evenly(len(holders), cp.size))
        by_scorer = [holders[share.start : share.stop] for share in scored]
        sent = [int(np.count_nonzero(of_share == cp.index)) for of_share in by_scorer]
        received = np.bincount(by_scorer[cp.index], minlength=cp.size).tolist()
        return TargetShare(cp, scored, sent, received, to_mesh_device(by_scorer[cp.index].argsort(kind="stable"), mesh))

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

    def to_head(self, values: Tensor) -> Tensor:
        """Sends each target's row from the rank that has its token to the rank that scores it."""
        if self.arrival is None or not self.scored[0]:  # the first share is empty only if all are
            return values
        arrived = all_to_all(values, list(self.sent), list(self.received), self.cp)
        return torch.empty_like(arrived).index_copy_(0, self.arrival, arrived)

    def from_head(self, values: Tensor) -> Tensor:
        if self.arrival is None or not self.scored[0]:
            return values
        return all_to_all(values[self.arrival], list(self.received), list(self.sent), self.cp)

    def gather(self, values: Tensor) -> Tensor:
        """Gathers the rows of all ranks' shares into `[targets, ...]`, on every rank."""
        if not self.is_split or not self.scored[0]:
            return values
        copies = values.repeat(self.cp.size, *[1] * (values.ndim - 1))
        return all_to_all(copies, [len(values)] * self.cp.size, [len(share) for share in self.scored], self.cp)


@dataclass(frozen=True)
class MicroBatch:
    """Holds the samples of one pack. Only the first pipeline stage has the ids, and only the last the targets.

    Context-parallel ranks have the same micro-batch, but for `ids` and `target_rows`, which are of their own tokens.
    """

    samples: list[int]  # indices into the dataset
    pack: Pack
    ids: Tensor | None = None  # [tokens]
    target_rows: Tensor | None = None  # [targets]: the rows of the pass's result that predict them. Rows may repeat
    labels: Tensor | None = None  # [targets]
    target_counts: list[int] = field(default_factory=list)  # by sample
    step_indices: list[int] = field(default_factory=list)  # by sample: its place among all the step's samples
    target_share: TargetShare = field(default_factory=TargetShare)  # the targets for which this rank runs the head
    token_rows: list[np.ndarray] = field(default_factory=list)  # by sample: its computed tokens' rows in the whole pack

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
    spans: Sequence[range] | None = None,
    most_gathered: int = 0,
    cached: Collection[int] = (),
) -> Pack:
    """Returns the pack of sequences with these `lengths` and `images`. Only the first stage opens the images.

    With `is_split`, the context-parallel ranks share out the tokens. Without it, each may have a pack of its own.
    `Tree` describes the last three arguments. By default each sequence adds all its tokens. No span may cut an image.
    """
    cp = mesh.cp if is_split else Group()
    spans = [range(length) for length in lengths] if spans is None else spans
    sequence_shares = mesh.tp.size if mesh.sequence_parallel else 1
    # One-token sequences without targets fill an empty pack, and make the ranks' shares equal.
    real_tokens = sum(map(len, spans))
    tokens = max(real_tokens, 1)
    tokens += -tokens % sequence_shares
    cp_filler = -tokens % (sequence_shares * cp.size)
    filler = tokens + cp_filler - real_tokens
    lengths = lengths + [1] * filler
    spans = [*spans, *[range(1)] * filler]

    tree = Tree(spans, most_gathered, mesh.device, cached)
    positions = to_mesh_device(np.concatenate([np.arange(span.start, span.stop) for span in spans]), mesh)
    cu_seqlens = to_mesh_device(np.cumsum([0, *tree.lengths]), mesh, torch.int32)
    pack = Pack(tree.lengths, positions, cu_seqlens, tree=tree, whole_lengths=lengths, cp=cp, cp_filler=cp_filler)
    if not any(images):
        return pack

    sequences = list(zip(lengths, spans, [*images, *[()] * filler], tree.rows, strict=True))
    coordinates = [image_coordinates(length, own)[:, span.start : span.stop] for length, span, own, _ in sequences]
    pack.coordinates = to_mesh_device(np.concatenate(coordinates, 1), mesh)
    if mesh.pp.index == 0:
        assert read_pixels is not None
        in_pack = [
            replace(image, start=int(rows[image.start]))
            for _, span, own, rows in sequences
            for image in own
            if image.start in span
        ]
        pack.images = _pack_images(in_pack, pack.local_rows, mesh, read_pixels)
    return pack


def added_tokens(by_sequence: Sequence[np.ndarray], pack: Pack) -> np.ndarray:
    """Returns the values of the pack's tokens, without its filler, from those of each sequence's whole length."""
    assert pack.tree is not None
    pairs = zip(by_sequence, pack.tree.spans, strict=False)
    return concatenate_ints(values[span.start : span.stop] for values, span in pairs)


def pack_ids(sequences: Sequence[np.ndarray], pack: Pack, mesh: Mesh) -> Tensor:
    """Returns this rank's ids, `[local tokens]`, with 0 for the pack's filler."""
    ids = added_tokens(sequences, pack)
    ids = np.pad(ids, (0, sum(pack.lengths) - len(ids)))
    rows = pack.local_rows
    return to_mesh_device(ids[rows.start : rows.stop], mesh)


def narrow_last_layer(pack: Pack, read_rows: np.ndarray, mesh: Mesh) -> np.ndarray:
    """Makes a pass return only `read_rows` of the whole pack. Returns the local rows that it then has, which rise."""
    assert pack.tree is not None
    read_rows = np.unique(read_rows)
    local = pack.local_rows
    is_kept = np.zeros(len(local), bool)
    is_kept[read_rows[(read_rows >= local.start) & (read_rows < local.stop)] - local.start] = True
    # Other rows make the tensor-parallel ranks' shares equal, and leave none of them empty.
    count = int(is_kept.sum())
    shares = mesh.tp.size if mesh.sequence_parallel else 1
    is_kept[np.flatnonzero(~is_kept)[: -count % shares if count else shares]] = True
    rows = np.flatnonzero(is_kept)

    query_counts = pack.tree.query_counts(read_rows)
    query_rows = to_mesh_device(pack.tree.last_rows(query_counts), mesh)
    pack.outputs = OutputRows(to_mesh_device(rows, mesh), query_counts, query_rows, mesh)
    return rows
