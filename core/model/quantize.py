"""Frozen projections in four bits, through bitsandbytes."""

from types import ModuleType

import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.errors import import_extra
from stillhouse.parallel.weight import Weight

BLOCK = 64


def import_quantizer() -> ModuleType:
    return import_extra("bitsandbytes.functional", "bitsandbytes", "quantize=nf4")


def store_quantized(weight: Weight, values: Tensor, input_major: bool) -> None:
    """NF4 in blocks of 64 along the inputs, each with an fp32 scale. Every product unpacks it for its own use."""
    library = import_quantizer()
    values = values.T if input_major else values
    shape, flat = values.shape, values.flatten()
    # A block to a row: on AVX-512, bitsandbytes 0.50 unpacks blocks that straddle rows with the wrong scales.
    blocks = F.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)
    packed, state = library.quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")

    def unpack() -> Tensor:
        matrix = library.dequantize_4bit(packed, state).flatten()[: shape.numel()].view(shape)
        return matrix.T if input_major else matrix

    weight.data, weight.unpack = packed, unpack
