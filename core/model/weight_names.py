"""What a family's checkpoints call each module. Loading, sharding, freezing, LoRA and export all go by these names."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LatentNames:
    """Names the modules of latent attention, relative to its layer. The defaults are DeepSeek's."""

    query: str = "self_attn.q_proj"  # where queries have no latent
    query_down: str = "self_attn.q_a_proj"
    query_norm: str = "self_attn.q_a_layernorm"
    query_up: str = "self_attn.q_b_proj"
    kv_down: str = "self_attn.kv_a_proj_with_mqa"  # gives the latent, and then the keys' rope features
    kv_norm: str = "self_attn.kv_a_layernorm"
    kv_up: str = "self_attn.kv_b_proj"  # gives each head's other key features, and then its value


@dataclass(frozen=True, kw_only=True)
class DeltaNetNames:
    """Names the modules of a gated delta rule mixer, relative to its layer. The defaults are Qwen3.5's.

    If `gate` has the name of `qkv`, and `step` that of `beta`, each of those two matrices has its rows key head by key
    head: a head's q, k, values and gates, and its betas and steps.
    """

    qkv: str = "linear_attn.in_proj_qkv"
    gate: str = "linear_attn.in_proj_z"  # multiplies the output
    beta: str = "linear_attn.in_proj_b"  # how strongly each token writes to the state
    step: str = "linear_attn.in_proj_a"  # how far the state decays at each token
    conv: str = "linear_attn.conv1d"
    out_norm: str = "linear_attn.norm"
    out: str = "linear_attn.out_proj"
    # These two name tensors, not modules: no `.weight` follows.
    log_rate: str = "linear_attn.A_log"
    step_bias: str = "linear_attn.dt_bias"

    @property
    def is_by_key_head(self) -> bool:
        return self.qkv == self.gate


@dataclass(frozen=True, kw_only=True)
class ShortConvNames:
    """Names the modules of a gated short convolution, relative to its layer. The defaults are LFM2's."""

    inputs: str = "conv.in_proj"  # gives b, then c, then x
    conv: str = "conv.conv"
    out: str = "conv.out_proj"


@dataclass(frozen=True, kw_only=True)
class LayerInputNames:
    """Names the modules of per-layer embeddings. The defaults are Gemma 4's."""

    table: str = "model.embed_tokens_per_layer"
    projection: str = "model.per_layer_model_projection"
    projection_norm: str = "model.per_layer_projection_norm"
    # Relative to a layer.
    gate: str = "per_layer_input_gate"
    out: str = "per_layer_projection"
    out_norm: str = "post_per_layer_input_norm"


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Names the modules as Hugging Face checkpoints do, without `.weight` or `.bias`. The defaults are Llama's.

    The layer specs decide which modules exist. The names of the others are never used.
    """

    body: str = "model"  # all but the head
    embedding: str = "model.embed_tokens"  # of tokens, or of a vision encoder's patches
    positions: str | None = None  # a learned position embedding, if the model has one
    layers: str = "model.layers"  # followed by a layer's index
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer_inputs: LayerInputNames = LayerInputNames()

    # Relative to a layer.
    mixer_pre_norm: str = "input_layernorm"
    # Families call whichever norm follows attention by this name. One that has both must rename the second.
    mixer_post_norm: str = "post_attention_layernorm"
    feed_forward_pre_norm: str = "post_attention_layernorm"
    feed_forward_post_norm: str = "post_feedforward_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    sinks: str = "self_attn.sinks"  # a tensor, not a module
    latent: LatentNames = LatentNames()
    delta_net: DeltaNetNames = DeltaNetNames()
    short_conv: ShortConvNames = ShortConvNames()
    mlp_gate: str = "mlp.gate_proj"
    mlp_up: str = "mlp.up_proj"  # the same name as the gate's for a matrix that holds both, the gate first
    mlp_down: str = "mlp.down_proj"
    moe: str = "mlp"  # a mixture of experts
    output_scale: str = "layer_scalar"  # a tensor, not a module
    # The further norms of a layer that has an MLP beside its experts.
    side_mlp_post_norm: str = "post_feedforward_layernorm_1"
    experts_pre_norm: str = "pre_feedforward_layernorm_2"
    experts_post_norm: str = "post_feedforward_layernorm_2"

    # Relative to `moe`. Expert number i is `experts.{i}`, as transformers has it for every family.
    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"  # a tensor, whose name has one of `SELECTION_BIAS_ENDINGS`
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # within one expert
    # The tensors that hold all experts at once: their gate and up projections, and their down projections.
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    shared_expert: str = "shared_expert"  # within it, the projections have the last names of the MLP's
    shared_expert_gate: str = "shared_expert_gate"

    input_major: bool = False  # projections are stored [in, out], not [out, in]
    renames: tuple[tuple[str, str], ...] = ()  # a regex in a stored name, and what transformers' modules have there
    # transformers' class for a multimodal checkpoint whose language model it also loads alone, under other names.
    class_with_two_namings: str | None = None

    def layer(self, index: int) -> str:
        return f"{self.layers}.{index}"

    def in_layer(self, index: int, module: str) -> str:
        return f"{self.layer(index)}.{module}"

    def in_moe(self, index: int, name: str) -> str:
        return self.in_layer(index, f"{self.moe}.{name}" if self.moe else name)

    def stacks_of(self, index: int) -> tuple[str, str]:
        gate_up, down = self.stacks
        return self.in_moe(index, gate_up), self.in_moe(index, down)

    def is_stack(self, name: str) -> bool:
        return name.endswith(tuple(f".{stack}" for stack in self.stacks))

    def is_expert(self, name: str) -> bool:
        """Returns whether a tensor belongs to the experts that a router chooses from, or to their adapters."""
        return ".experts." in name or self.is_stack(name)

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


def without_expert_index(name: str) -> str:
    """Returns the name that the same tensor of all of a layer's experts has in common."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)
