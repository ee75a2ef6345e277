"""What one forward pass sees of the sampler's KV cache."""

from dataclasses import dataclass

from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode.attention_torch import DecodeRows

# By layer. Attention keeps keys and values by page; a recurrent layer keeps its state by slot.
States = dict[int, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Prefill:
    """A pass over packed prompts, which only writes to the cache. Filler at the end of the pack has no place there."""

    states: States
    pages: Tensor  # [tokens]
    slots: Tensor  # [documents]

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        for cached, new in zip(self.states[layer], (k, v), strict=True):
            cached.index_copy_(0, self.pages, new[: len(self.pages)])


@dataclass(frozen=True)
class Decode:
    """A pass over one new token of each row."""

    states: States
    rows: DecodeRows

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        kernel = select_twin("decode.attention", "auto", q.device)
        return kernel.attend(q, k, v, *self.states[layer], self.rows, scale, window, softcap)
