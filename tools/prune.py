"""Cuts a smaller model out of a larger one, keeping the parts that are most active on your data."""

import argparse
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from stillhouse.tools.command import plain_errors

SIZE_OPTIONS = {
    "layers": "layers",
    "mlp_width": "neurons in each MLP",
    "hidden": "channels of the residual stream",
    "heads": "attention heads in each layer",
    "experts": "experts in each layer",
    "expert_width": "neurons in each expert",
}
MULTIPLIERS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
LAYOUT_KEYS = ("parallel.tp=", "parallel.pp=", "parallel.ep=", "parallel.zero=")


def _positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parameter_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?(?:E[0-9]{1,2})?)([KMBT]?)", re.sub("[,_]", "", text.upper()))
    count = int(Decimal(match[1]) * MULTIPLIERS[match[2]]) if match else 0
    if not count:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of parameters, such as 4B, 1.5B or 100M")
    return count


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse prune", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub id, a model's folder or an adapter's")
    parser.add_argument("target", metavar="OUT", type=Path, help="a folder that is new or empty")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as parallel.tp=2 or data.prompt_key=q")
    parser.add_argument("--data", required=True, metavar="FILE", help="any data source")
    parser.add_argument("--samples", type=_positive, metavar="N", help="rank on the first N (default: up to 256)")
    parser.add_argument("--held-out", type=_positive, metavar="N", help="measure the KL on the next N (default: 32)")
    for name, what in SIZE_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=_positive, metavar="N", help=f"keep N {what}")
    parser.add_argument(
        "--parameters",
        type=_parameter_count,
        metavar="COUNT",
        help="such as 4B: choose the sizes that are not given, by held-out KL, to have at most so many",
    )
    parser.add_argument(
        "--multiple-of",
        type=_positive,
        metavar="N",
        help="lower each width to a multiple of N. With --parameters the default is 32, the block of four-bit weights",
    )
    return parser


def _given(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    with plain_errors():
        from stillhouse.core.commands.prune import PruneRequest, prune
        from stillhouse.core.config.loading import make_config
        from stillhouse.parallel.mesh import launched_world_size

        settings = {"model.path": arguments.model, "data.train": arguments.data}
        if not any(override.startswith(LAYOUT_KEYS) for override in arguments.overrides):
            settings["parallel.pp"] = launched_world_size()  # so that no process holds the whole model
        sizes: Any = _given(arguments, list(SIZE_OPTIONS))
        request = PruneRequest(sizes, **_given(arguments, ["parameters", "multiple_of", "samples", "held_out"]))
        prune(make_config(settings, arguments.overrides), arguments.target.expanduser().resolve(), request)


if __name__ == "__main__":
    main()
