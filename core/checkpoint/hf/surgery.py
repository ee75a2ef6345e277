"""Derives one `Pretrained` from another, lazily: resized, untied, or with its vision encoder."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.accounting import check_tensor
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.tensors import ComputedPiece, StoredTensor, Tensors
from stillhouse.core.model.families.named_sizes import with_config_changes
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.utils.errors import UserError


def _resized(stored: StoredTensor, rows: int) -> StoredTensor:
    """Returns a `[vocab, hidden]` matrix, cut or extended to `[rows, hidden]`.

    Each new row is the mean of the old ones, so that the model's predictions hardly move.
    """
    old_rows, hidden = stored.shape
    if rows <= old_rows:
        return replace(stored, shape=(rows, hidden))

    @cache
    def mean_row() -> Tensor:
        block_sums = [block.sum(0) for block in stored.blocks(torch.float64)]
        return torch.stack(block_sums).sum(0) / old_rows  # [hidden]

    added_size = (rows - old_rows, hidden)
    added = ComputedPiece(lambda: mean_row().expand(added_size), offset=(old_rows, 0), size=added_size)
    return StoredTensor((rows, hidden), stored.dtype, (*stored.pieces, added))


def with_vocabulary(model: Pretrained, rows: int) -> Pretrained:
    """Returns `model` with `rows` rows in its head, tied or not, and in each of its embeddings."""
    spec = replace(model.spec, vocab=rows)
    names = [spec.embedding_name, spec.head_name]
    changes = {"vocab": rows}
    if spec.layer_embedding is not None:
        names.append(f"{spec.names.layer_inputs.table}.weight")
        spec = replace(spec, layer_embedding=replace(spec.layer_embedding, vocab=rows))
        changes["vocab_size_per_layer_input"] = rows

    def weights() -> Tensors:
        tensors = model.weights()
        return tensors | {name: _resized(tensors[name], rows) for name in names}

    base = model.base and with_vocabulary(model.base, rows)
    return replace(model, config=with_config_changes(model.config, changes), spec=spec, weights=weights, base=base)


def untied(model: Pretrained) -> Pretrained:
    """Returns `model` with a head of its own. A head that was tied starts as a copy of the embedding."""
    if not model.spec.tied:
        return model
    spec = replace(model.spec, tied=False)

    def weights() -> Tensors:
        tensors = model.weights()
        return tensors | {spec.head_name: tensors[spec.embedding_name]}

    # A multimodal config states this twice: in its text part, where changes go, and at its top.
    setting = {"tie_word_embeddings": False}
    config = with_config_changes(model.config, setting) | setting
    return replace(model, config=config, spec=spec, weights=weights)


def with_vision(model: Pretrained) -> Pretrained:
    """Returns `model` with its optional vision encoder. One that has none, or has it already, stays as it is."""
    if not model.spec.leaves_out_vision:
        return model
    spec = model.spec.with_vision()

    def weights() -> Tensors:
        tensors = dict(model.weights())
        for name, shape in weight_shapes(spec).items():
            if name in tensors:
                continue
            if CARRIED + name not in tensors:
                raise UserError(f"Images need the vision encoder of {model.name}, which has no tensor {name}")
            tensors[name] = tensors.pop(CARRIED + name)
            check_tensor(model.name, name, tensors[name], shape)
        return tensors

    # Not cached with an adapter, since merging takes its tensors out of the result.
    if model.base is not None:
        return replace(model, spec=spec, weights=weights, base=with_vision(model.base))
    return replace(model, spec=spec, weights=cache(weights))


def with_vision_carried(weights: Tensors, spec: ModelSpec) -> Tensors:
    """Returns the tensors as they are named without the optional encoder, so that its use changes no fingerprint."""
    if spec.optional_vision is None:
        return weights

    def is_built(name: str) -> bool:
        return is_visual(spec, name) and not name.startswith(CARRIED) and not spec.in_adapter(name)

    return {CARRIED + name if is_built(name) else name: tensor for name, tensor in weights.items()}
