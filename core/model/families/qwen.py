"""Qwen2 to Qwen3.5, with their mixtures of experts and their vision encoders."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common
from stillhouse.core.model.spec import (
    AlignerSpec,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
    Rope,
    VisionSpec,
)
from stillhouse.core.model.weight_names import DeltaNetNames, WeightNames


def _read_dense(config: Any, attention: AttentionSpec) -> ModelSpec:
    norm = common.read_norm(config)
    mlp = common.read_mlp(config)
    mixers = [replace(attention, window=window) for window in common.read_windows(config)]
    return common.read_decoder(config, [common.pre_norm_layer(mixer, mlp, norm) for mixer in mixers], norm)


def read_qwen2(config: Any, rope: Rope | None = None) -> ModelSpec:
    """Reads Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optionally a window in the upper layers."""
    return _read_dense(config, common.read_attention(config, rope or common.read_rope(config), qkv_bias=True))


def _qwen3_attention(config: Any, rope: Rope) -> AttentionSpec:
    return common.read_attention(config, rope, bias=config.attention_bias, qk_norm=common.read_norm(config))


def read_qwen3(config: Any) -> ModelSpec:
    """Reads Qwen3: Llama with QK norm, and optionally a sliding window in the upper layers."""
    return _read_dense(config, _qwen3_attention(config, common.read_rope(config)))


def _qwen3_feed_forwards(config: Any, **experts_fields: Any) -> Iterator[MLPSpec | ExpertsSpec]:
    """Yields experts for each layer, unless the config has none or keeps that layer dense."""
    count = getattr(config, "num_experts", 0)
    for index in range(config.num_hidden_layers):
        if count and (index + 1) % config.decoder_sparse_step == 0 and index not in config.mlp_only_layers:
            yield common.read_experts(config, count=count, width=config.moe_intermediate_size, **experts_fields)
        else:
            yield common.read_mlp(config)


def _qwen3_layers(config: Any, attention: AttentionSpec, **experts_fields: Any) -> list[LayerSpec]:
    feed_forwards = _qwen3_feed_forwards(config, **experts_fields)
    return [common.pre_norm_layer(attention, each, common.read_norm(config)) for each in feed_forwards]


def read_qwen3_moe(config: Any) -> ModelSpec:
    """Reads Qwen3's mixtures of experts. Some layers may be dense."""
    attention = replace(_qwen3_attention(config, common.read_rope(config)), window=config.sliding_window)
    layers = _qwen3_layers(config, attention, normalized=config.norm_topk_prob)
    return common.read_decoder(config, layers, common.read_norm(config))


# The form that needs no torchvision.
IMAGE_PROCESSOR = "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
QWEN2_5_VL_NAMES = WeightNames(renames=((r"^model\.", "model.language_model."), (r"^visual\.", "model.visual.")))
QWEN2_5_TOWER_NAMES = WeightNames(
    body="visual",
    embedding="visual.patch_embed.proj",
    layers="visual.blocks",
    final_norm="visual.merger.ln_q",
    mixer_pre_norm="norm1",
    feed_forward_pre_norm="norm2",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
)


def _sectioned_rope(config: Any) -> Rope:
    """Returns a rope in which `mrope_section` says how many consecutive pairs go by each coordinate."""
    rope = common.read_rope(config)
    sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = tuple(index % 3 for index, pairs in enumerate(sections) for _ in range(pairs))
    if len(axes) != len(rope.frequencies):
        raise common.Unsupported("mrope_section", sections, f"sections that add up to {len(rope.frequencies)}")
    return replace(rope, axes=axes)


def _read_patch_attention(vision_config: Any) -> AttentionSpec:
    head_dim = vision_config.hidden_size // vision_config.num_heads
    common.require(vision_config, "head_dim", head_dim, None)
    parameters = getattr(vision_config, "rope_parameters", None) or {}
    if parameters.get("rope_type", "axial") not in ("axial", "default"):
        raise common.Unsupported("vision_config.rope_parameters.rope_type", parameters["rope_type"], "axial")
    theta = parameters.get("rope_theta", 1e4)
    # Half of the pairs go by a patch's row, and half by its column.
    frequencies = common.rope_frequencies(theta, head_dim // 2)
    rope = Rope(frequencies + frequencies, axes=(0,) * len(frequencies) + (1,) * len(frequencies))
    return common.plain_attention(vision_config.num_heads, head_dim, rope, bias=True)


def _read_tower(vision_config: Any, text: ModelSpec, names: WeightNames, norm: NormSpec, *, gated: bool) -> ModelSpec:
    mlp = replace(common.read_mlp(vision_config, bias=True), gated=gated)
    layers = (common.pre_norm_layer(_read_patch_attention(vision_config), mlp, norm),) * vision_config.depth
    return replace(text, names=names, hidden=vision_config.hidden_size, layer_specs=layers, final_norm=norm)


def read_qwen2_5_vl(config: Any) -> ModelSpec:
    """Reads Qwen2.5-VL: Qwen2 with a vision encoder, and a rope over three coordinates: time, row and column."""
    head_dim = config.text_config.hidden_size // config.text_config.num_attention_heads
    common.require(config.text_config, "head_dim", head_dim, None)  # transformers' attention ignores any other
    text = read_qwen2(config.text_config, _sectioned_rope(config.text_config))
    vision_config = config.vision_config
    patch = vision_config.patch_size
    merge = vision_config.spatial_merge_size
    vision = VisionSpec(
        tower=_read_tower(vision_config, text, QWEN2_5_TOWER_NAMES, NormSpec("rms", eps=1e-6), gated=True),
        patch_shape=(vision_config.in_channels, vision_config.temporal_patch_size, patch, patch),
        merge=merge,
        window=vision_config.window_size // merge // patch,  # the config's is in pixels
        global_layers=frozenset(vision_config.fullatt_block_indexes),
        image_token=config.image_token_id,
        image_processor=IMAGE_PROCESSOR,
        aligner=AlignerSpec(
            after_layer=vision_config.depth - 1,
            module="visual.merger",
            norm=QWEN2_5_TOWER_NAMES.final_norm,
            up="visual.merger.mlp.0",
            down="visual.merger.mlp.2",
        ),
    )
    return replace(text, names=QWEN2_5_VL_NAMES, tied=config.tie_word_embeddings, vision=vision)


MULTIMODAL_NAMES = common.with_body(common.DECODER_NAMES, "model.language_model")
QWEN3_TOWER_NAMES = replace(
    QWEN2_5_TOWER_NAMES,
    body="model.visual",
    embedding="model.visual.patch_embed.proj",
    positions="model.visual.pos_embed",
    layers="model.visual.blocks",
    final_norm="model.visual.merger.norm",
    mlp_up="mlp.linear_fc1",
    mlp_down="mlp.linear_fc2",
)


def _interleave_axes(rope: Rope, config: Any, default_sections: list[int]) -> Rope:
    """Returns a rope whose pairs go by time, row and column in turn. Those beyond `mrope_section` go by time."""
    sections = config.rope_parameters.get("mrope_section", default_sections)
    if len(sections) < 3:
        raise common.Unsupported("mrope_section", sections, "three numbers, for time, row and column")
    turns = (divmod(pair, 3) for pair in range(len(rope.frequencies)))
    return replace(rope, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))


def _aligner(name: str, after_layer: int, *, norm_is_wide: bool) -> AlignerSpec:
    module = f"{QWEN3_TOWER_NAMES.body}.{name}"
    return AlignerSpec(
        after_layer=after_layer,
        norm_is_wide=norm_is_wide,
        module=module,
        norm=f"{module}.norm",
        up=f"{module}.linear_fc1",
        down=f"{module}.linear_fc2",
    )


def _qwen3_vision(config: Any, text: ModelSpec, deep_stack_layers: list[int]) -> VisionSpec:
    """Returns the vision encoder of Qwen3-VL and Qwen3.5. `config` is the whole model's."""
    visual = config.vision_config
    if deep_stack_layers != [layer for layer in range(visual.depth) if layer in deep_stack_layers]:
        raise common.Unsupported("deepstack_visual_indexes", deep_stack_layers, f"rising numbers below {visual.depth}")
    tower = _read_tower(visual, text, QWEN3_TOWER_NAMES, NormSpec("layer", eps=1e-6), gated=False)
    return VisionSpec(
        tower=replace(tower, max_positions=visual.num_position_embeddings),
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


def read_qwen3_vl(config: Any) -> ModelSpec:
    """Reads Qwen3-VL: Qwen3, dense or with experts, and an encoder whose middle layers also feed its first layers."""
    text_config = config.text_config
    deep_stack_layers = list(config.vision_config.deepstack_visual_indexes)
    if not text_config.rope_parameters.get("mrope_interleaved", True):
        raise common.Unsupported("rope_parameters.mrope_interleaved", False, "True")
    if getattr(text_config, "num_experts", 0):
        # transformers' router ignores this key, and the published configs have it true.
        common.require(text_config, "norm_topk_prob", True)
    rope = _interleave_axes(common.read_rope(text_config), text_config, default_sections=[24, 20, 20])
    attention = _qwen3_attention(text_config, rope)
    layers = _qwen3_layers(text_config, attention, normalized=True, storage="stacked", published_input_major=True)
    for level, layer in enumerate(layers[: len(deep_stack_layers)]):
        layers[level] = replace(layer, deep_stack_level=level)
    text = common.read_decoder(text_config, layers, common.read_norm(text_config), MULTIMODAL_NAMES)
    return replace(text, tied=config.tie_word_embeddings, vision=_qwen3_vision(config, text, deep_stack_layers))


def _qwen3_5_feed_forward(config: Any) -> ExpertsSpec | MLPSpec:
    if not hasattr(config, "num_experts"):
        return common.read_mlp(config)
    return common.read_experts(
        config,
        count=config.num_experts,
        width=config.moe_intermediate_size,
        normalized=True,
        shared_width=getattr(config, "shared_expert_intermediate_size", 0),
    )


def _read_hybrid(config: Any, rope: Rope, feed_forwards: Iterable[MLPSpec | ExpertsSpec]) -> ModelSpec:
    """Returns a model with layers of Gated DeltaNet and of gated attention."""
    layer_types = common.read_layer_types(config, "linear_attention", "full_attention")
    common.require(config, "hidden_act", "silu", "swish")
    common.require(config, "attn_output_gate", True)

    norm = common.read_norm(config, "rms_plus_one")
    attention = common.read_attention(config, rope, bias=config.attention_bias, qk_norm=norm, gated=True)
    delta_net = DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        out_norm=common.read_norm(config, "rms"),
    )
    layers = [
        common.pre_norm_layer(delta_net if layer_type == "linear_attention" else attention, feed_forward, norm)
        for layer_type, feed_forward in zip(layer_types, feed_forwards, strict=True)
    ]
    return common.read_decoder(config, layers, norm)


QWEN3_NEXT_NAMES = WeightNames(
    delta_net=DeltaNetNames(
        qkv="linear_attn.in_proj_qkvz",
        gate="linear_attn.in_proj_qkvz",
        beta="linear_attn.in_proj_ba",
        step="linear_attn.in_proj_ba",
    )
)


def read_qwen3_next(config: Any) -> ModelSpec:
    """Reads Qwen3-Next, which has Qwen3.5's layers with fused projections. Some of them may be dense."""
    feed_forwards = _qwen3_feed_forwards(
        config, normalized=config.norm_topk_prob, shared_width=config.shared_expert_intermediate_size
    )
    rope = common.read_rope(config, may_be_partial=True)
    return replace(_read_hybrid(config, rope, feed_forwards), names=QWEN3_NEXT_NAMES)


def read_qwen3_5_text(config: Any) -> ModelSpec:
    """Reads Qwen3.5, with a dense MLP or with experts."""
    rope = _interleave_axes(common.read_rope(config, may_be_partial=True), config, default_sections=[11, 11, 10])
    return _read_hybrid(config, rope, [_qwen3_5_feed_forward(config)] * config.num_hidden_layers)


def read_qwen3_5(config: Any) -> ModelSpec:
    """Reads a multimodal checkpoint."""
    text = read_qwen3_5_text(config.text_config)
    whole_class = "Qwen3_5MoeForConditionalGeneration" if text.experts else "Qwen3_5ForConditionalGeneration"
    names = replace(MULTIMODAL_NAMES, class_with_two_namings=whole_class)
    vision = _qwen3_vision(config, text, deep_stack_layers=[])
    return replace(text, names=names, tied=config.tie_word_embeddings, optional_vision=vision, carries_others=True)
