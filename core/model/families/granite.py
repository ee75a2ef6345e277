"""Granite 3, and Granite 4 where it has no Mamba layers."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import ExpertsSpec, MLPSpec, ModelSpec, Rope
from stillhouse.core.model.weight_names import WeightNames

GRANITE4_NAMES = WeightNames(
    mlp_gate="shared_mlp.input_linear",
    mlp_up="shared_mlp.input_linear",
    mlp_down="shared_mlp.output_linear",
    moe="",
    router="block_sparse_moe.router.layer",
    stacks=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    shared_expert="shared_mlp",
    renames=(
        (r"\.block_sparse_moe\.input_linear\.weight", ".block_sparse_moe.experts.gate_up_proj"),
        (r"\.block_sparse_moe\.output_linear\.weight", ".block_sparse_moe.experts.down_proj"),
        (r"\.router\.layer\b", ".router"),
    ),
)


def _read_granite(config: Any, rope: Rope | None, feed_forward: MLPSpec | ExpertsSpec, names: WeightNames) -> ModelSpec:
    """Returns Llama with constant multipliers on the embedding, the scores, each block and the logits."""
    norm = common.read_norm(config)
    attention = common.read_attention(
        config, rope, bias=config.attention_bias, scale=float(config.attention_multiplier)
    )
    layer = replace(common.pre_norm_layer(attention, feed_forward, norm), block_scale=config.residual_multiplier)
    decoder = common.read_decoder(config, [layer] * config.num_hidden_layers, norm, names)
    return replace(decoder, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def read_granite(config: Any) -> ModelSpec:
    mlp = common.read_mlp(config, bias=config.mlp_bias)
    return _read_granite(config, common.read_rope(config), mlp, common.DECODER_NAMES)


def read_granite4(config: Any) -> ModelSpec:
    """Reads Granite 4: one matrix for gate and up, perhaps no rope, and perhaps experts beside that MLP."""
    common.read_layer_types(config, "full_attention", "attention")  # the second is the makers' name
    rope = common.read_rope(config) if config.position_embedding_type == "rope" else None
    feed_forward: MLPSpec | ExpertsSpec
    feed_forward = MLPSpec(width=config.shared_intermediate_size, activation=common.read_activation(config))
    if config.num_local_experts:
        feed_forward = common.read_experts(
            config,
            count=config.num_local_experts,
            width=config.intermediate_size,
            normalized=True,  # which equals a softmax over the chosen logits alone
            storage="stacked",
            shared_width=config.shared_intermediate_size,
            shared_gated=False,
        )
    return _read_granite(config, rope, feed_forward, GRANITE4_NAMES)
