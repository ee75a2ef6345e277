"""The views that a forward pass has of the sampler's KV cache."""

from dataclasses import dataclass

from torch import Tensor

from stillhouse.kernels.decode.attention_torch import DecodeRows

# By layer. Attention keeps keys and values by page, one for each token. A recurrent layer keeps its state by slot, one
# for each sequence.
States = dict[int, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Prefill:
    """Serves a pass over packed prompts, which only writes to the cache. The pack's filler has no place there."""

    states: States
    pages: Tensor  # [tokens]: where each token's key and value go
    slots: Tensor  # [documents]: where each prompt's recurrent state goes

    def store(self, layer: int, *by_token: Tensor) -> None:
        """Stores k and v, each `[tokens, KV heads, head_dim]`, or whatever else the layer keeps of each token."""
        real_tokens = len(self.pages)
        for cached, new in zip(self.states[layer], by_token, strict=True):
            cached.index_copy_(0, self.pages, new[:real_tokens])


@dataclass(frozen=True)
class Decode:
    """Serves a pass over one new token of each row. Each mixer's decode kernel adds that token to its state."""

    states: States
    rows: DecodeRows
