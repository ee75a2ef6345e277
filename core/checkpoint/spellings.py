"""The other forms in which checkpoints store weights: in FP8 blocks, and with a layer's experts fused."""

import re
from functools import partial

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ModelSpec

BLOCKS_AT_ONCE = 8


def _dequantized(name: str, weight: StoredTensor, scales: StoredTensor, block: list[int]) -> StoredTensor:
    *stack, height, width = weight.shape
    if scales.shape != (*stack, -(-height // block[0]), -(-width // block[1])) or not scales.dtype.is_floating_point:
        raise UserError(
            f"{name} is {list(weight.shape)}, so its scales cannot be {list(scales.shape)} in blocks of {block}"
        )

    def make(rows: range) -> Tensor:
        own = rows if stack else range(rows.start // block[0], -(-rows.stop // block[0]))
        values, spread = weight.read_rows(rows), scales.read_rows(own).repeat_interleave(block[0], -2)
        return values * spread.repeat_interleave(block[1], -1)[..., : values.shape[-2], :width]

    return StoredTensor.made(weight.shape, torch.bfloat16, make, 1 if stack else BLOCKS_AT_ONCE * block[0])


def dequantize(stored: Tensors, block: list[int] | None) -> Tensors:
    tensors = dict(stored)
    for name, tensor in stored.items():
        if tensor.dtype == torch.float8_e4m3fn:
            if block is None or f"{name}_scale_inv" not in stored:
                raise UserError(f"{name} is FP8, but the checkpoint has no scales or no weight_block_size for it")
            tensors[name] = _dequantized(name, tensor, tensors.pop(f"{name}_scale_inv"), block)
    return tensors


def _expert_rows(fused: StoredTensor, expert: int, first: int, rows: range) -> Tensor:
    return fused.read_into(torch.empty(1, len(rows), fused.shape[2]), (expert, first + rows.start, 0))[0]


def split_experts(stored: Tensors, spec: ModelSpec) -> Tensors:
    """transformers 5 stacks a layer's experts, and puts each one's gate above its up projection."""
    tensors, (gate, up, down) = dict(stored), spec.names.expert
    for name, fused in stored.items():
        found = re.fullmatch(rf"({re.escape(spec.names.layers)}\.\d+)\.\w+\.experts\.(gate_up|down)_proj", name)
        if found and len(fused.shape) == 3:
            parts = (down,) if found[2] == "down" else (gate, up)
            shape = tensors.pop(name).shape[1] // len(parts), fused.shape[2]
            for expert in range(fused.shape[0]):
                for index, part in enumerate(parts):
                    made = StoredTensor.made(
                        shape, fused.dtype, partial(_expert_rows, fused, expert, index * shape[0]), shape[0]
                    )
                    tensors[f"{found[1]}.{spec.names.moe}.experts.{expert}.{part}.weight"] = made
    return tensors
