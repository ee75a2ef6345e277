from tests.support.families import DECODER, Case

GEMMA = {**DECODER, "head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 12}
GEMMA3 = {
    **GEMMA,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
GEMMA4 = {
    **DECODER,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 5.0,
}
# Like E2B. In a pipeline of four chunks, the first layers' keys and values pass through a stage and come back.
SMALL_GEMMA4 = {
    **GEMMA4,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 15,
    "vocab_size_per_layer_input": 61,
}
# Gemma 4 does not scale its scores. With norm weights near 1, attention is so sharp that it magnifies rounding.
KEY_NORMS = ("k_norm.weight",)
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 13}

CASES = {
    "gemma2": Case(
        {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        variants=({"attn_logit_softcapping": None, "final_logit_softcapping": None},),
        refused=({"use_bidirectional_attention": True},),
    ),
    "gemma3_text": Case(
        GEMMA3,
        variants=({"final_logit_softcapping": 5.0, "attention_bias": True, "tie_word_embeddings": False},),
        refused=({"use_bidirectional_attention": True}, {"attn_logit_softcapping": 50.0}),
    ),
    "gemma3": Case(
        GEMMA3,
        outer={"vision_config": {**TOWER, "image_size": 4}, "mm_tokens_per_image": 4},
        refused=({"final_logit_softcapping": 30.0},),
    ),
    "gemma4_text": Case(
        SMALL_GEMMA4,
        shrunk=KEY_NORMS,
        variants=({"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 70, **K_IS_V},),
        refused=(
            {"use_bidirectional_attention": "all"},
            {"num_kv_shared_layers": 5},
            {"vocab_size_per_layer_input": 60},
        ),
    ),
    "gemma4_unified": Case(
        GEMMA4 | K_IS_V, shrunk=KEY_NORMS, outer={"vision_config": None}, variants=({"attention_bias": True},)
    ),
    "gemma4_unified_text": Case(GEMMA4 | K_IS_V, shrunk=KEY_NORMS),
    "gemma4": Case(
        {
            **GEMMA4,
            **K_IS_V,
            **GEMMA4_EXPERTS,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
        },
        shrunk=KEY_NORMS,
        outer={"vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}},
    ),
}
