from tests.support.families import DECODER, Case

YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
SIGMOID_ROUTER = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 7,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}

CASES = {
    "gpt_oss": Case(
        {
            **DECODER,
            "head_dim": 8,
            "sliding_window": 4,
            "rope_parameters": YARN | {"truncate": False},
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 13,
            "swiglu_limit": 1.0,  # which such small weights reach
        },
        refused=({"hidden_act": "gelu"}, {"num_experts_per_tok": 5}),
    ),
    "glm4_moe": Case(
        {**DECODER, **SIGMOID_ROUTER, "head_dim": 8, "attention_bias": True, "use_qk_norm": True},
        refused=({"n_group": 3}, {"topk_group": 2}),
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj"),
    ),
    "glm4_moe_lite": Case(
        {
            **DECODER,
            **SIGMOID_ROUTER,
            "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
            "num_attention_heads": 3,
            "q_lora_rank": 10,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 6,
            "qk_rope_head_dim": 4,
            "v_head_dim": 10,
        },
        lora_targets=("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
    ),
    "deepseek_v3": Case(
        {
            **DECODER,
            **SIGMOID_ROUTER,
            "n_group": 4,
            "topk_group": 2,
            "num_attention_heads": 3,
            "q_lora_rank": 10,
            "kv_lora_rank": 12,
            "qk_nope_head_dim": 6,
            "qk_rope_head_dim": 4,
            "v_head_dim": 7,
            "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.3},
        },
        variants=(
            {
                "q_lora_rank": None,
                "rope_interleave": False,
                "attention_bias": True,
                "v_head_dim": 12,
                "norm_topk_prob": False,
            },
        ),
        refused=(
            {"scoring_func": "softmax"},
            {"topk_method": "greedy"},
            {"moe_layer_freq": 2},
            {"num_key_value_heads": 1},
        ),
        lora_targets=("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
    ),
}
