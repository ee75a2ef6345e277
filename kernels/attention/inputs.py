"""What attention over a pack takes, besides q, k and v."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class DocumentBounds(NamedTuple):
    """Describes documents that lie end to end, and do not attend to each other."""

    lengths: list[int]
    bounds: Tensor  # [tokens, 2] in int32: where each token's document starts, and where it stops
    causal: bool = True


@dataclass(frozen=True)
class ScoreSettings:
    """How q · k becomes attention weights."""

    scale: float
    window: int | None = None  # a token sees itself and the `window - 1` tokens before it
    softcap: float | None = None  # a scaled score s becomes `softcap * tanh(s / softcap)`
    dropout: float = 0.0
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax of that head, with no value
