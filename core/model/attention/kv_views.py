"""The views that a forward pass has of the sampler's KV cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.decode.attention_torch import DecodeRows

# By layer. Attention keeps keys and values by page, one for each token. A recurrent layer keeps its state by slot, one
# for each sequence.
States = dict[int, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Prefill:
    """Serves a pass over packed prompts, which writes them to the cache. The pack's filler has no place there."""

    states: States
    pages: Tensor  # [tokens]: where each token's key and value go
    slots: Tensor  # [prompts]: where each one's recurrent state goes
    past_pages: Tensor  # [past]: those of the prefixes that earlier passes have written
    resumes_states: bool = False  # whether each prompt's slot has the recurrent state after its prefix

    def store(self, layer: int, *by_token: Tensor) -> tuple[Tensor, ...]:
        """Stores k and v, each `[tokens, KV heads, head_dim]`, or whatever else the layer keeps of each token.

        Returns the same, after the rows of the past.
        """
        real_tokens = len(self.pages)
        pairs = list(zip(self.states[layer], by_token, strict=True))
        for cached, new in pairs:
            cached.index_copy_(0, self.pages, new[:real_tokens])
        if not len(self.past_pages):
            return by_token
        return tuple(torch.cat([cached[self.past_pages], new]) for cached, new in pairs)

    def earlier_states(self, state: Tensor, chains: int) -> Tensor:
        """Returns `[chains, ...]`: each prompt's row of a recurrent `state`, and then any row for the pack's filler."""
        return state[F.pad(self.slots, (0, chains - len(self.slots)))]  # the filler reads slot 0, which is for padding


@dataclass(frozen=True)
class Decode:
    """Serves a pass over one new token of each row. Each mixer's decode kernel adds that token to its state."""

    states: States
    rows: DecodeRows
