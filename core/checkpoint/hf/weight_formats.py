"""Converts lazily between the forms in which Hugging Face checkpoints hold weights and the form that the model has.

Quantized weights are read as bf16, and unpacked on the reader's device. FP8 has a scale for each block (DeepSeek-AI,
2024, arXiv:2412.19437) or tensor. MXFP4 (Rouhani et al., 2023, arXiv:2310.10537) holds experts.

Experts may be fused. In transformers 5, a layer's `gate_up_proj` is `[experts, 2 * intermediate, hidden]`, with each
expert's gate above its up projection. Its `down_proj` is `[experts, hidden, intermediate]`.
"""

import math
from functools import cache, partial

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.boxes import Shape

ROWS_PER_PIECE = 2048  # a matrix is dequantized this many rows at a time, and a stack one expert at a time

# In MXFP4, `NAME_blocks` and `NAME_scales` stand for `NAME`, which is `[experts, in, out]`:
#   NAME_blocks  [experts, out, in / 32, 16]  bytes of two values each, the low four bits first
#   NAME_scales  [experts, out, in / 32]      each block's power of two, plus 127
BLOCK_VALUES = 32
BLOCK_BYTES = 16
SCALE_BIAS = 127
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the three low bits. The fourth is the sign


def _scales_at(scales: StoredTensor, block_shape: list[int] | None, values: Tensor, offset: Shape) -> Tensor:
    """Returns the scale of each of the `values` at `offset`: its block's, or without blocks the tensor's only one."""
    if block_shape is None:
        return scales.read(values.device).reshape(())
    *experts, rows, columns = values.shape
    *first_expert, first_row, first_column = offset
    # A matrix has few scales, so all of them are read.
    by_block = scales.read_block((*first_expert, 0, 0), (*experts, *scales.shape[-2:]), values.device)
    block_of_row = torch.arange(first_row, first_row + rows, device=values.device) // block_shape[0]
    block_of_column = torch.arange(first_column, first_column + columns, device=values.device) // block_shape[1]
    return by_block.index_select(-1, block_of_column).index_select(-2, block_of_row)


def _dequantized(name: str, weight: StoredTensor, scales: StoredTensor, block_shape: list[int] | None) -> StoredTensor:
    """Returns each FP8 value times its scale, multiplied in fp32. The last block of each side may be cut short."""
    stack_shape = weight.shape[:-2]  # [experts], or nothing for one matrix
    if block_shape is None:
        fits = math.prod(scales.shape) == 1
    else:
        height, width = weight.shape[-2:]
        fits = scales.shape == (*stack_shape, math.ceil(height / block_shape[0]), math.ceil(width / block_shape[1]))
    if not fits or not scales.dtype.is_floating_point:
        blocks = f"in blocks of {block_shape}" if block_shape else "without a weight_block_size"
        raise UserError(f"{name} is {list(weight.shape)}, so its scales cannot be {list(scales.shape)} {blocks}")

    def fill(target: Tensor, offset: Shape) -> None:
        values = weight.read_block(offset, tuple(target.shape), target.device).float()
        target.copy_(values.mul_(_scales_at(scales, block_shape, values, offset)))

    return StoredTensor.derived(weight.shape, torch.bfloat16, fill, rows=1 if stack_shape else ROWS_PER_PIECE)


def dequantize_fp8(stored: Tensors, block_shape: list[int] | None) -> Tensors:
    """Returns `stored`, with one lazy bf16 tensor in place of each FP8 weight and its scales."""
    tensors = dict(stored)
    for name, weight in stored.items():
        if weight.dtype != torch.float8_e4m3fn:
            continue
        scales_name = f"{name}_scale_inv"
        if scales_name not in stored:
            raise UserError(f"{name} is FP8, but the checkpoint has no {scales_name}")
        tensors[name] = _dequantized(name, weight, tensors.pop(scales_name), block_shape)
        tensors.pop(f"{name.removesuffix('.weight')}.activation_scale", None)  # activations are never quantized here
    return tensors


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns two tables by a byte's value: the two bf16 values that it packs, as one int32, and its bf16 scale."""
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


def unpack_mxfp4(stored: Tensors) -> Tensors:
    """Returns `stored`, with one lazy tensor in place of each pair of blocks and scales. bf16 holds it exactly."""
    tensors = dict(stored)
    for blocks_name, blocks in stored.items():
        if not blocks_name.endswith("_blocks") or blocks.dtype != torch.uint8:
            continue
        name = blocks_name.removesuffix("_blocks")
        scales = tensors.pop(f"{name}_scales", None)
        if scales is None:
            raise UserError(f"{blocks_name} is MXFP4, but the checkpoint has no {name}_scales")
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, BLOCK_BYTES) or scales.dtype != torch.uint8:
            raise UserError(
                f"{blocks_name} is {list(blocks.shape)} and its scales are {scales.dtype} {list(scales.shape)}. "
                f"MXFP4 needs [experts, out, blocks, {BLOCK_BYTES}], and a byte for each block"
            )
        experts, outputs, block_count = scales.shape
        shape = (experts, block_count * BLOCK_VALUES, outputs)
        fill = partial(_unpack_into, tensors.pop(blocks_name), scales)
        tensors[name] = StoredTensor.derived(shape, torch.bfloat16, fill, rows=1)
    return tensors


def _expert_matrix(fused: StoredTensor, expert: int, first_row: int, height: int) -> StoredTensor:
    """Returns `fused[expert, first_row : first_row + height]`, as a lazy tensor."""
    width = fused.shape[2]

    def fill(target: Tensor, offset: Shape) -> None:
        row, column = offset
        fused.read_into(target[None], offset=(expert, first_row + row, column))

    return StoredTensor.derived((height, width), fused.dtype, fill, rows=height)


def _transposed(stack: StoredTensor) -> StoredTensor:
    count, inputs, outputs = stack.shape

    def fill(target: Tensor, offset: Shape) -> None:
        expert, row, column = offset
        stack.read_into(target.mT, offset=(expert, column, row))

    return StoredTensor.derived((count, outputs, inputs), stack.dtype, fill, rows=1)


def _oriented_stacks(weights: Tensors, spec: ModelSpec, as_published: bool) -> Tensors:
    """Returns `weights` with each stack as `[experts, out, in]`, or as its family publishes it.

    transformers 4 transposed some families' stacks, which their shape tells. Square ones are always `[out, in]`.
    """
    tensors = dict(weights)
    for layer, experts in spec.expert_specs.items():
        shapes = ((2 * experts.width, spec.hidden), (spec.hidden, experts.width))
        for name, (outputs, inputs) in zip(spec.names.stacks_of(layer), shapes, strict=True):
            if experts.storage != "stacked" or outputs == inputs or name not in weights:
                continue
            unwanted = (outputs, inputs) if as_published and experts.published_input_major else (inputs, outputs)
            if weights[name].shape[1:] == unwanted:
                tensors[name] = _transposed(weights[name])
    return tensors


def with_published_stacks(weights: Tensors, spec: ModelSpec) -> Tensors:
    """Returns `weights` with each stack in its published form, the only one that readers besides transformers know."""
    return _oriented_stacks(weights, spec, as_published=True)


def expert_matrices(spec: ModelSpec) -> dict[str, list[list[str]]]:
    """Returns, by the name of a stack, what its matrices are called outside it: for each expert, from top to bottom."""
    gate, up, down = spec.names.expert
    matrices = {}
    for layer, experts in spec.expert_specs.items():
        modules = [spec.names.in_moe(layer, f"experts.{expert}") for expert in range(experts.count)]
        for stack, projections in zip(spec.names.stacks_of(layer), ([gate, up], [down]), strict=True):
            matrices[stack] = [[f"{module}.{projection}.weight" for projection in projections] for module in modules]
    return matrices


def split_stack(stack: StoredTensor, by_expert: list[list[str]]) -> Tensors:
    """Returns the matrices of a stack, `[experts, out, in]`, under the names that `expert_matrices` has for them."""
    height = stack.shape[1] // len(by_expert[0])
    return {
        name: _expert_matrix(stack, expert, part * height, height)
        for expert, names in enumerate(by_expert)
        for part, name in enumerate(names)
    }


def as_stack(by_expert: list[list[StoredTensor]]) -> StoredTensor:
    def read_expert(experts: range) -> Tensor:
        return torch.cat([matrix.read_rows() for matrix in by_expert[experts.start]])[None]

    height, width = by_expert[0][0].shape
    shape = (len(by_expert), len(by_expert[0]) * height, width)
    return StoredTensor.computed(shape, by_expert[0][0].dtype, read_expert, rows=1)


def with_own_experts(stored: Tensors, spec: ModelSpec) -> Tensors:
    """Returns `stored`, with the experts in the form that the model has: each alone, or a layer's in two stacks."""
    storages = {experts.storage for experts in spec.expert_specs.values()}
    tensors = _oriented_stacks(stored, spec, as_published=False)
    for stack, by_expert in expert_matrices(spec).items():
        if "separate" in storages and stack in tensors and tensors[stack].shape[:-2] == (len(by_expert),):
            tensors |= split_stack(tensors.pop(stack), by_expert)
        # Quantizers give each expert modules of its own.
        elif "stacked" in storages and all(name in tensors for names in by_expert for name in names):
            tensors[stack] = as_stack([[tensors.pop(name) for name in names] for names in by_expert])
    return tensors
