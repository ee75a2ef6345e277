"""A mixture of experts (Shazeer et al., 2017, arXiv:1701.06538). No token is dropped.

Expert-parallel ranks hold different experts and different tokens, and send each token to the ranks of its experts.
Tensor-parallel ranks hold different features of the same experts, and see the same tokens.
"""

from functools import partial

import torch
from torch import Tensor

from stillhouse.core.model.attention.kv_views import Decode
from stillhouse.core.model.blocks.mlp import MLP, gated_activation
from stillhouse.core.model.context import Context
from stillhouse.core.model.moe.expert_weights import build_experts
from stillhouse.core.model.moe.router import Router, fp32_linear
from stillhouse.core.model.spec import MLPSpec, ModelSpec
from stillhouse.core.model.spec.experts import ClampedGate, ExpertsSpec
from stillhouse.kernels.layer.ops import Kernels, clamped_gate
from stillhouse.parallel.builder import Builder
from stillhouse.parallel.collectives import enter_tensor_parallel_region, leave_tensor_parallel_region
from stillhouse.parallel.dispatch import Dispatch, plan_dispatch

WAVES = 2  # in which tokens travel between ranks. More would hide more of the traffic, but in smaller matmuls


class SharedExpert:
    """An MLP that every token goes through, perhaps scaled by a sigmoid gate. Every expert-parallel rank holds it."""

    def __init__(self, build: Builder, spec: ExpertsSpec, model: ModelSpec, prefix: str) -> None:
        names = model.names
        assert isinstance(spec.activation, str)
        gate, up, down = (f"{prefix}{names.shared_expert}.{projection}" for projection in names.expert)
        mlp_spec = MLPSpec(width=spec.shared_width, activation=spec.activation)
        self.mlp = MLP(build, mlp_spec, model.hidden, gate=gate, up=up, down=down)
        self.gate = None
        if spec.shared_gated:
            gate_name = f"{prefix}{names.shared_expert_gate}.weight"
            self.gate = build.replicated(gate_name, (1, model.hidden), inside_shards=True)

    def partial_output(self, features: Tensor, tokens: Tensor, context: Context) -> Tensor:
        """This tensor-parallel rank's term of the output, from the MLP's features of `tokens`."""
        out = self.mlp.down.partial(features, context.pack.mode)
        if self.gate is None:
            return out
        return fp32_linear(tokens, self.gate).sigmoid().to(out.dtype) * out


class MixtureOfExperts:
    def __init__(self, build: Builder, spec: ExpertsSpec, model: ModelSpec, layer: int, dispatch: str) -> None:
        names = model.names
        prefix = names.in_layer(layer, f"{names.moe}." if names.moe else "")
        self.spec = spec
        self.layer = layer
        self.mesh = build.mesh
        self.dispatch = dispatch
        self.router = Router(build, spec, prefix + names.router, model.hidden, layer)
        self.experts = build_experts(build, spec, f"{prefix}experts", model.hidden, names.expert)
        self.shared = SharedExpert(build, spec, model, prefix) if spec.shared_width else None

    def _activate(self, kernels: Kernels, gate_up: Tensor) -> Tensor:
        activation = self.spec.activation
        if isinstance(activation, ClampedGate):
            return clamped_gate(gate_up, activation.gain, activation.limit, kernels)
        return gated_activation(gate_up, activation, kernels)

    def _run_wave(self, plan: Dispatch, wave: int, tokens: Tensor, context: Context) -> None:
        """Takes one wave's rows through this rank's experts, and starts the results on their way back."""
        saved_tensors = context.saved_tensors
        ends = plan.ends[wave]
        rows = saved_tensors.run("dispatch", partial(plan.receive, wave), tokens)  # a token for each of its experts
        projected = [projection(rows, ends, is_first_use=wave == 0) for projection in self.experts.gate_up]
        del rows
        gate_up = projected[0] if len(projected) == 1 else torch.cat(projected, 1)  # [rows, 2 * local features]
        features = saved_tensors.run("mlp_act", partial(self._activate, context.kernels), gate_up)
        del projected, gate_up
        outputs = self.experts.down(features, ends, is_first_use=wave == 0)
        context.pack.observer.expert_rows(self.layer, features, outputs, ends, partial(plan.receive, wave))
        plan.send_back(wave, outputs)

    def __call__(self, x: Tensor, router_input: Tensor | None = None, *, context: Context) -> Tensor:
        """The experts read `x`, `[local tokens, hidden]`. So does the router, unless it has an input of its own."""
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
