"""The two token mixers: attention, and the gated delta rule. Each projects, mixes, and has an output layer."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.errors import import_extra
from stillhouse.core.model.attention import Scores
from stillhouse.core.model.blocks import Context, Norm, norm_settings
from stillhouse.core.model.cache import Decode, Prefill
from stillhouse.core.model.layout import share_heads
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.spec import ModelSpec
from stillhouse.kernels.layer import delta_rule
from stillhouse.kernels.layer.ops import rope
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.layers import ColumnLinear, RowLinear
from stillhouse.parallel.mesh import Group


def _features(heads: range, size: int, skip: int = 0) -> range:
    return range(skip + heads.start * size, skip + heads.stop * size)


class Attention:
    def __init__(self, build: Builder, spec: ModelSpec, layer: int, kv_replicas: Group) -> None:
        names, prefix, size = spec.names, f"{spec.names.layers}.{layer}", spec.head_dim
        heads, width = share_heads(spec, build.mesh.tp), spec.heads * spec.head_dim
        self.layer, self.head_dim, self.site = layer, size, f"{prefix} {heads.queries}"
        self.q_heads = len(heads.queries)
        self.kv_heads = len(heads.kv)
        self.gated = spec.gated_attention
        self.norm_settings = norm_settings(spec)
        self.scores = Scores(
            spec.attention_scales[layer], spec.windows[layer], spec.attention_softcap, spec.dropout.attention
        )

        query, *others = (f"{prefix}.{name}" for name in names.qkv)
        parts = [Part(query, width if others else 3 * width, _features(heads.queries, size))]
        if spec.gated_attention:  # stored as each head's query and then its gate; here all gates come first
            blocks = (2 * head + is_gate for is_gate in (1, 0) for head in heads.queries)
            parts = [Part(query, 2 * width, _features(range(block, block + 1), size)) for block in blocks]
        parts += [Part(name, spec.kv_heads * size, _features(heads.kv, size), kv_replicas) for name in others]
        parts += [Part(query, 3 * width, _features(heads.kv, size, skip)) for skip in (width, 2 * width) if not others]
        self.qkv = ColumnLinear(build, parts, spec.hidden, spec.qkv_bias)
        self.qk_norms = [Norm(build, spec, f"{prefix}.{name}", size) for name in names.qk_norms or ()]
        inputs = Part(f"{prefix}.{names.attention_out}", width, _features(heads.queries, size))
        self.out = RowLinear(build, inputs, spec.hidden, spec.attention_out_bias)

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """What the sampler keeps of this layer: keys and values, by page."""
        return tuple(like.new_empty(pages, self.kv_heads, self.head_dim) for _ in ("keys", "values"))

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        """q, k and v, and then the gate if there is one. Each is `[tokens, heads, head_dim]`."""
        qkv = self.qkv(x, context.pack.mode).unflatten(1, (-1, self.head_dim))
        gate = []
        if self.gated:
            *gate, qkv = qkv.split([self.q_heads, self.q_heads + 2 * self.kv_heads], 1)
        if context.rotation is None:
            return *qkv.split([self.q_heads, self.kv_heads, self.kv_heads], 1), *gate
        q_weight, k_weight = [norm.weight.tracked() for norm in self.qk_norms] or (None, None)
        heads = rope(qkv, self.kv_heads, context.rotation, q_weight, k_weight, self.norm_settings, context.kernels)
        return *heads, *gate

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        pack, scores = context.pack, self.scores
        if isinstance(pack.cache, Decode):
            return pack.cache.attend(self.layer, q, k, v, scores.scale, scores.window, scores.cap)
        if isinstance(pack.cache, Prefill):
            pack.cache.store(self.layer, k, v)
        if not scores.dropout or pack.mode.seed is None:
            return context.attend(q, k, v, pack, replace(scores, dropout=0.0) if scores.dropout else scores)
        with pack.mode.seeding(q.device, self.site):
            return context.attend(q, k, v, pack, scores)

    def mix(self, context: Context, *heads: Tensor) -> Tensor:
        q, k, v, *gate = heads
        out = self._attend(q, k, v, context).flatten(1)
        return out * gate[0].sigmoid().flatten(1) if gate else out


def recurrence_path(device: torch.device, dtype: torch.dtype) -> str:
    """fla-core's kernels take only 16-bit inputs."""
    if device.type != "cuda" or dtype == torch.float32:
        return "chunked PyTorch"
    import_extra("fla.ops.gated_delta_rule", "fla-core", "Gated DeltaNet on a GPU")
    return "fla-core"


class DeltaNet:
    """Split by key head. The state and the convolution start again with each document."""

    def __init__(self, build: Builder, spec: ModelSpec, layer: int) -> None:
        assert spec.recurrence is not None
        self.layer, self.shape, shape = layer, spec.recurrence, spec.recurrence
        prefix, keys = f"{spec.names.layers}.{layer}.linear_attn", build.mesh.tp.share(shape.key_heads)
        values = _features(keys, shape.value_heads // shape.key_heads)
        key_width, value_width = shape.key_heads * shape.key_size, shape.value_heads * shape.value_size
        spans = [_features(keys, shape.key_size, skip) for skip in (0, key_width)]
        spans.append(_features(values, shape.value_size, 2 * key_width))
        self.heads, self.widths = len(values), list(map(len, spans))

        def mixed(name: str) -> list[Part]:
            return [Part(f"{prefix}.{name}", 2 * key_width + value_width, span) for span in spans]

        def by_head(name: str, size: int = 1) -> Part:
            return Part(f"{prefix}.{name}", shape.value_heads * size, _features(values, size))

        parts = [
            *mixed("in_proj_qkv"),
            by_head("in_proj_z", shape.value_size),
            by_head("in_proj_b"),
            by_head("in_proj_a"),
        ]
        self.inputs = ColumnLinear(build, parts, spec.hidden, False)
        (self.taps,) = build.fused(mixed("conv1d"), ".weight", 0, (1, shape.conv_width))
        self.log_rate, self.step_bias = (build.fused([by_head(name)], "", 0, ())[0] for name in ("A_log", "dt_bias"))
        self.norm = Norm(build, replace(spec, norm="rms"), f"{prefix}.norm", shape.value_size)
        self.out = RowLinear(build, by_head("out_proj", shape.value_size), spec.hidden, False)

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """By slot: the convolution's last inputs, and the recurrent state."""
        state = like.new_zeros(slots, self.heads, self.shape.key_size, self.shape.value_size, dtype=torch.float32)
        return like.new_zeros(slots, self.shape.conv_width - 1, sum(self.widths)), state

    def _convolve(self, x: Tensor, pack: Pack) -> Tensor:
        taps, reach, cache = self.taps.tracked()[:, 0].T, self.shape.conv_width - 1, pack.cache
        backs = torch.arange(reach, -1, -1, device=x.device)
        if isinstance(cache, Decode):
            recent = cache.states[self.layer][0]
            slots = cache.rows.slots
            # Masked by position, so that a slot needs no clearing between samples.
            window = torch.cat([recent[slots], x[:, None]], 1)
            window = window.masked_fill((pack.positions[:, None] < backs)[..., None], 0)
            recent[slots] = window[:, 1:]
            return (window * taps).sum(1)
        padded = F.pad(x, (0, 0, reach, 0))
        if isinstance(cache, Prefill):
            ends = pack.cumulative[1 : len(cache.slots) + 1, None].long()
            cache.states[self.layer][0][cache.slots] = padded[ends + reach - backs[:-1]]
        outside = (pack.positions < backs[:, None])[..., None]
        terms = (
            (padded[tap : tap + len(x)] * taps[tap]).masked_fill(outside[tap], 0).float() for tap in range(reach + 1)
        )
        return sum(terms, x.new_zeros((), dtype=torch.float32)).to(x.dtype)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        sizes = [sum(self.widths), self.widths[2], self.heads, self.heads]
        mixed, gate, beta, step = self.inputs(x, context.pack.mode).split(sizes, 1)
        log_decay = -self.log_rate.tracked().float().exp() * F.softplus(step.float() + self.step_bias.tracked())
        return F.silu(self._convolve(mixed, context.pack)), gate, beta.sigmoid(), log_decay

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        (mixed, gate, beta, log_decay), pack, cache = projected, context.pack, context.pack.cache
        q, k, v = mixed.split(self.widths, 1)
        group = self.shape.value_heads // self.shape.key_heads
        q, k = (x.unflatten(1, (-1, self.shape.key_size)).repeat_interleave(group, 1) for x in (q, k))
        inputs = q, k, v.unflatten(1, (self.heads, -1)), log_decay, beta
        if isinstance(cache, Decode):
            kept = cache.states[self.layer][1]
            slots = cache.rows.slots
            state = kept[slots].masked_fill_((pack.positions == 0)[:, None, None, None], 0)
            out = delta_rule.one_step(state, *inputs)
            kept[slots] = state
        else:
            rule = delta_rule.through_fla if recurrence_path(q.device, q.dtype) == "fla-core" else delta_rule.chunked
            out, states = rule(*inputs, pack.lengths, pack.cumulative)
            if isinstance(cache, Prefill):
                cache.states[self.layer][1][cache.slots] = states[: len(cache.slots)]
        return self.norm(out.flatten(0, 1), context.kernels).view(len(q), -1) * F.silu(gate)
