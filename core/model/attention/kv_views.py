"""The views that a forward pass has of the sampler's KV cache."""

from dataclasses import dataclass

from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode.attention_torch import DecodeRows

# By layer. Attention keeps keys and values by page, one for each token. A recurrent layer keeps its state by slot, one
# for each sequence.
States = dict[int, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Prefill:
    """A pass over packed prompts, which only writes to the cache. Filler at the end of the pack has no place there."""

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
    """A pass over one new token of each row."""

    states: States
    rows: DecodeRows

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Adds k and v to the cache, and attends over all that each row has there. q is `[rows, heads, head_dim]`."""
        keys, values = self.states[layer]
        kernel = select_twin("decode.attention", "auto", q.device)
        return kernel.attend(q, k, v, keys, values, self.rows, scale, window, softcap, sinks)

    def attend_latent(self, layer: int, q: Tensor, latent: Tensor, value_dim: int, scale: float) -> Tensor:
        """Does the same for latent attention, where all heads read one vector per token: `latent`, `[rows, width]`."""
        (latents,) = self.states[layer]
        kernel = select_twin("decode.attention", "auto", q.device)
        return kernel.attend_latent(q, latent, latents, self.rows, value_dim, scale)
