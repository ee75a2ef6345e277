"""`RolloutEngine`: the interface of all that samples tokens, with its requests and results."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.model.batch import Image, image_coordinates
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class Sampling:
    """Holds the settings that all requests of one call share."""

    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    mode: ForwardMode = field(default_factory=ForwardMode)  # it says whether LoRA is switched on
    read_pixels: Callable[[Image], torch.Tensor] | None = None
    # This gets a sample's new tokens as they come, on the ranks that decode it or talk to the server.
    on_tokens: Callable[[Sequence[int]], None] = lambda ids: None


@dataclass(frozen=True)
class Request:
    """Asks for samples of one prompt."""

    prompt: Sequence[int]
    max_new_tokens: int
    seeds: Sequence[tuple[int, ...]]  # one for each sample
    images: Sequence[Image] = ()
    kept: int = 0  # in an episode: how many of the prompt's tokens the last turn's prompt and completion began with

    @property
    def prefilled(self) -> int:
        """How many tokens are prefilled. The last is left to the first decode step, so a prefill needs no logits."""
        return len(self.prompt) - 1

    @cached_property
    def rope_lag(self) -> int:
        """How far RoPE's position is behind the token's index after the prompt, since an image's tokens share some."""
        last_rope_position = int(image_coordinates(len(self.prompt), self.images)[0, -1])
        return len(self.prompt) - 1 - last_rope_position


@dataclass
class Completion:
    """Holds the tokens that were sampled after a prompt."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)
    truncated: bool = False  # it reached `max_new_tokens` without a stop token


class Generations(NamedTuple):
    completions: list[list[Completion]]  # by request, then by seed
    decode_steps: int  # over all ranks
    local_prompts: range | None = None  # for episodes: the prompts whose environments are on this rank


# Takes an episode's index and its last turn. The result is the next turn's request, with one seed, or None at the end.
NextTurn = Callable[[int, Completion], Future[Request | None]]


class RolloutEngine(Protocol):
    """Samples completions. Every rank must make each call and, but for `play`, with the same arguments."""

    @property
    def mesh(self) -> Mesh: ...

    def update_weights(self, weights: Tensors) -> None:
        """Loads the weights that later samples come from. They have their Hugging Face names."""

    def generate(self, requests: Sequence[Request], settings: Sampling) -> Generations:
        """Returns the sampled ids and their log-probabilities. Every rank gets them all."""

    def local_prompts(self, count: int) -> range:
        """Returns the prompts for whose episodes this rank runs the tools. One rank does that for each."""

    def play(self, first_turns: Sequence[Request], next_turn: NextTurn, longest: int, settings: Sampling) -> int:
        """Samples this rank's episodes to their ends, and returns the number of decode steps of all ranks.

        No prompt with its completion may have more than `longest` tokens.
        """

    def release(self) -> None:
        """Frees what it keeps between calls. It must be called before the process groups are destroyed."""
