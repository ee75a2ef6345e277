from tests.support.families import DECODER, EXPERTS, IMAGE_TOKEN, Case

HYBRID = {**DECODER, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2}
HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
HYBRID_MOE = {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 9}
TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 11, "num_heads": 2, "out_hidden_size": 24, "patch_size": 2}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}


def with_tower(**changes):
    return {"vision_config": TOWER | changes, "image_token_id": IMAGE_TOKEN}


# Three levels, so that some cross from one pipeline stage to the next. The last reads what the main aligner reads.
DEEP_TOWER = with_tower(depth=4, num_position_embeddings=16, deepstack_visual_indexes=[0, 2, 3])
INTERLEAVED = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [5, 2, 1], "mrope_interleaved": True}
DEEP_STACKED = {**DECODER, "head_dim": 16, "rope_parameters": INTERLEAVED}
# Half of each head is turned, slowly enough that rows and columns matter.
HYBRID_ROPE = {"rope_parameters": INTERLEAVED | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}

CASES = {
    "qwen2_5_vl": Case(
        {**DECODER, "num_attention_heads": 3, "rope_parameters": MROPE},
        outer=with_tower(window_size=8, fullatt_block_indexes=[1]),
        refused=({"head_dim": 16},),
    ),
    "qwen3_vl": Case(
        DEEP_STACKED,
        outer=DEEP_TOWER | {"tie_word_embeddings": True},
        refused=({"rope_parameters": INTERLEAVED | {"mrope_interleaved": False}},),
    ),
    "qwen3_vl_moe": Case(
        DEEP_STACKED | EXPERTS | {"mlp_only_layers": [2]},
        outer=DEEP_TOWER,
        refused=({"norm_topk_prob": False},),
        transposed=("experts.gate_up_proj", "experts.down_proj"),
    ),
    "qwen3_next": Case(HYBRID_MOE | {"mlp_only_layers": [2]}, variants=({"norm_topk_prob": False},)),
    "qwen3_5_text": Case(HYBRID | {"tie_word_embeddings": True}),
    "qwen3_5_moe_text": Case(HYBRID_MOE),
    "qwen3_5": Case(HYBRID | HYBRID_ROPE, outer=with_tower(num_position_embeddings=16)),
    "qwen3_5_moe": Case(HYBRID_MOE | HYBRID_ROPE, outer=with_tower(num_position_embeddings=16)),
}
