"""Fingerprints weights by some rows of each tensor. Training moves all rows, so a fine-tuned copy differs in these.

The rows follow from a tensor's shape alone, so it makes no difference how the files are named, cut or sharded.
"""

import hashlib
import json
import math
from collections.abc import Sequence

import torch

from stillhouse.core.checkpoint.tensors import FilePiece, StoredTensor, TensorPiece, Tensors

TENSOR_ELEMENTS = 2**16  # a tensor of this size is read whole
MODEL_ELEMENTS = 2**26  # a model with very many tensors gives fewer rows of each
# A dequantized, merged or unfused tensor is computed a large piece at a time, so only one piece of so many is read.
COMPUTED_TENSORS = 64


def is_in_files(tensor: StoredTensor) -> bool:
    return any(isinstance(piece, FilePiece) for piece in tensor.pieces)


def _read_every_nth_row(tensor: StoredTensor, pieces: Sequence[TensorPiece], stride: int) -> torch.Tensor:
    """Returns `tensor[::stride]` in fp32, with one read of each of `pieces`. What they do not hold is zero."""
    height = tensor.shape[0]
    rows = torch.zeros(math.ceil(height / stride), *tensor.shape[1:])
    for piece in pieces:
        top = piece.offset[0]
        first = math.ceil(top / stride)
        stop = math.ceil(min(top + piece.size[0], height) / stride)
        if first >= stop:
            continue
        columns = [slice(start, start + size) for start, size in zip(piece.offset[1:], piece.size[1:], strict=True)]
        in_piece = slice(first * stride - top, (stop - 1) * stride - top + 1, stride)
        piece.copy_to(rows[(slice(first, stop), *columns)], (in_piece,))
    return rows


def _tensor_digest(tensor: StoredTensor, elements: int, dtype: torch.dtype) -> str:
    if tensor.shape:
        pieces = [piece for piece in tensor.pieces if isinstance(piece, FilePiece)] or tensor.pieces[:1]
        row_count = max(1, elements // max(1, math.prod(tensor.shape[1:])))
        values = _read_every_nth_row(tensor, pieces, stride=max(1, math.ceil(tensor.shape[0] / row_count)))
    else:
        values = tensor.read_into(torch.empty(()), ())
    rounded = values.to(dtype).float().nan_to_num().flatten()  # a NaN's bits do not survive a cast
    return hashlib.sha256(rounded.numpy().data).hexdigest()


def elements_to_sample(tensors: Tensors) -> int:
    """Returns how many elements of each tensor a fingerprint reads."""
    return min(TENSOR_ELEMENTS, MODEL_ELEMENTS // max(1, len(tensors)))


def sampled_digests(tensors: Tensors, elements: int, dtype: torch.dtype = torch.float32) -> dict[str, str]:
    """Returns a digest of about so many `elements` of each tensor, as rounded to `dtype`."""
    computed = sorted(name for name, tensor in tensors.items() if not is_in_files(tensor))
    names = [name for name, tensor in tensors.items() if is_in_files(tensor)]
    names += computed[:: max(1, math.ceil(len(computed) / COMPUTED_TENSORS))]
    return {name: _tensor_digest(tensors[name], elements, dtype) for name in names}


def weights_digest(tensors: Tensors) -> str:
    """Returns a digest of every tensor's name and shape, and of the sampled values."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return digest_of([shapes, sampled_digests(tensors, elements_to_sample(tensors))])


def digest_of(value: object) -> str:
    """Returns a short digest of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
