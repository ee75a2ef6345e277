"""A mixture of experts as data. It is one kind of feed-forward in a `LayerSpec`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# How checkpoints hold a layer's experts:
# - separate: a module for each expert and projection.
# - stacked: `gate_up_proj` is [experts, 2 * width, hidden], gates first, and `down_proj` is [experts, hidden, width].
# - interleaved: as stacked, but each matrix is [in, out], and gate and up features alternate.
ExpertStorage = Literal["separate", "stacked", "interleaved"]
SELECTION_BIAS = "e_score_correction_bias"  # the tensor's name, relative to its router


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """How a token's logits over the experts become its choice of them, and their weights."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    logit_bias: bool = False
    selection_bias: bool = False  # is added to the scores for choosing, but not for weighing. It has no gradient
    groups: int = 1  # of consecutive experts. A group's score is the sum of its two best
    groups_per_token: int = 1  # a token chooses within this many of its best groups
    scale: float = 1.0  # multiplies the weights
    expert_scales: bool = False  # each expert has a learned factor on its weight
    input_norm_eps: float | None = None  # if set, the input passes an RMSNorm, and is divided by sqrt(hidden)


@dataclass(frozen=True)
class ClampedGate:
    """`g * sigmoid(gain * g) * (u + 1)`, where g is the gate capped at `limit`, and u is up clamped to ±`limit`."""

    gain: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts, each a gated MLP. A router sends each token to a few of them."""

    count: int
    per_token: int
    width: int  # of one expert
    activation: str | ClampedGate  # a string is a key of `mlp.ACTIVATIONS`
    normalized: bool  # the weights of a token's chosen experts are rescaled to sum to one
    router: RouterSpec = RouterSpec()
    storage: ExpertStorage = "separate"
    published_input_major: bool = False  # the makers' stacks are [experts, in, out], and so an export's are
    bias: bool = False  # in each expert's projections
    shared_width: int = 0  # of one more expert, which sees every token. 0: there is none
    shared_gated: bool = True  # a sigmoid gate scales the shared expert's output

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count:
            raise ValueError(f"num_experts_per_tok must be 1 to {self.count}, not {self.per_token}")
        is_interleaved = self.storage == "interleaved"
        if isinstance(self.activation, ClampedGate) != is_interleaved or (self.bias and not is_interleaved):
            raise ValueError("interleaved experts need the clamped gate, and only they can have it, or biases")

    @property
    def active_width(self) -> int:
        """The features that one token goes through."""
        return self.per_token * self.width + self.shared_width


def has_selection_bias(mixtures: Iterable[ExpertsSpec]) -> bool:
    return any(mixture.router.selection_bias for mixture in mixtures)


def is_selection_bias(name: str) -> bool:
    """Such a tensor stays in fp32 everywhere: rounded to 16 bits, it would send tokens to other experts."""
    return name.endswith(f".{SELECTION_BIAS}")
