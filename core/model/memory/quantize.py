"""Frozen projections in four bits: NF4 (Dettmers et al., 2023, arXiv:2305.14314), through bitsandbytes."""

import logging
import sys
from functools import cache
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import import_extra
from stillhouse.parallel.weight import Weight

BLOCK = 64  # values that share one fp32 scale
CODE_BYTES = BLOCK // 2  # of a block
SCALE_BYTES = 4


@cache
def import_quantizer() -> ModuleType:
    """Imports bitsandbytes with the `kernels` package hidden, or on some CPUs it would download a matmul."""
    modules: dict[str, ModuleType | None] = sys.modules  # type: ignore[assignment]
    kernels = modules.get("kernels")
    modules["kernels"] = None  # makes its import fail
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    complaints.disabled = True
    try:
        return import_extra("bitsandbytes.functional", "bitsandbytes", "A four- or eight-bit model")
    finally:
        complaints.disabled = False
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def is_quantizable(weight: Weight, spec: ModelSpec) -> bool:
    return weight.quantizable and not spec.in_adapter(weight.boxes[0].name)


def _matrix_count(weight: Weight) -> int:
    # Each matrix in a stack of experts starts a block of its own: which experts are neighbours depends on ep.
    if not weight.is_expert:
        return 1
    return weight.shape[0] if len(weight.shape) == 3 else len(weight.boxes)


def describe_packing(weight: Weight, dtype: torch.dtype, input_major: bool) -> None:
    """Marks `weight` as stored in bytes: the codes of all its blocks, then their scales. It needs no values yet."""
    bitsandbytes = import_quantizer()
    shape = weight.shape[::-1] if input_major else weight.shape  # [out, in]
    count = _matrix_count(weight)
    size = weight.numel // count
    blocks = count * -(-size // BLOCK)

    def unpack(packed: Tensor) -> Tensor:
        codes, scales = packed.split([blocks * CODE_BYTES, blocks * SCALE_BYTES])
        state = bitsandbytes.QuantState(
            absmax=scales.view(torch.float32),
            shape=torch.Size([blocks, BLOCK]),
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=dtype,
        )
        unpacked = bitsandbytes.dequantize_4bit(codes.view(-1, 1), state).view(count, -1)[:, :size].reshape(shape)
        return unpacked.T if input_major else unpacked

    weight.packed_bytes = blocks * (CODE_BYTES + SCALE_BYTES)
    weight.unpack = unpack


def store_quantized(weight: Weight, values: Tensor, input_major: bool) -> None:
    """Stores `values` in `weight` as NF4, in blocks along the inputs. Every matmul unpacks them for its own use."""
    describe_packing(weight, values.dtype, input_major)
    matrix = values.T if input_major else values  # [out, in]
    matrices = matrix.reshape(_matrix_count(weight), -1)  # [matrices, values of each]
    # A block to a row: on AVX-512, bitsandbytes 0.50 unpacks blocks that straddle rows with the wrong scales.
    blocks = F.pad(matrices, (0, -matrices.shape[1] % BLOCK)).view(-1, BLOCK)
    codes, state = import_quantizer().quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
    packed = torch.cat([codes.flatten(), state.absmax.float().flatten().view(torch.uint8)])
    if weight.shard is None:
        weight.data = packed
    else:
        weight.shard.keep_part(packed)
