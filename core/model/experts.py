"""A mixture of experts: shared out over ep, and each one's features over tp."""

from typing import Any

import torch
from torch import Tensor

from stillhouse.core.model.blocks import MLP, Context, activate
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.collectives import enter_shards, leave_shards
from stillhouse.parallel.dispatch import plan_dispatch
from stillhouse.parallel.layers import grouped_linear


class _AlsoMinimize(torch.autograd.Function):
    """Passes `carrier` on, and starts `loss`'s gradient when backward reaches it: on whichever stage that is."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


class _WideProduct(torch.autograd.Function):
    """`x @ weight.T` in fp32, without keeping an fp32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad @ weight.float(), grad.T @ x.float()


class MixtureOfExperts:
    def __init__(self, build: Builder, spec: ModelSpec, layer: int, dispatch: str) -> None:
        assert spec.experts is not None
        self.layer, self.shape, self.mesh, self.dispatch = layer, spec.experts, build.mesh, dispatch
        self.activation = spec.activation
        prefix = f"{spec.names.layers}.{layer}.{spec.names.moe}"
        width = spec.experts.intermediate
        self.router = build.replicated(f"{prefix}.gate.weight", (self.shape.count, spec.hidden), inside_shards=True)
        own, features = build.mesh.ep.share(self.shape.count), build.mesh.tp.share(width)
        gate, up, down = ([f"{prefix}.experts.{expert}.{name}" for expert in own] for name in spec.names.expert)
        # One product for gate and up, unless only one of them is frozen.
        same = build.trains(f"{gate[0]}.weight") == build.trains(f"{up[0]}.weight")
        stacks = [[name for pair in zip(gate, up, strict=True) for name in pair]] if same else [gate, up]
        kind = {"is_expert": True, "quantizable": True}
        self.ups = [
            build.fused([Part(n, width, features) for n in names], ".weight", 0, (spec.hidden,), **kind)[0]
            for names in stacks
        ]
        size = spec.hidden, len(features)
        boxes = [
            Box(f"{n}.weight", (spec.hidden, width), (0, features.start), size, (i * spec.hidden, 0))
            for i, n in enumerate(down)
        ]
        self.down = build.add((len(own) * spec.hidden, len(features)), boxes, **kind)
        self.shared = None
        if self.shape.shared_intermediate:
            modules = [f"{prefix}.shared_expert.{name}" for name in spec.names.expert]
            self.shared = MLP(build, spec, modules, self.shape.shared_intermediate)
            self.shared_gate = build.replicated(
                f"{prefix}.shared_expert_gate.weight", (1, spec.hidden), inside_shards=True
            )

    def _with_losses(
        self, weights: Tensor, logits: Tensor, probabilities: Tensor, chosen: Tensor, pack: Pack
    ) -> Tensor:
        """Both losses are taken per document, so that it does not matter which others share its pack."""
        routing, (experts, k) = pack.routing, (self.shape.count, self.shape.per_token)
        assert routing is not None
        documents, lengths = (pack.positions == 0).cumsum(0) - 1, pack.cumulative.diff()
        picks = torch.zeros_like(logits).scatter_(1, chosen, 1.0)
        loads = picks.new_zeros(len(lengths), experts).index_add_(0, documents, picks) / (lengths[:, None] * k)
        token_weights = (routing.shares / lengths)[documents]
        balance = experts * ((loads[documents] * probabilities).sum(1) * token_weights).sum()
        z = (logits.logsumexp(1).square() * token_weights).sum()
        routing.figures[self.layer] = torch.cat(
            [torch.stack([balance, z]).detach(), picks[: routing.real_tokens].sum(0)]
        )
        if not (routing.balance_scale or routing.z_scale):
            return weights
        # Every tensor-parallel rank takes the whole loss, and their gradients are summed.
        return _AlsoMinimize.apply(weights, (routing.balance_scale * balance + routing.z_scale * z) / self.mesh.tp.size)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        tokens, run = enter_shards(x, self.mesh), context.stash.run
        logits = _WideProduct.apply(tokens, self.router.tracked())
        probabilities = logits.softmax(1)
        weights, chosen = probabilities.topk(self.shape.per_token)
        if self.shape.normalized:
            weights = weights / weights.sum(1, keepdim=True)
        if context.pack.routing is not None:
            weights = self._with_losses(weights, logits, probabilities, chosen, context.pack)

        plan = plan_dispatch(self.dispatch, chosen, self.shape.count, self.mesh.ep)
        rows = run("dispatch", plan.send, tokens)
        wide = [grouped_linear(rows, plan.ends, weight) for weight in self.ups]
        rows = run(
            "mlp_act",
            lambda h: activate(h, self.activation, context.kernels),
            torch.cat(wide, 1) if wide[1:] else wide[0],
        )
        out = plan.combine(grouped_linear(rows, plan.ends, self.down), weights)
        if self.shared is not None:
            opened = _WideProduct.apply(tokens, self.shared_gate.tracked()).sigmoid().to(x.dtype)
            out = out + opened * self.shared.down.partial(self.shared.features(x, context, tokens), context.pack.mode)
        return leave_shards(out, self.mesh)
