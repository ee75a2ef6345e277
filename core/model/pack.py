"""What a forward pass knows about its tokens, besides their values."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.observer import NO_OBSERVER, Observer
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.groups import Group


@dataclass(frozen=True)
class Image:
    """An image in a sample. Its tokens are a grid, row by row from `start`."""

    path: str
    digest: str  # of its content and its preprocessing
    height: int  # in tokens
    width: int  # in tokens
    start: int = 0  # the position of its first token

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


@dataclass(frozen=True)
class Pictures:
    """The images among this rank's tokens. Each tensor-parallel rank encodes some of them.

    Rows count from the first of those tokens. An image that two context-parallel ranks share reaches beyond them.
    """

    covered: Tensor  # [image tokens]: the rows that the images of all tensor-parallel ranks take
    local_images: list[Image]  # the images that this rank encodes. Each `start` is a row
    pixels: Tensor | None  # [patches, values of a patch] of this rank's images, or None if it has none


@dataclass
class Routing:
    """Asks the routers for their losses. Each layer leaves its metrics here, and a recompute only rewrites them."""

    shares: Tensor  # [documents]: each one's share of the step's targets
    real_tokens: int  # the rest of the pack is filler
    balance_scale: float  # what each layer's balance loss is multiplied by, for backward
    z_scale: float  # the same for its z-loss
    # By layer, [2 + experts]: the balance loss, the z-loss, and how many tokens each expert got.
    metrics: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class Pack:
    """Documents laid end to end. None attends to another.

    It describes all the tokens, also under context parallelism, where a rank's activations have only `local_rows`.
    """

    lengths: list[int]  # of the documents
    positions: Tensor  # [tokens], from 0 in each document
    cu_seqlens: Tensor  # [documents + 1] in int32: where each document starts, and where the last one ends
    causal: bool = True
    coordinates: Tensor | None = None  # [tokens] or [axes, tokens]: rope's positions, where images make them differ
    pictures: Pictures | None = None
    mode: ForwardMode = field(default_factory=ForwardMode)  # whether dropout and the adapters are on
    routing: Routing | None = None  # while training a model with experts
    cache: Prefill | Decode | None = None  # while sampling
    observer: Observer = NO_OBSERVER  # sees the activations
    cp: Group = field(default_factory=Group)  # the ranks that hold equal shares of the tokens. Not while sampling
    cp_filler: int = 0  # the tokens that were added only to make those shares equal

    @cached_property
    def document_bounds(self) -> Tensor:
        """`[tokens, 2]` in int32: where each token's document starts, and where it stops."""
        by_document = self.cu_seqlens.unfold(0, 2, 1)
        return by_document.repeat_interleave(self.cu_seqlens.diff(), 0, output_size=len(self.positions))

    @property
    def local_rows(self) -> range:
        return self.cp.share(sum(self.lengths))

    def local(self, by_token: Tensor) -> Tensor:
        """This rank's rows of `[tokens, ...]`, as a view."""
        return by_token if self.cp.size == 1 else by_token.chunk(self.cp.size)[self.cp.index]
