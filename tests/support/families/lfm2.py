from tests.support.families import DECODER, EXPERTS, Case

LFM2 = {**DECODER, "layer_types": ["conv", "full_attention", "conv", "conv"]}
# The makers' configs state some sizes twice, and the MLP's as it would be without a gate.
AS_PUBLISHED = {"block_dim": 24, "conv_dim": 24, "block_ff_dim": 50, "block_multiple_of": 5}

CASES = {
    "lfm2": Case(
        LFM2 | AS_PUBLISHED,
        variants=({"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},),
        refused=({"layer_types": ["conv", "sliding_attention"] * 2},),
    ),
    "lfm2_moe": Case(
        LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5, "conv_bias": True},
        variants=({"use_expert_bias": False, "norm_topk_prob": False},),
    ),
}
