"""LoRA adapters, in PEFT's format."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from stillhouse.core.checkpoint.folders import Folder
from stillhouse.core.checkpoint.initial import constant, uniform
from stillhouse.core.checkpoint.pretrained import Pretrained, check_tensor
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.config.schema import LoraConfig
from stillhouse.core.errors import UserError
from stillhouse.core.files import read_json
from stillhouse.core.model.transformer import projection_shapes
from stillhouse.core.names import matching_names
from stillhouse.parallel.builder import Adapter
from stillhouse.parallel.layers import LORA_DOWN, LORA_UP

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
PEFT_PREFIX = "base_model.model."
# Each makes an adapter more than `scale * B @ A` on a projection of the unchanged base.
VARIANTS = (
    "use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters", "layer_replication",
    "use_qalora", "alora_invocation_tokens", "arrow_config", "use_bdlora", "kasa_config",
)  # fmt: skip
PLAIN_SETTINGS = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
MERGED_ROWS = 1024


def is_adapter(folder: Folder) -> bool:
    return (folder.path / ADAPTER_CONFIG).is_file()


def _attach(base: Pretrained, peft: dict[str, Any], modules: Iterable[str], dropout: float, own: Tensors) -> Pretrained:
    def setting(module: str, patterns: str, default: Any) -> Any:
        matches = (value for key, value in (peft.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
        return next(matches, default)

    adapters, shapes = {}, projection_shapes(base.spec)
    for module in modules:
        rank, alpha = setting(module, "rank_pattern", peft["r"]), setting(module, "alpha_pattern", peft["lora_alpha"])
        adapters[module] = Adapter(rank, alpha / (rank**0.5 if peft.get("use_rslora") else rank), dropout)
    for module, adapter in adapters.items():
        check_tensor(
            f"the adapter for {base.name}",
            module + LORA_DOWN,
            own[module + LORA_DOWN],
            (adapter.rank, shapes[module][1]),
        )
        check_tensor(
            f"the adapter for {base.name}", module + LORA_UP, own[module + LORA_UP], (shapes[module][0], adapter.rank)
        )
    folder = base.folder
    where = str(folder.path.resolve()) if folder and folder.is_local else base.name
    peft = peft | {"base_model_name_or_path": where, "revision": folder and folder.revision, "lora_dropout": dropout}
    spec = replace(base.spec, adapters=adapters)
    return replace(base, spec=spec, adapter_config=peft, weights=lambda: base.weights() | own)


def chosen_modules(base: Pretrained, targets: str | list[str]) -> list[str]:
    modules = list(projection_shapes(base.spec))
    if targets in ("all-linear", ["all-linear"]):
        return modules
    patterns = [targets] if isinstance(targets, str) else targets
    chosen = set().union(*(matching_names(pattern, modules, {}, "model.lora.targets") for pattern in patterns))
    return [module for module in modules if module in chosen]


def with_new_adapter(base: Pretrained, lora: LoraConfig, seed: int) -> Pretrained:
    """As PEFT starts one: A uniform within 1 / sqrt(inputs), and B zero."""
    modules, shapes, own = chosen_modules(base, lora.targets), projection_shapes(base.spec), {}
    for module in modules:
        outputs, inputs = shapes[module]
        own[module + LORA_DOWN] = uniform(module, (lora.rank, inputs), seed, inputs**-0.5)
        own[module + LORA_UP] = constant((outputs, lora.rank), 0.0)
    peft = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha, "bias": "none"}
    peft |= {"target_modules": modules, "fan_in_fan_out": base.spec.names.input_major}
    return _attach(base, peft, modules, lora.dropout, own)


def read_adapter_config(folder: Folder) -> dict[str, Any]:
    if not is_adapter(folder):
        raise UserError(f"{folder.key}: {folder.name} has no {ADAPTER_CONFIG}. Give a PEFT adapter's folder")
    peft = {"r": 8, "lora_alpha": 8} | read_json(folder.path / ADAPTER_CONFIG)
    unusual = [key for key, plain in PLAIN_SETTINGS.items() if peft.get(key, plain[0]) not in plain]
    if key := next(iter(unusual + [key for key in VARIANTS if peft.get(key)]), None):
        raise UserError(
            f"{folder.key}: {folder.name} has {key}={peft[key]!r}, and only plain LoRA is supported. "
            "Merge it with PEFT, and train on the result"
        )
    return peft


def stored_weights(folder: Folder) -> Tensors:
    """A model's tensors, or an adapter's under the names that they have in the model."""
    if not is_adapter(folder):
        return folder.tensors()
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in folder.tensors(ADAPTER_FILES).items()}


def with_stored_adapter(base: Pretrained, folder: Folder, dropout: float = 0.0) -> Pretrained:
    peft, own = read_adapter_config(folder), stored_weights(folder)
    modules = [module for module in projection_shapes(base.spec) if {module + LORA_DOWN, module + LORA_UP} <= set(own)]
    strays = set(own) - {module + end for module in modules for end in (LORA_DOWN, LORA_UP)}
    if strays or not modules:
        raise UserError(
            f"{folder.key}: {folder.name} holds {min(strays, default='nothing')}, which is no adapter on a layer's "
            f"projection in {base.name}. Check the base model, or merge the adapter with PEFT"
        )
    return _attach(base, peft, modules, dropout, own)


def merged_weights(model: Pretrained) -> Tensors:
    """Computed in fp32, a block at a time."""
    weights = model.weights()

    def merge(base: StoredTensor, down: StoredTensor, up: StoredTensor, scale: float, rows: range) -> Tensor:
        left, right = (
            (down.read_rows().T, up.read_rows().T)
            if model.spec.names.input_major
            else (up.read_rows(), down.read_rows())
        )
        return base.read_rows(rows).addmm_(left[rows.start : rows.stop], right, alpha=scale)

    stored_names = {model.spec.names.module_name(name): name for name in weights}
    for module, adapter in model.spec.adapters.items():
        name = stored_names[f"{module}.weight"]
        base, down, up = weights[name], weights.pop(module + LORA_DOWN), weights.pop(module + LORA_UP)
        make = partial(merge, base, down, up, adapter.scale)
        weights[name] = StoredTensor.made(base.shape, base.dtype, make, MERGED_ROWS)
    return weights
