"""Changes to a pretrained model's embedding and head: resizing them, and untying them."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import ComputedPiece, StoredTensor, Tensors
from stillhouse.core.model.spec.sizes import changed


def _resized(stored: StoredTensor, rows: int) -> StoredTensor:
    """A `[vocab, hidden]` matrix, cut or extended to `[rows, hidden]`.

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
    """`model` with `rows` rows in its head, tied or not, and in each of its embeddings."""
    spec = replace(model.spec, vocab=rows)
    names = [spec.embedding_name, spec.head_name]
    changes = {"vocab": rows}
    if spec.layer_embedding is not None and spec.names.layer_inputs is not None:
        names.append(f"{spec.names.layer_inputs.table}.weight")
        spec = replace(spec, layer_embedding=replace(spec.layer_embedding, vocab=rows))
        changes["vocab_size_per_layer_input"] = rows

    def weights() -> Tensors:
        tensors = model.weights()
        return tensors | {name: _resized(tensors[name], rows) for name in names}

    return replace(model, config=changed(model.config, changes), spec=spec, weights=weights)


def untied(model: Pretrained) -> Pretrained:
    """`model` with a head of its own. A head that was tied starts as a copy of the embedding."""
    if not model.spec.tied:
        return model
    spec = replace(model.spec, tied=False)

    def weights() -> Tensors:
        tensors = model.weights()
        return tensors | {spec.head_name: tensors[spec.embedding_name]}

    # A multimodal config states this twice: in its text part, where `changed` writes, and at its top.
    setting = {"tie_word_embeddings": False}
    config = changed(model.config, setting) | setting
    return replace(model, config=config, spec=spec, weights=weights)
