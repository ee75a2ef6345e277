"""What one rank computes, reads and sends when a micro-batch passes through its pipeline stage."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from stillhouse.core.config.schema import ParallelConfig
from stillhouse.core.model.flops import Flops
from stillhouse.core.model.layout import split_heads
from stillhouse.core.model.skip_connections import StageBoundary
from stillhouse.core.model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, ShortConvSpec
from stillhouse.core.planning.activations import HeadCounts
from stillhouse.core.planning.layout import ParallelDims
from stillhouse.core.planning.weights import FP32_BYTES, HeldWeights, ModelWeights
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh


class PeerGroup(NamedTuple):
    """The ranks of one group."""

    size: int
    stride: int  # from one member's rank to the next one's


class Transfer(NamedTuple):
    """One rank's transfers of one kind, taken together."""

    axis: str  # tp, cp, ep, pp or dp
    peers: PeerGroup
    calls: float
    bytes_sent: float  # in all of them
    is_ring: bool = True  # as gathers and reductions are. If not, an equal part goes straight to each peer
    overlaps: bool = False  # it runs beside arithmetic


@dataclass(frozen=True)
class PipelineStage:
    """What a rank of one pipeline stage holds."""

    layers: int
    kinds: list[tuple[LayerSpec, int]]  # each kind of layer, and how many of it
    is_first: bool
    is_last: bool
    dense: HeldWeights  # all but the experts
    experts: HeldWeights
    forward_widths: list[int]  # of the messages that it sends to the next stage
    backward_widths: list[int]


@cache
def _most_heads(heads: int, kv_heads: int, ranks: int) -> HeadCounts:
    """Returns the heads of the rank that gets the most, when `ranks` share them out."""
    shares = split_heads(heads, kv_heads, ranks)
    return HeadCounts(queries=max(len(share.queries) for share in shares), kv=max(len(share.kv) for share in shares))


def _mlp_features(layer: LayerSpec) -> int:
    """Returns the features that a token is projected to or from in the feed-forward block."""
    in_experts = 3 * layer.feed_forward.active_width if isinstance(layer.feed_forward, ExpertsSpec) else 0
    return in_experts + sum((3 if mlp.gated else 2) * mlp.width for mlp in layer.mlps)


def _ring(axis: str, peers: PeerGroup, calls: float, whole_bytes: float, overlaps: bool = False) -> Transfer:
    """Returns all-gathers or reduce-scatters of `whole_bytes` in all. An all-reduce counts as one of each."""
    return Transfer(axis, peers, calls, whole_bytes * (peers.size - 1) / peers.size, overlaps=overlaps)


def _farthest_stages(dims: ParallelDims) -> PeerGroup:
    """Returns the two ends of a pipeline's slowest link, which leaves the node as soon as the job does."""
    return PeerGroup(2, stride=dims.gpus)


class ModelWork:
    """One model's counts, on any layout. Layers count as equal in arithmetic, and a vision encoder's is left out.

    Args:
        weights: The model, with what is trained of it.
        parallel: Says whether sequences are split over tp, and how tokens go to the experts. Its degrees are unused.
    """

    def __init__(self, weights: ModelWeights, parallel: ParallelConfig) -> None:
        self.weights = weights
        self.spec = weights.spec
        self.parallel = parallel
        self.element_bytes = weights.dtype.itemsize
        self._kind_of = [self.spec.layer_specs.index(layer) for layer in self.spec.layer_specs]
        # A search asks for the same few of these many times, and for none if it only asks whether anything fits.
        self.stages = cache(self._count_stages)
        self._rates = cache(self._count_rates)

    def _count_stages(self, dims: ParallelDims) -> list[PipelineStage]:
        spec = self.spec
        pp = dims.pp
        mesh = Mesh(world=Group(tuple(range(dims.tp)))).regrouped(dims.tp, 1, self.parallel.sequence_parallel)
        # These are the widths of the message after each chunk.
        widths = [StageBoundary(spec, mesh, chunk.start).width for chunk in self.weights.chunk_layers(dims)[1:]]
        stages = []
        for index in range(pp):
            kinds = Counter(self._kind_of[layer] for layer in self.weights.layers_on(dims, index))
            held = self.weights.on_stage(dims, index)
            stage = PipelineStage(
                layers=kinds.total(),
                kinds=[(spec.layer_specs[kind], count) for kind, count in kinds.items()],
                is_first=index == 0,
                is_last=index == pp - 1,
                dense=held.scaled(dense=1, experts=0),
                experts=held.scaled(dense=0, experts=1),
                forward_widths=widths[index::pp],
                backward_widths=widths[(index - 1) % pp :: pp],
            )
            stages.append(stage)
        return stages

    # Arithmetic and memory.

    def _count_rates(self, length: int, trains: bool) -> tuple[Flops, float]:
        """Returns the model's FLOPs, and all layers' attention FLOPs per token in samples of `length` tokens."""
        rates = Flops.of(self.spec, self.weights.trainable if trains else ())
        return rates, replace(rates, per_token=0.0).count(np.array([length]), 0) / length

    def _attention_share(self, dims: ParallelDims, stage: PipelineStage) -> float:
        """Returns the share of the model's attention on the stage's busiest rank. Heads may not divide evenly."""
        layers = 0.0
        for layer, count in stage.kinds:
            if isinstance(mixer := layer.mixer, AttentionSpec):
                in_tp_rank = _most_heads(mixer.heads, mixer.kv_heads, dims.tp)
                layers += count * _most_heads(*in_tp_rank, dims.cp).queries / mixer.heads
        return layers / len(self.spec.attention_specs) if layers else 0.0

    def flops(
        self, dims: ParallelDims, stage: PipelineStage, length: int, *, trains: bool = False, head: bool = True
    ) -> float:
        """Returns a rank's FLOPs per token of the whole micro-batch, whose samples have `length` tokens."""
        rates, attention = self._rates(length, trains)
        matmuls = rates.per_token * stage.layers / self.spec.layers
        if head and stage.is_last:
            matmuls += rates.per_target
        return matmuls / (dims.tp * dims.cp) + attention * self._attention_share(dims, stage)

    def recomputed_flops(
        self, dims: ParallelDims, stage: PipelineStage, length: int, recompute: Collection[str]
    ) -> float:
        """Returns the recomputed FLOPs per token. Of the parts with a matmul, the search tries `layer` and `mlp`."""
        if "layer" in recompute:
            return self.flops(dims, stage, length, head=False)
        if "mlp" in recompute:
            features = sum(count * _mlp_features(layer) for layer, count in stage.kinds)
            return 2 * self.spec.hidden * features / (dims.tp * dims.cp)
        return 0.0

    def recomputed_bytes(self, dims: ParallelDims, stage: PipelineStage, recompute: Collection[str]) -> float:
        """Returns, per token, what the recomputed parts that have no matmul read and write."""
        elements = 0
        if "norm" in recompute:
            elements += 4 * self.spec.hidden * stage.layers  # two norms, each with an input and an output
        if "mlp_act" in recompute:
            elements += sum(count * _mlp_features(layer) for layer, count in stage.kinds)
        return elements * self.element_bytes / (dims.tp * dims.cp)

    def cache_bytes(self, dims: ParallelDims, stage: PipelineStage, length: int, *, windowed: bool) -> float:
        """Returns the bytes of one sample's KV cache and states or, with `windowed`, of those that a step reads."""
        total = 0.0
        for layer, count in stage.kinds:
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetSpec):
                total += count * mixer.value_heads * mixer.key_dim * mixer.value_dim * FP32_BYTES / dims.tp
                continue
            if isinstance(mixer, ShortConvSpec):
                total += count * (mixer.taps - 1) * mixer.width * self.element_bytes / dims.tp
                continue
            if mixer.latent is None:
                features = 2 * _most_heads(mixer.heads, mixer.kv_heads, dims.tp).kv * mixer.head_dim
            else:
                features = mixer.latent.kv_rank + mixer.latent.rope_dim
            tokens = min(length, mixer.window or length) if windowed else length
            total += count * tokens * features * self.element_bytes
        return total

    def decode_weight_bytes(self, dims: ParallelDims, stage: PipelineStage, rows: int) -> float:
        """Returns the weights that a decode step reads. Few rows leave some experts out."""
        chosen_share = 0.0
        for layer, _ in stage.kinds:
            if isinstance(experts := layer.feed_forward, ExpertsSpec):
                chosen_share = 1 - (1 - experts.per_token / experts.count) ** (rows * dims.ep)
        total = stage.dense.weight_bytes + chosen_share * stage.experts.weight_bytes
        if stage.is_first and not (self.spec.tied and stage.is_last):  # the embedding is only looked up in
            total -= self.spec.vocab * self.spec.hidden * self.element_bytes / dims.tp
        return total

    # Traffic.

    def _over_tp(
        self, dims: ParallelDims, stage: PipelineStage, tokens: float, trains: bool, recompute: Collection[str]
    ) -> Iterator[Transfer]:
        """Yields tp's transfers. A block gathers and scatters; the embedding only scatters, the head only gathers."""
        ends = stage.is_first + stage.is_last
        blocking = 4 * stage.layers + ends
        overlapped = 0
        if trains:
            with_experts = sum(count for layer, count in stage.kinds if isinstance(layer.feed_forward, ExpertsSpec))
            dense_blocks = 2 * stage.layers - with_experts
            overlapped = 2 * dense_blocks  # the input is gathered again, and its gradient is scattered
            blocking += 2 * with_experts + ends
            if self.parallel.sequence_parallel:
                blocking += dense_blocks  # the output's gradient is gathered
            # A replay ends before its last scatter, whose result backward does not need.
            if "layer" in recompute:
                blocking += 3 * stage.layers
            elif "mlp" in recompute:
                blocking += stage.layers
        stream = tokens / dims.cp * self.spec.hidden * self.element_bytes
        peers = PeerGroup(dims.tp, stride=1)
        yield _ring("tp", peers, blocking, blocking * stream)
        yield _ring("tp", peers, overlapped, overlapped * stream, overlaps=True)

    def _over_cp(self, dims: ParallelDims, stage: PipelineStage, tokens: float, passes: int) -> Iterator[Transfer]:
        """Yields cp's all-to-alls. Around each mixer, a rank sends each peer its tokens of that peer's heads."""
        features = 0.0  # that go to one peer
        for layer, count in stage.kinds:
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetSpec):
                heads = _most_heads(*_most_heads(mixer.value_heads, mixer.key_heads, dims.tp), dims.cp)
                features += count * 2 * (heads.kv * mixer.key_dim + heads.queries * mixer.value_dim)
            elif isinstance(mixer, ShortConvSpec):
                features += count * 2 * mixer.width / (dims.tp * dims.cp)
            else:
                heads = _most_heads(*_most_heads(mixer.heads, mixer.kv_heads, dims.tp), dims.cp)
                features += count * (heads.queries + heads.kv) * (mixer.head_dim + mixer.value_dim)
        sent = passes * tokens / dims.cp * features * self.element_bytes * (dims.cp - 1)
        yield Transfer("cp", PeerGroup(dims.cp, stride=dims.tp), 4 * passes * stage.layers, sent, is_ring=False)

    def _over_ep(self, dims: ParallelDims, stage: PipelineStage, tokens: float, passes: int) -> Iterator[Transfer]:
        """Yields the tokens' trips to their experts and back. Of two waves, one travels while the other is run."""
        is_ring = self.parallel.token_dispatch == "allgather"
        layers = 0
        copies = 0  # of each token, with those that stay on this rank
        for layer, count in stage.kinds:
            if isinstance(layer.feed_forward, ExpertsSpec):
                layers += count
                copies += count * (dims.ep if is_ring else layer.feed_forward.per_token)
        one_way = tokens / dims.cp * copies * self.spec.hidden * self.element_bytes * (dims.ep - 1) / dims.ep
        peers = PeerGroup(dims.ep, stride=dims.tp)
        for overlaps in (False, True):
            yield Transfer("ep", peers, 2 * passes * layers, passes * one_way, is_ring, overlaps)

    def _over_pp(self, dims: ParallelDims, stage: PipelineStage, tokens: float, trains: bool) -> Iterator[Transfer]:
        widths = stage.forward_widths + (stage.backward_widths if trains else [])
        local_tokens = tokens / dims.cp / (dims.tp if self.parallel.sequence_parallel else 1)
        sent = local_tokens * sum(widths) * self.element_bytes
        yield Transfer("pp", _farthest_stages(dims), len(widths), sent)

    def _weight_groups(self, dims: ParallelDims, stage: PipelineStage) -> Iterator[tuple[HeldWeights, PeerGroup]]:
        yield stage.dense, PeerGroup(dims.dp_cp, stride=dims.tp)
        yield stage.experts, PeerGroup(dims.dp_cp // dims.ep, stride=dims.tp * dims.ep)

    def pass_transfers(
        self, dims: ParallelDims, stage: PipelineStage, tokens: float, trains: bool, recompute: Collection[str] = ()
    ) -> Iterator[Transfer]:
        """Yields the transfers of one micro-batch of `tokens`: forward, and if it `trains` also backward."""
        passes = 2 if trains else 1
        replays_layer = "layer" in recompute
        yield from self._over_tp(dims, stage, tokens, trains, recompute)
        yield from self._over_cp(dims, stage, tokens, passes + replays_layer)
        yield from self._over_ep(dims, stage, tokens, passes + (replays_layer or "mlp" in recompute))
        yield from self._over_pp(dims, stage, tokens, trains)
        if dims.zero == 3:
            units = stage.layers + stage.is_first + stage.is_last
            for weights, peers in self._weight_groups(dims, stage):
                yield _ring("dp", peers, passes * units, passes * weights.weight_bytes, overlaps=True)
                yield _ring("dp", peers, units, trains * weights.gradient_bytes, overlaps=True)

    def update_transfers(self, dims: ParallelDims, stage: PipelineStage) -> Iterator[Transfer]:
        """Yields the transfers that a step makes only once."""
        if dims.zero == 1:  # fp32 gradients are reduce-scattered, and the updated weights are gathered
            for weights, peers in self._weight_groups(dims, stage):
                whole_bytes = weights.trained * (FP32_BYTES + self.element_bytes)
                yield _ring("dp", peers, 2 * max(1, stage.layers), whole_bytes, overlaps=True)
        if self.spec.tied and self.spec.embedding_name in self.weights.trainable and stage.is_first != stage.is_last:
            # The two ends sum their slices of the shared table's gradient.
            slice_bytes = self.spec.vocab * self.spec.hidden * FP32_BYTES / (dims.tp * dims.dp_cp)
            yield Transfer("pp", _farthest_stages(dims), 1, slice_bytes)
