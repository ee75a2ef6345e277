"""Gives an adapter trainable rows for the tokens that its frozen base has never learned."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.peft_format import for_both_namings
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.lora import TOKEN_ROWS

DUPLICATE_DISTANCE = 0.02  # as a share of a row's mean length; unused rows drift apart a little, by rounding


def _table_name(spec: ModelSpec, module: str) -> str:
    """Returns the name of the tensor that a module reads, which may be a tied one or the adapter's own."""
    name = spec.aliases.get(f"{module}.weight", f"{module}.weight")
    return spec.replaced.get(name, name)


def trains_whole(spec: ModelSpec, module: str) -> bool:
    """Returns whether the adapter trains its own copy of an embedding or of the head."""
    name = _table_name(spec, module)
    return spec.in_adapter(name) and name not in spec.replaced_frozen


def modules_for_rows(spec: ModelSpec) -> list[str]:
    """Returns the embeddings and the head that can take trained rows. PEFT has none beside LoRA or a trained copy."""
    names = spec.names
    modules = [each for each in spec.vocabulary_modules if not spec.adapter_on(each) and not trains_whole(spec, each)]
    # A tied head gets the embedding's rows, so it needs none of its own, and must be free to take them.
    if spec.tied and names.head not in modules:
        return [module for module in modules if module != names.embedding]
    if spec.tied and names.embedding in modules and names.head not in spec.token_rows:
        modules.remove(names.head)
    return modules


def with_token_rows(model: Pretrained, tokens: Collection[int]) -> Pretrained:
    """Returns `model`, whose adapter also trains the rows of `tokens`. Each starts as the frozen row."""
    spec = model.spec
    added = {
        module: sorted(set(tokens).difference(spec.token_rows.get(module, ()))) for module in modules_for_rows(spec)
    }
    added = {module: new for module, new in added.items() if new}
    if not added:
        return model
    token_rows = dict(spec.token_rows) | {
        module: (*spec.token_rows.get(module, ()), *new) for module, new in added.items()
    }

    def rows_of(module: str, name: str, tensors: Tensors) -> StoredTensor:
        table = tensors[_table_name(spec, module)]

        def read(_: range) -> Tensor:
            earlier = [tensors[name].read_rows()] if name in tensors else []
            return torch.cat([*earlier, *(table.read_rows(range(token, token + 1)) for token in added[module])])

        count = len(token_rows[module])
        return StoredTensor.computed((count, table.shape[1]), torch.float32, read, rows=count)

    def weights() -> Tensors:
        tensors = model.weights()
        names = {module: spec.names.module_name(module) + TOKEN_ROWS for module in added}
        return tensors | {name: rows_of(module, name, tensors) for module, name in names.items()}

    indices = {spec.names.module_name(module): list(ids) for module, ids in token_rows.items()}
    peft_config = (model.adapter_config or {}) | {"trainable_token_indices": indices}
    if spec.names.class_with_two_namings:
        peft_config = for_both_namings(peft_config)
    return replace(model, spec=replace(spec, token_rows=token_rows), weights=weights, adapter_config=peft_config)


def is_frozen_in_head(spec: ModelSpec, token: int) -> bool:
    """Returns whether an adapter leaves a token's row of the head as it is."""
    has_row = spec.head_rows_module is not None and token in spec.token_rows[spec.head_rows_module]
    return not (has_row or spec.adapter_on(spec.names.head) or trains_whole(spec, spec.names.head))


def count_duplicate_rows(model: Pretrained, token: int) -> int:
    """Returns how many other rows of the head are nearly the same as the token's.

    The rows of tokens that a model never saw are all alike. Those tokens get the same logit, so none can be likely.
    """
    head = model.weights()[_table_name(model.spec, model.spec.names.head)]  # [vocab, hidden]
    row = head.read_rows(range(token, token + 1))  # [1, hidden]
    distances = []
    lengths = []
    for block in head.blocks(torch.float32):
        distances.append((block - row).norm(dim=1))
        lengths.append(block.norm(dim=1))
    return int((torch.cat(distances) <= DUPLICATE_DISTANCE * torch.cat(lengths).mean()).sum()) - 1
