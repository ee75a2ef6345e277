"""The router of a mixture of experts: it chooses each token's experts, and takes the two router losses.

Sigmoid scores, the selection bias and groups of experts are from DeepSeek-AI (2024, arXiv:2412.19437).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.batch import ForwardContext, Pack
from stillhouse.core.model.spec import ExpertsSpec, ModelSpec
from stillhouse.kernels.autograd import also_minimize
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.layer.ops import rms_norm
from stillhouse.kernels.matmul import add_matmul, linear
from stillhouse.parallel.builder import WeightBuilder
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.lora import LORA_DOWN, LORA_MAGNITUDE, LORA_UP
from stillhouse.parallel.weight import Weight


class _Fp32Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, anchor: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if weight.trainable else None)
        out = x.new_empty(len(x), weight.shape[0], dtype=torch.float32)
        add_matmul(out, x, weight.read().T, overwrite=True)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        weight = ctx.weight
        grad = grad.to(ctx.dtype)  # as every other matmul gets its gradient
        grad_x = linear(grad, weight.read().T) if ctx.needs_input_grad[0] else None
        if weight.trainable:
            (x,) = ctx.saved_tensors
            add_matmul(weight.grad, grad.T, x)
            weight.after_grad()
        return grad_x, None, None


class GateLinear:
    """Projects tokens to a router's logits, or to a gate's, in fp32. Every tensor-parallel rank holds it whole.

    Products of 16-bit values are exact in fp32, so a GPU needs no fp32 copy of the tokens.
    """

    def __init__(self, build: WeightBuilder, module: str, outputs: int, hidden: int) -> None:
        self.weight = build.replicated(f"{module}.weight", (outputs, hidden), inside_shards=True)
        self.peft_name = name = build.peft_name(module)
        self.adapter = adapter = build.adapters.get(name)
        if adapter is not None:
            self.down = build.replicated(name + LORA_DOWN, (adapter.rank, hidden), inside_shards=True)
            self.up = build.replicated(name + LORA_UP, (outputs, adapter.rank), inside_shards=True)
        if adapter is not None and adapter.dora:
            self.magnitude = build.replicated(name + LORA_MAGNITUDE, (outputs,), inside_shards=True)

    def __call__(self, tokens: Tensor, mode: ForwardMode) -> Tensor:
        logits = _Fp32Linear.apply(tokens, self.weight, self.weight.anchor)  # [tokens, outputs]
        adapter = self.adapter
        if adapter is None or not mode.adapters:
            return logits
        low_rank = _Fp32Linear.apply(mode.drop(tokens, adapter.dropout, self.peft_name), self.down, self.down.anchor)
        logits = logits.addmm(low_rank, self.up.tracked().float().T, alpha=adapter.scale)
        if not adapter.dora:
            return logits
        adapted = self.weight.read().addmm(self.up.read(), self.down.read(), alpha=adapter.scale)
        return logits * (self.magnitude.tracked() / adapted.float().norm(dim=1))


def _count(values: Tensor, limit: int) -> Tensor:
    """Returns how often each value below `limit` occurs. This is `bincount` without its host sync."""
    values = values.flatten()
    return values.new_zeros(limit).index_add_(0, values, values.new_ones(1).expand_as(values))


class ExpertChoice(NamedTuple):
    experts: Tensor  # [tokens, per_token]
    weights: Tensor  # [tokens, per_token] in fp32: what each chosen expert's output is multiplied by


class Router:
    """Chooses each token's experts. Every tensor-parallel rank holds the whole router, and routes all tokens alike."""

    def __init__(self, build: WeightBuilder, spec: ExpertsSpec, model: ModelSpec, layer: int) -> None:
        router = spec.router
        module = model.names.in_moe(layer, model.names.router)
        hidden = model.hidden
        self.spec = spec
        self.layer = layer
        self.tp_size = build.mesh.tp.size

        def vector(name: str, size: int, exists: bool) -> Weight | None:
            return build.replicated(name, (size,), inside_shards=True) if exists else None

        parent = module.rpartition(".")[0]  # a router with scales keeps them beside its projection
        self.input_scale = vector(f"{parent}.scale", hidden, router.input_norm_eps is not None)
        self.projection = GateLinear(build, module, spec.count, hidden)
        self.logit_bias = vector(f"{module}.bias", spec.count, router.logit_bias)
        self.expert_scales = vector(f"{parent}.per_expert_scale", spec.count, router.expert_scales)
        self.selection_bias = None
        if router.selection_bias:
            self.selection_bias = build.buffer(model.names.in_moe(layer, model.names.selection_bias), (spec.count,))

    def __call__(self, tokens: Tensor, context: ForwardContext) -> ExpertChoice:
        router = self.spec.router
        is_softmax = router.scoring == "softmax"
        logits = self._logits(tokens, context)  # [tokens, experts]
        scores = logits.softmax(1) if is_softmax else logits.sigmoid()

        def shares(values: Tensor) -> Tensor:
            total = values.sum(1, keepdim=True)
            return values / (total if is_softmax else total + router.sum_eps)

        weights, chosen = self._choose(scores)
        if self.spec.normalized:
            weights = shares(weights)
        if router.scale != 1:
            weights = weights * router.scale
        if self.expert_scales is not None:
            # Each token gathers from a row of its own, so that backward adds no two values in one place.
            weights = weights * self.expert_scales.tracked().float().expand_as(scores).gather(1, chosen)
        if context.pack.routing is not None:
            loss = self._take_losses(logits, scores if is_softmax else shares(scores), chosen, context.pack)
            if loss is not None:
                weights = also_minimize(weights, loss)
        return ExpertChoice(experts=chosen, weights=weights)

    def _logits(self, tokens: Tensor, context: ForwardContext) -> Tensor:
        mode = context.pack.mode
        eps = self.spec.router.input_norm_eps
        if eps is None or self.input_scale is None:
            logits = self.projection(tokens, mode)
        else:
            normed = rms_norm(tokens, self.input_scale.tracked(), NormSettings(eps), context.kernels)
            logits = self.projection(normed, mode) * tokens.shape[1] ** -0.5
        return logits if self.logit_bias is None else logits + self.logit_bias.tracked()

    def _choose(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores and the ids of each token's experts, each `[tokens, per_token]`."""
        router = self.spec.router
        limits_groups = router.groups_per_token < router.groups
        if self.selection_bias is None and not limits_groups:
            return scores.topk(self.spec.per_token)
        ranking = scores.detach()
        if self.selection_bias is not None:
            ranking = ranking + self.selection_bias.read()
        if limits_groups:
            by_group = ranking.unflatten(1, (router.groups, -1))  # [tokens, groups, experts of a group]
            group_scores = by_group.topk(2).values.sum(2)
            best_groups = group_scores.topk(router.groups_per_token).indices
            is_left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
            ranking = by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
        chosen = ranking.topk(self.spec.per_token).indices
        return scores.gather(1, chosen), chosen

    def _take_losses(self, logits: Tensor, probabilities: Tensor, chosen: Tensor, pack: Pack) -> Tensor | None:
        """Leaves this layer's metrics in `pack.routing`, and returns what to minimize, if anything.

        Both losses are taken per sample, so that it does not matter which others share its pack or its tokens. Each
        context-parallel rank takes the terms of its own tokens.
        """
        routing = pack.routing
        assert routing is not None
        experts = self.spec.count
        lengths = routing.lengths[:, None]
        pair_choices = routing.pair_samples[:, None] * experts + chosen[routing.pair_rows]  # [pairs, per_token]
        choices = _count(pair_choices, len(lengths) * experts).view(-1, experts)
        tokens_per_expert = choices.sum(0)
        choices = all_reduce(choices, pack.cp)  # a sample may lie on several ranks
        loads = choices / (lengths * self.spec.per_token)  # [samples, experts]; each row sums to one

        # A token's weight, and its weighted loads, are sums over the samples that have it.
        by_sample = F.pad(loads, (0, 1), value=1) * (routing.shares[:, None] / lengths)  # [samples, experts + 1]
        by_token = F.embedding_bag(routing.pair_samples, by_sample, routing.first_pairs, mode="sum")
        weighted_loads, token_weights = by_token[:, :-1], by_token[:, -1]

        # experts * sum over experts of load * mean probability (Fedus et al., 2021, arXiv:2101.03961)
        balance_loss = experts * (weighted_loads * probabilities).sum()
        # The mean of logsumexp(logits)^2 (Zoph et al., 2022, arXiv:2202.08906)
        z_loss = (logits.logsumexp(1).square() * token_weights).sum()

        losses = torch.stack([balance_loss, z_loss]).detach()
        routing.metrics[self.layer] = torch.cat([losses, tokens_per_expert])
        if not (routing.balance_scale or routing.z_scale):
            return None
        # Every tensor-parallel rank takes the whole loss, and their gradients are summed.
        return (routing.balance_scale * balance_loss + routing.z_scale * z_loss) / self.tp_size
