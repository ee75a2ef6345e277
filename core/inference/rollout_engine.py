"""What samples a run's answers: the interface, and the engine that runs in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.sampler import Completion, Request, Sampling, sample


class Generations(NamedTuple):
    completions: list[list[Completion]]  # by request, then by seed
    decode_steps: int  # over all ranks


class RolloutEngine(Protocol):
    """Every rank makes each call, with the same arguments."""

    def update_weights(self, weights: Tensors) -> None:
        """Later samples come from these weights, which are under their Hugging Face names."""

    def generate(self, requests: Sequence[Request], settings: Sampling) -> Generations:
        """Ids and their log-probabilities. Every rank gets them all."""

    def release(self) -> None:
        """Frees what it keeps between calls. It must be called before the process groups are destroyed."""


@dataclass(frozen=True)
class LocalEngine:
    """Stillhouse's own sampler. Where its model is the one that is being trained, it never needs `update_weights`."""

    decoder: Decoder

    def update_weights(self, weights: Tensors) -> None:
        load_weights(self.decoder.model, weights)

    def generate(self, requests: Sequence[Request], settings: Sampling) -> Generations:
        return Generations(*sample(self.decoder, requests, settings))

    def release(self) -> None:
        self.decoder.release()
