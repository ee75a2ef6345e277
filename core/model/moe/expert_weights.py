"""This rank's share of a layer's experts, in each of the forms that checkpoints store them (`ExpertStorage`).

The weights keep the checkpoint's names and shapes, so saving and exporting convert nothing. Expert-parallel ranks hold
different experts, and tensor-parallel ranks different features of each.
"""

from typing import NamedTuple

from stillhouse.core.model.layout import features_of
from stillhouse.core.model.spec.experts import ExpertsSpec
from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.builder import Builder, WeightSlice
from stillhouse.parallel.grouped import GroupedLinear
from stillhouse.parallel.weight import Weight

# The tensors that hold all experts of a layer, relative to `experts`.
GATE_UP_STACK = "gate_up_proj"
DOWN_STACK = "down_proj"
STACK_BIAS = "_bias"  # follows a stack's name


class ExpertProjections(NamedTuple):
    gate_up: list[GroupedLinear]  # their outputs lie side by side
    down: GroupedLinear


def is_stacked_bias(name: str) -> bool:
    """Whether a tensor holds a bias for each expert, and so has two dimensions without being a matrix."""
    return name.endswith((GATE_UP_STACK + STACK_BIAS, DOWN_STACK + STACK_BIAS))


def _separate(
    build: Builder, spec: ExpertsSpec, module: str, hidden: int, projections: tuple[str, str, str]
) -> ExpertProjections:
    local_features = build.mesh.tp.share(spec.width)
    local_experts = [f"{module}.{expert}" for expert in build.mesh.ep.share(spec.count)]
    gates, ups, downs = ([f"{expert}.{projection}" for expert in local_experts] for projection in projections)
    # One matmul for gate and up, unless only one of them is frozen.
    if build.trains(f"{gates[0]}.weight") == build.trains(f"{ups[0]}.weight"):
        stacks = [[projection for gate_and_up in zip(gates, ups, strict=True) for projection in gate_and_up]]
    else:
        stacks = [gates, ups]
    gate_up = []
    for stack in stacks:
        slices = [WeightSlice(projection, spec.width, local_features) for projection in stack]
        (weight,) = build.fused(slices, ".weight", 0, (hidden,), is_expert=True, quantizable=True)
        gate_up.append(GroupedLinear(weight))

    size = (hidden, len(local_features))
    boxes = [
        Box(f"{projection}.weight", (hidden, spec.width), (0, local_features.start), size, (index * hidden, 0))
        for index, projection in enumerate(downs)
    ]
    down = build.add((len(downs) * hidden, len(local_features)), boxes, is_expert=True, quantizable=True)
    return ExpertProjections(gate_up, GroupedLinear(down))


def _share_of_stack(build: Builder, name: str, shape: Shape, axis: int, spans: list[range]) -> Weight:
    """The local experts of a tensor that has all along its first axis, with `spans` side by side along `axis`."""
    local_experts = build.mesh.ep.share(shape[0])
    origin = [0] * len(shape)

    def along_axis(values: list[int], value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    whole_experts = [len(local_experts), *shape[1:]]
    boxes = []
    extent = 0
    for span in spans:
        offset = along_axis([local_experts.start, *origin[1:]], span.start)
        boxes.append(Box(name, shape, offset, along_axis(whole_experts, len(span)), along_axis(origin, extent)))
        extent += len(span)
    return build.add(along_axis(whole_experts, extent), boxes, is_expert=True, quantizable=not is_stacked_bias(name))


def _stacked(build: Builder, spec: ExpertsSpec, module: str, hidden: int) -> ExpertProjections:
    features = build.mesh.tp.share(spec.width)
    halves = [features, features_of(features, 1, offset=spec.width)]
    gate_up = _share_of_stack(build, f"{module}.{GATE_UP_STACK}", (spec.count, 2 * spec.width, hidden), 1, halves)
    down = _share_of_stack(build, f"{module}.{DOWN_STACK}", (spec.count, hidden, spec.width), 2, [features])
    return ExpertProjections([GroupedLinear(gate_up)], GroupedLinear(down))


def _interleaved(build: Builder, spec: ExpertsSpec, module: str, hidden: int) -> ExpertProjections:
    features = build.mesh.tp.share(spec.width)
    pairs = features_of(features, 2)

    def bias(stack: str, outputs: int, span: range) -> Weight | None:
        name = f"{module}.{stack}{STACK_BIAS}"
        return _share_of_stack(build, name, (spec.count, outputs), 1, [span]) if spec.bias else None

    gate_up = GroupedLinear(
        _share_of_stack(build, f"{module}.{GATE_UP_STACK}", (spec.count, hidden, 2 * spec.width), 2, [pairs]),
        input_major=True,
        bias=bias(GATE_UP_STACK, 2 * spec.width, pairs),
    )
    # The ranks' outputs are summed, so each adds another part of this bias.
    biased_outputs = build.mesh.tp.share(hidden)
    down = GroupedLinear(
        _share_of_stack(build, f"{module}.{DOWN_STACK}", (spec.count, spec.width, hidden), 1, [features]),
        input_major=True,
        bias=bias(DOWN_STACK, hidden, biased_outputs),
        bias_start=biased_outputs.start,
    )
    return ExpertProjections([gate_up], down)


def build_experts(
    build: Builder, spec: ExpertsSpec, module: str, hidden: int, projections: tuple[str, str, str]
) -> ExpertProjections:
    """`module` holds the experts. `projections` names gate, up and down within an expert that is stored on its own."""
    if spec.storage == "separate":
        return _separate(build, spec, module, hidden, projections)
    if spec.storage == "stacked":
        return _stacked(build, spec, module, hidden)
    return _interleaved(build, spec, module, hidden)
