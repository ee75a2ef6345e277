"""What one rank holds, in bytes. Weights are counted on the real shards; activations follow what the layers save."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from stillhouse.core.model.layout import share_heads
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.mesh import Group, Mesh

NF4_BYTES = 0.5 + 4 / 64


@dataclass(frozen=True)
class Held:
    """By the first tensor-parallel rank, which has the largest shares."""

    weight_bytes: float
    trained: float  # elements
    trained_experts: float  # of those


def held_by_part(
    spec: ModelSpec, tp: int, ep: int, dtype: torch.dtype, trainable: Collection[str], quantized: bool
) -> list[Held]:
    """The embedding, each layer, and the head. A tied head is listed as a copy of its own."""
    mesh = Mesh(world=Group(tuple(range(tp * ep)))).regrouped(tp, ep, False)
    stages = [range(0), *(range(layer, layer + 1) for layer in range(spec.layers)), range(0)]
    model = Transformer(spec, mesh, dtype, is_trainable=set(trainable).__contains__, stages=stages)
    parts = [chunk.weights for chunk in model.chunks.values()]
    parts[-1] = parts[-1] + [model.head] * spec.tied
    return [
        Held(
            sum(w.numel * (NF4_BYTES if quantized and w.quantizable else dtype.itemsize) for w in weights),
            sum(w.numel for w in weights if w.trainable),
            sum(w.numel for w in weights if w.trainable and w.is_expert),
        )
        for weights in parts
    ]


@dataclass(frozen=True)
class Activations:
    """Sizes are in bytes per token of a micro-batch."""

    spec: ModelSpec
    tp: int
    sequence_parallel: bool
    size: int  # of an element
    on_gpu: bool
    document: int  # the longest
    keeps_scores: bool  # attention runs as plain maths

    @property
    def scores(self) -> float:
        """Two fp32 matrices of attention scores, where no fused kernel spares them."""
        return 2 * 4 * self.spec.heads / self.tp * self.document if self.keeps_scores else 0

    @property
    def stream(self) -> float:
        return self.spec.hidden * self.size / (self.tp if self.sequence_parallel else 1)

    def _mixer(self, layer: int) -> dict[str, float]:
        spec, heads = self.spec, share_heads(self.spec, Group(tuple(range(self.tp))))
        if (shape := spec.recurrence) and spec.is_recurrent(layer):
            keys, values = (
                count * self.size / self.tp
                for count in (shape.key_heads * shape.key_size, shape.value_heads * shape.value_size)
            )
            return {"attn_up_proj": 3 * (2 * keys + values) + values, "attn": 8 * values}
        q, kv = (len(own) * spec.head_dim * self.size for own in (heads.queries, heads.kv))
        projected = (2 + spec.gated_attention) * q + 3 * kv if spec.names.qk_norms else q + 2 * kv
        # Some of a GPU's paths repeat the KV heads, and the CPU joins the documents' outputs in a copy.
        inside = (2 * (q - kv) if self.on_gpu else q) + 4 * len(heads.queries) + 2 * q * spec.gated_attention
        return {"attn_up_proj": projected, "attn": q + inside + self.scores}

    def _feed_forward(self, layer: int) -> dict[str, float]:
        spec, experts, wide = self.spec, self.spec.experts, len(self.spec.names.mlp_in)
        if experts is None or not spec.is_sparse(layer):
            width = spec.intermediate * self.size / self.tp
            return {"mlp": wide * width, "mlp_act": width}
        width = (experts.per_token * experts.intermediate + experts.shared_intermediate) * self.size / self.tp
        copies, whole = experts.per_token * spec.hidden * self.size, spec.hidden * self.size
        routing = (
            whole * (1 + bool(experts.shared_intermediate)) - self.stream + 12 * experts.count + 32 * experts.per_token
        )
        return {"mlp": 2 * width + copies + routing, "mlp_act": width, "dispatch": copies}

    def kept(self, layer: int, recompute: Collection[str] = ()) -> float:
        if "layer" in recompute:
            return self.stream
        out_norm = self.stream * bool(self.spec.names.mlp_out_norm)
        parts = (
            {"norm": 2 * self.stream, "attn_down_proj": self.stream + out_norm}
            | self._mixer(layer)
            | self._feed_forward(layer)
        )
        dropped = {*recompute, *(("mlp_act", "dispatch") if "mlp" in recompute else ())}
        return self.stream + out_norm + sum(size for part, size in parts.items() if part not in dropped)

    def working(self, layer: int, backward: bool) -> float:
        """What a layer needs for a moment, beyond what it keeps."""
        parts, whole = self._feed_forward(layer), self.spec.hidden * self.size
        wide = 3 * parts["mlp_act"] * (1 if self.on_gpu or backward else 4 / self.size)
        return wide + 3 * parts.get("dispatch", 0) + (2 + backward) * whole
