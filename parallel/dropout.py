"""Dropout whose masks follow from a seed and a name, so that recomputation or a backward pass draws them again.

A site is the name of one place where dropout applies. Ranks that hold the same activations give the same site, and so
draw the same mask. Ranks that hold different ones put their share into the name. Megatron's RNG tracker has this job.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.parallel.mesh import Mesh


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator


@dataclass(frozen=True)
class TokenShare:
    """Says which of a pack's equal parts a context-parallel rank has. It takes those rows of the whole pack's masks."""

    index: int = 0
    parts: int = 1
    filler: int = 0  # tokens at the pack's end that only make the parts equal. One process would not have them


WHOLE_PACK = TokenShare()


@dataclass(frozen=True)
class ForwardMode:
    """Says whether one forward pass has dropout and adapters."""

    seed: tuple[int, ...] | None = None  # of all its dropout masks. None: no dropout
    adapters: bool = True  # False: LoRA is switched off, which leaves the base model
    share: TokenShare = WHOLE_PACK

    def seed_at(self, site: str) -> int:
        digest = hashlib.sha256(f"{self.seed} {site}".encode()).digest()
        return int.from_bytes(digest[:7])

    @contextmanager
    def seeding(self, device: torch.device, site: str) -> Iterator[None]:
        """Seeds the device's own generator for a while. Fused kernels draw their masks from that one."""
        generator = _default_generator(device)
        state_before = generator.get_state()
        generator.manual_seed(self.seed_at(site))
        try:
            yield
        finally:
            generator.set_state(state_before)

    def drop(self, x: Tensor, rate: float, site: str) -> Tensor:
        """Applies dropout to `[tokens, features]`. Calls that give the same `site` draw the same mask, on any rank."""
        if self.seed is None or not rate:
            return x
        generator = torch.Generator(x.device).manual_seed(self.seed_at(site))
        share = self.share
        kept = torch.empty(share.parts * len(x), *x.shape[1:], dtype=torch.bool, device=x.device)
        drawn_rows = len(kept) - share.filler
        kept[:drawn_rows].bernoulli_(1 - rate, generator=generator)
        if share.parts > 1:
            kept[drawn_rows:] = True
            kept = kept.chunk(share.parts)[share.index].clone()  # a view would keep all of it until backward
        return x * kept / (1 - rate)


def stream_site(name: str, mesh: Mesh) -> str:
    """Returns the site of a dropout on the residual stream. Ranks that hold the same tokens get the same site."""
    return f"{name} {mesh.tp.index if mesh.sequence_parallel else 0}"
