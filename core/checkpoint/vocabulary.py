"""A model with its embedding and head resized, or untied."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import MadePiece, StoredTensor, Tensors
from stillhouse.core.model.sizes import changed


def _with_rows(stored: StoredTensor, rows: int) -> StoredTensor:
    """Each new row is the mean of the old ones, so that the model's predictions hardly move."""

    @cache
    def mean() -> Tensor:
        return torch.stack([block.sum(0) for block in stored.blocks(torch.float64)]).sum(0) / stored.shape[0]

    size = rows - stored.shape[0], stored.shape[1]
    added = [MadePiece(lambda: mean().expand(size), (stored.shape[0], 0), size)] * (size[0] > 0)
    return StoredTensor((rows, stored.shape[1]), stored.dtype, (*stored.pieces, *added))


def with_vocabulary(model: Pretrained, rows: int) -> Pretrained:
    """Makes the embedding and the head, tied or not, that long."""

    def weights() -> Tensors:
        tensors = model.weights()
        return tensors | {n: _with_rows(tensors[n], rows) for n in (model.spec.embedding_name, model.spec.head_name)}

    config = changed(model.config, {"vocab": rows})
    return replace(model, config=config, spec=replace(model.spec, vocab=rows), weights=weights)


def untied(model: Pretrained) -> Pretrained:
    if not model.spec.tied:
        return model
    spec, setting = replace(model.spec, tied=False), {"tie_word_embeddings": False}

    def weights() -> Tensors:
        tensors = model.weights()
        return tensors | {spec.head_name: tensors[spec.embedding_name]}

    return replace(model, config=changed(model.config, setting) | setting, spec=spec, weights=weights)
