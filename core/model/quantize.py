"""Frozen projections in four bits, through bitsandbytes."""

from types import ModuleType

from torch import Tensor

from stillhouse.core.errors import import_extra
from stillhouse.parallel.weight import Weight


def import_quantizer() -> ModuleType:
    return import_extra("bitsandbytes.functional", "bitsandbytes", "quantize=nf4")


def store_quantized(weight: Weight, values: Tensor, input_major: bool) -> None:
    """NF4 in blocks of 64 along the inputs, each with an fp32 scale. Every product unpacks it for its own use."""
    library = import_quantizer()
    packed, state = library.quantize_4bit(
        (values.T if input_major else values).contiguous(), blocksize=64, quant_type="nf4"
    )

    def unpack() -> Tensor:
        matrix = library.dequantize_4bit(packed, state)
        return matrix.T if input_major else matrix

    weight.data, weight.unpack = packed, unpack
