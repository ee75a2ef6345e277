"""Gives each tensor of a checkpoint its place: a weight of the model, another name for one, or a carried tensor."""

import torch

from stillhouse.core.checkpoint.hf.folders import Folder
from stillhouse.core.checkpoint.hf.names import BUFFER_NAMES, TransformersNames
from stillhouse.core.checkpoint.hf.weight_formats import expert_matrices, with_own_experts
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.boxes import Shape


def check_tensor(owner: str, name: str, tensor: StoredTensor, shape: Shape) -> None:
    """Refuses a tensor that is not floating-point or not of `shape`. `owner` says where it is, for the message."""
    if tensor.shape != shape or not tensor.dtype.is_floating_point:
        raise UserError(
            f"{name} in {owner} is {tensor.dtype} {list(tensor.shape)}, "
            f"but the model's config.json calls for floating-point {list(shape)}"
        )


def ignored_tensor_error(key: str, model: str, name: str) -> UserError:
    return UserError(
        f"{key}: {model} holds {name}, which would change its results, but which the model in its config.json does "
        "not read. Correct that file, or if the tensor is a leftover, load and save the model with transformers"
    )


def is_in_language_model(spec: ModelSpec, module_name: str) -> bool:
    """Returns whether a name of transformers' lies in the embedding, a layer, the final norm or the head."""
    names = spec.names
    layer = names.layer_of(module_name)
    if layer is not None:
        return layer < spec.layers
    modules = (*spec.vocabulary_modules, names.final_norm)
    return module_name.startswith(tuple(prefix for module in modules for prefix in names.prefixes(module)))


def _have_equal_values(first: StoredTensor, second: StoredTensor) -> bool:
    block_pairs = zip(first.blocks(torch.float32), second.blocks(torch.float32), strict=True)
    return first.shape == second.shape and all(torch.equal(*blocks) for blocks in block_pairs)


def _with_own_names(folder: Folder, stored: Tensors, spec: ModelSpec, names: TransformersNames) -> Tensors:
    """Returns `stored`, with each tensor that the model knows once, and under the model's name for it."""
    own_names = {name: name for name in weight_shapes(spec.with_vision())} | spec.aliases
    for stack, by_expert in expert_matrices(spec).items():
        own_names |= {name: name for name in (stack, *(name for matrices in by_expert for name in matrices))}
    if not stored.keys() <= own_names.keys():  # only then is transformers asked, which takes a second or two
        by_identity = {names.identity(name): own for name, own in own_names.items()}
        own_names = {name: by_identity.get(names.identity(name), name) for name in stored} | own_names

    tensors: Tensors = {}
    first_names = {}
    for name in sorted(stored, key=lambda name: name != own_names[name]):
        own = own_names[name]
        if own not in tensors:
            tensors[own] = stored[name]
            first_names[own] = name
        elif not _have_equal_values(tensors[own], stored[name]):
            is_tied = spec.tied and own == spec.embedding_name
            fix = "Set tie_word_embeddings to false in its config.json" if is_tied else "Remove the wrong one"
            raise UserError(
                f"{folder.key}: {folder.name} {'ties' if is_tied else 'loads'} {name} to {first_names[own]}, "
                f"yet stores different values for them. {fix}"
            )
    return tensors


def _missing_tensor_error(folder: Folder, name: str, unclaimed: Tensors, spec: ModelSpec) -> UserError:
    message = f"{folder.key}: {folder.name} has no tensor {name}, which its config.json calls for"
    module, _, leaf = name.rpartition(".")
    wrapped = next((other for other in unclaimed if f"{module}." in other and other.endswith(leaf)), None)
    if any(".lora_" in other for other in unclaimed):
        message += ". It has PEFT's layers in it, so save the adapter alone, or call merge_and_unload before saving"
    elif wrapped is not None:
        message += f". It has {wrapped}, so save the model again without the wrapper that gave it that name"
    elif name == spec.head_name:
        message += ". AutoModel leaves out the head, so save the model from AutoModelForCausalLM"
    return UserError(message)


def _carried(folder: Folder, others: Tensors, spec: ModelSpec, names: TransformersNames, drafts: bool) -> Tensors:
    """Returns the tensors that pass through unchanged, and refuses any that should have an effect."""
    unknown = []
    for name in others:
        is_loaded = names.is_loaded(name)
        if not is_loaded and names.is_known_as_unused(name):
            continue
        if is_loaded and not spec.carries_others and spec.user_family:
            raise UserError(f"The family {spec.user_family} has no place for {name}, which transformers uses")
        if is_in_language_model(spec, names.target(name)) or (is_loaded and not spec.carries_others):
            raise ignored_tensor_error(folder.key, folder.name, name)
        if not is_loaded and not (drafts and spec.names.layer_of(name) is not None):
            unknown.append(name)
    if unknown:
        message = "%s holds %d tensors that its model does not use, such as %s. They pass unchanged into an export"
        log.warning(message, folder.name, len(unknown), unknown[0])
    return {CARRIED + name: tensor for name, tensor in others.items()}


def accounted_weights(
    folder: Folder, stored: Tensors, spec: ModelSpec, names: TransformersNames, *, has_prediction_layers: bool
) -> Tensors:
    """Returns a folder's weights under the model's own names, and its other tensors under `CARRIED`.

    With `has_prediction_layers`, further layers follow the model's own, which only draft tokens.
    """
    stored = {name: tensor for name, tensor in stored.items() if not BUFFER_NAMES.search(name)}
    unclaimed = with_own_experts(_with_own_names(folder, stored, spec, names), spec)
    weights = {}
    for name, shape in weight_shapes(spec).items():
        if name not in unclaimed:
            raise _missing_tensor_error(folder, name, unclaimed, spec)
        weights[name] = unclaimed.pop(name)
        check_tensor(folder.name, name, weights[name], shape)
    return weights | _carried(folder, unclaimed, spec, names, has_prediction_layers)
