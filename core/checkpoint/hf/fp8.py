"""Reads weights that are stored in FP8, with a scale for each block (DeepSeek-AI, 2024, arXiv:2412.19437) or tensor."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.boxes import Shape

ROWS_PER_PIECE = 2048  # a matrix is dequantized this many rows at a time, and a stack one expert at a time


def _scaled(weight: StoredTensor, scales_of: Callable[[Tensor, Shape], Tensor]) -> StoredTensor:
    """`weight` times its scales, in fp32 on the reader's device. `scales_of` gives them for values at an offset."""

    def fill(target: Tensor, offset: Shape) -> None:
        values = weight.read_block(offset, tuple(target.shape), target.device).float()
        target.copy_(values.mul_(scales_of(values, offset)))

    is_stack = len(weight.shape) > 2
    return StoredTensor.derived(weight.shape, torch.bfloat16, fill, rows=1 if is_stack else ROWS_PER_PIECE)


def _dequantized(name: str, weight: StoredTensor, scales: StoredTensor, block_shape: list[int]) -> StoredTensor:
    """Each FP8 value times the scale of its block. The last block of each side may be cut short.

    `weight` is `[height, width]`, or `[experts, height, width]` for a stack of experts.
    """
    *stack_shape, height, width = weight.shape
    block_height = block_shape[0]
    block_width = block_shape[1]
    scales_shape = (*stack_shape, math.ceil(height / block_height), math.ceil(width / block_width))
    if scales.shape != scales_shape or not scales.dtype.is_floating_point:
        raise UserError(
            f"{name} is {list(weight.shape)}, so its scales cannot be {list(scales.shape)} in blocks of {block_shape}"
        )

    def scales_of(values: Tensor, offset: Shape) -> Tensor:
        *experts, rows, columns = values.shape
        *first_expert, first_row, first_column = offset
        # A matrix has few scales, so all of them are read.
        by_block = scales.read_block((*first_expert, 0, 0), (*experts, *scales.shape[-2:]), values.device)
        block_of_row = torch.arange(first_row, first_row + rows, device=values.device) // block_height
        block_of_column = torch.arange(first_column, first_column + columns, device=values.device) // block_width
        return by_block.index_select(-1, block_of_column).index_select(-2, block_of_row)

    return _scaled(weight, scales_of)


def _scaled_whole(name: str, weight: StoredTensor, scale: StoredTensor) -> StoredTensor:
    if math.prod(scale.shape) != 1 or not scale.dtype.is_floating_point:
        raise UserError(f"{name} has {list(scale.shape)} scales, but the checkpoint has no weight_block_size")

    def scale_of(values: Tensor, offset: Shape) -> Tensor:
        return scale.read_block((0,) * len(scale.shape), scale.shape, values.device).reshape(())

    return _scaled(weight, scale_of)


def dequantize(stored: Tensors, block_shape: list[int] | None) -> Tensors:
    """`stored`, with one lazy bf16 tensor in place of each FP8 weight and its scales."""
    tensors = dict(stored)
    for name, weight in stored.items():
        if weight.dtype != torch.float8_e4m3fn:
            continue
        scales_name = f"{name}_scale_inv"
        if scales_name not in stored:
            raise UserError(f"{name} is FP8, but the checkpoint has no {scales_name}")
        scales = tensors.pop(scales_name)
        if block_shape is None:
            tensors[name] = _scaled_whole(name, weight, scales)
        else:
            tensors[name] = _dequantized(name, weight, scales, block_shape)
        tensors.pop(f"{name.removesuffix('.weight')}.activation_scale", None)  # activations are never quantized here
    return tensors
