"""Dropout whose masks follow from a seed and a name, so that recomputing or a backward pass draws them again."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mode:
    """How one forward pass runs."""

    seed: tuple[int, ...] | None = None  # None: no dropout
    adapters: bool = True

    def seed_at(self, site: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {site}".encode()).digest()[:7])

    @contextmanager
    def seeding(self, device: torch.device, site: str) -> Iterator[None]:
        """For fused kernels, which draw from the device's own generator."""
        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[torch.cuda.current_device()] if on_gpu else torch.default_generator
        before = generator.get_state()
        generator.manual_seed(self.seed_at(site))
        try:
            yield
        finally:
            generator.set_state(before)

    def drop(self, x: Tensor, rate: float, site: str) -> Tensor:
        """Ranks that give the same `site` draw the same mask."""
        if self.seed is None or not rate:
            return x
        generator = torch.Generator(x.device).manual_seed(self.seed_at(site))
        kept = torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - rate, generator=generator)
        return x * kept / (1 - rate)
