"""The Gated DeltaNet mixer (Yang et al., 2024, arXiv:2412.06464). Its kernels are in `kernels/deltanet`."""

from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from stillhouse.core.model.attention.branches import recur_over_branches
from stillhouse.core.model.attention.context_parallel import mix_over_pack
from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.batch import ForwardContext, Pack
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.blocks.short_conv import keep_last_inputs, resume_convolution
from stillhouse.core.model.layout import HeadShare, features_of
from stillhouse.core.model.spec import DeltaNetSpec, ModelSpec
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.deltanet import ops
from stillhouse.kernels.deltanet.rule_torch import RuleInputs, inputs_that_write, log_decay_of
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.matmul import upcast
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.layers import ColumnParallelLinear, RowParallelLinear


def _slices_by_key_head(spec: DeltaNetSpec, model: ModelSpec, layer: int, key_heads: range) -> list[WeightSlice]:
    """Returns the rows of q, k, v, the gate, beta and the step, in that order, from matrices that go head by head."""
    names = model.names.delta_net
    group = spec.value_heads // spec.key_heads
    widths_in_head = {
        names.qkv: [spec.key_dim, spec.key_dim, group * spec.value_dim, group * spec.value_dim],
        names.beta: [group, group],
    }
    slices = []
    for module, widths in widths_in_head.items():
        per_head = sum(widths)
        for start, stop in pairwise(accumulate(widths, initial=0)):
            for head in key_heads:
                span = range(head * per_head + start, head * per_head + stop)
                slices.append(WeightSlice(model.names.in_layer(layer, module), spec.key_heads * per_head, span))
    return slices


class DeltaNet:
    """Mixes recurrently. Each tensor-parallel rank computes some key heads, and the value heads that read those.

    The state and the convolution start again with each document of a pack. It takes the same arguments as
    `Attention`, without `kv_replicas`.
    """

    def __init__(self, build: WeightBuilder, spec: DeltaNetSpec, model: ModelSpec, layer: int) -> None:
        names = model.names.delta_net
        self.spec = spec
        self.layer = layer
        local_key_heads = build.mesh.tp.share(spec.key_heads)
        local_value_heads = features_of(local_key_heads, spec.value_heads // spec.key_heads)
        self.local_heads = len(local_value_heads)

        # The projection and the convolution each store all of q, then all of k, then all of v.
        qkv_spans = [
            features_of(local_key_heads, spec.key_dim),
            features_of(local_key_heads, spec.key_dim, offset=spec.key_width),
            features_of(local_value_heads, spec.value_dim, offset=2 * spec.key_width),
        ]

        def qkv_slices(module: str) -> list[WeightSlice]:
            width = 2 * spec.key_width + spec.value_width
            return [WeightSlice(model.names.in_layer(layer, module), width, span) for span in qkv_spans]

        def by_value_head(module: str, per_head: int = 1) -> WeightSlice:
            local_features = features_of(local_value_heads, per_head)
            return WeightSlice(model.names.in_layer(layer, module), spec.value_heads * per_head, local_features)

        input_slices = [
            *qkv_slices(names.qkv),
            by_value_head(names.gate, spec.value_dim),
            by_value_head(names.beta),
            by_value_head(names.step),
        ]
        self.local_widths = [len(part.span) for part in input_slices]
        if names.is_by_key_head:
            input_slices = _slices_by_key_head(spec, model, layer, local_key_heads)
        self.inputs = ColumnParallelLinear(build, input_slices, model.hidden, False)
        (self.conv_weight,) = build.fused(qkv_slices(names.conv), ".weight", 0, (1, spec.conv_width))
        (self.log_rate,) = build.fused([by_value_head(names.log_rate)], "", 0, ())
        (self.step_bias,) = build.fused([by_value_head(names.step_bias)], "", 0, ())
        out_norm_module = model.names.in_layer(layer, names.out_norm)
        self.out_norm = Norm(build, spec.out_norm, out_norm_module, spec.value_dim, per_head=True)
        self.out = RowParallelLinear(build, by_value_head(names.out, spec.value_dim), model.hidden, False)

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """Returns slots that hold the convolution's last inputs, and the recurrent state."""
        spec = self.spec
        conv_state = like.new_zeros(slots, spec.conv_width - 1, self.conv_weight.shape[0])
        recurrent_state = like.new_zeros(slots, self.local_heads, spec.value_dim, spec.key_dim, dtype=torch.float32)
        return conv_state, recurrent_state

    def project(self, context: ForwardContext, x: Tensor) -> tuple[Tensor, ...]:
        """Returns one tensor, `[tokens, local features]`: q, k, v, the gate, beta's logit and the decay's step."""
        return (self.inputs(x, context.pack.mode),)

    def mix(self, context: ForwardContext, *inputs: Tensor) -> Tensor:
        (projected,) = inputs
        pack = context.pack
        backend = context.kernels.backend
        if isinstance(pack.cache, Decode):
            out, gate = self._decode(projected, pack.cache, backend)
        elif isinstance(pack.cache, Prefill) and pack.cache.resumes_states:
            out, gate = self._resume(projected, pack, pack.cache, backend)
        elif pack.cp.size > 1 or pack.has_prefixes:
            out, gate = self._mix_moved_tokens(projected, context)
        else:
            out, gate = self._mix_pack(projected, pack, backend)
        return ops.gated_norm(out, gate, self.out_norm.weight.tracked(), self.out_norm.settings, backend)

    def _by_head(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key_dim = self.spec.key_dim
        return q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.unflatten(1, (-1, self.spec.value_dim))

    def _log_decay(self, step: Tensor) -> Tensor:
        return log_decay_of(step, self.log_rate.tracked(), self.step_bias.tracked())

    def _mix_pack(self, projected: Tensor, pack: Pack, backend: str) -> tuple[Tensor, Tensor]:
        """Returns the rule's outputs `[tokens, local heads, value_dim]`, and the gate. So do the other paths."""
        weight = self.conv_weight.tracked().flatten(1)
        q, k, v, gate, beta_logit, step = ops.split_and_convolve(projected, weight, self.local_widths, pack, backend)
        inputs = RuleInputs(*self._by_head(q, k, v), self._log_decay(step), upcast(beta_logit))
        if not isinstance(pack.cache, Prefill):
            return ops.delta_rule(inputs, pack, backend), gate
        return self._prefill(inputs, projected[:, : len(weight)], pack, pack.cache, slice(None), backend), gate

    def _prefill(
        self, inputs: RuleInputs, conv_inputs: Tensor, documents: Documents, cache: Prefill, chains: slice, backend: str
    ) -> Tensor:
        """Returns the rule's outputs, and stores the last states of the prompts that end on these of the chains."""
        conv_state, recurrent_state = cache.states[self.layer]
        slots = cache.slots[chains]  # the pack's filler has none
        out, last_states = ops.delta_rule_with_states(inputs, documents, backend)
        recurrent_state[slots] = last_states[: len(slots)]
        keep_last_inputs(conv_state, conv_inputs, documents, slots)
        return out

    def _resume(self, projected: Tensor, pack: Pack, cache: Prefill, backend: str) -> tuple[Tensor, Tensor]:
        """Prefills prompts from the states in their slots, as the later turns of an episode are."""
        assert pack.tree is not None
        conv_state, recurrent_state = cache.states[self.layer]
        weight = self.conv_weight.tracked().flatten(1)
        qkv, gate, beta_logit, step = projected.split([len(weight), *self.local_widths[3:]], 1)
        qkv = resume_convolution(conv_state, qkv, weight, pack, backend, silu=True)
        q, k, v = self._by_head(*qkv.split(self.local_widths[:3], 1))
        own = RuleInputs(q, k, v, self._log_decay(step), upcast(beta_logit))

        padded = pack.tree.padded(self.spec.key_dim)
        in_front = inputs_that_write(cache.earlier_states(recurrent_state, len(pack.lengths)), key_heads=k.shape[1])
        inputs = RuleInputs(*map(padded.join, in_front, own))
        out, last_states = ops.delta_rule_with_states(inputs, padded.documents, backend)
        recurrent_state[cache.slots] = last_states[: len(cache.slots)]
        return out[padded.own_rows], gate

    def _mix_moved_tokens(self, projected: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Moves tokens before both the convolution and the rule: between context-parallel ranks, and into branches."""
        cp = context.pack.cp
        q, k, v, gate, beta_logit, step = projected.split(self.local_widths, 1)
        q, k, v = self._by_head(q, k, v)
        gates = torch.stack([self._log_decay(step), upcast(beta_logit)], 2)
        mix = partial(self._mix_heads, context)
        if cp.size == 1:
            return mix(HeadShare(queries=range(v.shape[1]), kv=range(k.shape[1])), q, k, v, gates), gate
        return mix_over_pack(mix, by_kv_head=(q, k), by_head=(v, gates), cp=cp), gate

    def _mix_heads(self, context: ForwardContext, share: HeadShare, *by_token: Tensor) -> Tensor:
        """Mixes all tokens, for one context-parallel rank's heads. It takes q, k, v and the two gates."""
        cache = context.pack.cache
        backend = context.kernels.backend
        weights = self.conv_weight.tracked().flatten(1).split(self.local_widths[:3])

        def mix(documents: Documents, chains: slice, q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
            def convolve(x: Tensor, weight: Tensor, heads: range) -> Tensor:
                features = features_of(heads, x.shape[2])
                own_weight = weight[features.start : features.stop]
                (convolved,) = ops.split_and_convolve(x.flatten(1), own_weight, [len(features)], documents, backend)
                return convolved.view(x.shape)

            convolved = map(convolve, (q, k, v), weights, (share.kv, share.kv, share.queries))
            inputs = RuleInputs(*convolved, *gates.unbind(2))
            if not isinstance(cache, Prefill):
                return ops.delta_rule(inputs, documents, backend)
            conv_inputs = torch.cat([x.flatten(1) for x in (q, k, v)], 1)
            return self._prefill(inputs, conv_inputs, documents, cache, chains, backend)

        return recur_over_branches(context, mix, None, *by_token)

    def _decode(self, projected: Tensor, cache: Decode, backend: str) -> tuple[Tensor, Tensor]:
        kernels = select_twin("deltanet.decode", backend, projected.device)
        conv_state, recurrent_state = cache.states[self.layer]
        slots = cache.rows.slots
        positions = cache.rows.positions
        weight = self.conv_weight.read().flatten(1)
        qkv, gate, beta_logit, step = projected.split([len(weight), *self.local_widths[3:]], 1)
        qkv = kernels.conv_step(conv_state, slots, positions, qkv, weight)
        decay_weights = (self.log_rate.read(), self.step_bias.read())
        return kernels.rule_step(recurrent_state, slots, positions, qkv, beta_logit, step, *decay_weights), gate
