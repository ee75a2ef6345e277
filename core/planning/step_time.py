"""Estimates the seconds of one model's part of a step, from its counts in `work.py` and a `Cluster`'s speeds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stillhouse.core.planning.cluster import HOST_BYTES_PER_SECOND, Cluster, Transfer
from stillhouse.core.planning.work import ModelWork, PipelineStage, Split

# However few its tokens, a layer's forward pass takes the host this long to launch. docs/benchmarks.md has 66 ms for
# 28 layers, forward and backward.
HOST_SECONDS_PER_LAYER = 0.7e-3
GRAPH_SECONDS_PER_LAYER = 40e-6  # what its kernels add to a decode step, even as a CUDA graph
UNHIDDEN_SHARE = 0.1  # of a transfer beside arithmetic, since the two share the GPU's cores and memory
UPDATE_BYTES = 32  # that AdamW reads and writes for each element


@dataclass(frozen=True)
class Time:
    """Seconds of the slowest pipeline stage, by what takes them, and the bytes that one of its ranks sends."""

    arithmetic: float = 0.0  # or reading memory, or launching kernels, where that takes longer
    traffic: float = 0.0  # that arithmetic does not hide
    bubble: float = 0.0
    sent_in_node: float = 0.0
    sent_between_nodes: float = 0.0

    @property
    def seconds(self) -> float:
        return self.arithmetic + self.traffic + self.bubble

    @property
    def bytes_sent(self) -> float:
        return self.sent_in_node + self.sent_between_nodes

    def __add__(self, other: "Time") -> "Time":
        return Time(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, factor: float) -> "Time":
        return Time(**{name: value * factor for name, value in vars(self).items()})


class Packs(NamedTuple):
    """One data-parallel replica's micro-batches in a step."""

    number: int
    tokens: float  # of each, on average
    length: int  # of a sample


class Rollouts(NamedTuple):
    """What one rank of dp × cp samples in a step."""

    prompts: Packs
    samples: int
    rows: int  # decoded at once
    new_tokens: int


def _traffic(cluster: Cluster, transfers: Sequence[Transfer], beside: float) -> Time:
    """Those that overlap can hide behind `beside` seconds of arithmetic."""
    blocking = sum(cluster.transfer_seconds(transfer) for transfer in transfers if not transfer.overlaps)
    overlapped = sum(cluster.transfer_seconds(transfer) for transfer in transfers if transfer.overlaps)
    between_nodes = sum(transfer.bytes_sent * cluster.share_between_nodes(transfer) for transfer in transfers)
    return Time(
        traffic=blocking + max(overlapped - beside, UNHIDDEN_SHARE * overlapped),
        sent_in_node=sum(transfer.bytes_sent for transfer in transfers) - between_nodes,
        sent_between_nodes=between_nodes,
    )


def _with_traffic(cluster: Cluster, arithmetic: float, transfers: Sequence[Transfer]) -> Time:
    return Time(arithmetic=arithmetic) + _traffic(cluster, transfers, beside=arithmetic)


def _slowest(times: Sequence[Time]) -> Time:
    return max(times, key=lambda time: time.seconds)


def _pipelined(by_stage: Sequence[Time], micro_batches: int, virtual_stages: int) -> Time:
    """The slowest stage sets the pace, and waits for the others while the pipeline fills and drains.

    With equal stages this is the bubble of interleaved 1F1B (Narayanan et al., 2021, arXiv:2104.04473).
    """
    slowest = _slowest(by_stage)
    others = sum(time.seconds for time in by_stage) - slowest.seconds
    if micro_batches < len(by_stage):  # a chunk's next turn comes only when the micro-batch has gone all the way round
        others += (virtual_stages - 1) * max(0.0, others - (micro_batches - 1) * slowest.seconds)
    return slowest * micro_batches + Time(bubble=others / virtual_stages)


def forward_time(cluster: Cluster, work: ModelWork, split: Split, packs: Packs, *, head: bool = True) -> Time:
    """Of a teacher, a reference model or the sampler's prefills."""
    by_stage = []
    for stage in work.stages(split):
        on_device = cluster.arithmetic_seconds(packs.tokens * work.flops(split, stage, packs.length, head=head))
        arithmetic = max(on_device, stage.layers * HOST_SECONDS_PER_LAYER)
        by_stage.append(_with_traffic(cluster, arithmetic, work.pass_transfers(split, stage, packs.tokens)))
    return _pipelined(by_stage, packs.number, split.virtual_stages)


def _training_arithmetic(
    cluster: Cluster, work: ModelWork, split: Split, stage: PipelineStage, packs: Packs, recompute: Collection[str]
) -> float:
    """Of one micro-batch."""
    useful = work.flops(split, stage, packs.length, trains=True)
    repeated = work.recomputed_flops(split, stage, packs.length, recompute)
    on_device = cluster.arithmetic_seconds(packs.tokens * (useful + repeated))
    on_device += cluster.memory_seconds(packs.tokens * work.recomputed_bytes(split, stage, recompute))
    passes = 4 if "layer" in recompute else 3  # backward costs two forward passes
    return max(on_device, passes * stage.layers * HOST_SECONDS_PER_LAYER)


def training_time(
    cluster: Cluster,
    work: ModelWork,
    split: Split,
    packs: Packs,
    recompute: Collection[str] = (),
    offload: bool = False,
) -> Time:
    """Of the student's passes and its update. `offload` goes with recomputing `layer`."""
    passes = []
    updates = []
    for stage in work.stages(split):
        arithmetic = _training_arithmetic(cluster, work, split, stage, packs, recompute)
        transfers = work.pass_transfers(split, stage, packs.tokens, trains=True, recompute=recompute)
        time = _with_traffic(cluster, arithmetic, transfers)
        if offload:  # each layer's input goes to the host and comes back
            inputs = stage.layers * packs.tokens / (split.tp * split.cp) * work.spec.hidden * work.element_bytes
            time += Time(traffic=2 * inputs / HOST_BYTES_PER_SECOND)
        passes.append(time)
        # ZeRO-1's gradients travel beside the last backward pass, and its weights beside the next step's first pass.
        updates.append(_traffic(cluster, work.update_transfers(split, stage), beside=arithmetic))
    optimizer = Time(arithmetic=cluster.memory_seconds(UPDATE_BYTES * work.trained_elements / split.gpus))
    return _pipelined(passes, packs.number, split.virtual_stages) + _slowest(updates) + optimizer


def _decode_step(cluster: Cluster, work: ModelWork, split: Split, stage: PipelineStage, rows: int, length: int) -> Time:
    """One stage's time for one more token of `rows` samples that have `length` so far."""
    cache = rows * work.cache_bytes(split, stage, length, windowed=True)
    reading = cluster.memory_seconds(work.decode_weight_bytes(split, stage, rows) + cache)
    # The last token of a sample attends to as many tokens as the average one of a sample twice as long.
    computing = cluster.arithmetic_seconds(rows * work.flops(split, stage, 2 * length))
    arithmetic = max(reading, computing) + stage.layers * GRAPH_SECONDS_PER_LAYER
    if split.shards_weights or split.ep > 1:  # no CUDA graph: see `can_graph`
        arithmetic = max(arithmetic, stage.layers * HOST_SECONDS_PER_LAYER)
    return _with_traffic(cluster, arithmetic, work.pass_transfers(split, stage, rows))


def sampling_time(cluster: Cluster, work: ModelWork, split: Split, rollouts: Rollouts) -> Time:
    """The sampler treats context-parallel ranks as data-parallel ones, so `split` has no cp."""
    rounds = math.ceil(rollouts.samples / rollouts.rows)
    rows = math.ceil(rollouts.samples / rounds)
    batches = min(rows, split.pp)  # the rows are dealt out, so that each stage has a batch to work on
    length = rollouts.prompts.length + rollouts.new_tokens // 2
    by_stage = [
        _decode_step(cluster, work, split, stage, math.ceil(rows / batches), length) for stage in work.stages(split)
    ]
    busy = _slowest(by_stage) * batches
    # A sample's next token cannot start before its last one has passed every stage.
    token = busy + Time(bubble=max(0.0, sum(time.seconds for time in by_stage) - busy.seconds))
    prefill = forward_time(cluster, work, split, rollouts.prompts, head=False)
    return prefill + token * (rounds * rollouts.new_tokens)
