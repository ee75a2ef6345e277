"""Multi-head latent attention (DeepSeek-AI, 2024, arXiv:2405.04434).

The latents are made from the residual stream as a norm is, by weights that every tensor-parallel rank holds whole. So
only they, and not the wider stream, are gathered under sequence parallelism. From there on each rank has its own heads.

The sampler keeps only each token's latent and rope features. In a decode step, the projection up to the keys is applied
to the query instead, and that up to the values to the result.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.core.model.attention.context_parallel import attend_over_pack
from stillhouse.core.model.attention.kv_views import Decode, Prefill
from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.layout import features_of
from stillhouse.core.model.spec import AttentionSpec, ModelSpec, NormSpec
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.layer.norm_torch import NO_NORM
from stillhouse.kernels.layer.ops import rope
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.collectives import enter_tensor_parallel_region
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.layers import ColumnParallelLinear, RowParallelLinear


class LatentAttention:
    """Computes latent attention, as a `Mixer`. It takes the same arguments as `Attention`, without `kv_replicas`."""

    def __init__(self, build: WeightBuilder, spec: AttentionSpec, model: ModelSpec, layer: int) -> None:
        latent = spec.latent
        names = model.names.latent
        assert latent is not None and spec.rope is not None
        mesh = build.mesh
        local_heads = mesh.tp.share(spec.heads)
        self.latent = latent
        self.rope = spec.rope
        self.layer = layer
        self.mesh = mesh
        self.plain_dim = spec.head_dim - latent.rope_dim  # the features of a query or a key that rope leaves alone
        self.local_heads = len(local_heads)
        self.scores = ScoreSettings(scale=spec.scale, dropout=model.dropout.attention)
        self.dropout_site = f"{model.names.layer(layer)} {local_heads}"

        def whole(module: str, features: int) -> WeightSlice:
            return WeightSlice(model.names.in_layer(layer, module), features, range(features))

        def by_head(module: str, dim: int) -> WeightSlice:
            return WeightSlice(model.names.in_layer(layer, module), spec.heads * dim, features_of(local_heads, dim))

        def norm(module: str, size: int) -> Norm:
            return Norm(build, NormSpec("rms", latent.norm_eps), model.names.in_layer(layer, module), size)

        down_slices = [whole(names.kv_down, latent.kv_rank + latent.rope_dim)]
        if latent.query_rank is not None:
            down_slices.insert(0, whole(names.query_down, latent.query_rank))
        on_stream = replace(build.unsplit(), overrides={"replicas": mesh.tp, "partial_grad": mesh.sequence_parallel})
        self.down = ColumnParallelLinear(on_stream, down_slices, model.hidden, spec.qkv_bias)
        self.query_norm = None if latent.query_rank is None else norm(names.query_norm, latent.query_rank)
        self.kv_norm = norm(names.kv_norm, latent.kv_rank)
        query_slice = by_head(names.query if latent.query_rank is None else names.query_up, spec.head_dim)
        self.query_up = ColumnParallelLinear(build, [query_slice], latent.query_rank or model.hidden, False)
        kv_slice = by_head(names.kv_up, self.plain_dim + latent.value_dim)
        self.kv_up = ColumnParallelLinear(build, [kv_slice], latent.kv_rank, False)
        out_slice = by_head(model.names.attention_out, latent.value_dim)
        self.out = RowParallelLinear(build, out_slice, model.hidden, spec.out_bias)

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """Returns pages that hold a token's latent and its key's rope features. Each tensor-parallel rank has all."""
        return (like.new_empty(pages, self.latent.kv_rank + self.latent.rope_dim),)

    def project(self, context: ForwardContext, x: Tensor) -> tuple[Tensor, ...]:
        """Returns q, k and v, each `[tokens, local heads, features]`. A decode step gets q and the cache's entry."""
        latent = self.latent
        pack = context.pack
        widths = [latent.query_rank or 0, latent.kv_rank, latent.rope_dim]
        query_latent, kv_latent, k_rope = self.down(x, pack.mode).split(widths, 1)  # [local tokens, ...]
        query_input = x if self.query_norm is None else self.query_norm(query_latent.contiguous(), context.kernels)
        q = self.query_up(query_input, pack.mode).unflatten(1, (self.local_heads, -1))
        q_plain, q_rope = q.split([self.plain_dim, latent.rope_dim], 2)
        q_rope, k_rope = self._apply_rope(q_rope, enter_tensor_parallel_region(k_rope, self.mesh)[:, None], context)
        q = torch.cat([q_plain, q_rope], 2)

        kv_latent = self.kv_norm(kv_latent.contiguous(), context.kernels)
        all_latents = enter_tensor_parallel_region(kv_latent, self.mesh)  # [tokens, kv_rank]
        if isinstance(pack.cache, Decode):
            return q, torch.cat([all_latents, k_rope[:, 0]], 1)
        if isinstance(pack.cache, Prefill):
            (with_past,) = pack.cache.store(self.layer, torch.cat([all_latents, k_rope[:, 0]], 1))
            all_latents = with_past[:, : latent.kv_rank].contiguous()
            k_rope = with_past[:, None, latent.kv_rank :]

        kv = self.kv_up(kv_latent, pack.mode, all_latents).unflatten(1, (self.local_heads, -1))
        k_plain, v = kv.split([self.plain_dim, latent.value_dim], 2)
        k = torch.cat([k_plain, k_rope.expand(-1, self.local_heads, -1)], 2)
        return q, k, v.contiguous()  # as a view, v would keep all of `kv` for backward

    def _apply_rope(self, q: Tensor, k: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Applies rope. An interleaved rope leaves the features in another order, which q · k ignores."""
        heads = torch.cat([q, k, k], 1)  # the kernel expects a v, which it leaves alone
        if self.latent.interleaved:
            heads = heads.unflatten(2, (-1, 2)).mT.flatten(2)
        q, k, _ = rope(heads, 1, context.rope_tables[self.rope], None, None, NO_NORM, context.kernels)
        return q, k

    def mix(self, context: ForwardContext, *projected: Tensor) -> Tensor:
        pack = context.pack
        if isinstance(pack.cache, Decode):
            return self._decode(*projected, cache=pack.cache, mode=pack.mode)
        q, k, v = projected
        return attend_over_pack(context, q, k, v, self.scores, self.dropout_site).flatten(1)

    def _kv_up_matrices(self, like: Tensor, mode: ForwardMode) -> Tensor:
        """Returns `[local heads, plain_dim + value_dim, kv_rank]`, with any adapter added."""
        if self.kv_up.adapters and mode.adapters:
            identity = torch.eye(self.latent.kv_rank, dtype=like.dtype, device=like.device)
            matrix = self.kv_up(identity, mode, entered=identity).T
        else:
            (weight,) = self.kv_up.weights
            matrix = weight.read()
        return matrix.unflatten(0, (self.local_heads, -1))

    def _decode(self, q: Tensor, cached: Tensor, *, cache: Decode, mode: ForwardMode) -> Tensor:
        latent = self.latent
        key_up, value_up = self._kv_up_matrices(q, mode).split([self.plain_dim, latent.value_dim], 1)
        q_plain, q_rope = q.split([self.plain_dim, latent.rope_dim], 2)
        q_latent = torch.einsum("rhp,hpl->rhl", q_plain, key_up)  # [rows, local heads, kv_rank]
        queries = torch.cat([q_latent, q_rope], 2)
        kernel = select_twin("decode.attention", "auto", q.device)
        (latents,) = cache.states[self.layer]
        mixed = kernel.attend_latent(queries, cached, latents, cache.rows, latent.kv_rank, self.scores.scale)
        return torch.einsum("rhl,hvl->rhv", mixed, value_up).flatten(1)
