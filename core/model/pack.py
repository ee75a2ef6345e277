"""What a forward pass knows about its tokens, besides their values."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from stillhouse.core.model.cache import Decode, Prefill
from stillhouse.parallel.dropout import Mode


@dataclass(frozen=True)
class Image:
    """An image in a sample. Its tokens are a grid, row by row from `start`."""

    path: str
    digest: str  # of its content and its preprocessing
    height: int
    width: int
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


@dataclass(frozen=True)
class Pictures:
    """A pack's images. Tensor-parallel ranks share them out."""

    covered: Tensor  # the rows of the pack that any image takes
    own: list[Image]  # each `start` is a row of the pack
    pixels: Tensor | None  # [patches, values], of this rank's


@dataclass
class Routing:
    """Asks the routers for their losses. Each layer leaves its figures here, and a recompute only repeats them."""

    shares: Tensor  # [documents]: each one's share of the step's targets
    real_tokens: int  # filler follows
    balance_scale: float
    z_scale: float
    figures: dict[int, Tensor] = field(default_factory=dict)  # by layer: both losses, then each expert's tokens


@dataclass
class Pack:
    """Documents laid end to end. None attends to another."""

    lengths: list[int]
    positions: Tensor  # [tokens], from 0 in each document
    cumulative: Tensor  # [documents + 1], int32
    causal: bool = True
    coordinates: Tensor | None = None  # [tokens] or [axes, tokens]: rope's positions, where images make them differ
    pictures: Pictures | None = None
    mode: Mode = field(default_factory=Mode)
    routing: Routing | None = None
    cache: Prefill | Decode | None = None  # while sampling
    block_masks: dict[int | None, Any] = field(default_factory=dict)  # flex attention's, by window
