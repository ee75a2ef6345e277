"""DeepSeek-V3, and GLM-4.5 and GLM-4.7-Flash, which have its experts."""

import math
from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import ExpertsSpec, LatentSpec, MLPSpec, ModelSpec, RouterSpec
from stillhouse.core.model.weight_names import WeightNames

NAMES = WeightNames(shared_expert="shared_experts")
LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps says


def _read_router(config: Any) -> RouterSpec:
    # transformers ignores these two, but the makers' own code does not.
    common.require(config, "scoring_func", "sigmoid")
    common.require(config, "topk_method", "noaux_tc")
    count = config.n_routed_experts
    groups = config.n_group
    if not groups or count % groups or count < 2 * groups:
        raise common.Unsupported("n_group", groups, f"equal groups of two or more of the {count} experts")
    fewest_groups = math.ceil(config.num_experts_per_tok / (count // groups))
    if not fewest_groups <= (config.topk_group or 0) <= groups:
        raise common.Unsupported("topk_group", config.topk_group, f"{fewest_groups} to {groups}")
    return RouterSpec(
        scoring="sigmoid",
        selection_bias=True,
        groups=groups,
        groups_per_token=config.topk_group,
        scale=config.routed_scaling_factor,
    )


def _read_feed_forwards(config: Any, are_dense: list[bool]) -> list[MLPSpec | ExpertsSpec]:
    experts = ExpertsSpec(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        activation=common.read_activation(config),
        normalized=bool(config.norm_topk_prob),
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
        shared_gated=False,
    )
    experts = replace(experts, router=_read_router(config))
    mlp = common.read_mlp(config)
    return [mlp if is_dense else experts for is_dense in are_dense]


def _first_are_dense(config: Any) -> list[bool]:
    common.require(config, "moe_layer_freq", 1)
    return [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]


def _yarn_scale(rope: dict[str, Any]) -> float:
    """Returns YaRN's factor on all of q · k. It is separate from the factor on the features that rope turns."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2


def _read_with_latent_attention(config: Any, are_dense: list[bool]) -> ModelSpec:
    common.require(config, "num_key_value_heads", config.num_attention_heads)
    common.require(config, "head_dim", config.qk_rope_head_dim)  # transformers makes its rope for this many features
    norm = common.read_norm(config)
    head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    latent = LatentSpec(
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=bool(config.rope_interleave),
        norm_eps=LATENT_NORM_EPS,
    )
    attention = common.read_attention(config, common.read_rope(config), bias=config.attention_bias, latent=latent)
    attention = replace(attention, head_dim=head_dim, scale=head_dim**-0.5 * _yarn_scale(config.rope_parameters))
    layers = [common.pre_norm_layer(attention, each, norm) for each in _read_feed_forwards(config, are_dense)]
    return common.read_decoder(config, layers, norm, NAMES)


def read_deepseek_v3(config: Any) -> ModelSpec:
    """Reads DeepSeek-V3 and R1: latent attention, and after a few dense layers, experts under a sigmoid router."""
    return _read_with_latent_attention(config, _first_are_dense(config))


def read_glm4_moe_lite(config: Any) -> ModelSpec:
    """Reads GLM-4.7-Flash: DeepSeek-V3, with a list that says which layers are dense."""
    return _read_with_latent_attention(config, [kind != "sparse" for kind in config.mlp_layer_types])


def read_glm4_moe(config: Any) -> ModelSpec:
    """Reads GLM-4.5 and its successors: DeepSeek-V3's experts, and a rope over only a part of each head."""
    norm = common.read_norm(config)
    rope = common.read_rope(config, may_be_partial=True)
    qk_norm = norm if config.use_qk_norm else None
    attention = common.read_attention(config, rope, qkv_bias=config.attention_bias, qk_norm=qk_norm)
    feed_forwards = _read_feed_forwards(config, _first_are_dense(config))
    layers = [common.pre_norm_layer(attention, feed_forward, norm) for feed_forward in feed_forwards]
    return common.read_decoder(config, layers, norm, NAMES)
