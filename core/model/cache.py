"""What one forward pass sees of the sampler's cache."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

States = dict[int, tuple[Tensor, ...]]  # by layer; each tensor's first dimension is the slot


@dataclass
class CacheView:
    """A prefill only writes. A decode step has one token for each of the first slots, and reads too."""

    states: States
    slots: Tensor  # [tokens]; filler at the end of a pack has none
    places: Tensor  # [tokens]: where in its slot each token goes
    span: int = 0  # how many places a decode step looks at
    owners: Tensor | None = None  # [documents]: in a prefill, each one's slot
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        for kept, new in zip(self.states[layer], (k, v), strict=True):  # [slots, heads, places, head_dim]
            kept[self.slots, :, self.places] = new[: len(self.slots)]

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self._masks:
            back = self.places[:, None] - torch.arange(self.span, device=like.device)
            hidden = (back < 0) | (back >= (window or self.span))
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None, None]
        return self._masks[window]

    def attend(self, layer: int, q: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        k, v = (kept[: len(q), :, : self.span] for kept in self.states[layer])
        # The query heads of one KV head stand where a sequence would, so that nothing is repeated.
        q, mask = q.unflatten(1, (k.shape[1], -1)), self._mask(window, q)
        if cap is None:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return (cap * torch.tanh((q @ k.mT).float() * (scale / cap)) + mask).softmax(-1).to(v.dtype) @ v
