"""Qwen2.5-VL: Qwen2 with a vision encoder, and a rope over three coordinates: time, row and column."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import qwen2
from stillhouse.core.model.families.common import (
    DECODER_NAMES,
    Unsupported,
    pre_norm_layer,
    read_mlp,
    read_rope,
    require,
    rope_frequencies,
)
from stillhouse.core.model.spec import (
    AlignerSpec,
    AttentionSpec,
    ModelSpec,
    NormSpec,
    Rope,
    VisionSpec,
)

# The form that needs no torchvision.
IMAGE_PROCESSOR = "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
NAMES = replace(DECODER_NAMES, renames=((r"^model\.", "model.language_model."), (r"^visual\.", "model.visual.")))
TOWER_NAMES = replace(
    DECODER_NAMES,
    body="visual",
    embedding="visual.patch_embed.proj",
    layers="visual.blocks",
    final_norm="visual.merger.ln_q",
    mixer_pre_norm="norm1",
    feed_forward_pre_norm="norm2",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
)


def _read_multimodal_rope(config: Any) -> Rope:
    """`mrope_section` says how many consecutive pairs of features go by each coordinate."""
    rope = read_rope(config)
    sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = tuple(index % 3 for index, pairs in enumerate(sections) for _ in range(pairs))
    if len(axes) != len(rope.frequencies):
        raise Unsupported("mrope_section", sections, f"sections that add up to {len(rope.frequencies)}")
    return replace(rope, axes=axes)


def read_patch_attention(vision_config: Any) -> AttentionSpec:
    head_dim = vision_config.hidden_size // vision_config.num_heads
    require(vision_config, "head_dim", head_dim, None)
    parameters = getattr(vision_config, "rope_parameters", None) or {}
    if parameters.get("rope_type", "axial") not in ("axial", "default"):
        raise Unsupported("vision_config.rope_parameters.rope_type", parameters["rope_type"], "axial")
    theta = parameters.get("rope_theta", 1e4)
    # Half of the pairs go by a patch's row, and half by its column.
    frequencies = rope_frequencies(theta, head_dim // 2)
    rope = Rope(frequencies + frequencies, axes=(0,) * len(frequencies) + (1,) * len(frequencies))
    return AttentionSpec(
        heads=vision_config.num_heads,
        kv_heads=vision_config.num_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=rope,
        qkv_bias=True,
        out_bias=True,
    )


def _read_tower(vision_config: Any, text: ModelSpec) -> ModelSpec:
    norm = NormSpec("rms", eps=1e-6)
    layer = pre_norm_layer(read_patch_attention(vision_config), read_mlp(vision_config, bias=True), norm)
    return replace(
        text,
        names=TOWER_NAMES,
        hidden=vision_config.hidden_size,
        layer_specs=(layer,) * vision_config.depth,
        final_norm=norm,
    )


def read(config: Any) -> ModelSpec:
    head_dim = config.text_config.hidden_size // config.text_config.num_attention_heads
    require(config.text_config, "head_dim", head_dim, None)  # transformers' attention ignores any other
    text = qwen2.read_with_rope(config.text_config, _read_multimodal_rope(config.text_config))
    vision_config = config.vision_config
    patch = vision_config.patch_size
    merge = vision_config.spatial_merge_size
    vision = VisionSpec(
        tower=_read_tower(vision_config, text),
        patch_shape=(vision_config.in_channels, vision_config.temporal_patch_size, patch, patch),
        merge=merge,
        window=vision_config.window_size // merge // patch,  # the config's is in pixels
        global_layers=frozenset(vision_config.fullatt_block_indexes),
        image_token=config.image_token_id,
        image_processor=IMAGE_PROCESSOR,
        aligner=AlignerSpec(
            after_layer=vision_config.depth - 1,
            module="visual.merger",
            norm=TOWER_NAMES.final_norm,
            up="visual.merger.mlp.0",
            down="visual.merger.mlp.2",
        ),
    )
    return replace(text, names=NAMES, tied=config.tie_word_embeddings, vision=vision)
