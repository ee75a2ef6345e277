"""LoRA adapters, in PEFT's format."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from stillhouse.core.checkpoint.folders import Folder
from stillhouse.core.checkpoint.initial import constant, uniform
from stillhouse.core.checkpoint.pretrained import Pretrained, check_tensor
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.checkpoint.vocabulary import untied, with_vocabulary
from stillhouse.core.config.schema import LoraConfig
from stillhouse.core.errors import UserError
from stillhouse.core.files import read_json
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import projection_shapes, weight_shapes
from stillhouse.core.names import matching_names
from stillhouse.parallel.builder import Adapter
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
PEFT_PREFIX = "base_model.model."
# Each of these is another method, or changes the base as PEFT loads it.
VARIANTS = (
    "lora_bias", "trainable_token_indices", "target_parameters", "layer_replication", "ensure_weight_tying",
    "use_qalora", "alora_invocation_tokens", "arrow_config", "use_bdlora", "kasa_config",
)  # fmt: skip
PLAIN_SETTINGS = {"peft_type": ("LORA",), "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal")}
UNREAD_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")  # PEFT writes them beside a resized embedding


def is_adapter(folder: Folder) -> bool:
    return (folder.path / ADAPTER_CONFIG).is_file()


def _vocabulary_modules(spec: ModelSpec) -> list[str]:
    return [spec.names.module_name(module) for module in (spec.names.embedding, spec.names.head)]


def _with_adapters(spec: ModelSpec, peft: dict[str, Any], modules: Iterable[str], dropout: float) -> ModelSpec:
    def setting(module: str, patterns: str, default: Any) -> Any:
        matches = (value for key, value in (peft.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
        return next(matches, default)

    adapters, dora = {}, bool(peft.get("use_dora"))
    if dora and dropout:
        raise UserError("A DoRA adapter trains without dropout here. Unset model.lora.dropout")
    for module in modules:
        rank, alpha = setting(module, "rank_pattern", peft["r"]), setting(module, "alpha_pattern", peft["lora_alpha"])
        adapters[module] = Adapter(rank, alpha / (rank**0.5 if peft.get("use_rslora") else rank), dropout, dora)
    return replace(spec, adapters=adapters)


def _attach(base: Pretrained, spec: ModelSpec, peft: dict[str, Any], dropout: float, own: Tensors) -> Pretrained:
    folder = base.folder
    where = str(folder.path.resolve()) if folder and folder.is_local else base.name
    peft = peft | {"base_model_name_or_path": where, "revision": folder and folder.revision, "lora_dropout": dropout}
    return replace(base, spec=spec, adapter_config=peft, base=base, weights=lambda: base.weights() | own)


def chosen_modules(base: Pretrained, targets: str | list[str]) -> list[str]:
    linear, chosen = list(projection_shapes(base.spec)), set[str]()
    modules = linear + _vocabulary_modules(base.spec)
    for pattern in [targets] if isinstance(targets, str) else targets:
        chosen.update(linear if pattern == "all-linear" else matching_names(pattern, modules, {}, "model.lora.targets"))
    return [module for module in modules if module in chosen]


def with_new_adapter(base: Pretrained, lora: LoraConfig, seed: int) -> Pretrained:
    """At PEFT's scales: A uniform within 1 / sqrt(inputs) and B zero; on an embedding, A zero and B of variance 1."""
    modules, own = chosen_modules(base, lora.targets), {}
    peft = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha, "bias": "none"}
    peft |= {"target_modules": modules, "fan_in_fan_out": base.spec.names.input_major}
    spec = _with_adapters(base.spec, peft, modules, lora.dropout)
    for name, shape in weight_shapes(spec).items():
        if name.endswith(LORA_DOWN):
            own[name] = uniform(name.removesuffix(LORA_DOWN), shape, seed, shape[1] ** -0.5)
        elif spec.in_adapter(name):
            own[name] = uniform(name, shape, seed, 3**0.5) if name.endswith(EMBEDDING_UP) else constant(shape, 0.0)
    return _attach(base, spec, peft, lora.dropout, own)


def read_adapter_config(folder: Folder) -> dict[str, Any]:
    if not is_adapter(folder):
        raise UserError(f"{folder.key}: {folder.name} has no {ADAPTER_CONFIG}. Give a PEFT adapter's folder")
    peft = {"r": 8, "lora_alpha": 8} | read_json(folder.path / ADAPTER_CONFIG)
    unusual = [key for key, plain in PLAIN_SETTINGS.items() if peft.get(key, plain[0]) not in plain]
    if key := next(iter(unusual + [key for key in VARIANTS if peft.get(key)]), None):
        raise UserError(
            f"{folder.key}: {folder.name} has {key}={peft[key]!r}, which is not supported. "
            "Merge it with PEFT, and train on the result"
        )
    return peft


def stored_weights(folder: Folder) -> Tensors:
    """A model's tensors, or an adapter's under the names that they have in the model."""
    if not is_adapter(folder):
        return folder.tensors()
    stored = folder.tensors(ADAPTER_FILES).items()
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in stored if not UNREAD_COPIES.search(name)}


def _trains_whole(peft: dict[str, Any], key: str) -> bool:
    """PEFT also stores embeddings that it does not train, in case they were resized."""
    if key.endswith("bias") and peft.get("bias", "none") != "none":
        return True
    return any(f"{module}." in key for module in peft.get("modules_to_save") or ())


def _with_whole_tensors(base: Pretrained, peft: dict[str, Any], own: Tensors) -> tuple[Pretrained, ModelSpec]:
    """The base, resized or untied if the adapter's vocabulary is, and its spec with the adapter's tensors."""
    keys = {key.replace(".base_layer.", "."): key for key in sorted(own) if ".lora_" not in key}
    vocabulary = [keys[name] for module in _vocabulary_modules(base.spec) if (name := f"{module}.weight") in keys]
    if vocabulary and (rows := own[vocabulary[0]].shape[0]) != base.spec.vocab:
        base = with_vocabulary(base, rows)
    if any(_trains_whole(peft, key) for key in vocabulary):  # PEFT trains a copy
        base = untied(base)
    spec = base.spec
    names = {name: name for name in weight_shapes(spec) if ".experts." not in name} | spec.aliases
    replaced = {names[name]: key for name in names if (key := keys.get(spec.names.module_name(name)))}
    frozen = frozenset(key for key in replaced.values() if not _trains_whole(peft, key))
    return base, replace(spec, replaced=replaced, replaced_frozen=frozen)


def with_stored_adapter(base: Pretrained, folder: Folder, dropout: float = 0.0) -> Pretrained:
    peft, own = read_adapter_config(folder), stored_weights(folder)
    base, spec = _with_whole_tensors(base, peft, own)
    vocabulary = _vocabulary_modules(spec)
    modules = [m for m in (*projection_shapes(spec), *vocabulary) if {m + LORA_DOWN, m + EMBEDDING_DOWN} & set(own)]
    spec = _with_adapters(spec, peft, modules, dropout)
    shapes = {name: shape for name, shape in weight_shapes(spec).items() if spec.in_adapter(name)}
    twins = {f"{module}{inner}.weight" for module in vocabulary for inner in ("", ".base_layer")}  # of a tied tensor
    if (strays := set(own) - set(shapes) - twins) or not modules:
        raise UserError(
            f"{folder.key}: {folder.name} holds {min(strays, default='no LoRA weights')}, which has no place in "
            f"{base.name}. Check the base model, or merge the adapter with PEFT"
        )
    for name, shape in shapes.items():
        if name not in own:
            raise UserError(f"{folder.key}: {folder.name} has no tensor {name}, which its {ADAPTER_CONFIG} calls for")
        check_tensor(f"the adapter for {base.name}", name, own[name], shape)
    return _attach(base, spec, peft, dropout, {name: own[name] for name in shapes})
