"""What one rank computes, reads and sends when a micro-batch passes through its pipeline stage."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from stillhouse.core.config.schema import ParallelConfig
from stillhouse.core.model.flops import Flops
from stillhouse.core.model.layout import share_grouped_heads, split_layers
from stillhouse.core.model.skip_connections import StageBoundary
from stillhouse.core.model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.model.weight_names import is_expert
from stillhouse.core.planning.activations import HeadCounts
from stillhouse.core.planning.weights import FP32_BYTES, NF4_BYTES
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh


class ParallelDims(NamedTuple):
    """How one model is spread over the ranks, which are ordered (pp, dp, cp, tp)."""

    gpus: int
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    zero: int = 1
    virtual_stages: int = 1

    @property
    def dp_cp(self) -> int:
        return self.gpus // (self.tp * self.pp)

    @property
    def dp(self) -> int:
        return self.dp_cp // self.cp

    @property
    def shards_weights(self) -> bool:
        return self.zero == 3 and self.dp_cp > 1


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


class WeightSize(NamedTuple):
    size: float  # bytes
    trained: float  # elements


@dataclass(frozen=True)
class PipelineStage:
    """What a rank of one pipeline stage holds."""

    layers: int
    kinds: list[tuple[LayerSpec, int]]  # each kind of layer, and how many of it
    is_first: bool
    is_last: bool
    dense: WeightSize  # all but the experts
    experts: WeightSize
    embedding_bytes: float  # of `dense`, a table that is only looked up in
    forward_widths: list[int]  # of the messages that it sends to the next stage
    backward_widths: list[int]


@cache
def _most_heads(heads: int, kv_heads: int, ranks: int) -> HeadCounts:
    """Returns the heads of the rank that gets the most, when `ranks` share them out."""
    shares = [share_grouped_heads(heads, kv_heads, Group(tuple(range(ranks)), rank)) for rank in range(ranks)]
    return HeadCounts(queries=max(len(share.queries) for share in shares), kv=max(len(share.kv) for share in shares))


def _mlp_features(layer: LayerSpec) -> int:
    """Returns the features that a token is projected to or from in the feed-forward block."""
    in_experts = 3 * layer.feed_forward.active_width if isinstance(layer.feed_forward, ExpertsSpec) else 0
    return in_experts + sum((3 if mlp.gated else 2) * mlp.width for mlp in layer.mlps)


def _ring(axis: str, peers: PeerGroup, calls: float, whole_bytes: float, overlaps: bool = False) -> Transfer:
    """Returns all-gathers or reduce-scatters of `whole_bytes` in all. An all-reduce counts as one of each."""
    return Transfer(axis, peers, calls, whole_bytes * (peers.size - 1) / peers.size, overlaps=overlaps)


def _farthest_stages(split: ParallelDims) -> PeerGroup:
    """Returns the two ends of a pipeline's slowest link, which leaves the node as soon as the job does."""
    return PeerGroup(2, stride=split.gpus)


def _real(transfers: Iterator[Transfer]) -> list[Transfer]:
    return [transfer for transfer in transfers if transfer.bytes_sent]


class ModelWork:
    """One model's counts, on any split. Layers count as equal in arithmetic, and a vision encoder's is left out."""

    def __init__(
        self,
        spec: ModelSpec,
        parallel: ParallelConfig,
        element_bytes: int,
        trainable: Collection[str] = (),
        quantized: bool = False,
    ) -> None:
        self.spec = spec
        self.parallel = parallel
        self.element_bytes = element_bytes
        self._forward = Flops.of(spec)
        self._training = Flops.of(spec, trainable) if trainable else self._forward
        # By a layer's number or "embedding" or "head", and by whether they are experts'.
        self._sizes: Counter[tuple[int | str, bool]] = Counter()
        self._trained: Counter[tuple[int | str, bool]] = Counter()
        for name, shape in weight_shapes(spec).items():
            layer = spec.names.layer_of(name)
            end = "head" if name == spec.head_name and not spec.tied else "embedding"
            part = (end if layer is None else layer, is_expert(name))
            is_packed = quantized and layer is not None and len(shape) > 1 and not spec.in_adapter(name)
            self._sizes[part] += int(math.prod(shape) * (NF4_BYTES if is_packed else element_bytes))
            self._trained[part] += math.prod(shape) * (name in trainable)
        self._trains_embedding = spec.embedding_name in trainable
        self.trained_elements = self._trained.total()
        self._kind_of = [spec.layer_specs.index(layer) for layer in spec.layer_specs]
        self._stages = cache(self._count_stages)
        self._attention_flops = cache(self._count_attention_flops)

    # What a stage holds.

    def stages(self, split: ParallelDims) -> list[PipelineStage]:
        return self._stages(split.tp, split.ep, split.pp, split.virtual_stages)

    def _count_stages(self, tp: int, ep: int, pp: int, virtual_stages: int) -> list[PipelineStage]:
        spec = self.spec
        chunks = split_layers(spec, pp * virtual_stages)
        mesh = Mesh(world=Group(tuple(range(tp)))).regrouped(tp, 1, self.parallel.sequence_parallel)
        widths = [
            StageBoundary(spec, mesh, chunk.start).width for chunk in chunks[1:]
        ]  # of the message after each chunk
        table = spec.vocab * spec.hidden
        stages = []
        for index in range(pp):
            layers = [layer for chunk in chunks[index::pp] for layer in chunk]
            is_first = index == 0
            is_last = index == pp - 1
            parts: list[int | str] = [*layers, *["embedding"] * is_first, *["head"] * is_last]
            tied_copy = table if spec.tied and is_last and not is_first else 0
            dense_bytes = sum(self._sizes[part, False] for part in parts) + tied_copy * self.element_bytes
            dense_trained = sum(self._trained[part, False] for part in parts) + tied_copy * self._trains_embedding
            is_also_head = spec.tied and is_last
            stage = PipelineStage(
                layers=len(layers),
                kinds=[(spec.layer_specs[kind], n) for kind, n in Counter(self._kind_of[i] for i in layers).items()],
                is_first=is_first,
                is_last=is_last,
                dense=WeightSize(dense_bytes / tp, dense_trained / tp),
                experts=WeightSize(
                    size=sum(self._sizes[layer, True] for layer in layers) / (tp * ep),
                    trained=sum(self._trained[layer, True] for layer in layers) / (tp * ep),
                ),
                embedding_bytes=table * self.element_bytes / tp if is_first and not is_also_head else 0,
                forward_widths=widths[index::pp],
                backward_widths=widths[(index - 1) % pp :: pp],
            )
            stages.append(stage)
        return stages

    # Arithmetic and memory.

    def _count_attention_flops(self, length: int, trains: bool) -> float:
        """Returns all layers' attention FLOPs per token, in samples of `length` tokens."""
        flops = replace(self._training if trains else self._forward, per_token=0.0)
        return flops.count(np.array([length]), 0) / length

    def _attention_share(self, split: ParallelDims, stage: PipelineStage) -> float:
        """Returns the share of the model's attention on the stage's busiest rank. Heads may not divide evenly."""
        layers = 0.0
        for layer, count in stage.kinds:
            if isinstance(mixer := layer.mixer, AttentionSpec):
                in_tp_rank = _most_heads(mixer.heads, mixer.kv_heads, split.tp)
                layers += count * _most_heads(*in_tp_rank, split.cp).queries / mixer.heads
        return layers / len(self.spec.attention_specs) if layers else 0.0

    def flops(
        self, split: ParallelDims, stage: PipelineStage, length: int, *, trains: bool = False, head: bool = True
    ) -> float:
        """Returns a rank's FLOPs per token of the whole micro-batch, whose samples have `length` tokens."""
        rates = self._training if trains else self._forward
        matmuls = rates.per_token * stage.layers / self.spec.layers
        if head and stage.is_last:
            matmuls += rates.per_target
        attention = self._attention_flops(length, trains) * self._attention_share(split, stage)
        return matmuls / (split.tp * split.cp) + attention

    def recomputed_flops(
        self, split: ParallelDims, stage: PipelineStage, length: int, recompute: Collection[str]
    ) -> float:
        """Returns the recomputed FLOPs per token. Of the parts with a matmul, the search tries `layer` and `mlp`."""
        if "layer" in recompute:
            return self.flops(split, stage, length, head=False)
        if "mlp" in recompute:
            features = sum(count * _mlp_features(layer) for layer, count in stage.kinds)
            return 2 * self.spec.hidden * features / (split.tp * split.cp)
        return 0.0

    def recomputed_bytes(self, split: ParallelDims, stage: PipelineStage, recompute: Collection[str]) -> float:
        """Returns, per token, what the recomputed parts that have no matmul read and write."""
        elements = 0
        if "norm" in recompute:
            elements += 4 * self.spec.hidden * stage.layers  # two norms, each with an input and an output
        if "mlp_act" in recompute:
            elements += sum(count * _mlp_features(layer) for layer, count in stage.kinds)
        return elements * self.element_bytes / (split.tp * split.cp)

    def cache_bytes(self, split: ParallelDims, stage: PipelineStage, length: int, *, windowed: bool) -> float:
        """Returns the bytes of one sample's KV cache and states or, with `windowed`, of those that a step reads."""
        total = 0.0
        for layer, count in stage.kinds:
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetSpec):
                total += count * mixer.value_heads * mixer.key_dim * mixer.value_dim * FP32_BYTES / split.tp
                continue
            if mixer.latent is None:
                features = 2 * _most_heads(mixer.heads, mixer.kv_heads, split.tp).kv * mixer.head_dim
            else:
                features = mixer.latent.kv_rank + mixer.latent.rope_dim
            tokens = min(length, mixer.window or length) if windowed else length
            total += count * tokens * features * self.element_bytes
        return total

    def decode_weight_bytes(self, split: ParallelDims, stage: PipelineStage, rows: int) -> float:
        """Returns the weights that a decode step reads. Few rows leave some experts out."""
        chosen_share = 0.0
        for layer, _ in stage.kinds:
            if isinstance(experts := layer.feed_forward, ExpertsSpec):
                chosen_share = 1 - (1 - experts.per_token / experts.count) ** (rows * split.ep)
        return stage.dense.size - stage.embedding_bytes + chosen_share * stage.experts.size

    # Traffic.

    def _over_tp(
        self, split: ParallelDims, stage: PipelineStage, tokens: float, trains: bool, recompute: Collection[str]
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
        stream = tokens / split.cp * self.spec.hidden * self.element_bytes
        peers = PeerGroup(split.tp, stride=1)
        yield _ring("tp", peers, blocking, blocking * stream)
        yield _ring("tp", peers, overlapped, overlapped * stream, overlaps=True)

    def _over_cp(self, split: ParallelDims, stage: PipelineStage, tokens: float, passes: int) -> Iterator[Transfer]:
        """Yields cp's all-to-alls. Around each mixer, a rank sends each peer its tokens of that peer's heads."""
        features = 0.0  # that go to one peer
        for layer, count in stage.kinds:
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetSpec):
                heads = _most_heads(*_most_heads(mixer.value_heads, mixer.key_heads, split.tp), split.cp)
                features += count * 2 * (heads.kv * mixer.key_dim + heads.queries * mixer.value_dim)
            else:
                heads = _most_heads(*_most_heads(mixer.heads, mixer.kv_heads, split.tp), split.cp)
                features += count * (heads.queries + heads.kv) * (mixer.head_dim + mixer.value_dim)
        sent = passes * tokens / split.cp * features * self.element_bytes * (split.cp - 1)
        yield Transfer("cp", PeerGroup(split.cp, stride=split.tp), 4 * passes * stage.layers, sent, is_ring=False)

    def _over_ep(self, split: ParallelDims, stage: PipelineStage, tokens: float, passes: int) -> Iterator[Transfer]:
        """Yields the tokens' trips to their experts and back. Of two waves, one travels while the other is run."""
        is_ring = self.parallel.token_dispatch == "allgather"
        layers = 0
        copies = 0  # of each token, with those that stay on this rank
        for layer, count in stage.kinds:
            if isinstance(layer.feed_forward, ExpertsSpec):
                layers += count
                copies += count * (split.ep if is_ring else layer.feed_forward.per_token)
        one_way = tokens / split.cp * copies * self.spec.hidden * self.element_bytes * (split.ep - 1) / split.ep
        peers = PeerGroup(split.ep, stride=split.tp)
        for overlaps in (False, True):
            yield Transfer("ep", peers, 2 * passes * layers, passes * one_way, is_ring, overlaps)

    def _over_pp(self, split: ParallelDims, stage: PipelineStage, tokens: float, trains: bool) -> Iterator[Transfer]:
        widths = stage.forward_widths + (stage.backward_widths if trains else [])
        local_tokens = tokens / split.cp / (split.tp if self.parallel.sequence_parallel else 1)
        sent = local_tokens * sum(widths) * self.element_bytes
        yield Transfer("pp", _farthest_stages(split), len(widths), sent)

    def _weight_groups(self, split: ParallelDims, stage: PipelineStage) -> Iterator[tuple[WeightSize, PeerGroup]]:
        yield stage.dense, PeerGroup(split.dp_cp, stride=split.tp)
        yield stage.experts, PeerGroup(split.dp_cp // split.ep, stride=split.tp * split.ep)

    def _pass_transfers(
        self, split: ParallelDims, stage: PipelineStage, tokens: float, trains: bool, recompute: Collection[str]
    ) -> Iterator[Transfer]:
        passes = 2 if trains else 1
        replays_layer = "layer" in recompute
        yield from self._over_tp(split, stage, tokens, trains, recompute)
        yield from self._over_cp(split, stage, tokens, passes + replays_layer)
        yield from self._over_ep(split, stage, tokens, passes + (replays_layer or "mlp" in recompute))
        yield from self._over_pp(split, stage, tokens, trains)
        if split.zero == 3:
            units = stage.layers + stage.is_first + stage.is_last
            for weights, peers in self._weight_groups(split, stage):
                yield _ring("dp", peers, passes * units, passes * weights.size, overlaps=True)
                yield _ring("dp", peers, units, trains * FP32_BYTES * weights.trained, overlaps=True)

    def pass_transfers(
        self,
        split: ParallelDims,
        stage: PipelineStage,
        tokens: float,
        *,
        trains: bool = False,
        recompute: Collection[str] = (),
    ) -> list[Transfer]:
        """Returns the transfers of one micro-batch of `tokens`: forward, and if it `trains` also backward."""
        return _real(self._pass_transfers(split, stage, tokens, trains, recompute))

    def _update_transfers(self, split: ParallelDims, stage: PipelineStage) -> Iterator[Transfer]:
        if split.zero == 1:  # fp32 gradients are reduce-scattered, and the updated weights are gathered
            for weights, peers in self._weight_groups(split, stage):
                whole_bytes = weights.trained * (FP32_BYTES + self.element_bytes)
                yield _ring("dp", peers, 2 * max(1, stage.layers), whole_bytes, overlaps=True)
        if self.spec.tied and self._trains_embedding and stage.is_first != stage.is_last:
            # The two ends sum their slices of the shared table's gradient.
            slice_bytes = self.spec.vocab * self.spec.hidden * FP32_BYTES / (split.tp * split.dp_cp)
            yield Transfer("pp", _farthest_stages(split), 1, slice_bytes)

    def update_transfers(self, split: ParallelDims, stage: PipelineStage) -> list[Transfer]:
        """Returns the transfers that a step makes only once."""
        return _real(self._update_transfers(split, stage))
