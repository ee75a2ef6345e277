"""Lists the layouts that fit, fastest first, from the models' configs alone."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace

from stillhouse.core.utils.gpu_specs import DEFAULT_DEVICE, DEVICES, GpuSpec
from stillhouse.tools.command import config_parser, plain_errors

SHOWN_LAYOUTS = 10
POSITIVE_RANGE = (1e-6, 1e9)


def positive(text: str) -> float:
    least, most = POSITIVE_RANGE
    if not least <= float(text) <= most:
        raise argparse.ArgumentTypeError(f"must be from {least:g} to {most:g}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = config_parser("plan", __doc__)
    parser.add_argument("--gpus", type=int, required=True, metavar="N")
    parser.add_argument("--memory", type=float, required=True, metavar="GIB", help="of each GPU")
    parser.add_argument(
        "--host-memory",
        type=positive,
        metavar="GIB",
        help=f"a node's free memory for each of its GPUs, which limits offloading (default: {GpuSpec.host_memory:g})",
    )
    parser.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="default: 8")
    group = parser.add_argument_group("speeds, for the estimated times", "Each number replaces that of --device.")
    group.add_argument("--device", type=str.lower, choices=DEVICES, default=DEFAULT_DEVICE, help="default: %(default)s")
    group.add_argument("--tflops", type=positive, metavar="N", help="dense 16-bit TFLOP/s")
    group.add_argument("--memory-bandwidth", type=positive, metavar="GB/S", help="of a GPU's memory")
    group.add_argument("--node-bandwidth", type=positive, metavar="GB/S", help="from one GPU to those of its node")
    group.add_argument("--network-bandwidth", type=positive, metavar="GB/S", help="from one GPU to other nodes")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    gpus = arguments.gpus
    per_node = arguments.gpus_per_node
    are_positive = gpus > 0 and per_node > 0 and 0 < arguments.memory < math.inf
    if not are_positive or (gpus > per_node and gpus % per_node != 0):
        parser.error("--gpus and --memory must be positive, and more GPUs than one node has must fill whole nodes")
    with plain_errors():
        from stillhouse.core.commands.plan import plan
        from stillhouse.core.utils.logging import markdown_table

        listed = DEVICES[arguments.device]
        given = {name: value for name in vars(listed) if (value := getattr(arguments, name)) is not None}
        device = replace(listed, **given)
        rows, command, step_rows = plan(arguments.config, arguments.overrides, gpus, per_node, arguments.memory, device)
        print(f"Layouts that fit: {len(rows)}. Sizes are GiB on the fullest rank, at its peak; sent is per step.\n")
        print(f"{markdown_table(rows[:SHOWN_LAYOUTS])}\n")
        print(
            f"Times are estimates, not measurements, for GPUs of {device.tflops:g} TFLOP/s, with "
            f"{device.memory_bandwidth:g} GB/s of memory bandwidth, {device.node_bandwidth:g} GB/s inside a node and "
            f"{device.network_bandwidth:g} GB/s between nodes. The first layout's step:\n"
        )
        print(f"{markdown_table(step_rows)}\n\n{command}")


if __name__ == "__main__":
    main()
