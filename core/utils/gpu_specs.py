"""What some GPUs can do, from NVIDIA's data sheets. The planner estimates times by them, and MFU is taken against them.

The networks are those of DGX systems, which have an InfiniBand port for each GPU.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuSpec:
    """The speeds of one GPU.

    Bandwidths are in GB/s. A link's is for one direction: half of what a data sheet gives for both.
    """

    tflops: float  # dense, in 16 bits
    memory_bandwidth: float
    node_bandwidth: float  # to the GPUs of its own node
    network_bandwidth: float  # to those of other nodes
    host_memory: float = 128.0  # GiB of its node's memory for each GPU. No data sheet has this one


# Cards that plug into PCIe slots are taken without NVLink bridges. A name comes before any that is a part of it.
DEVICES = {
    "h100-pcie": GpuSpec(tflops=756, memory_bandwidth=2000, node_bandwidth=64, network_bandwidth=50),
    "h100-nvl": GpuSpec(tflops=835, memory_bandwidth=3900, node_bandwidth=64, network_bandwidth=50),
    "h100": GpuSpec(tflops=989, memory_bandwidth=3350, node_bandwidth=450, network_bandwidth=50),
    "h200-nvl": GpuSpec(tflops=835, memory_bandwidth=4800, node_bandwidth=64, network_bandwidth=50),
    "h200": GpuSpec(tflops=989, memory_bandwidth=4800, node_bandwidth=450, network_bandwidth=50),
    "a100": GpuSpec(tflops=312, memory_bandwidth=2039, node_bandwidth=300, network_bandwidth=25),
}
DEFAULT_DEVICE = "h100"


def find_device(cuda_name: str) -> GpuSpec | None:
    """Returns the listed GPU, if any, by the name that CUDA gives it, such as `NVIDIA H100 PCIe`."""
    words = cuda_name.lower().replace(" ", "-")
    return next((device for name, device in DEVICES.items() if name in words), None)
