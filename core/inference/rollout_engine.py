"""What samples a run's answers: the interface, and the engine that runs in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.model.batch import Image, image_coordinates
from stillhouse.kernels.decode.draw_torch import SamplingParams


class SampleId(NamedTuple):
    request: int  # its index
    number: int  # among that request's samples


@dataclass(frozen=True)
class Sampling:
    """The settings that all requests of one call share."""

    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    adapters: bool = True  # False: LoRA is switched off
    read_pixels: Callable[[Image], torch.Tensor] | None = None
    # For streaming: it gets a sample's new tokens after each burst, on the ranks that decode that sample.
    on_tokens: Callable[[SampleId, Sequence[int]], None] | None = None


@dataclass(frozen=True)
class Request:
    """A prompt, and the samples that are wanted of it."""

    prompt: Sequence[int]
    max_new_tokens: int
    seeds: Sequence[tuple[int, ...]]  # one for each sample
    images: Sequence[Image] = ()

    @property
    def prefilled(self) -> int:
        """The tokens to prefill. The last is left to the first decode step, so a prefill need give no logits."""
        return len(self.prompt) - 1

    @cached_property
    def rope_lag(self) -> int:
        """How far RoPE's position is behind the token's index after the prompt, since an image's tokens share some."""
        last_rope_position = int(image_coordinates(len(self.prompt), self.images)[0, -1])
        return len(self.prompt) - 1 - last_rope_position


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)
    truncated: bool = False  # it reached `max_new_tokens` without a stop token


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
