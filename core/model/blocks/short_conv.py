"""LFM2's gated short convolution (Amini et al., 2025, arXiv:2511.23404). It runs on DeltaNet's convolution kernels."""

from functools import partial

import torch
from torch import Tensor

from stillhouse.core.model.attention.branches import recur_over_branches
from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.batch import ForwardContext, Pack
from stillhouse.core.model.layout import features_of
from stillhouse.core.model.spec import ModelSpec, ShortConvSpec
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.deltanet.ops import split_and_convolve
from stillhouse.kernels.documents import Documents
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.layers import ColumnParallelLinear, RowParallelLinear
from stillhouse.parallel.ulysses import heads_to_tokens, tokens_to_heads


def keep_last_inputs(state: Tensor, x: Tensor, documents: Documents, slots: Tensor) -> None:
    """Stores each prompt's last rows of `x` `[tokens, features]` in its slot of `state` `[slots, taps - 1, features]`.

    Rows from before a short prompt are stored too. A decode step ignores them.
    """
    last_rows = documents.cu_seqlens[1 : len(slots) + 1, None] + torch.arange(-state.shape[1], 0, device=x.device)
    state[slots] = x[last_rows.clamp_min(0)]


def resume_convolution(state: Tensor, x: Tensor, weight: Tensor, pack: Pack, backend: str, silu: bool) -> Tensor:
    """Convolves prompts that follow the last inputs in their slots of `state`, and stores their own in its place."""
    assert pack.tree is not None and isinstance(pack.cache, Prefill)
    padded = pack.tree.padded(state.shape[1])
    inputs = padded.join(pack.cache.earlier_states(state, len(pack.lengths)), x)
    keep_last_inputs(state, inputs, padded.documents, pack.cache.slots)
    (convolved,) = split_and_convolve(inputs, weight, [len(weight)], padded.documents, backend, silu)
    return convolved[padded.own_rows]


class ShortConv:
    """Mixes each token with the few before it in its document. Each tensor-parallel rank computes some features.

    It takes the same arguments as `Attention`, without `kv_replicas`.
    """

    def __init__(self, build: WeightBuilder, spec: ShortConvSpec, model: ModelSpec, layer: int) -> None:
        names = model.names.short_conv
        inputs, conv, out = (model.names.in_layer(layer, module) for module in (names.inputs, names.conv, names.out))
        self.spec = spec
        self.layer = layer
        features = build.mesh.tp.share(spec.width)
        thirds = [WeightSlice(inputs, 3 * spec.width, features_of(features, 1, part * spec.width)) for part in range(3)]
        self.inputs = ColumnParallelLinear(build, thirds, model.hidden, spec.bias)
        convolved = [WeightSlice(conv, spec.width, features)]
        (self.weight,) = build.fused(convolved, ".weight", 0, (1, spec.taps))
        self.bias = build.fused(convolved, ".bias", 0, ())[0] if spec.bias else None
        self.out = RowParallelLinear(build, WeightSlice(out, spec.width, features), model.hidden, spec.bias)

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """Returns slots that hold the convolution's last inputs."""
        return (like.new_zeros(slots, self.spec.taps - 1, self.weight.shape[0]),)

    def project(self, context: ForwardContext, x: Tensor) -> tuple[Tensor, ...]:
        """Returns one tensor, `[tokens, 3 * local features]`: the input gate, the output gate and the values."""
        return (self.inputs(x, context.pack.mode),)

    def mix(self, context: ForwardContext, *inputs: Tensor) -> Tensor:
        (projected,) = inputs
        input_gate, output_gate, values = projected.chunk(3, 1)
        convolved = self._convolve(input_gate * values, context)
        if self.bias is not None:
            convolved = convolved + self.bias.tracked()
        return output_gate * convolved

    def _convolve(self, x: Tensor, context: ForwardContext) -> Tensor:
        pack = context.pack
        backend = context.kernels.backend
        weight = self.weight.tracked().flatten(1)  # [local features, taps]
        cache = pack.cache
        if isinstance(cache, Decode):
            (state,) = cache.states[self.layer]
            kernels = select_twin("deltanet.decode", backend, x.device)
            return kernels.conv_step(state, cache.rows.slots, cache.rows.positions, x, weight, silu=False)
        if isinstance(cache, Prefill) and cache.resumes_states:
            (state,) = cache.states[self.layer]
            return resume_convolution(state, x, weight, pack, backend, silu=False)

        # Context-parallel ranks trade tokens for features, each of which is a head of its own.
        shares = split_evenly(len(weight), pack.cp.size)
        own = shares[pack.cp.index]
        own_weight = weight[own.start : own.stop]

        def convolve(documents: Documents, chains: slice, x: Tensor) -> Tensor:
            if isinstance(cache, Prefill):
                (state,) = cache.states[self.layer]
                keep_last_inputs(state, x, documents, cache.slots[chains])
            return split_and_convolve(x, own_weight, [len(own)], documents, backend, silu=False)[0]

        over_pack = partial(recur_over_branches, context, convolve, self.spec.taps - 1)
        if pack.cp.size == 1:
            return over_pack(x)
        return heads_to_tokens(over_pack(tokens_to_heads(x, shares, pack.cp)), shares, pack.cp)
