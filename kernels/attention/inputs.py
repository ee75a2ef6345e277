"""What attention over a pack takes, besides q, k, v and the documents."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ScoreSettings:
    """Says how q · k becomes attention weights."""

    scale: float
    window: int | None = None  # a token sees itself and the `window - 1` tokens before it
    softcap: float | None = None  # a scaled score s becomes `softcap * tanh(s / softcap)`
    dropout: float = 0.0
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax of that head, with no value
