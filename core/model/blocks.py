"""The parts of a decoder layer. Activations are `[tokens, features]`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.attention import Attend, Pack
from stillhouse.core.model.layout import share_heads
from stillhouse.core.model.recompute import Stash
from stillhouse.core.model.spec import ACTIVATIONS, ModelSpec, Rope
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.layers import ColumnLinear, RowLinear
from stillhouse.parallel.mesh import Group


@dataclass(frozen=True)
class Context:
    """What every layer of one forward pass shares."""

    pack: Pack
    rotation: Tensor | None  # [2, tokens, 1, head_dim]: cosines, and sines with the first half negated
    attend: Attend
    stash: Stash


def rotation_table(rope: Rope, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return (torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]) * rope.magnitude).to(dtype)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * rotation[0], torch.cat([second, first], -1), rotation[1])


class Norm:
    def __init__(self, build: Builder, spec: ModelSpec, module: str, per_head: bool = False) -> None:
        self.kind, self.eps = spec.norm, spec.norm_eps
        self.shape = (spec.head_dim if per_head else spec.hidden,)
        self.weight = build.replicated(f"{module}.weight", self.shape, inside_shards=per_head)
        self.bias = build.replicated(f"{module}.bias", self.shape) if spec.norm == "layer" else None

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight.tracked()
        if self.bias is not None:
            return F.layer_norm(x, self.shape, weight, self.bias.tracked(), self.eps)
        if self.kind == "rms_plus_one":  # in 16 bits, 1 + weight would lose the weight
            return F.rms_norm(x.float(), self.shape, 1 + weight.float(), self.eps).to(x.dtype)
        return F.rms_norm(x, self.shape, weight, self.eps)


class Attention:
    def __init__(self, build: Builder, spec: ModelSpec, layer: int, kv_replicas: Group) -> None:
        names, prefix, size = spec.names, f"{spec.names.layers}.{layer}", spec.head_dim
        heads = share_heads(spec, build.mesh.tp)
        self.head_counts, self.head_dim = [len(heads.queries), len(heads.kv), len(heads.kv)], size
        self.layer = layer
        self.settings = spec.attention_scales[layer], spec.windows[layer], spec.attention_softcap

        def features(span: range, skip: int = 0) -> range:
            return range((skip + span.start) * size, (skip + span.stop) * size)

        if len(names.qkv) == 1:
            spans = features(heads.queries), features(heads.kv, spec.heads), features(heads.kv, 2 * spec.heads)
            parts = [Part(f"{prefix}.{names.qkv[0]}", 3 * spec.heads * size, span) for span in spans]
        else:
            parts = [Part(f"{prefix}.{names.qkv[0]}", spec.heads * size, features(heads.queries))]
            parts += [
                Part(f"{prefix}.{name}", spec.kv_heads * size, features(heads.kv), kv_replicas)
                for name in names.qkv[1:]
            ]
        self.qkv = ColumnLinear(build, parts, spec.hidden, spec.qkv_bias)
        self.qk_norms = [Norm(build, spec, f"{prefix}.{name}", per_head=True) for name in names.qk_norms or ()]
        inputs = Part(f"{prefix}.{names.attention_out}", spec.heads * size, features(heads.queries))
        self.out = RowLinear(build, inputs, spec.hidden, spec.attention_out_bias)

    def empty_state(self, like: Tensor, slots: int, length: int) -> tuple[Tensor, ...]:
        """What the sampler keeps of this layer: keys and values."""
        return tuple(like.new_zeros(slots, heads, length, self.head_dim) for heads in self.head_counts[1:])

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        rotation = context.rotation
        q, k, v = self.qkv(x, context.pack.mode).unflatten(1, (-1, self.head_dim)).split(self.head_counts, 1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q), self.qk_norms[1](k)
        if rotation is not None:
            # v is copied out, or keeping it for backward would keep the unrotated q and k too.
            q, k, v = _rotate(q, rotation), _rotate(k, rotation), v.contiguous()
        return q, k, v

    def mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if (cache := context.pack.cache) is not None:
            cache.write(self.layer, k, v)
            if cache.span:
                return cache.attend(self.layer, q, *self.settings).flatten(1)
        return context.attend(q, k, v, context.pack, *self.settings).flatten(1)


class MLP:
    def __init__(self, build: Builder, spec: ModelSpec, layer: int) -> None:
        names, own = spec.names, build.mesh.tp.share(spec.intermediate)
        *inputs, output = (
            Part(f"{names.layers}.{layer}.{name}", spec.intermediate, own) for name in (*names.mlp_in, names.mlp_out)
        )
        self.up = ColumnLinear(build, inputs, spec.hidden, spec.mlp_bias)
        self.down = RowLinear(build, output, spec.hidden, spec.mlp_bias)
        self.activation, self.gated = ACTIVATIONS[spec.activation], len(inputs) == 2

    def _activate(self, wide: Tensor) -> Tensor:
        if not self.gated:
            return self.activation(wide)
        gate, up = wide.chunk(2, 1)
        return self.activation(gate) * up

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        mode = context.pack.mode
        return self.down(context.stash.run("mlp_act", self._activate, self.up(x, mode)), mode)


class Layer:
    def __init__(self, build: Builder, spec: ModelSpec, layer: int, kv_replicas: Group) -> None:
        names, prefix = spec.names, f"{spec.names.layers}.{layer}"
        self.attention_norm = Norm(build, spec, f"{prefix}.{names.attention_norm}")
        self.attention = Attention(build, spec, layer, kv_replicas)
        self.attention_out_norm = names.attention_out_norm and Norm(build, spec, f"{prefix}.{names.attention_out_norm}")
        self.mlp_norm = Norm(build, spec, f"{prefix}.{names.mlp_norm}")
        self.mlp = MLP(build, spec, layer)
        self.mlp_out_norm = names.mlp_out_norm and Norm(build, spec, f"{prefix}.{names.mlp_out_norm}")

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        run, attention = context.stash.run, self.attention

        def add_attention(mixed: Tensor, residual: Tensor) -> Tensor:
            out = attention.out(mixed, context.pack.mode)
            return residual + (run("norm", self.attention_out_norm, out) if self.attention_out_norm else out)

        qkv = run("attn_up_proj", lambda h: attention.project(h, context), run("norm", self.attention_norm, x))
        x = run("attn_down_proj", add_attention, run("attn", lambda q, k, v: attention.mix(q, k, v, context), *qkv), x)
        out = run("mlp", lambda h: self.mlp(h, context), run("norm", self.mlp_norm, x))
        return x + (run("norm", self.mlp_out_norm, out) if self.mlp_out_norm else out)
