"""Qwen3-VL: Qwen3, dense or with experts, and a vision encoder whose middle layers also feed its first layers."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families.common import (
    DECODER_NAMES,
    Unsupported,
    pre_norm_layer,
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
    read_norm,
    read_rope,
    require,
    with_body,
)
from stillhouse.core.model.families.qwen2_5_vl import IMAGE_PROCESSOR, TOWER_NAMES, read_patch_attention
from stillhouse.core.model.spec import AlignerSpec, ExpertsSpec, MLPSpec, ModelSpec, NormSpec, Rope, VisionSpec

NAMES = with_body(DECODER_NAMES, "model.language_model")
VISUAL_NAMES = replace(
    TOWER_NAMES,
    body="model.visual",
    embedding="model.visual.patch_embed.proj",
    positions="model.visual.pos_embed",
    layers="model.visual.blocks",
    final_norm="model.visual.merger.norm",
    mlp_up="mlp.linear_fc1",
    mlp_down="mlp.linear_fc2",
)


def interleave_axes(rope: Rope, config: Any, default_sections: list[int]) -> Rope:
    """Pairs of features go by time, row and column in turn, until `mrope_section` is used up. The rest go by time."""
    sections = config.rope_parameters.get("mrope_section", default_sections)
    if len(sections) < 3:
        raise Unsupported("mrope_section", sections, "three numbers, for time, row and column")
    turns = (divmod(pair, 3) for pair in range(len(rope.frequencies)))
    return replace(rope, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))


def _aligner(name: str, after_layer: int, *, norm_is_wide: bool) -> AlignerSpec:
    module = f"{VISUAL_NAMES.body}.{name}"
    return AlignerSpec(
        after_layer=after_layer,
        norm_is_wide=norm_is_wide,
        module=module,
        norm=f"{module}.norm",
        up=f"{module}.linear_fc1",
        down=f"{module}.linear_fc2",
    )


def read_vision(config: Any, text: ModelSpec, deep_stack_layers: list[int]) -> VisionSpec:
    """`config` is the whole model's."""
    visual = config.vision_config
    if deep_stack_layers != [layer for layer in range(visual.depth) if layer in deep_stack_layers]:
        raise Unsupported("deepstack_visual_indexes", deep_stack_layers, f"rising numbers below {visual.depth}")
    norm = NormSpec("layer", eps=1e-6)
    layer = pre_norm_layer(read_patch_attention(visual), replace(read_mlp(visual, bias=True), gated=False), norm)
    tower = replace(
        text,
        names=VISUAL_NAMES,
        hidden=visual.hidden_size,
        max_positions=visual.num_position_embeddings,
        layer_specs=(layer,) * visual.depth,
        final_norm=norm,
    )
    return VisionSpec(
        tower=tower,
        patch_shape=(visual.in_channels, visual.temporal_patch_size, visual.patch_size, visual.patch_size),
        patch_bias=True,
        merge=visual.spatial_merge_size,
        image_token=config.image_token_id,
        image_processor=IMAGE_PROCESSOR,
        aligner=_aligner("merger", visual.depth - 1, norm_is_wide=False),
        deep_stack=tuple(
            _aligner(f"deepstack_merger_list.{level}", after_layer, norm_is_wide=True)
            for level, after_layer in enumerate(deep_stack_layers)
        ),
    )


def _read_feed_forward(config: Any, layer: int) -> ExpertsSpec | MLPSpec:
    count = getattr(config, "num_experts", 0)
    if not count or (layer + 1) % config.decoder_sparse_step or layer in config.mlp_only_layers:
        return read_mlp(config)
    # transformers' router ignores this key, and the published configs have it true.
    normalized = require(config, "norm_topk_prob", True)
    experts = read_experts(config, count=count, width=config.moe_intermediate_size, normalized=normalized)
    assert isinstance(experts, ExpertsSpec)
    return replace(experts, storage="stacked", published_input_major=True)


def read(config: Any) -> ModelSpec:
    text_config = config.text_config
    deep_stack_layers = list(config.vision_config.deepstack_visual_indexes)
    if not text_config.rope_parameters.get("mrope_interleaved", True):
        raise Unsupported("rope_parameters.mrope_interleaved", False, "True")
    norm = read_norm(text_config)
    rope = interleave_axes(read_rope(text_config), text_config, default_sections=[24, 20, 20])
    attention = replace(read_attention(text_config, rope, bias=text_config.attention_bias), qk_norm=norm)
    layers = []
    for index in range(text_config.num_hidden_layers):
        layer = pre_norm_layer(attention, _read_feed_forward(text_config, index), norm)
        layers.append(replace(layer, deep_stack_level=index if index < len(deep_stack_layers) else None))
    text = read_decoder(text_config, layers, norm, NAMES)
    return replace(text, tied=config.tie_word_embeddings, vision=read_vision(config, text, deep_stack_layers))
