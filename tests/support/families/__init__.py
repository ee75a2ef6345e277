"""A tiny config of every family. Each file here has a `CASES`, and tests/core/model/test_families.py runs them all."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache

# Sizes that two ranks cannot share evenly.
DECODER = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 128,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 13}
IMAGE_TOKEN = 60


@dataclass(frozen=True)
class Case:
    config: dict  # of the language model. It should switch on all that is particular to the family
    model_type: str | None = None  # if that is not the case's name
    outer: dict | None = None  # a multimodal model's config, without its text_config
    variants: tuple[dict, ...] = ()  # changes to `config` that are compared with transformers in one process only
    refused: tuple[dict, ...] = ()  # changes to config.json, each of which is refused by the name of its last key
    lora_targets: tuple[str, ...] = ()  # by default, every projection that can take an adapter
    shrunk: tuple[str, ...] = ()  # the ends of the names of weights that start at a quarter of their usual size
    transposed: tuple[str, ...] = ()  # the ends of the names of weights that its makers publish transposed
    shipped: bool = True  # if not, a test registers the family for itself


def steadying(family):
    """Changes to a family's config. A tiny DeltaNet head's output can be near zero, and its norm magnifies rounding."""
    return {"rms_norm_eps": 0.01} if family.startswith(("qwen3_5", "qwen3_next")) else {}


@cache
def cases():
    found = {}
    for module in pkgutil.iter_modules(__path__):
        found |= importlib.import_module(f"{__name__}.{module.name}").CASES
    return found
