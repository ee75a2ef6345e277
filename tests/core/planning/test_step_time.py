"""The time model against cases that are worked out by hand, on a device with round figures."""

import pytest
import torch

from stillhouse.core.checkpoint.hf.models import random_model
from stillhouse.core.config.schema import ParallelConfig
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.planning.layout import ParallelDims
from stillhouse.core.planning.step_time import Cluster, Packs, SamplingLoad, forward_time, sampling_time, training_time
from stillhouse.core.planning.weights import ModelWeights
from stillhouse.core.planning.work import ModelWork, PeerGroup, Transfer
from stillhouse.core.utils.gpu_specs import DEVICES, GpuSpec, find_device

DEVICE = GpuSpec(tflops=200, memory_bandwidth=1250, node_bandwidth=125, network_bandwidth=12.5)
# What is reached of those, in a second.
FLOPS = 1e14
MEMORY = 1e12
NODE = 1e11
NETWORK = 1e10

# Llama 3 8B.
LENGTH = 8192
LAYER = 4096 * (4096 + 2 * 1024 + 4096 + 3 * 14336)  # weights in its matrices
HEAD = 4096 * 128256
WEIGHTS = 32 * LAYER + 2 * HEAD + 65 * 4096
LAYER_FLOPS = 2 * LAYER * LENGTH + 4 * 4096 * LENGTH * (LENGTH + 1) / 2  # forward, for a sample
HEAD_FLOPS = 2 * HEAD * LENGTH
FORWARD = (32 * LAYER_FLOPS + HEAD_FLOPS) / FLOPS
STREAM = LENGTH * 4096 * 2  # bytes


@pytest.fixture(scope="module")
def work():
    spec = random_model("llama-3-8b", None, "model.path", {}, 0).spec
    return ModelWork(ModelWeights(spec, torch.bfloat16, trainable=weight_shapes(spec)), ParallelConfig())


def cluster(gpus):
    return Cluster(DEVICE, gpus, per_node=8)


def packs(number):
    return Packs(number, tokens=LENGTH, length=LENGTH)


def exactly(value):
    return pytest.approx(value, rel=1e-9)


@pytest.mark.parametrize(
    ("peers", "is_ring", "seconds"),
    [
        (PeerGroup(8, stride=1), True, 10e-6 + 1e9 / NODE),
        (PeerGroup(16, stride=1), True, 30e-6 + 1e9 / 8 / NETWORK),  # eight ports share the hops between the nodes
        (PeerGroup(2, stride=8), True, 30e-6 + 1e9 / NETWORK),
        (
            PeerGroup(16, stride=1),
            False,
            30e-6 + 1e9 * 8 / 15 / NETWORK,
        ),  # eight of fifteen peers are in the other node
    ],
)
def test_a_transfer_goes_by_the_links_that_it_takes(peers, is_ring, seconds):
    assert cluster(16).transfer_seconds(Transfer("dp", peers, 1, 1e9, is_ring)) == exactly(seconds)


@pytest.mark.parametrize(
    ("recompute", "extra"),
    [
        ((), 0),
        (("layer",), 32 * LAYER_FLOPS / FLOPS),
        (("norm", "mlp"), 32 * (2 * 4096 * 3 * 14336 * LENGTH / FLOPS + 4 * STREAM / MEMORY)),
    ],
)
def test_one_gpu_does_three_passes_and_what_it_recomputes(work, recompute, extra):
    time = training_time(cluster(1), work, ParallelDims(1), packs(5), recompute)
    assert time.seconds == exactly(5 * (3 * FORWARD + extra) + 32 * WEIGHTS / MEMORY)


def test_tp_waits_for_forward_transfers_and_hides_two_of_each_blocks_three_in_backward(work):
    transfer = 10e-6 + STREAM * 3 / 4 / NODE
    time = training_time(cluster(4), work, ParallelDims(4, tp=4), packs(1))
    assert time.traffic == exactly((64 * 3 + 4) * transfer + 0.1 * 64 * 2 * transfer)


def test_cp_exchanges_heads_around_each_attention(work):
    sent = LENGTH / 4 * (2 * 4096 + 2 * 1024) * 2 * 3 / 4
    time = forward_time(cluster(4), work, ParallelDims(4, cp=4), packs(1))
    assert time.seconds == exactly(FORWARD / 4 + 32 * (4 * 10e-6 + sent / NODE))


def test_zero_1_sends_once_a_step_and_zero_3_for_each_micro_batch(work):
    slow = Cluster(DEVICE, 2, per_node=1)
    once = training_time(slow, work, ParallelDims(2), packs(3))
    assert once.sent_between_nodes == exactly(6 * WEIGHTS / 2) and once.sent_in_node == 0
    each = training_time(slow, work, ParallelDims(2, zero=3), packs(3))
    assert each.sent_between_nodes == exactly(3 * 8 * WEIGHTS / 2)
    # The gather takes longer than a short pass, which then waits for the rest of it.
    short = forward_time(slow, work, ParallelDims(2, zero=3), Packs(1, tokens=512, length=512))
    assert short.seconds == exactly(34 * 30e-6 + 2 * WEIGHTS / 2 / NETWORK)


def test_a_pipeline_goes_at_the_pace_of_its_slowest_stage(work):
    first = 17 * LAYER_FLOPS / FLOPS + 10e-6 + STREAM / NODE
    last = (15 * LAYER_FLOPS + HEAD_FLOPS) / FLOPS
    time = forward_time(cluster(2), work, ParallelDims(2, pp=2), packs(6))
    assert time.seconds == exactly(6 * max(first, last) + min(first, last))
    assert time.bubble == exactly(min(first, last))


def test_a_decode_step_reads_the_weights_and_the_cache_or_waits_for_zero_3(work):
    prompts = Packs(1, tokens=LENGTH, length=LENGTH)
    rollouts = SamplingLoad(prompts, samples=8, rows=4, new_tokens=100)
    prefill = 32 * LAYER_FLOPS / FLOPS
    cache = 4 * 32 * (LENGTH + 50) * 2 * 1024 * 2
    step = (2 * (WEIGHTS - HEAD) + cache) / MEMORY + 32 * 40e-6
    assert sampling_time(cluster(2), work, ParallelDims(2), rollouts).seconds == exactly(prefill + 200 * step)
    gather = 34 * 10e-6 + WEIGHTS / NODE
    sharded = sampling_time(cluster(2), work, ParallelDims(2, zero=3), rollouts)
    assert sharded.seconds == exactly(prefill + 0.1 * gather + 200 * gather)


@pytest.mark.parametrize(
    ("cuda_name", "name"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA H200 NVL", "h200-nvl"), ("L4", "")],
)
def test_a_device_is_found_by_cudas_name(cuda_name, name):
    assert find_device(cuda_name) == DEVICES.get(name)
