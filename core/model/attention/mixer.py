"""The attention mixer. Each tensor-parallel rank computes some query heads, and the KV heads that those read."""

from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.core.model.attention.context_parallel import attend_over_pack
from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.batch import ForwardContext, Pack
from stillhouse.core.model.blocks.norm import Norm, WideQKNorm
from stillhouse.core.model.layout import HeadShare, features_of, share_heads
from stillhouse.core.model.spec import AttentionSpec, ModelSpec, QueryScaling
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.layer.norm_torch import NO_NORM, NormSettings
from stillhouse.kernels.layer.ops import Kernels, rms_norm, rope
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.groups import Group
from stillhouse.parallel.layers import ColumnParallelLinear, RowParallelLinear


def _query_slices(spec: AttentionSpec, module: str, local_heads: range) -> list[WeightSlice]:
    width = spec.heads * spec.head_dim
    if not spec.gated:
        return [WeightSlice(module, width, features_of(local_heads, spec.head_dim))]
    # Stored as each head's query and then its gate. Here all gates come first, so that q, k and v stay neighbours.
    gate_blocks = [2 * head + 1 for head in local_heads]
    query_blocks = [2 * head for head in local_heads]
    return [
        WeightSlice(module, 2 * width, features_of(range(block, block + 1), spec.head_dim))
        for block in gate_blocks + query_blocks
    ]


def _qkv_slices(spec: AttentionSpec, modules: list[str], local: HeadShare, kv_replicas: Group) -> list[WeightSlice]:
    """Returns this rank's features of the stored projections, in the order of the one matmul: any gates, q, k, v."""
    q_width = spec.heads * spec.head_dim
    kv_width = spec.kv_heads * spec.head_dim
    if len(modules) == 3:
        q_module, *kv_modules = modules
        local_kv = features_of(local.kv, spec.head_dim)
        kv_slices = [WeightSlice(module, kv_width, local_kv, kv_replicas) for module in kv_modules]
        return [*_query_slices(spec, q_module, local.queries), *kv_slices[: spec.kv_projections]]
    assert not spec.gated and spec.kv_projections == 2, "one stored matrix holds exactly q, k and v"
    (module,) = modules
    width = q_width + 2 * kv_width
    return [
        WeightSlice(module, width, features_of(local.queries, spec.head_dim)),
        WeightSlice(module, width, features_of(local.kv, spec.head_dim, offset=q_width), kv_replicas),
        WeightSlice(module, width, features_of(local.kv, spec.head_dim, offset=q_width + kv_width), kv_replicas),
    ]


def _normalize_heads(norm: Norm, heads: Tensor, kernels: Kernels) -> Tensor:
    return norm(heads.contiguous().flatten(0, 1), kernels).view(heads.shape)


def _normalize_values(v: Tensor, eps: float, kernels: Kernels) -> Tensor:
    no_weight = v.new_ones(v.shape[2])
    return rms_norm(v.contiguous().flatten(0, 1), no_weight, NormSettings(eps), kernels).view(v.shape)


def _scale_queries(q: Tensor, scaling: QueryScaling, pack: Pack) -> Tensor:
    if not isinstance(pack.cache, Decode) and pack.longest <= scaling.period:
        return q  # every factor would be 1
    factors = 1 + scaling.rate * (pack.local(pack.positions) // scaling.period).float().log1p()  # [tokens]
    return q * factors.to(q.dtype)[:, None, None]


class Attention:
    """Computes softmax attention, as a `Mixer`.

    Args:
        build: Makes this rank's shares of the weights.
        spec: This layer's attention.
        model: The spec of the whole model.
        layer: The layer's number in `model`.
        kv_replicas: The ranks that hold the same KV head as this one, when there are more ranks than KV heads.
    """

    def __init__(
        self, build: WeightBuilder, spec: AttentionSpec, model: ModelSpec, layer: int, kv_replicas: Group
    ) -> None:
        names = model.names
        local = share_heads(spec, build.mesh.tp)
        self.spec = spec
        self.layer = layer if spec.kv_source is None else spec.kv_source  # those that share keys share a KV cache
        self.local_q_heads = len(local.queries)
        self.local_kv_heads = len(local.kv)
        self.scores = ScoreSettings(
            scale=spec.scale, window=spec.window, softcap=spec.softcap, dropout=model.dropout.attention
        )
        self.dropout_site = f"{names.layer(layer)} {local.queries}"  # ranks have different heads, so different masks

        qkv_modules = [names.in_layer(layer, module) for module in names.qkv]
        qkv_slices = _qkv_slices(spec, qkv_modules, local, kv_replicas)
        self.qkv = ColumnParallelLinear(build, qkv_slices, model.hidden, spec.qkv_bias)

        def by_query_head(module: str, dim: int = spec.head_dim) -> WeightSlice:
            return WeightSlice(names.in_layer(layer, module), spec.heads * dim, features_of(local.queries, dim))

        self.q_norm = None
        self.k_norm = None
        self.wide_norm = None
        k_norm_module = names.in_layer(layer, names.k_norm)
        if spec.qk_norm is not None and spec.qk_norm_is_wide:
            local_keys = features_of(local.kv, spec.head_dim)
            k_slice = WeightSlice(k_norm_module, spec.kv_heads * spec.head_dim, local_keys, kv_replicas)
            self.wide_norm = WideQKNorm(build, spec.qk_norm, by_query_head(names.q_norm), k_slice)
        elif spec.qk_norm is not None:
            self.q_norm = Norm(build, spec.qk_norm, names.in_layer(layer, names.q_norm), spec.head_dim, per_head=True)
            if spec.kv_source is None:
                self.k_norm = Norm(build, spec.qk_norm, k_norm_module, spec.head_dim, per_head=True)
        self.sinks = None
        if spec.sinks:
            (self.sinks,) = build.fused([by_query_head(names.sinks, dim=1)], "", axis=0, other=())
        self.out = RowParallelLinear(build, by_query_head(names.attention_out), model.hidden, spec.out_bias)

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """Returns this layer's KV cache: keys and values, each `[pages, local KV heads, head_dim]`."""
        shape = (pages, self.local_kv_heads, self.spec.head_dim)
        return like.new_empty(shape), like.new_empty(shape)

    def project(self, context: ForwardContext, x: Tensor) -> tuple[Tensor, ...]:
        """Returns q, k and v, and then the gate if there is one. Each is `[tokens, local heads, head_dim]`.

        A layer that reads another's keys and values gives only q.
        """
        spec = self.spec
        heads = self.qkv(x, context.pack.mode).unflatten(1, (-1, spec.head_dim))
        gates = []
        if spec.gated:
            gate, heads = heads.split([self.local_q_heads, heads.shape[1] - self.local_q_heads], 1)
            gates.append(gate)
        if spec.kv_projections == 1:
            heads = torch.cat([heads, heads[:, self.local_q_heads :]], 1)
        if self.wide_norm is not None:
            heads = self._apply_wide_norm(self.wide_norm, heads, context.kernels)
        q, k, v = self._split_qkv(heads, context)
        if spec.query_scaling is not None:
            q = _scale_queries(q, spec.query_scaling, context.pack)
        if spec.kv_source is not None:
            return (q,)
        if spec.value_norm_eps is not None:
            v = _normalize_values(v, spec.value_norm_eps, context.kernels)
        return q, k, v, *gates

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.split([self.local_q_heads, self.local_kv_heads, self.local_kv_heads], 1)

    def _apply_wide_norm(self, norm: WideQKNorm, qkv: Tensor, kernels: Kernels) -> Tensor:
        q, k, v = (heads.flatten(1) for heads in self._split_heads(qkv))
        return torch.cat([*norm(q.contiguous(), k.contiguous(), kernels), v], 1).view(qkv.shape)

    def _split_qkv(self, qkv: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v, after the QK norm of each head and the rope that this layer has."""
        if self.spec.rope is None:
            return self._split_without_rope(qkv, context.kernels)
        table = context.rope_tables[self.spec.rope]
        kv_heads = self.local_kv_heads if self.spec.kv_source is None else 0
        if self.q_norm is None:
            return rope(qkv, kv_heads, table, None, None, NO_NORM, context.kernels)
        q_weight = self.q_norm.weight.tracked()
        k_weight = q_weight.detach() if self.k_norm is None else self.k_norm.weight.tracked()  # unused without keys
        return rope(qkv, kv_heads, table, q_weight, k_weight, self.q_norm.settings, context.kernels)

    def _split_without_rope(self, qkv: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._split_heads(qkv)
        if self.q_norm is None or self.k_norm is None:
            return q, k, v
        # The norms keep copies of q and k for backward. As a view, v would keep all of `qkv` beside them.
        return _normalize_heads(self.q_norm, q, kernels), _normalize_heads(self.k_norm, k, kernels), v.contiguous()

    def mix(self, context: ForwardContext, *projected: Tensor) -> Tensor:
        q, k, v = projected[:3]
        out = self._attend(q, k, v, context).flatten(1)  # [tokens, local heads * head_dim]
        if not self.spec.gated:
            return out
        gate = projected[3]
        return out * gate.sigmoid().flatten(1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext) -> Tensor:
        pack = context.pack
        scores = self.scores if self.sinks is None else replace(self.scores, sinks=self.sinks.tracked())
        if isinstance(pack.cache, Decode):
            keys, values = pack.cache.states[self.layer]
            return select_twin("decode.attention", "auto", q.device).attend(
                q, k, v, keys, values, pack.cache.rows, scores.scale, scores.window, scores.softcap, scores.sinks
            )
        if isinstance(pack.cache, Prefill):
            k, v = pack.cache.store(self.layer, k, v)
        return attend_over_pack(context, q, k, v, scores, self.dropout_site)
