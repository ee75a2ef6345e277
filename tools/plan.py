"""Lists the layouts that fit, best first, from the models' configs alone."""

import math
from collections.abc import Sequence

from stillhouse.tools.command import config_parser, markdown_table, plain_errors

SHOWN = 10


def main(argv: Sequence[str] | None = None) -> None:
    parser = config_parser("plan", __doc__)
    parser.add_argument("--gpus", type=int, required=True, metavar="N")
    parser.add_argument("--memory", type=float, required=True, metavar="GIB", help="of each GPU")
    parser.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="default: 8")
    arguments = parser.parse_intermixed_args(argv)
    gpus, per_node = arguments.gpus, arguments.gpus_per_node
    if min(gpus, per_node) < 1 or not 0 < arguments.memory < math.inf or (gpus > per_node and gpus % per_node):
        parser.error("--gpus and --memory must be positive, and more GPUs than one node has must fill whole nodes")
    with plain_errors():
        from stillhouse.core.planning.plan import plan

        rows, command = plan(arguments.config, arguments.overrides, gpus, per_node, arguments.memory)
        print(f"Layouts that fit: {len(rows)}. Sizes are GiB on the fullest rank, at its peak; sent is per step.\n")
        print(f"{markdown_table(rows[:SHOWN])}\n\n{command}")


if __name__ == "__main__":
    main()
