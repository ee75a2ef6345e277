"""Puts a LoRA adapter (Hu et al., 2021, arXiv:2106.09685) on a pretrained model: a new one, or one that PEFT stored."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from stillhouse.core.checkpoint.hf.accounting import check_tensor, is_in_language_model
from stillhouse.core.checkpoint.hf.folders import Folder
from stillhouse.core.checkpoint.hf.names import TransformersNames
from stillhouse.core.checkpoint.hf.peft_format import (
    ADAPTER_CONFIG,
    MERGE_IT,
    PeftConfig,
    adapter_for,
    for_both_namings,
    module_of,
    read_adapter_config,
    stored_weights,
    take_stack_adapters,
    tokens_of,
    trained_tokens,
    whole_tensor_keys,
    with_multimodal_names,
    with_present_names,
    with_rank,
    with_targets,
)
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import untied, with_vision, with_vocabulary
from stillhouse.core.checkpoint.initial import constant, uniform
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.config.schema import LoraConfig
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import projection_shapes, weight_shapes
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.names import matching_names
from stillhouse.parallel.boxes import Shape
from stillhouse.parallel.expert_lora import tensor_prefix
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN, TOKEN_ROWS


def _vocabulary_modules(spec: ModelSpec) -> list[str]:
    """Returns the embedding and the head, by the names of transformers' modules."""
    return [spec.names.module_name(module) for module in (spec.names.embedding, spec.names.head)]


def expert_stacks(spec: ModelSpec) -> list[str]:
    """Returns the tensors in which transformers holds the routed experts: two for each layer that has any."""
    return [spec.names.module_name(stack) for layer in spec.expert_specs for stack in spec.names.stacks_of(layer)]


def _gates(spec: ModelSpec) -> list[str]:
    """Returns the routers, and the gates of shared experts."""
    names = spec.names
    gates = []
    for layer, experts in spec.expert_specs.items():
        gates.append(names.in_moe(layer, names.router))
        if experts.shared_width and experts.shared_gated:
            gates.append(names.in_moe(layer, names.shared_expert_gate))
    return [names.module_name(gate) for gate in gates]


def _adaptable(spec: ModelSpec) -> list[str]:
    return [*projection_shapes(spec), *expert_stacks(spec), *_gates(spec), *_vocabulary_modules(spec)]


def _adapter_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Returns the shapes of the tensors that belong to the adapter, by name."""
    return {name: shape for name, shape in weight_shapes(spec).items() if spec.in_adapter(name)}


def _spec_with_adapters(spec: ModelSpec, peft_config: PeftConfig, targets: Iterable[str], dropout: float) -> ModelSpec:
    adapters = {target: adapter_for(target, peft_config, dropout) for target in targets}
    on_experts = adapters.keys() & expert_stacks(spec)
    if peft_config.get("use_dora") and dropout:
        raise UserError("A DoRA adapter trains without dropout here. Unset model.lora.dropout")
    if dropout and on_experts == adapters.keys():
        raise UserError("model.lora.dropout does not reach routed experts, and only they are adapted. Unset it")
    return replace(spec, adapters=adapters)


def _with_named_targets(peft_config: PeftConfig, base: Pretrained, targets: Collection[str]) -> PeftConfig:
    """Returns a config that lists the targets. Where transformers has no linear layer, PEFT adapts a tensor."""
    names = TransformersNames(base.config)
    stacks = expert_stacks(base.spec)
    routers = [gate for gate in _gates(base.spec) if gate in targets]
    routers = [router for router in routers if not isinstance(names.modules.get(router), torch.nn.Linear)]
    parameters = [target for target in targets if target in stacks] + [f"{router}.weight" for router in routers]
    return with_targets(peft_config, [target for target in targets if target not in {*stacks, *routers}], parameters)


def _attach(
    base: Pretrained, spec: ModelSpec, peft_config: PeftConfig, dropout: float, adapter_weights: Tensors
) -> Pretrained:
    """Returns `base` with the adapter on it, whose config names the base so that it is found from any directory."""
    folder = base.folder
    base_location = base.name
    if folder is not None and folder.is_local:
        base_location = str(folder.path.resolve())
    peft_config = peft_config | {
        "base_model_name_or_path": base_location,
        "revision": None if folder is None else folder.revision,
        "lora_dropout": 0.0 if peft_config.get("target_parameters") else dropout,  # PEFT refuses to load both
    }
    if base_class := spec.names.class_with_two_namings:
        peft_config = for_both_namings(peft_config)
        peft_config["auto_mapping"] = {"base_model_class": base_class, "parent_library": "transformers"}
    return replace(
        base, spec=spec, weights=lambda: base.weights() | adapter_weights, adapter_config=peft_config, base=base
    )


def _matching_targets(spec: ModelSpec, pattern: str) -> set[str]:
    """Returns what a pattern selects. It selects routers and gates only if it matches nothing else."""
    stacks = expert_stacks(spec)
    if pattern == "all-linear":
        return {*projection_shapes(spec), *stacks}
    # As in PEFT, the name of an expert's projection stands for the stack that holds it.
    gate, up, down = spec.names.expert
    aliases = {
        f"{stack.rpartition('.')[0]}.{projection}": stack
        for stack in stacks
        for projection in ((down,) if stack.endswith(".down_proj") else (gate, up))
    }
    found = matching_names(pattern, _adaptable(spec), aliases, "model.lora.targets")
    return found.difference(_gates(spec)) or found


def chosen_targets(spec: ModelSpec, patterns: str | list[str], with_experts: bool) -> list[str]:
    """Returns the modules and stacks that `model.lora.targets` names, in the model's order."""
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        chosen |= _matching_targets(spec, pattern)
    if not with_experts:
        chosen.difference_update(expert_stacks(spec))
    if not chosen:
        raise UserError(
            "model.lora.targets names only routed experts, which get no adapter. Set model.lora.experts=true"
        )
    return [target for target in _adaptable(spec) if target in chosen]


def _initial_weight(name: str, shape: Shape, seed: int) -> StoredTensor:
    """Returns a new adapter's tensor, at PEFT's scale. One of A and B is zero, so the model starts as its base."""
    if name.endswith(LORA_DOWN):  # a projection's A: [rank, in]
        fan_in = shape[1]
        return uniform(name.removesuffix(LORA_DOWN), shape, seed, bound=fan_in**-0.5)
    if name.endswith(EMBEDDING_UP):  # an embedding's B, with variance 1
        return uniform(name, shape, seed, bound=3**0.5)
    return constant(shape, 0.0)  # a projection's B, or an embedding's A


def with_new_adapter(base: Pretrained, lora: LoraConfig, seed: int) -> Pretrained:
    with_experts = lora.experts is not False
    try:
        targets = chosen_targets(base.spec, lora.targets, with_experts)
    except UserError:
        if not base.spec.leaves_out_vision:
            raise
        base = with_vision(base)  # a target that only the optional encoder has asks for that
        targets = chosen_targets(base.spec, lora.targets, with_experts)
    peft_config = {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "bias": "none",
        "fan_in_fan_out": base.spec.names.input_major,
    }
    peft_config = _with_named_targets(peft_config, base, targets)
    if any(target.endswith(".experts.gate_up_proj") for target in targets):
        # PEFT doubles this rank for a config that names gate_proj and up_proj, as this one does once PEFT has saved it.
        peft_config = with_rank(peft_config, "experts.gate_up_proj", lora.rank, lora.alpha / lora.rank)
    spec = _spec_with_adapters(base.spec, peft_config, targets, lora.dropout)
    adapter_weights = {name: _initial_weight(name, shape, seed) for name, shape in _adapter_shapes(spec).items()}
    return _attach(base, spec, peft_config, lora.dropout, adapter_weights)


def _is_trained(peft_config: PeftConfig, key: str) -> bool:
    """Returns whether PEFT trains a whole tensor. It also stores frozen embeddings, in case they were resized."""
    if key.endswith("bias") and peft_config.get("bias", "none") != "none":
        return True
    modules_to_save = peft_config.get("modules_to_save") or ()
    return any(f"{module}." in key for module in modules_to_save)


def _with_adapters_vocabulary(base: Pretrained, peft_config: PeftConfig, stored: Tensors) -> Pretrained:
    """Returns `base`, resized or untied to suit the embedding, the head and the rows that the adapter holds."""
    whole_keys = whole_tensor_keys(stored)
    names = [f"{module}.weight" for module in _vocabulary_modules(base.spec)]
    vocabulary_keys = [whole_keys[name] for name in names if name in whole_keys]
    rows = base.spec.vocab
    if vocabulary_keys:
        rows = stored[vocabulary_keys[0]].shape[0]
    while not vocabulary_keys and rows in trained_tokens(peft_config):  # new tokens, each with a row of its own
        rows += 1
    if rows != base.spec.vocab:
        base = with_vocabulary(base, rows)
    if any(_is_trained(peft_config, key) for key in vocabulary_keys):  # PEFT trains a copy, which breaks a tie
        base = untied(base)
    return base


def _spec_with_whole_tensors(spec: ModelSpec, peft_config: PeftConfig, stored: Tensors) -> ModelSpec:
    """Returns `spec`, told which of the base's weights the adapter replaces, and which of those stay frozen."""
    whole_keys = whole_tensor_keys(stored)
    # The weight that each name stands for. A tied weight has two names.
    weight_by_name = {name: name for name in weight_shapes(spec) if not spec.names.is_expert(name)} | spec.aliases
    replaced = {}
    for name, weight in weight_by_name.items():
        key = whole_keys.get(spec.names.module_name(name))
        if key is not None:
            replaced[weight] = key
    frozen = frozenset(key for key in replaced.values() if not _is_trained(peft_config, key))
    return replace(spec, replaced=replaced, replaced_frozen=frozen)


def _spec_with_token_rows(spec: ModelSpec, peft_config: PeftConfig, stored: Tensors, folder: Folder) -> ModelSpec:
    token_rows: dict[str, tuple[int, ...]] = {}
    for module in spec.vocabulary_modules:
        name = spec.names.module_name(module)
        tokens = tokens_of(name, peft_config)
        follows_embedding = spec.tied and module == spec.names.head and tokens == token_rows.get(spec.names.embedding)
        if name + TOKEN_ROWS in stored and not follows_embedding:
            token_rows[module] = tokens
    if outside := [token for token in trained_tokens(peft_config) if not 0 <= token < spec.vocab]:
        raise UserError(
            f"{folder.key}: {folder.name} trains the token {outside[0]}, and its base has {spec.vocab} tokens. "
            "Check the base model, or save the adapter with save_embedding_layers=True"
        )
    return replace(spec, token_rows=token_rows)


def _check_tying(spec: ModelSpec, peft_config: PeftConfig, stored: Tensors, folder: Folder) -> None:
    """Refuses `ensure_weight_tying` where it does anything: it shares LoRA or a trained copy with a tied head."""
    keys = [key for key in stored if module_of(key) in _vocabulary_modules(spec)]
    is_shared = any(".lora_" in key or _is_trained(peft_config, key) for key in keys)
    if peft_config.get("ensure_weight_tying") and spec.tied and is_shared:
        raise UserError(f"{folder.key}: {folder.name} has ensure_weight_tying=True, which is not supported. {MERGE_IT}")


def _carried_tensors(stored: Tensors, used: Collection[str], spec: ModelSpec, names: TransformersNames) -> Tensors:
    """Returns what the adapter holds for modules that only pass through the model, such as an audio encoder."""

    def is_carried(key: str) -> bool:
        return module_of(key) in names.modules and not is_in_language_model(spec, key) and not is_visual(spec, key)

    return {
        key: tensor for key, tensor in stored.items() if spec.carries_others and key not in used and is_carried(key)
    }


def _check_adapter_weights(stored: Tensors, spec: ModelSpec, folder: Folder, base_name: str) -> None:
    """Refuses an adapter that holds other tensors than `spec` calls for, or lacks one."""
    shapes = _adapter_shapes(spec)
    unexpected = set(stored) - set(shapes)
    if spec.tied:  # a tied tensor may be stored under both modules, and only one is read
        unexpected -= {key for key in stored if module_of(key) in _vocabulary_modules(spec) and ".lora_" not in key}
    if unexpected or not spec.adapters:
        what = (
            f"{min(unexpected)}, which has no place in" if unexpected else "no LoRA weights for the language model of"
        )
        raise UserError(
            f"{folder.key}: {folder.name} holds {what} {base_name}. Check the base model. If it is right: {MERGE_IT}"
        )
    for name, shape in shapes.items():
        if name not in stored:
            raise UserError(f"{folder.key}: {folder.name} has no tensor {name}, which its {ADAPTER_CONFIG} calls for")
        check_tensor(f"the adapter for {base_name}", name, stored[name], shape)


def with_stored_adapter(base: Pretrained, folder: Folder, dropout: float = 0.0) -> Pretrained:
    """Returns `base` with the adapter in `folder`. Its tensors, not its `target_modules`, say what is adapted."""
    peft_config = read_adapter_config(folder)
    names = TransformersNames(base.config)
    in_file = stored_weights(folder)
    stored = in_file
    if base.spec.names.class_with_two_namings:
        peft_config = for_both_namings(peft_config)
        stored = with_multimodal_names(stored)
    whole = base.spec.with_vision()
    known_modules = {
        module_of(whole.names.module_name(name)) for name in (*weight_shapes(whole), *expert_stacks(whole))
    }
    stored = with_present_names(stored, known_modules | set(_vocabulary_modules(whole)), names)
    if any(is_visual(whole, name) for name in stored):
        base = with_vision(base)
    _check_tying(base.spec, peft_config, stored, folder)
    base = _with_adapters_vocabulary(base, peft_config, stored)

    by_stack, peft_config = take_stack_adapters(stored, base.spec, peft_config)
    spec = _spec_with_whole_tensors(base.spec, peft_config, stored)
    spec = _spec_with_token_rows(spec, peft_config, stored, folder)
    modules = {module_of(key) for key in stored if key.endswith((LORA_DOWN, EMBEDDING_DOWN))}
    targets = [target for target in _adaptable(spec) if target in modules or target in by_stack]
    spec = _spec_with_adapters(spec, peft_config, targets, dropout)
    for stack, factors in by_stack.items():
        stored |= {tensor_prefix(stack, spec.adapters) + suffix: tensor for suffix, tensor in factors.items()}

    shapes = _adapter_shapes(spec)
    carried = _carried_tensors(stored, shapes, spec, names)
    _check_adapter_weights({key: stored[key] for key in stored if key not in carried}, spec, folder, base.name)
    # The config's own way to select the targets may no longer find them under their present names.
    if by_stack or stored.keys() != in_file.keys() or spec.names.class_with_two_namings:
        peft_config = _with_named_targets(peft_config, base, [*targets, *sorted(modules.difference(targets))])
    model = _attach(base, spec, peft_config, dropout, {name: stored[name] for name in shapes})
    return replace(
        model, has_stored_adapter=True, carried_adapter=carried, stored=lambda: [*base.stored(), *in_file.values()]
    )
