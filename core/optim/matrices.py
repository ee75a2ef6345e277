"""Finds the layers' matrices among a checkpoint's tensors, some of which hold several.

An optimizer such as Muon treats a matrix as a whole, so it matters where one ends and the next begins.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from stillhouse.core.model.moe.experts import STACK_BIAS, is_stacked_bias
from stillhouse.core.model.spec import DeltaNetSpec, ModelSpec, ShortConvSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.expert_lora import tensor_prefix
from stillhouse.parallel.lora import LORA_DOWN, LORA_UP


class TensorPart(NamedTuple):
    """Names a part of a stored tensor that an optimizer gets as a tensor of its own."""

    name: str
    spans: tuple[range, ...]  # its indices along each axis of the stored tensor
    is_in_stack: bool = False  # the stored tensor's first axis counts the experts, and the part has no such axis

    def within(self, box: Box, view: Tensor) -> tuple[Box, Tensor] | None:
        """Returns what a box of the stored tensor holds of this part, as a box of the part, with its view."""
        axes = []  # for each: the part's own indices that lie in the box
        in_view = []
        for span, start, extent in zip(self.spans, box.offset, box.size, strict=True):
            inside = range(bisect_left(span, start), bisect_left(span, start + extent))
            if not inside:
                return None
            axes.append(inside)
            in_view.append(slice(span[inside[0]] - start, span[inside[-1]] - start + 1, span.step))
        first_axis = 1 if self.is_in_stack else 0
        shape = tuple(map(len, self.spans[first_axis:]))
        offset = tuple(inside.start for inside in axes[first_axis:])
        size = tuple(map(len, axes[first_axis:]))
        return Box(self.name, shape, offset, size, local_offset=(0,) * len(size)), view[tuple(in_view)].view(size)


def is_layer_matrix(spec: ModelSpec, name: str, shape: Shape) -> bool:
    """Returns whether a tensor is a matrix, or a stack of them, in a layer of the decoder or of the vision encoder."""
    in_encoder = spec.vision is not None and f".{spec.vision.tower.names.layers}." in f".{name}"
    if spec.names.layer_of(name) is None and not in_encoder:
        return False
    return spec.names.is_stack(name) or (len(shape) == 2 and not is_stacked_bias(name))


def expert_parts(spec: ModelSpec) -> dict[str, list[TensorPart]]:
    """Returns the parts of each stack of experts, by the stack's name. They are named as separate experts are."""
    shapes = weight_shapes(spec)
    gate, up, down = spec.names.expert
    parts = {}
    for layer, experts in spec.expert_specs.items():
        module = spec.names.in_moe(layer, "experts")
        gate_up_stack, down_stack = spec.names.stacks_of(layer)
        features = range(2 * experts.width)
        is_interleaved = experts.storage == "interleaved"  # each matrix is then [in, out], and otherwise [out, in]
        halves = {gate: features[: experts.width], up: features[experts.width :]}
        if is_interleaved:
            halves = {gate: features[0::2], up: features[1::2]}
        for stack, outputs in ((gate_up_stack, halves), (down_stack, {down: range(spec.hidden)})):
            for name, kind in ((stack, "weight"), (stack + STACK_BIAS, "bias")):
                if name not in shapes:
                    continue
                output_axis = len(shapes[name]) - 1 if is_interleaved else 1
                parts[name] = [
                    TensorPart(
                        f"{module}.{expert}.{projection}.{kind}",
                        _spans(shapes[name], {0: range(expert, expert + 1), output_axis: span}),
                        is_in_stack=True,
                    )
                    for expert in range(experts.count)
                    for projection, span in outputs.items()
                ]
        for stack in (gate_up_stack, down_stack):
            parts |= _adapter_parts(spec, spec.names.module_name(stack), experts.count, shapes)
    return parts


def _adapter_parts(spec: ModelSpec, stack: str, count: int, shapes: dict[str, Shape]) -> dict[str, list[TensorPart]]:
    """Returns each expert's A and B, by the name of the tensor that stacks them."""
    if stack not in spec.adapters:
        return {}
    rank = spec.adapters[stack].rank
    module, _, projection = stack.rpartition(".")
    spans_by_suffix = {
        LORA_DOWN: [{0: range(expert * rank, (expert + 1) * rank)} for expert in range(count)],
        LORA_UP: [{1: range(expert, rank * count, count)} for expert in range(count)],
    }
    parts = {}
    for suffix, by_expert in spans_by_suffix.items():
        name = tensor_prefix(stack, spec.adapters) + suffix
        parts[name] = [
            TensorPart(f"{module}.{expert}.{projection}{suffix}", _spans(shapes[name], spans))
            for expert, spans in enumerate(by_expert)
        ]
    return parts


def fused_parts(spec: ModelSpec) -> dict[str, list[TensorPart]]:
    """Returns the parts of each matrix that holds q, k and v, or gate and up, by that matrix's name."""
    shapes = weight_shapes(spec)
    parts = {}
    for model in [spec] if spec.vision is None else [spec, spec.vision.tower]:
        output_axis = 1 if model.names.input_major else 0
        for module, widths in _fused_modules(model):
            name = f"{module}.weight"
            if name not in shapes:  # an adapter holds it, under a name of its own
                name = spec.replaced[name]
            bounds = pairwise(accumulate(widths.values(), initial=0))
            parts[name] = [
                TensorPart(f"{name}[{role}]", _spans(shapes[name], {output_axis: range(start, stop)}))
                for role, (start, stop) in zip(widths, bounds, strict=True)
            ]
    return parts


def _fused_modules(spec: ModelSpec) -> Iterator[tuple[str, dict[str, int]]]:
    """Yields each module that holds several projections, with their numbers of outputs in the stored order."""
    names = spec.names
    for index, layer in enumerate(spec.layer_specs):
        mixer = layer.mixer
        if isinstance(mixer, DeltaNetSpec):
            widths = {"q": mixer.key_width, "k": mixer.key_width, "v": mixer.value_width}
            if not names.delta_net.is_by_key_head:  # there a projection's rows are scattered, and stay in the whole
                yield names.in_layer(index, names.delta_net.qkv), widths
        elif isinstance(mixer, ShortConvSpec):
            yield names.in_layer(index, names.short_conv.inputs), dict.fromkeys(("b", "c", "x"), mixer.width)
        elif len(names.qkv) == 1:
            kv_width = mixer.kv_heads * mixer.head_dim
            widths = {"q": mixer.heads * mixer.head_dim, "k": kv_width, "v": kv_width}
            yield names.in_layer(index, names.qkv[0]), widths
        for mlp in layer.mlps:
            if mlp.gated and names.mlp_gate == names.mlp_up:
                yield names.in_layer(index, names.mlp_up), {"gate": mlp.width, "up": mlp.width}


def _spans(shape: Shape, chosen: dict[int, range]) -> tuple[range, ...]:
    """Returns the `chosen` indices along some axes, and all indices along the others."""
    return tuple(chosen.get(axis, range(extent)) for axis, extent in enumerate(shape))
