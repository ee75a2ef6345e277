from tests.support.families import DECODER, Case

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.3, "residual_multiplier": 0.22, "logits_scaling": 6}
GRANITE4 = {**DECODER, **MULTIPLIERS, "layer_types": ["attention"] * 4, "position_embedding_type": "rope"}
GRANITE4 |= {"shared_intermediate_size": 19, "mamba_n_heads": 4}
LONGROPE = {
    "original_max_position_embeddings": 18,
    "partial_rotary_factor": 0.75,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 5.0, 9.0]},
}

CASES = {
    "llama": Case(
        {**DECODER, "tie_word_embeddings": True, "pad_token_id": 2},
        variants=(
            {"rope_parameters": {"rope_theta": 100.0, **LLAMA3}, "head_dim": 16},
            {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **ORIGINAL}, "head_dim": 16},
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
            {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "hidden_act": "gelu"},
        ),
        refused=({"partial_rotary_factor": 0.5}, {"hidden_act": "mish"}, {"num_key_value_heads": 4}),
    ),
    "smollm3": Case(
        {**DECODER, "pad_token_id": 0},
        variants=({"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 3, "mlp_bias": True},),
    ),
    "granite": Case(
        {**DECODER, **MULTIPLIERS, "tie_word_embeddings": True},
        variants=({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},),
    ),
    "granitemoehybrid": Case(
        GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True},
        variants=({"position_embedding_type": "nope", "attention_bias": True},),
        refused=({"layer_types": ["attention", "mamba"] * 2},),
    ),
    "granite4_experts": Case(
        GRANITE4 | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 13}, "granitemoehybrid"
    ),
    "phi3": Case(
        {**DECODER, **LONGROPE, "hidden_size": 48, "pad_token_id": 0, "sliding_window": 7},
        variants=({"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "sliding_window": None},),
    ),
    "olmo3": Case(
        {**DECODER, "sliding_window": 4, "rope_scaling": {"rope_type": "yarn", **ORIGINAL}},
        variants=({"attention_bias": True, "num_key_value_heads": 6},),
    ),
    "exaone4": Case({**DECODER, "sliding_window": 4, "sliding_window_pattern": 2}, shipped=False),
}
