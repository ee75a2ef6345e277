"""How long arithmetic and transfers take on some GPUs. The constants are assumptions: none was measured on a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from stillhouse.core.utils.gpu_specs import GpuSpec

ARITHMETIC_EFFICIENCY = 0.5  # of the peak, over a whole pass with its norms and activations
BANDWIDTH_EFFICIENCY = 0.8  # of memory and of links
NODE_LATENCY = 10e-6  # seconds for each transfer
NETWORK_LATENCY = 30e-6
HOST_BYTES_PER_SECOND = 25e9  # to and from pinned memory


class Peers(NamedTuple):
    """The ranks of one group."""

    size: int
    stride: int  # from one member's rank to the next one's


class Transfer(NamedTuple):
    """Like transfers of one rank, taken together."""

    axis: str  # tp, cp, ep, pp or dp
    peers: Peers
    calls: float
    bytes_sent: float  # in all of them
    is_ring: bool = True  # as gathers and reductions are. If not, an equal part goes straight to each peer
    overlaps: bool = False  # it runs beside arithmetic


@dataclass(frozen=True)
class Cluster:
    device: GpuSpec
    gpus: int
    per_node: int

    def arithmetic_seconds(self, flops: float) -> float:
        return flops / (self.device.tflops * 1e12 * ARITHMETIC_EFFICIENCY)

    def memory_seconds(self, size: float) -> float:
        return size / (self.device.memory_bandwidth * 1e9 * BANDWIDTH_EFFICIENCY)

    def share_between_nodes(self, transfer: Transfer) -> float:
        """The share of its bytes that leave the node."""
        size, stride = transfer.peers
        if self.gpus <= self.per_node or self.per_node % (size * stride) == 0:
            return 0.0
        in_node = max(1, min(self.per_node // stride, size - 1))
        if transfer.is_ring:
            # One hop in `in_node` leaves the node. NCCL runs several rings, so that the members' ports share those.
            return 1 / in_node
        return (size - in_node) / (size - 1)

    def transfer_seconds(self, transfer: Transfer) -> float:
        """The links inside a node and those between nodes work at the same time, so the slower decides."""
        between = self.share_between_nodes(transfer)
        seconds_per_gigabyte = max((1 - between) / self.device.node_bandwidth, between / self.device.network_bandwidth)
        latency = NETWORK_LATENCY if between else NODE_LATENCY
        return transfer.calls * latency + transfer.bytes_sent / 1e9 * seconds_per_gigabyte / BANDWIDTH_EFFICIENCY
