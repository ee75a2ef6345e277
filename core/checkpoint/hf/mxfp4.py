"""Reads experts that are stored in MXFP4 (Rouhani et al., 2023, arXiv:2310.10537), and unpacks them on the device.

`NAME_blocks` is `[experts, out, in / 32, 16]` bytes of two values each, the low four bits first. `NAME_scales` is
`[experts, out, in / 32]`, each block's power of two plus 127. They stand for `NAME`, which is `[experts, in, out]`.
"""

import math
from functools import cache, partial

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.boxes import Shape

BLOCK_VALUES = 32
BLOCK_BYTES = 16
SCALE_BIAS = 127
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the three low bits. The fourth is the sign


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """By a byte's value: the two bf16 values that it packs, as one int32, and the bf16 scale that it stands for."""
    by_code = [*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)]
    pairs = torch.tensor([(by_code[byte & 0xF], by_code[byte >> 4]) for byte in range(256)], dtype=torch.bfloat16)
    powers = torch.tensor([2.0 ** (byte - SCALE_BIAS) for byte in range(256)], dtype=torch.bfloat16)
    return pairs.view(torch.int32).flatten().to(device), powers.to(device)


def _unpack_into(blocks: StoredTensor, scales: StoredTensor, target: Tensor, offset: Shape) -> None:
    """Fills `target` `[1, in, out]` with a part of one expert's matrix. Only packed bytes travel to its device."""
    expert, first_input, first_output = offset
    _, inputs, outputs = target.shape
    first_block, skipped = divmod(first_input, BLOCK_VALUES)
    start = (expert, first_output, first_block)
    size = (1, outputs, math.ceil((skipped + inputs) / BLOCK_VALUES))
    packed = blocks.read_block((*start, 0), (*size, BLOCK_BYTES), target.device).flatten()
    exponents = scales.read_block(start, size, target.device).flatten()

    pairs, powers = _tables(target.device)
    values = pairs.index_select(0, packed.int()).view(torch.bfloat16).view(-1, BLOCK_VALUES)  # [blocks, 32]
    values *= powers.index_select(0, exponents.int())[:, None]
    target[0].copy_(values.view(outputs, -1)[:, skipped : skipped + inputs].T)


def _unpacked(name: str, blocks: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    if scales is None:
        raise UserError(f"{name}_blocks is MXFP4, but the checkpoint has no {name}_scales")
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, BLOCK_BYTES) or scales.dtype != torch.uint8:
        raise UserError(
            f"{name}_blocks is {list(blocks.shape)} and its scales are {scales.dtype} {list(scales.shape)}. "
            f"MXFP4 needs [experts, out, blocks, {BLOCK_BYTES}], and a byte for each block"
        )
    experts, outputs, block_count = scales.shape
    shape = (experts, block_count * BLOCK_VALUES, outputs)
    # bf16 holds every such value exactly.
    return StoredTensor.derived(shape, torch.bfloat16, partial(_unpack_into, blocks, scales), rows=1)


def unpack_mxfp4(stored: Tensors) -> Tensors:
    """`stored`, with one lazy bf16 tensor in place of each pair of blocks and scales."""
    tensors = dict(stored)
    for blocks_name, blocks in stored.items():
        if blocks_name.endswith("_blocks") and blocks.dtype == torch.uint8:
            name = blocks_name.removesuffix("_blocks")
            tensors[name] = _unpacked(name, tensors.pop(blocks_name), tensors.pop(f"{name}_scales", None))
    return tensors
