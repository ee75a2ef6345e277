"""The bytes of a layer's activations. They follow what the layers save for backward."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from stillhouse.core.model.attention.paths import SINK_FEATURES
from stillhouse.core.model.layout import split_heads
from stillhouse.core.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MLPSpec,
    ShortConvSpec,
)
from stillhouse.core.planning.weights import FP32_BYTES
from stillhouse.kernels.deltanet.rule_torch import CHUNK


class HeadCounts(NamedTuple):
    """The query heads and the KV heads of one rank."""

    queries: int
    kv: int


class _DeltaNetWidths(NamedTuple):
    """A DeltaNet mixer's numbers for each token. From `heads` on, they are of the heads that this rank's rule runs."""

    projected: int  # q, k, v, the gate, beta and the step
    output: int
    heads: int
    qkv: int
    states: float  # one for each head and chunk
    matrix: int  # the same, of a chunk's tokens by its tokens


@dataclass(frozen=True, kw_only=True)
class Activations:
    """A layer's activations on the first tensor- and context-parallel rank.

    All sizes are in bytes per token of that rank's share of a micro-batch. Where they come as a dict, its keys are the
    recompute parts that would free them.
    """

    hidden: int
    tp: int
    sequence_parallel: bool
    element_bytes: int
    on_gpu: bool
    longest_document: int
    keeps_scores: bool  # attention runs as plain maths, not as a fused kernel
    uses_sdpa: bool = False
    cp: int = 1

    @property
    def whole_stream(self) -> float:
        """One copy of the residual stream."""
        return self.hidden * self.element_bytes

    @property
    def local_stream(self) -> float:
        """This rank's part of one copy of the residual stream."""
        return self.whole_stream / self.tp if self.sequence_parallel else self.whole_stream

    def _local(self, features: int) -> float:
        """Returns this rank's part of features that tensor parallelism splits."""
        return features * self.element_bytes / self.tp

    def scores(self, layer: LayerSpec) -> float:
        """Returns two fp32 matrices of attention scores, where no fused kernel spares them."""
        if not (self.keeps_scores and isinstance(layer.mixer, AttentionSpec)):
            return 0
        _, mixed = self._heads(layer.mixer.heads, layer.mixer.kv_heads)
        return 2 * FP32_BYTES * mixed.queries * self.longest_document

    def _heads(self, heads: int, kv_heads: int) -> tuple[HeadCounts, HeadCounts]:
        """Returns the heads that this rank projects, and those that its kernel runs.

        Under cp the latter see all ranks' tokens, so each counts cp times.
        """
        local = split_heads(heads, kv_heads, self.tp)[0]
        counts = HeadCounts(len(local.queries), len(local.kv))
        mixed = split_heads(*counts, self.cp)[0]
        return counts, HeadCounts(self.cp * len(mixed.queries), self.cp * len(mixed.kv))

    def _attention(self, spec: AttentionSpec, scores: float) -> dict[str, float]:
        local, mixed = self._heads(spec.heads, spec.kv_heads)
        head_bytes = spec.head_dim * self.element_bytes
        q = local.queries * head_bytes
        # This is k, or v. What is read from another layer is kept once, for all readers.
        local_kv = local.kv * head_bytes if spec.kv_source is None else 0
        mixed_q = mixed.queries * head_bytes
        mixed_kv = mixed.kv * head_bytes
        projected = q + 2 * local_kv if self.cp == 1 else mixed_q + 2 * mixed_kv
        if spec.value_norm_eps is not None:
            projected += 2 * local_kv  # a copy of v, and its norm
        if spec.query_scaling is not None and self.longest_document > spec.query_scaling.period:
            projected += q
        if spec.qk_norm is not None:
            projected += q + local_kv  # q and k are kept both before and after their norm
            if spec.gated:
                projected += q  # and the gate with them, as part of the same tensor
        # The kernel keeps its output. The next matmul keeps a copy, if cp has sent that back or it was joined.
        output = mixed_q + q if self.cp > 1 or self.uses_sdpa or self.keeps_scores else q
        repeats_kv_heads = self.keeps_scores or (self.uses_sdpa and self.on_gpu)
        copies = 2 * (mixed_q - mixed_kv) if repeats_kv_heads else 0
        log_sum_exp = FP32_BYTES * mixed.queries
        sink_token = 0.0
        if spec.sinks and self.uses_sdpa:  # SDPA's heads grow, to make room for the sinks
            sink_token = (2 * mixed_q + 2 * mixed_kv) * SINK_FEATURES / spec.head_dim
        gating = 2 * q if spec.gated else 0
        return {"attn_up_proj": projected, "attn": output + copies + log_sum_exp + gating + scores + sink_token}

    def _latent_attention(self, spec: AttentionSpec, latent: LatentSpec, scores: float) -> dict[str, float]:
        heads = math.ceil(spec.heads / self.tp)
        mixed = self.cp * math.ceil(heads / self.cp)
        key_dim, value_dim = spec.head_dim, latent.value_dim
        is_padded = self.on_gpu or self.uses_sdpa  # SDPA and some of a GPU's paths need one width for both
        if is_padded:
            key_dim = value_dim = max(key_dim, value_dim)
        keys = mixed * key_dim * self.element_bytes  # q, or k
        values = mixed * value_dim * self.element_bytes  # v, or the kernel's output
        is_copied = is_padded or self.keeps_scores or self.cp > 1
        output = values + (heads * latent.value_dim * self.element_bytes if is_copied else 0)
        latents = self.local_stream * ((latent.query_rank or 0) + latent.kv_rank) / self.hidden
        # Each latent is kept both before and after its norm.
        return {"attn_up_proj": 2 * latents + 2 * keys + values, "attn": output + FP32_BYTES * mixed + scores}

    def _delta_net_widths(self, spec: DeltaNetSpec) -> _DeltaNetWidths:
        local, mixed = self._heads(spec.value_heads, spec.key_heads)
        heads = mixed.queries
        return _DeltaNetWidths(
            projected=2 * local.kv * spec.key_dim + 2 * local.queries * (spec.value_dim + 1),
            output=local.queries * spec.value_dim,
            heads=heads,
            qkv=2 * mixed.kv * spec.key_dim + heads * spec.value_dim,
            states=heads * spec.key_dim * spec.value_dim / CHUNK,
            matrix=heads * CHUNK,
        )

    @property
    def _has_rule_kernels(self) -> bool:
        return self.on_gpu and self.element_bytes < FP32_BYTES

    def delta_net(self, spec: DeltaNetSpec) -> dict[str, float]:
        """Returns what the mixer keeps between its projections."""
        widths = self._delta_net_widths(spec)
        exchanged = widths.qkv if self.cp > 1 else 0  # the convolution's inputs
        rule = widths.qkv + widths.states + 2 * widths.matrix  # it keeps a correction in place of each value
        outputs = 2 * widths.output  # before and after the gated norm
        scalars = widths.heads * (9 if self._has_rule_kernels else 4)  # decays, betas and the kernels' factors
        return {
            "attn_up_proj": widths.projected * self.element_bytes,
            "attn": (exchanged + rule + outputs) * self.element_bytes + scalars * FP32_BYTES,
        }

    def delta_net_working(self, spec: DeltaNetSpec, *, backward: bool) -> float:
        """Returns what the mixer needs for a moment, inside the delta rule. PyTorch's twin makes fp32 copies."""
        widths = self._delta_net_widths(spec)
        key_and_value = widths.heads * (spec.key_dim + spec.value_dim)
        if backward and self._has_rule_kernels:  # the gradients of the gate, the output, q, k, v and the states
            return (widths.output + 2 * key_and_value + widths.states) * self.element_bytes
        if backward:
            return (5 * key_and_value + 2 * widths.states + 7 * widths.matrix) * FP32_BYTES
        inputs = (widths.projected + widths.qkv) * self.element_bytes
        if self._has_rule_kernels:
            return inputs + (widths.output + 3 * widths.matrix) * self.element_bytes
        return inputs + (2.5 * key_and_value + widths.states + 4 * widths.matrix) * FP32_BYTES

    def _mlp(self, spec: MLPSpec) -> dict[str, float]:
        features = self._local(spec.width)
        return {"mlp": 2 * features if spec.gated else features, "mlp_act": features}

    def _experts(self, spec: ExpertsSpec) -> dict[str, float]:
        features = self._local(spec.active_width)
        token_copies = spec.per_token * self.whole_stream  # the experts' inputs, and as much again for their outputs
        # The router keeps all tokens, of which this rank's are counted as the block's input already.
        routing = self.whole_stream - self.local_stream + 12 * spec.count + 32 * spec.per_token
        if spec.shared_width and spec.shared_gated:
            routing += self.whole_stream  # the shared expert's output, for its gate's gradient
        return {"mlp": 2 * features + token_copies + routing, "mlp_act": features, "dispatch": token_copies}

    def _mixer(self, layer: LayerSpec) -> dict[str, float]:
        if isinstance(layer.mixer, DeltaNetSpec):
            return self.delta_net(layer.mixer)
        if isinstance(layer.mixer, ShortConvSpec):
            features = self._local(layer.mixer.width)
            return {"attn_up_proj": 3 * features, "attn": 3 * features}  # the convolution's input, output, and gated
        if layer.mixer.latent is not None:
            return self._latent_attention(layer.mixer, layer.mixer.latent, self.scores(layer))
        return self._attention(layer.mixer, self.scores(layer))

    def _feed_forward(self, layer: LayerSpec) -> dict[str, float]:
        if not isinstance(layer.feed_forward, ExpertsSpec):
            return self._mlp(layer.feed_forward)
        parts = self._experts(layer.feed_forward)
        if layer.side_mlp is not None:
            for part, size in self._mlp(layer.side_mlp.mlp).items():
                parts[part] += size
            parts["mlp"] += 3 * self.local_stream  # the experts' input, and both outputs before their norms
        return parts

    def _layer_input(self, layer: LayerSpec) -> float:
        """Returns this rank's part of one copy of the layer's own embedding of the token."""
        return 0 if layer.input_block is None else self.local_stream * layer.input_block.width / self.hidden

    def kept(self, layer: LayerSpec, recompute: Collection[str] = ()) -> float:
        """Returns what a layer keeps from forward until its backward."""
        stream = self.local_stream
        if "layer" in recompute:
            return stream + 2 * self._layer_input(layer)  # as it was projected, and as the layer got it
        parts = {"norm": 0.0, "attn_down_proj": stream}  # the second is the residual stream between the two blocks
        parts |= self._mixer(layer) | self._feed_forward(layer)
        # A norm before a block adds its own output to what is kept, and a norm after a block adds the block's output.
        norms = [
            (layer.mixer_pre_norm, "norm"),
            (layer.feed_forward_pre_norm, "norm"),
            (layer.mixer_post_norm, "attn_down_proj"),
            (layer.feed_forward_post_norm, "mlp"),
        ]
        for norm, part in norms:
            if norm is not None:
                parts[part] += stream
        always = stream  # the layer's input
        if layer.input_block is not None:
            always += stream + 2 * self._layer_input(layer)
            parts["mlp"] += stream + 2 * self._layer_input(layer)
        freed = set(recompute)
        if "mlp" in recompute:
            freed |= {"mlp_act", "dispatch"}  # which lie inside it
        return always + sum(size for part, size in parts.items() if part not in freed)

    def compared(self, teacher_hidden: int) -> float:
        """Returns what `loss.hidden_weight` keeps of a layer: two copies of its output, and both states in fp32."""
        local_share = self.local_stream / self.whole_stream
        return 2 * self.local_stream + 2 * FP32_BYTES * teacher_hidden * local_share

    def working(self, layer: LayerSpec, *, backward: bool) -> float:
        """Returns what a layer needs for a moment, beyond what it keeps."""
        parts = self._feed_forward(layer)
        features = 3 * parts["mlp_act"]  # gate, up and their product
        if not (self.on_gpu or backward) and self.element_bytes < FP32_BYTES:  # the CPU works on copies in fp32
            features += features * FP32_BYTES / self.element_bytes
        largest = features + 3 * parts.get("dispatch", 0)
        if isinstance(layer.mixer, DeltaNetSpec):
            freed = sum(parts.values()) if backward else 0  # backward is through the feed-forward by then
            largest = max(largest, self.delta_net_working(layer.mixer, backward=backward) - freed)
        stream_copies = 3 if backward else 2
        return largest + stream_copies * self.whole_stream
