"""Converts between the forms in which checkpoints hold fused experts and the form in which the model does.

In transformers 5, a layer's `gate_up_proj` is `[experts, 2 * intermediate, hidden]`, with each expert's gate above its
up projection. Its `down_proj` is `[experts, hidden, intermediate]`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.moe.experts import DOWN_STACK, GATE_UP_STACK
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.boxes import Shape


def _expert_matrix(fused: StoredTensor, expert: int, first_row: int, height: int) -> StoredTensor:
    """Returns `fused[expert, first_row : first_row + height]`, as a lazy tensor."""
    width = fused.shape[2]

    def fill(target: Tensor, offset: Shape) -> None:
        row, column = offset
        fused.read_into(target[None], offset=(expert, first_row + row, column))

    return StoredTensor.derived((height, width), fused.dtype, fill, rows=height)


def _split(fused: StoredTensor, prefix: str, projections: list[str]) -> Tensors:
    """Returns the matrices of `fused`, in which each expert has `projections` one above the other."""
    height = fused.shape[1] // len(projections)
    matrices = {}
    for expert in range(fused.shape[0]):
        for index, projection in enumerate(projections):
            name = f"{prefix}.{expert}.{projection}.weight"
            matrices[name] = _expert_matrix(fused, expert, first_row=index * height, height=height)
    return matrices


def _transposed(stack: StoredTensor) -> StoredTensor:
    count, inputs, outputs = stack.shape

    def fill(target: Tensor, offset: Shape) -> None:
        expert, row, column = offset
        stack.read_into(target.mT, offset=(expert, column, row))

    return StoredTensor.derived((count, outputs, inputs), stack.dtype, fill, rows=1)


class _Stack(NamedTuple):
    name: str
    outputs: int  # of each expert's matrix
    inputs: int
    published_input_major: bool


def _stacks_told_by_shape(spec: ModelSpec) -> Iterator[_Stack]:
    """Yields the stacks whose shape tells their form. Square ones are `[out, in]`, as in transformers 5."""
    for layer, experts in spec.expert_specs.items():
        for stack, outputs, inputs in (
            (GATE_UP_STACK, 2 * experts.width, spec.hidden),
            (DOWN_STACK, spec.hidden, experts.width),
        ):
            if experts.storage == "stacked" and outputs != inputs:
                name = spec.names.in_layer(layer, f"{spec.names.moe}.experts.{stack}")
                yield _Stack(name, outputs, inputs, experts.published_input_major)


def _with_outputs_first(stored: Tensors, spec: ModelSpec) -> Tensors:
    """Returns `stored` with each stack as `[experts, out, in]`. transformers 4 transposed some families'."""
    tensors = dict(stored)
    for stack in _stacks_told_by_shape(spec):
        if stack.name in stored and stored[stack.name].shape[1:] == (stack.inputs, stack.outputs):
            tensors[stack.name] = _transposed(stored[stack.name])
    return tensors


def with_published_stacks(weights: Tensors, spec: ModelSpec) -> Tensors:
    """Returns `weights` with each stack in its published form, the only one that readers besides transformers know."""
    tensors = dict(weights)
    for stack in _stacks_told_by_shape(spec):
        if stack.published_input_major:
            tensors[stack.name] = _transposed(weights[stack.name])
    return tensors


def split_experts(stored: Tensors, spec: ModelSpec) -> Tensors:
    """Returns `stored`, with the experts' own matrices in place of each fused tensor."""
    if any(experts.storage != "separate" for experts in spec.expert_specs.values()):
        return _with_outputs_first(stored, spec)  # the family publishes its experts fused, and the model holds them so
    gate, up, down = spec.names.expert
    projections = {"gate_up": [gate, up], "down": [down]}
    layers = re.escape(spec.names.layers)
    fused_name = re.compile(rf"(?P<layer>{layers}\.\d+)\.\w+\.experts\.(?P<kind>gate_up|down)_proj")

    tensors = dict(stored)
    for name, tensor in stored.items():
        match = fused_name.fullmatch(name)
        if match and len(tensor.shape) == 3:
            del tensors[name]
            prefix = f"{match['layer']}.{spec.names.moe}.experts"
            tensors |= _split(tensor, prefix, projections[match["kind"]])
    return tensors
