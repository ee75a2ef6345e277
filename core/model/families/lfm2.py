"""LFM2, dense and with experts: most layers mix tokens by a gated short convolution, and the others by attention."""

from collections.abc import Sequence
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import ExpertsSpec, MLPSpec, ModelSpec, NormSpec, RouterSpec, ShortConvSpec
from stillhouse.core.model.weight_names import WeightNames

NAMES = WeightNames(
    final_norm="model.embedding_norm",
    mixer_pre_norm="operator_norm",
    feed_forward_pre_norm="ffn_norm",
    q_norm="self_attn.q_layernorm",
    k_norm="self_attn.k_layernorm",
    attention_out="self_attn.out_proj",
    mlp_gate="feed_forward.w1",
    mlp_up="feed_forward.w3",
    mlp_down="feed_forward.w2",
    moe="feed_forward",
    selection_bias="expert_bias",
    expert=("w1", "w3", "w2"),
)


def _read_lfm2(config: Any, feed_forwards: Sequence[MLPSpec | ExpertsSpec]) -> ModelSpec:
    norm = NormSpec("rms", config.norm_eps)
    attention = common.read_attention(config, common.read_rope(config), qk_norm=norm)
    conv = ShortConvSpec(width=config.hidden_size, taps=config.conv_L_cache, bias=config.conv_bias)
    layer_types = common.read_layer_types(config, "conv", "full_attention")
    layers = [
        common.pre_norm_layer(conv if layer_type == "conv" else attention, feed_forward, norm)
        for layer_type, feed_forward in zip(layer_types, feed_forwards, strict=True)
    ]
    return common.read_decoder(config, layers, norm, NAMES)


def _mlp_width(config: Any) -> int:
    """Returns the MLP's width, which the config may state as that of an MLP without a gate."""
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width = 2 * config.intermediate_size // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    width = int(config.block_ffn_dim_multiplier * width)
    return width + -width % config.block_multiple_of


def read_lfm2(config: Any) -> ModelSpec:
    return _read_lfm2(config, [MLPSpec(width=_mlp_width(config), activation="silu")] * config.num_hidden_layers)


def read_lfm2_moe(config: Any) -> ModelSpec:
    """Reads LFM2's mixtures of experts, which follow a few dense layers and have a sigmoid router."""
    mlp = MLPSpec(width=config.intermediate_size, activation="silu")
    router = RouterSpec(
        scoring="sigmoid", selection_bias=config.use_expert_bias, sum_eps=1e-6, scale=config.routed_scaling_factor
    )
    experts = ExpertsSpec(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        activation="silu",
        normalized=config.norm_topk_prob,
        router=router,
    )
    layers = range(config.num_hidden_layers)
    return _read_lfm2(config, [mlp if index < config.num_dense_layers else experts for index in layers])
