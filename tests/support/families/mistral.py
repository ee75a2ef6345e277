from tests.support.families import DECODER, Case

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0}
GROWING = {**YARN, "original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.3}
MINISTRAL = {**DECODER, "head_dim": 8, "rope_parameters": GROWING}
PIXTRAL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}

CASES = {
    "ministral3": Case(
        MINISTRAL, variants=({"sliding_window": 5},), refused=({"layer_types": ["full_attention"] * 4},)
    ),
    "mistral3": Case(
        {**MINISTRAL, "model_type": "ministral3"},
        outer={"vision_config": PIXTRAL, "image_token_index": 99, "tie_word_embeddings": False},
        variants=({"model_type": "mistral", "rope_parameters": None, "sliding_window": None},),
        refused=({"model_type": "llama"},),
    ),
    "mistral": Case({**DECODER, "sliding_window": 5, "head_dim": 8}),
    "ministral": Case(
        {**DECODER, "sliding_window": 5, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"] * 2}
    ),
    "mixtral": Case({**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}),
}
