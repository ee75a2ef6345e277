"""Ministral 3: Mistral whose queries grow with their position. It is published inside a multimodal `mistral3`."""

from dataclasses import replace
from typing import Any

from stillhouse.core.model.families import common, mistral
from stillhouse.core.model.spec import ModelSpec, QueryScaling


def read_text(config: Any) -> ModelSpec:
    rope = config.rope_parameters
    growth = None
    if rope.get("llama_4_scaling_beta"):
        growth = QueryScaling(rate=rope["llama_4_scaling_beta"], period=rope["original_max_position_embeddings"])
    plain = mistral.read(config)
    layers = tuple(
        replace(layer, mixer=replace(attention, query_scaling=growth))
        for layer, attention in zip(plain.layer_specs, plain.attention_specs, strict=True)
    )
    return replace(plain, layer_specs=layers)


def read(config: Any) -> ModelSpec:
    """The language model of a multimodal checkpoint. Mistral Small 3 has a plain Mistral there."""
    readers = {"ministral3": read_text, "mistral": mistral.read}
    text_type = common.require(config.text_config, "model_type", *readers)
    text = readers[text_type](config.text_config)
    # The outer config ties by default, yet the larger models leave it at that and store a head of their own.
    tied = config.tie_word_embeddings if "tie_word_embeddings" in config.stated_keys else text.tied
    return common.under_language_model(text, tied=tied)
