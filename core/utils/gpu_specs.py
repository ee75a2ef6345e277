"""What some GPUs can do, from NVIDIA's data sheets. The planner estimates times by them, and MFU is taken against them.

The networks are those of DGX systems, which have an InfiniBand port for each GPU.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Device:
    """Bandwidths are in GB/s for one GPU. A link's is for one direction: half of what a data sheet gives for both."""

    tflops: float  # dense, in 16 bits
    memory_bandwidth: float
    node_bandwidth: float  # to the GPUs of its own node
    network_bandwidth: float  # to those of other nodes
    host_memory: float = 128.0  # GiB of its node's memory for each GPU. No data sheet has this one


# Cards that plug into PCIe slots are taken without NVLink bridges. A name comes before any that is a part of it.
DEVICES = {
    "h100-pcie": Device(tflops=756, memory_bandwidth=2000, node_bandwidth=64, network_bandwidth=50),
    "h100-nvl": Device(tflops=835, memory_bandwidth=3900, node_bandwidth=64, network_bandwidth=50),
    "h100": Device(tflops=989, memory_bandwidth=3350, node_bandwidth=450, network_bandwidth=50),
    "h200-nvl": Device(tflops=835, memory_bandwidth=4800, node_bandwidth=64, network_bandwidth=50),
    "h200": Device(tflops=989, memory_bandwidth=4800, node_bandwidth=450, network_bandwidth=50),
    "a100": Device(tflops=312, memory_bandwidth=2039, node_bandwidth=300, network_bandwidth=25),
}
DEFAULT_DEVICE = "h100"


def find_device(cuda_name: str) -> Device | None:
    """By the name that CUDA gives it, such as `NVIDIA H100 PCIe`."""
    words = cuda_name.lower().replace(" ", "-")
    return next((device for name, device in DEVICES.items() if name in words), None)
