"""A mixture of experts (Shazeer et al., 2017, arXiv:1701.06538). No token is dropped.

Expert-parallel ranks hold different experts and different tokens, and send each token to the ranks of its experts.
Tensor-parallel ranks hold different features of the same experts, and see the same tokens. The weights keep the
checkpoint's names and shapes (see `ExpertStorage`), so saving and exporting convert nothing.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.model.attention.kv_views import Decode
from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.blocks.mlp import MLP, gated_activation
from stillhouse.core.model.layout import features_of
from stillhouse.core.model.moe.router import GateLinear, Router
from stillhouse.core.model.spec import ClampedGate, ExpertsSpec, MLPSpec, ModelSpec
from stillhouse.kernels.layer.ops import Kernels, clamped_gate
from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.builder import WeightBuilder, WeightSlice, side_by_side
from stillhouse.parallel.collectives import enter_tensor_parallel_region, leave_tensor_parallel_region
from stillhouse.parallel.dispatch import TokenDispatcher, plan_dispatch
from stillhouse.parallel.expert_lora import expert_adapter
from stillhouse.parallel.layers import GroupedLinear
from stillhouse.parallel.weight import Weight

STACK_BIAS = "_bias"  # follows a stack's name


class ExpertProjections(NamedTuple):
    gate_up: list[GroupedLinear]  # their outputs lie side by side
    down: GroupedLinear


def is_stacked_bias(name: str) -> bool:
    """Returns whether a tensor holds a bias for each expert, and so has two dimensions without being a matrix."""
    return ".experts." in name and name.endswith(STACK_BIAS)


def _separate(
    build: WeightBuilder, spec: ExpertsSpec, module: str, hidden: int, projections: tuple[str, str, str]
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


def _share_of_stack(
    build: WeightBuilder, name: str, shape: Shape, axis: int, spans: list[range], input_major: bool = False
) -> Weight:
    """Returns the local experts of a tensor that has all on its first axis, with `spans` side by side on `axis`."""
    local_experts = build.mesh.ep.share(shape[0])
    other_axes = (len(local_experts), *shape[1:axis], *shape[axis + 1 :])
    local_shape, boxes = side_by_side([WeightSlice(name, shape[axis], span) for span in spans], "", axis, other_axes)
    boxes = [replace(box, global_shape=shape, offset=(local_experts.start, *box.offset[1:])) for box in boxes]
    return build.add(local_shape, boxes, is_expert=True, quantizable=not is_stacked_bias(name), input_major=input_major)


def _stacked(build: WeightBuilder, spec: ExpertsSpec, stacks: tuple[str, str], hidden: int) -> ExpertProjections:
    gate_up_name, down_name = stacks
    features = build.mesh.tp.share(spec.width)
    halves = [features, features_of(features, 1, offset=spec.width)]
    gate_up = _share_of_stack(build, gate_up_name, (spec.count, 2 * spec.width, hidden), 1, halves)
    down = _share_of_stack(build, down_name, (spec.count, hidden, spec.width), 2, [features])
    return ExpertProjections([GroupedLinear(gate_up)], GroupedLinear(down))


def _interleaved(build: WeightBuilder, spec: ExpertsSpec, stacks: tuple[str, str], hidden: int) -> ExpertProjections:
    gate_up_name, down_name = stacks
    features = build.mesh.tp.share(spec.width)
    pairs = features_of(features, 2)

    def bias(stack: str, outputs: int, span: range) -> Weight | None:
        return _share_of_stack(build, stack + STACK_BIAS, (spec.count, outputs), 1, [span]) if spec.bias else None

    gate_up = GroupedLinear(
        _share_of_stack(build, gate_up_name, (spec.count, hidden, 2 * spec.width), 2, [pairs], input_major=True),
        bias=bias(gate_up_name, 2 * spec.width, pairs),
    )
    # The ranks' outputs are summed, so each adds another part of this bias.
    biased_outputs = build.mesh.tp.share(hidden)
    down = GroupedLinear(
        _share_of_stack(build, down_name, (spec.count, spec.width, hidden), 1, [features], input_major=True),
        bias=bias(down_name, hidden, biased_outputs),
        bias_start=biased_outputs.start,
    )
    return ExpertProjections([gate_up], down)


def _with_adapters(
    experts: ExpertProjections, build: WeightBuilder, spec: ExpertsSpec, stacks: tuple[str, str], hidden: int
) -> ExpertProjections:
    """Returns the projections with any LoRA on them. It goes by stacks, however the base's weights are stored."""
    features = build.mesh.tp.share(spec.width)
    gate_and_up = [features, features_of(features, 1, offset=spec.width)]
    if spec.storage == "interleaved":
        gate_and_up = [features_of(features, 2)]
    gate_up_name, down_name = stacks
    gate_up = expert_adapter(build, gate_up_name, (spec.count, 2 * spec.width, hidden), gate_and_up, range(hidden))
    down = expert_adapter(build, down_name, (spec.count, hidden, spec.width), [range(hidden)], features)
    # Under LoRA the base is frozen, and so gate and up are one matmul.
    adapted = [replace(projection, adapter=gate_up) for projection in experts.gate_up]
    return ExpertProjections(adapted, replace(experts.down, adapter=down))


WAVES = 2  # in which tokens travel between ranks. More would hide more of the traffic, but in smaller matmuls


class SharedExpert:
    """Runs an MLP on every token, perhaps scaled by a sigmoid gate. Every expert-parallel rank holds it."""

    def __init__(self, build: WeightBuilder, spec: ExpertsSpec, model: ModelSpec, layer: int) -> None:
        names = model.names
        assert isinstance(spec.activation, str)
        projections = (module.rpartition(".")[2] for module in (names.mlp_gate, names.mlp_up, names.mlp_down))
        gate, up, down = (names.in_moe(layer, f"{names.shared_expert}.{projection}") for projection in projections)
        mlp_spec = MLPSpec(width=spec.shared_width, activation=spec.activation)
        self.mlp = MLP(build, mlp_spec, model.hidden, gate=gate, up=up, down=down)
        self.gate = None
        if spec.shared_gated:
            self.gate = GateLinear(build, names.in_moe(layer, names.shared_expert_gate), 1, model.hidden)

    def partial_output(self, features: Tensor, tokens: Tensor, context: ForwardContext) -> Tensor:
        """Returns this tensor-parallel rank's term of the output, from the MLP's `features` of `tokens`."""
        out = self.mlp.down.partial(features, context.pack.mode)
        if self.gate is None:
            return out
        return self.gate(tokens, context.pack.mode).sigmoid().to(out.dtype) * out


class MixtureOfExperts:
    """Routes each token to a few experts, and sums their weighted outputs and any shared expert's.

    It takes the arguments of `Attention`, with `dispatch` (`alltoall` or `allgather`) in place of `kv_replicas`.
    """

    def __init__(self, build: WeightBuilder, spec: ExpertsSpec, model: ModelSpec, layer: int, dispatch: str) -> None:
        names = model.names
        self.spec = spec
        self.layer = layer
        self.mesh = build.mesh
        self.dispatch = dispatch
        self.router = Router(build, spec, model, layer)
        if spec.storage == "separate":
            self.experts = _separate(build, spec, names.in_moe(layer, "experts"), model.hidden, names.expert)
        elif spec.storage == "stacked":
            self.experts = _stacked(build, spec, names.stacks_of(layer), model.hidden)
        else:
            self.experts = _interleaved(build, spec, names.stacks_of(layer), model.hidden)
        self.experts = _with_adapters(self.experts, build, spec, names.stacks_of(layer), model.hidden)
        self.shared = SharedExpert(build, spec, model, layer) if spec.shared_width else None

    def _activate(self, kernels: Kernels, gate_up: Tensor) -> Tensor:
        activation = self.spec.activation
        if isinstance(activation, ClampedGate):
            return clamped_gate(gate_up, activation.gain, activation.limit, kernels)
        return gated_activation(gate_up, activation, kernels)

    def _run_wave(self, plan: TokenDispatcher, wave: int, tokens: Tensor, context: ForwardContext) -> None:
        """Takes one wave's rows through this rank's experts, and starts the results on their way back."""
        saved_tensors = context.saved_tensors
        mode = context.pack.mode
        ends = plan.ends[wave]
        rows = saved_tensors.run("dispatch", partial(plan.receive, wave), tokens)  # a token for each of its experts
        projected = [projection(rows, ends, mode, is_first_use=wave == 0) for projection in self.experts.gate_up]
        del rows
        gate_up = projected[0] if len(projected) == 1 else torch.cat(projected, 1)  # [rows, 2 * local features]
        features = saved_tensors.run("mlp_act", partial(self._activate, context.kernels), gate_up)
        del projected, gate_up
        outputs = self.experts.down(features, ends, mode, is_first_use=wave == 0)
        context.pack.observer.expert_rows(self.layer, features, outputs, ends, partial(plan.receive, wave))
        plan.send_back(wave, outputs)

    def __call__(self, x: Tensor, router_input: Tensor | None = None, *, context: ForwardContext) -> Tensor:
        """Takes and returns `[local tokens, hidden]`. The router reads `x` too, unless it is given its own input."""
        pack = context.pack
        tokens = enter_tensor_parallel_region(x, self.mesh)  # [tokens, hidden]: all, under sequence parallelism too
        routed = tokens if router_input is None else enter_tensor_parallel_region(router_input, self.mesh)
        choice = self.router(routed, context)
        # A decode step's few rows take as long as half of them.
        waves = 1 if isinstance(pack.cache, Decode) or pack.observer.needs_whole_experts else WAVES
        plan = plan_dispatch(self.dispatch, choice.experts, choice.weights, self.spec.count, self.mesh.ep, waves)

        # The shared expert's two halves run while the first wave goes out, and while the last comes back.
        with plan.sending(tokens):
            shared_features = self.shared.mlp.features(x, context, tokens) if self.shared else None
            for wave in range(len(plan.ends)):
                self._run_wave(plan, wave, tokens, context)
            shared_out = None
            if self.shared is not None and shared_features is not None:
                shared_out = self.shared.partial_output(shared_features, tokens, context)
            out = plan.combine()
        # Each tensor-parallel rank has one term of the output, and leaving the region sums them.
        return leave_tensor_parallel_region(out if shared_out is None else out + shared_out, self.mesh)
