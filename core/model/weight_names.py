"""What a family's checkpoints call each module. Loading, sharding, freezing, LoRA and export all go by these names."""

import re
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class LatentNames:
    """The modules of latent attention, relative to its layer."""

    query: str  # where queries have no latent
    query_down: str
    query_norm: str
    query_up: str
    kv_down: str  # gives the latent, and then the keys' rope features
    kv_norm: str
    kv_up: str  # gives each head's other key features, and then its value


@dataclass(frozen=True, kw_only=True)
class DeltaNetNames:
    """The modules of a gated delta rule mixer, relative to its layer."""

    qkv: str
    gate: str  # multiplies the output
    beta: str  # how strongly each token writes to the state
    step: str  # how far the state decays at each token
    conv: str
    out_norm: str
    out: str
    # These two name tensors, not modules: no `.weight` follows.
    log_rate: str
    step_bias: str


@dataclass(frozen=True, kw_only=True)
class LayerInputNames:
    """The modules of per-layer embeddings."""

    table: str
    projection: str
    projection_norm: str
    # Relative to a layer.
    gate: str
    out: str
    out_norm: str


class SideNormNames(NamedTuple):
    """The further norms of a layer that has an MLP beside its experts."""

    after_mlp: str
    before_experts: str
    after_experts: str


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Module names as Hugging Face checkpoints store them, without `.weight` or `.bias`.

    The layer specs decide which modules exist. The names of the others are never used.
    """

    body: str  # all but the head
    embedding: str  # of tokens, or of a vision encoder's patches
    positions: str | None = None  # a learned position embedding, if the model has one
    layers: str  # followed by a layer's index
    final_norm: str
    head: str
    layer_inputs: LayerInputNames | None = None

    # Relative to a layer.
    mixer_pre_norm: str
    mixer_post_norm: str
    feed_forward_pre_norm: str
    feed_forward_post_norm: str
    qkv: tuple[str, ...]  # three names, or one for a matrix that holds all three
    q_norm: str
    k_norm: str
    attention_out: str
    sinks: str = "self_attn.sinks"  # a tensor, not a module
    latent: LatentNames | None = None
    delta_net: DeltaNetNames | None = None
    mlp_gate: str
    mlp_up: str  # the same name as the gate's for a matrix that holds both, the gate first
    mlp_down: str
    moe: str  # a mixture of experts
    side_norms: SideNormNames | None = None
    output_scale: str = "layer_scalar"  # a tensor, not a module

    # Relative to `moe`. Expert number i is `experts.{i}`, as transformers has it for every family.
    router: str
    expert: tuple[str, str, str]  # the gate, up and down projections within one expert
    shared_expert: str
    shared_expert_gate: str

    input_major: bool = False  # projections are stored [in, out], not [out, in]
    renames: tuple[tuple[str, str], ...] = ()  # a regex in a stored name, and what transformers' modules have there
    # transformers' class for a multimodal checkpoint whose language model it also loads alone, under other names.
    class_with_two_namings: str | None = None

    def layer(self, index: int) -> str:
        return f"{self.layers}.{index}"

    def in_layer(self, index: int, module: str) -> str:
        return f"{self.layer(index)}.{module}"

    def module_name(self, stored: str) -> str:
        """Returns the name that transformers, and so PEFT, gives a stored module."""
        name = stored
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def prefixes(self, module: str) -> tuple[str, str]:
        """Returns how the names of a module's tensors begin, in the base model and in an adapter."""
        return f"{module}.", self.module_name(f"{module}.")

    def layer_of(self, name: str) -> int | None:
        """Returns the index of the layer that a tensor is in, or None outside the layers."""
        for prefix in self.prefixes(self.layers):
            if name.startswith(prefix):
                return int(name.removeprefix(prefix).partition(".")[0])
        return None


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to one of the experts that a router chooses from."""
    return ".experts." in name


def without_expert_index(name: str) -> str:
    """Returns the name that the same tensor of all of a layer's experts has in common."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)
