"""How PEFT stores an adapter: a config, and a file of tensors under the names of transformers' modules."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.folders import Folder
from stillhouse.core.checkpoint.hf.names import TransformersNames
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json
from stillhouse.parallel.builder import Adapter
from stillhouse.parallel.lora import LORA_DOWN, LORA_UP

PeftConfig = dict[str, Any]  # the content of adapter_config.json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"  # read, but never written
PEFT_PREFIX = "base_model.model."  # before each tensor's name
PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8}
MERGE_IT = "Merge it with PEFT's merge_and_unload, and use the result"

# Any other value of these keys is another method than LoRA, or changes the base as PEFT loads it.
SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# So does each of these, if it is set at all.
UNSUPPORTED_KEYS = (
    "lora_bias",
    "layer_replication",
    "use_qalora",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
)
# An adapter that sets one of these acts on some tokens only, or adds tokens of its own, so no weights can hold it.
UNMERGEABLE_KEYS = ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens", "arrow_config")
UNREAD_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")  # PEFT writes them beside a resized embedding
# What follows a module's name in a key: PEFT's wrappers, and then its own tensor or one of the module's.
AFTER_MODULE = re.compile(r"(\.token_adapter|\.base_layer)*\.(lora_.*|[^.]+)$")

# transformers loads a multimodal Qwen3.5 whole, or, as a causal LM, its language model alone. The same module then has
# either of these prefixes. PEFT and vLLM leave out the tensors of an adapter that has the other, so an export has both.
MULTIMODAL_BODY = "model.language_model."
TEXT_BODY = "model."


def is_adapter(folder: Folder) -> bool:
    return (folder.path / ADAPTER_CONFIG).is_file()


def read_adapter_config(folder: Folder) -> PeftConfig:
    """Returns an adapter's config, with PEFT's default rank and alpha. An unsupported method is refused by name."""
    if not is_adapter(folder):
        raise UserError(f"{folder.key}: {folder.name} has no {ADAPTER_CONFIG}. Give a PEFT adapter's folder")
    peft_config = PEFT_DEFAULTS | read_json(folder.path / ADAPTER_CONFIG)
    _check_method(peft_config, folder)
    _check_numbers(peft_config, folder)
    return peft_config


def _check_method(peft_config: PeftConfig, folder: Folder) -> None:
    unsupported = [key for key, values in SUPPORTED_VALUES.items() if peft_config.get(key, values[0]) not in values]
    unsupported += [key for key in UNSUPPORTED_KEYS if peft_config.get(key)]
    if not unsupported:
        return
    key = unsupported[0]
    way_on = MERGE_IT
    if any(peft_config.get(name) for name in UNMERGEABLE_KEYS):
        way_on = "PEFT cannot merge it either. Use its base model, with a new LoRA adapter"
    raise UserError(f"{folder.key}: {folder.name} has {key}={peft_config[key]!r}, which is not supported. {way_on}")


def _check_numbers(peft_config: PeftConfig, folder: Folder) -> None:
    path = folder.path / ADAPTER_CONFIG
    for rank in [peft_config["r"], *(peft_config.get("rank_pattern") or {}).values()]:
        if not isinstance(rank, int) or rank < 1:
            raise UserError(f"{path}: a rank must be a positive integer, but `r` or `rank_pattern` has {rank!r}")
    for alpha in [peft_config["lora_alpha"], *(peft_config.get("alpha_pattern") or {}).values()]:
        if not isinstance(alpha, int | float):
            raise UserError(f"{path}: alpha must be a number, but `lora_alpha` or `alpha_pattern` has {alpha!r}")


def stored_weights(folder: Folder) -> Tensors:
    """Returns the tensors of a model's folder, or those of an adapter's under the names that they have in the model."""
    if not is_adapter(folder):
        return folder.tensors()
    stored = folder.tensors([ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS])
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in stored.items() if not UNREAD_COPIES.search(name)}


def module_of(key: str) -> str:
    return AFTER_MODULE.sub("", key)


def whole_tensor_keys(stored: Tensors) -> dict[str, str]:
    """Returns the key of each tensor that an adapter holds whole, by the name of the parameter that it replaces.

    These are trained biases, `modules_to_save`, and embeddings.
    """
    keys = [key for key in sorted(stored) if ".lora_" not in key and ".trainable_tokens_" not in key]
    return {f"{module_of(key)}.{key.rpartition('.')[2]}": key for key in keys}


def _module_setting(target: str, overrides: dict[str, Any] | None, default: Any) -> Any:
    """Returns a target's rank or alpha. The keys of `overrides` are regular expressions for its name's end."""
    for pattern, value in (overrides or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", target):
            return value
    return default


def _divisor(peft_config: PeftConfig, rank: int) -> float:
    """rsLoRA (Kalajdzievski, 2023, arXiv:2312.03732) divides alpha by the rank's square root."""
    return rank**0.5 if peft_config.get("use_rslora") else rank


def adapter_for(target: str, peft_config: PeftConfig, dropout: float = 0.0) -> Adapter:
    tensor = f"{target}.weight"  # PEFT knows a router by this, since that is no linear layer
    if any(f".{tensor}".endswith(f".{name}") for name in peft_config.get("target_parameters") or ()):
        target = tensor
    rank = _module_setting(target, peft_config.get("rank_pattern"), default=peft_config["r"])
    alpha = _module_setting(target, peft_config.get("alpha_pattern"), default=peft_config["lora_alpha"])
    scale = alpha / _divisor(peft_config, rank)
    return Adapter(rank=rank, scale=scale, dropout=dropout, dora=bool(peft_config.get("use_dora")))


def with_rank(peft_config: PeftConfig, target: str, rank: int, scale: float) -> PeftConfig:
    """Returns the config with this rank and scale for one target, whatever its other patterns say."""
    pattern = f"({without_body(target)})"  # PEFT saves patterns sorted and takes the first, so it begins with a bracket
    ranks = {pattern: rank} | (peft_config.get("rank_pattern") or {})
    alphas = {pattern: scale * _divisor(peft_config, rank)} | (peft_config.get("alpha_pattern") or {})
    return peft_config | {"rank_pattern": ranks, "alpha_pattern": alphas}


def tokens_of(module: str, peft_config: PeftConfig) -> tuple[int, ...]:
    """Returns the tokens whose rows of `module` the adapter trains. A plain list is for the embedding."""
    indices = peft_config.get("trainable_token_indices") or []
    if isinstance(indices, dict):
        indices = next((ids for name, ids in indices.items() if module.endswith(without_body(name))), [])
    return tuple(indices)


def trained_tokens(peft_config: PeftConfig) -> list[int]:
    """Returns the tokens that have a trained row in any module."""
    indices = peft_config.get("trainable_token_indices") or []
    return sorted(set().union(*indices.values()) if isinstance(indices, dict) else indices)


def adapts_experts(peft_config: PeftConfig) -> bool:
    return any(name.endswith(("gate_up_proj", "down_proj")) for name in peft_config.get("target_parameters") or ())


def with_targets(peft_config: PeftConfig, modules: Collection[str], parameters: Collection[str]) -> PeftConfig:
    """Returns the config with each of its targets by name, in place of whatever selected them."""
    selectors = ("exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters")
    peft_config = {key: value for key, value in peft_config.items() if key not in selectors}
    peft_config |= {"task_type": "CAUSAL_LM", "target_modules": list(modules)}
    return peft_config | ({"target_parameters": list(parameters)} if parameters else {})


def without_body(name: str) -> str:
    """Returns the end of a module's name, by which PEFT finds it under either prefix."""
    return name.removeprefix(MULTIMODAL_BODY).removeprefix(TEXT_BODY)


def for_both_namings(peft_config: PeftConfig) -> PeftConfig:
    """Returns `peft_config`, with the modules that it lists named by their ends."""
    peft_config = dict(peft_config)
    for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(peft_config.get(key), dict):
            peft_config[key] = {without_body(name): value for name, value in peft_config[key].items()}
    for key in ("modules_to_save", "target_modules", "target_parameters"):
        if isinstance(peft_config.get(key), list):
            peft_config[key] = [without_body(name) for name in peft_config[key]]
    return peft_config


def with_multimodal_names(stored: Tensors) -> Tensors:
    """Returns an adapter's tensors, each once, as the whole model calls them."""
    renamed = {}
    for name, tensor in stored.items():
        is_text_name = name.startswith((f"{TEXT_BODY}layers.", f"{TEXT_BODY}embed_tokens.", f"{TEXT_BODY}norm."))
        renamed[MULTIMODAL_BODY + without_body(name) if is_text_name else name] = tensor
    return renamed


def with_both_names(weights: Tensors, peft_config: PeftConfig) -> Tensors:
    """Returns an adapter's tensors as its export holds them."""
    base_class = (peft_config.get("auto_mapping") or {}).get("base_model_class", "")
    if not base_class.startswith("Qwen3_5"):
        return weights
    inner = {name: tensor for name, tensor in weights.items() if name.startswith(MULTIMODAL_BODY)}
    return weights | {TEXT_BODY + without_body(name): tensor for name, tensor in inner.items()}


def with_present_names(stored: Tensors, known_modules: Collection[str], names: TransformersNames) -> Tensors:
    """Returns an adapter's tensors under the names of today's modules, as PEFT renames them when it loads."""
    renamed = {}
    for key, tensor in stored.items():
        module = module_of(key)
        present = module if module in known_modules else names.module_name(module)
        renamed[present + key.removeprefix(module)] = tensor
    return renamed


def _stacked_factors(by_expert: list[list[tuple[StoredTensor, StoredTensor] | None]], height: int) -> Tensors:
    """Returns a stack's A and B, from those of each expert's projections. Each projection has `height` outputs."""
    present = [[factors for factors in projections if factors] for projections in by_expert]
    rank = sum(down.shape[0] for down, _ in present[0])
    first_down = present[0][0][0]

    def downs(_: range) -> Tensor:
        return torch.cat([down.read_rows() for projections in present for down, _ in projections])

    def up_of(projections: list[tuple[StoredTensor, StoredTensor] | None]) -> Tensor:
        blocks = [factors[1].read_rows() if factors else torch.zeros(height, 0) for factors in projections]
        return torch.block_diag(*blocks)  # each projection reads only its own part of the rank

    def ups(_: range) -> Tensor:
        return torch.stack([up_of(projections) for projections in by_expert], 2).flatten(1)

    computed = partial(StoredTensor.computed, dtype=first_down.dtype)
    down_shape = (len(by_expert) * rank, first_down.shape[1])
    up_shape = (len(by_expert[0]) * height, rank * len(by_expert))
    return {
        LORA_DOWN: computed(down_shape, make=downs, rows=down_shape[0]),
        LORA_UP: computed(up_shape, make=ups, rows=up_shape[0]),
    }


def take_stack_adapters(
    stored: Tensors, spec: ModelSpec, peft_config: PeftConfig
) -> tuple[Mapping[str, Tensors], PeftConfig]:
    """Takes the experts' adapters out of `stored`. Returns each stack's A and B, and a config that has their ranks.

    Under transformers 4 each projection of each expert had an adapter of its own. Those are stacked as PEFT stacks
    them: gate and up become one adapter of twice the rank.
    """
    gate, up, down = spec.names.expert
    found: dict[str, Tensors] = {}
    for layer, experts in spec.expert_specs.items():
        gate_up_stack, down_stack = map(spec.names.module_name, spec.names.stacks_of(layer))
        module = down_stack.rpartition(".")[0]
        for prefix in (f"{module}.base_layer", module):
            if prefix + LORA_DOWN in stored and prefix + LORA_UP in stored:
                factors = {suffix: stored.pop(prefix + suffix) for suffix in (LORA_DOWN, LORA_UP)}
                is_down = (factors[LORA_UP].shape[0], factors[LORA_DOWN].shape[-1]) == (spec.hidden, experts.width)
                found[down_stack if is_down else gate_up_stack] = factors
        for stack, projections, height in (
            (gate_up_stack, (gate, up), experts.width),
            (down_stack, (down,), spec.hidden),
        ):
            adapted = [name for name in projections if f"{module}.0.{name}{LORA_DOWN}" in stored]
            keys = [f"{module}.{expert}.{name}" for expert in range(experts.count) for name in adapted]
            if not keys or not all(key + suffix in stored for key in keys for suffix in (LORA_DOWN, LORA_UP)):
                continue
            pairs = {key: (stored.pop(key + LORA_DOWN), stored.pop(key + LORA_UP)) for key in keys}
            by_expert = [[pairs.get(f"{module}.{e}.{name}") for name in projections] for e in range(experts.count)]
            found[stack] = _stacked_factors(by_expert, height)
            rank = found[stack][LORA_DOWN].shape[0] // experts.count
            peft_config = with_rank(peft_config, stack, rank, adapter_for(keys[0], peft_config).scale)
    return found, peft_config
