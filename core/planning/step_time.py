"""Estimates the seconds of one model's part of a step, from its counts in `work.py` and a cluster's speeds.

The speeds and efficiencies are assumptions: none was measured on a GPU.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stillhouse.core.planning.layout import ParallelDims
from stillhouse.core.planning.work import ModelWork, PipelineStage, Transfer
from stillhouse.core.utils.gpu_specs import GpuSpec

ARITHMETIC_EFFICIENCY = 0.5  # of the peak, over a whole pass with its norms and activations
BANDWIDTH_EFFICIENCY = 0.8  # of memory and of links
NODE_LATENCY = 10e-6  # seconds for each transfer
NETWORK_LATENCY = 30e-6
HOST_BYTES_PER_SECOND = 25e9  # to and from pinned memory
# However few its tokens, a layer's forward pass takes the host this long to launch. docs/benchmarks.md has 66 ms for
# 28 layers, forward and backward.
HOST_SECONDS_PER_LAYER = 0.7e-3
GRAPH_SECONDS_PER_LAYER = 40e-6  # what its kernels add to a decode step, even as a CUDA graph
UNHIDDEN_SHARE = 0.1  # of a transfer beside arithmetic, since the two share the GPU's cores and memory
UPDATE_BYTES = 32  # that AdamW reads and writes for each element


@dataclass(frozen=True)
class Cluster:
    """`gpus` GPUs like `device`, of which `per_node` share a node."""

    device: GpuSpec
    gpus: int
    per_node: int

    def arithmetic_seconds(self, flops: float) -> float:
        return flops / (self.device.tflops * 1e12 * ARITHMETIC_EFFICIENCY)

    def memory_seconds(self, size: float) -> float:
        return size / (self.device.memory_bandwidth * 1e9 * BANDWIDTH_EFFICIENCY)

    def share_between_nodes(self, transfer: Transfer) -> float:
        """Returns the share of a transfer's bytes that leave the node."""
        size, stride = transfer.peers
        if self.gpus <= self.per_node or self.per_node % (size * stride) == 0:
            return 0.0
        in_node = max(1, min(self.per_node // stride, size - 1))
        if transfer.is_ring:
            # One hop in `in_node` leaves the node. NCCL runs several rings, so that the members' ports share those.
            return 1 / in_node
        return (size - in_node) / (size - 1)

    def transfer_seconds(self, transfer: Transfer) -> float:
        """Returns its time on the slower of two kinds of link, those in a node and those between nodes."""
        between = self.share_between_nodes(transfer)
        seconds_per_gigabyte = max((1 - between) / self.device.node_bandwidth, between / self.device.network_bandwidth)
        latency = NETWORK_LATENCY if between else NODE_LATENCY
        return transfer.calls * latency + transfer.bytes_sent / 1e9 * seconds_per_gigabyte / BANDWIDTH_EFFICIENCY


@dataclass(frozen=True)
class TimeBreakdown:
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

    def __add__(self, other: "TimeBreakdown") -> "TimeBreakdown":
        return TimeBreakdown(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, factor: float) -> "TimeBreakdown":
        return TimeBreakdown(**{name: value * factor for name, value in vars(self).items()})


class Packs(NamedTuple):
    """One data-parallel replica's micro-batches in a step."""

    number: int
    tokens: float  # of each, on average
    length: int  # of a sample


class SamplingLoad(NamedTuple):
    """What one rank of dp × cp samples in a step."""

    prompts: Packs
    samples: int
    rows: int  # decoded at once
    new_tokens: int


def _traffic(cluster: Cluster, transfers: Iterable[Transfer], beside: float) -> TimeBreakdown:
    """Returns the transfers' time. Those that overlap can hide behind `beside` seconds of arithmetic."""
    transfers = [transfer for transfer in transfers if transfer.bytes_sent]  # a group of one has no latency either
    blocking = sum(cluster.transfer_seconds(transfer) for transfer in transfers if not transfer.overlaps)
    overlapped = sum(cluster.transfer_seconds(transfer) for transfer in transfers if transfer.overlaps)
    between_nodes = sum(transfer.bytes_sent * cluster.share_between_nodes(transfer) for transfer in transfers)
    return TimeBreakdown(
        traffic=blocking + max(overlapped - beside, UNHIDDEN_SHARE * overlapped),
        sent_in_node=sum(transfer.bytes_sent for transfer in transfers) - between_nodes,
        sent_between_nodes=between_nodes,
    )


def _with_traffic(cluster: Cluster, arithmetic: float, transfers: Iterable[Transfer]) -> TimeBreakdown:
    return TimeBreakdown(arithmetic=arithmetic) + _traffic(cluster, transfers, beside=arithmetic)


def _slowest(times: Sequence[TimeBreakdown]) -> TimeBreakdown:
    return max(times, key=lambda time: time.seconds)


def _pipelined(by_stage: Sequence[TimeBreakdown], micro_batches: int, virtual_stages: int) -> TimeBreakdown:
    """Returns a pipeline's time: the slowest stage sets the pace, and waits while the pipeline fills and drains.

    With equal stages this is the bubble of interleaved 1F1B (Narayanan et al., 2021, arXiv:2104.04473).
    """
    slowest = _slowest(by_stage)
    others = sum(time.seconds for time in by_stage) - slowest.seconds
    if micro_batches < len(by_stage):  # a chunk's next turn comes only when the micro-batch has gone all the way round
        others += (virtual_stages - 1) * max(0.0, others - (micro_batches - 1) * slowest.seconds)
    return slowest * micro_batches + TimeBreakdown(bubble=others / virtual_stages)


def forward_time(
    cluster: Cluster, work: ModelWork, dims: ParallelDims, packs: Packs, *, head: bool = True
) -> TimeBreakdown:
    """Returns the time of the forward passes of a teacher, a reference model or the sampler's prefills."""
    by_stage = []
    for stage in work.stages(dims):
        on_device = cluster.arithmetic_seconds(packs.tokens * work.flops(dims, stage, packs.length, head=head))
        arithmetic = max(on_device, stage.layers * HOST_SECONDS_PER_LAYER)
        by_stage.append(
            _with_traffic(cluster, arithmetic, work.pass_transfers(dims, stage, packs.tokens, trains=False))
        )
    return _pipelined(by_stage, packs.number, dims.virtual_stages)


def training_time(
    cluster: Cluster,
    work: ModelWork,
    dims: ParallelDims,
    packs: Packs,
    recompute: Collection[str] = (),
    offload: bool = False,
) -> TimeBreakdown:
    """Returns the time of the student's passes and its update. `offload` goes with recomputing `layer`."""
    passes = []
    updates = []
    for stage in work.stages(dims):
        useful = work.flops(dims, stage, packs.length, trains=True)
        repeated = work.recomputed_flops(dims, stage, packs.length, recompute)
        on_device = cluster.arithmetic_seconds(packs.tokens * (useful + repeated))
        on_device += cluster.memory_seconds(packs.tokens * work.recomputed_bytes(dims, stage, recompute))
        launches = 4 if "layer" in recompute else 3  # backward costs two forward passes
        arithmetic = max(on_device, launches * stage.layers * HOST_SECONDS_PER_LAYER)

        transfers = work.pass_transfers(dims, stage, packs.tokens, trains=True, recompute=recompute)
        time = _with_traffic(cluster, arithmetic, transfers)
        if offload:  # each layer's input goes to the host and comes back
            inputs = stage.layers * packs.tokens / (dims.tp * dims.cp) * work.spec.hidden * work.element_bytes
            time += TimeBreakdown(traffic=2 * inputs / HOST_BYTES_PER_SECOND)
        passes.append(time)
        # ZeRO-1's gradients travel beside the last backward pass, and its weights beside the next step's first pass.
        updates.append(_traffic(cluster, work.update_transfers(dims, stage), beside=arithmetic))
    trained = work.weights.on_stage(ParallelDims(gpus=1), 0).trained
    optimizer = TimeBreakdown(arithmetic=cluster.memory_seconds(UPDATE_BYTES * trained / dims.gpus))
    return _pipelined(passes, packs.number, dims.virtual_stages) + _slowest(updates) + optimizer


def _decode_step(
    cluster: Cluster, work: ModelWork, dims: ParallelDims, stage: PipelineStage, rows: int, length: int
) -> TimeBreakdown:
    """Returns one stage's time for one more token of `rows` samples that have `length` so far."""
    cache = rows * work.cache_bytes(dims, stage, length, windowed=True)
    reading = cluster.memory_seconds(work.decode_weight_bytes(dims, stage, rows) + cache)
    # The last token of a sample attends to as many tokens as the average one of a sample twice as long.
    computing = cluster.arithmetic_seconds(rows * work.flops(dims, stage, 2 * length))
    arithmetic = max(reading, computing) + stage.layers * GRAPH_SECONDS_PER_LAYER
    if dims.shards_weights or dims.ep > 1:  # no CUDA graph: see `can_graph`
        arithmetic = max(arithmetic, stage.layers * HOST_SECONDS_PER_LAYER)
    return _with_traffic(cluster, arithmetic, work.pass_transfers(dims, stage, rows, trains=False))


def sampling_time(cluster: Cluster, work: ModelWork, dims: ParallelDims, rollouts: SamplingLoad) -> TimeBreakdown:
    """Returns the time of a step's sampling. The sampler treats cp ranks as dp ranks, so `dims` has no cp."""
    rounds = math.ceil(rollouts.samples / rollouts.rows)
    rows = math.ceil(rollouts.samples / rounds)
    batches = min(rows, dims.pp)  # the rows are dealt out, so that each stage has a batch to work on
    length = rollouts.prompts.length + rollouts.new_tokens // 2
    by_stage = [
        _decode_step(cluster, work, dims, stage, math.ceil(rows / batches), length) for stage in work.stages(dims)
    ]
    busy = _slowest(by_stage) * batches
    # A sample's next token cannot start before its last one has passed every stage.
    token = busy + TimeBreakdown(bubble=max(0.0, sum(time.seconds for time in by_stage) - busy.seconds))
    prefill = forward_time(cluster, work, dims, rollouts.prompts, head=False)
    return prefill + token * (rounds * rollouts.new_tokens)
